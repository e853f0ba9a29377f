"""Runs every `sh` and `python` block in docs/. The install, cluster and benchmark tests run the README and the rest."""

import re
import shutil

import pytest

from manual import BLOCK, make_workspace, run_page
from patchweave.config.parsing import FIELDS
from patchweave.models.catalogue import PROFILES
from patchweave.shards.schema import BUDGET, ITEM_FIELDS, SAMPLES
from support import CHAT, ROOT, built

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return make_workspace(tmp_path_factory.mktemp("workspace"))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if BLOCK.search(page.read_text())], ids=lambda p: p.name)
def test_the_pages_code_runs(page, workspace, tmp_path):
    run_page(page, shutil.copytree(workspace, tmp_path / "work"))


@pytest.mark.parametrize(
    ("recipe", "source", "store", "layout", "frames"),
    [
        ("vit-captions", "captions.csv", "tokens", "inline", 0),
        ("flamingo-interleaved", "samples.jsonl", "tokens", "cross", 2),
        ("video", "clips", "patches", "inline", 10),
        ("qwen-chat", "chats.jsonl", "patches", "inline", 0),
    ],
)
def test_each_recipe_builds(recipe, source, store, layout, frames, workspace, tmp_path):
    tokenizer = CHAT if recipe == "qwen-chat" else None  # a small stand-in with the same chat format
    manifest = built(workspace / source, tmp_path, config=ROOT / f"configs/{recipe}.yaml", tokenizer=tokenizer).manifest
    assert (manifest.store, manifest.layout, manifest.totals.sums["frames"]) == (store, layout, frames)
    assert list(manifest.totals.statuses) == ["ok"]


def test_every_setting_profile_and_column_is_documented():
    for page, names in {
        "configuration": FIELDS,
        "profiles": [*PROFILES, *BUDGET.names],
        "format": [*SAMPLES.names, *ITEM_FIELDS],
    }.items():
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if f"`{name}`" not in text] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists() and (not heading or f"#-{heading}\n" in re.sub(",? ", "-", path.read_text().lower()))
