"""Runs every `sh` and `python` block of the manual. The install, cluster and benchmark tests run the others."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import patchweave
from patchweave.config.parsing import FIELDS
from patchweave.models.catalogue import PROFILES
from patchweave.shards.schema import BUDGET, ITEM_FIELDS, SAMPLES
from support import CHAT, ROOT, built, noise, video, write_lines

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|yaml)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    noise(folder / "photos/dog.jpg", (320, 240)), noise(folder / "photos/cow.jpg", (240, 320), 1)
    video(folder / "clips/cat.mp4", 20), video(folder / "clips/bird.mp4", 30)
    (folder / "captions.csv").write_text("image,caption\nphotos/dog.jpg,A dog\nphotos/cow.jpg,A cow\n")
    walk = [{"text": "My dog:"}, {"image": "photos/dog.jpg"}, {"text": "and the cat"}, {"video": "clips/cat.mp4"}]
    turns = [{"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": "A dog."}]
    write_lines(folder / "chats.jsonl", [{"images": ["photos/dog.jpg"], "messages": turns}])
    records = [{"id": "walk", "parts": walk}, {"id": "cow", "image": "photos/cow.jpg", "caption": "A cow"}]
    patchweave.build(write_lines(folder / "samples.jsonl", records), folder / "out")
    for name in ("configs", "jobs"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # stops the Ray Data recipe from asking who the host is
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_pages_code_runs(page, workspace, tmp_path):
    folder = shutil.copytree(workspace, tmp_path / "work")
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HOME": str(folder),
        "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
        "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "RAY_ADDRESS": "local",
    }
    program = []
    for language, code in BLOCK.findall(page.read_text()):
        if language == "yaml":
            (folder / code.split()[1]).write_text(code)
        elif language == "sh":
            subprocess.run(["bash", "-ec", code], cwd=folder, env=environment, check=True, timeout=300)
        else:
            program.append(code)
    subprocess.run([sys.executable, "-c", "\n".join(program)], cwd=folder, env=environment, check=True, timeout=300)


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
