import os
import shutil

import polars
import pytest
from playwright.sync_api import sync_playwright

import patchweave
from support import CASES, built, flat, need, run, video, write_lines

SCRIPT = "</p></style><script>document.title = 'hacked'</script><img src=x>"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    flat(folder / 'a"><script>.png', "red"), flat(folder / "b.png", "blue"), video(folder / "c.mp4", 100)
    records = [
        {
            "id": SCRIPT,
            "parts": [{"image": 'a"><script>.png'}, {"text": SCRIPT}, {"image": "b.png"}, {"text": "second"}],
        },
        {"id": "clip", "parts": [{"video": "c.mp4"}, {"text": " word" * 500}]},
        *({"id": f"lost{index}", "parts": [{"image": f"<b>{index}.png"}]} for index in range(3)),
    ]
    built(write_lines(folder / "a.jsonl", records), folder / "out", context=2048, overflow="truncate")
    return folder


@pytest.fixture(scope="module")
def browser():
    path = need(shutil.which(os.environ.get("CHROMIUM", "chromium")), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND"])


def opened(browser, path, width=1200):
    page, events = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", events.append)
    page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
    page.goto(path.as_uri())
    assert events == [] and page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.slow
@pytest.mark.parametrize("width", [1200, 360])
def test_the_page_is_quiet_inert_and_highlights(browser, folder, width, tmp_path):
    run("report", folder / "out", "-o", tmp_path / "r.html", "--samples", 0, "--id", SCRIPT)
    page = opened(browser, tmp_path / "r.html", width)
    card, clip = page.locator(".sample").all()
    assert page.locator("script").count() == 0 and card.locator(".text").first.inner_text() == SCRIPT
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 8
    assert clip.locator("time").all_inner_texts()[::5] == ["0.00 s", "9.00 s"] and "cut here" in clip.inner_text()
    assert page.locator("tr", has_text="no such file").locator("td").last.inner_text() == "3"

    def outlined():
        return card.locator(".item").evaluate_all(
            "items => items.map(i => getComputedStyle(i).outlineColor != 'rgba(0, 0, 0, 0)')"
        )

    assert outlined() == [False, False]
    card.locator(".text", has_text="second").hover()
    assert outlined() == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_a_report_from_counts_compares_profiles(browser, folder, suffix, tmp_path):
    run("count", folder / "a.jsonl", "--model", "vit-b16", "--model", "gemini", "-o", tmp_path / f"b.{suffix}")
    patchweave.write_report(tmp_path / f"b.{suffix}", tmp_path / "r.html")
    text = opened(browser, tmp_path / "r.html", 360).inner_text("body")
    assert all(
        words in text for words in ("side by side", "gemini (estimate)", "against video duration", "packed", SCRIPT)
    )


def test_a_changed_source_is_not_shown_as_the_models_picture(tmp_path):
    sample = built(flat(tmp_path / "a.png", "red"), tmp_path / "out")[0]
    assert "data:image/jpeg" in sample._repr_html_()
    flat(tmp_path / "a.png", "blue")
    assert "data:image/jpeg" not in sample._repr_html_() and "No picture" in sample._repr_html_()


@pytest.mark.parametrize("store", ["patches", "encoded"])
def test_stores_with_pixels_need_no_source(store, tmp_path):
    flat(tmp_path / "in/a.png", "red"), video(tmp_path / "in/b.mp4", 30)
    built(tmp_path / "in", tmp_path / "out", store=store)
    shutil.rmtree(tmp_path / "in")
    patchweave.write_report(tmp_path / "out", tmp_path / "r.html")
    assert (tmp_path / "r.html").read_text().count("data:image/jpeg") == 4


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_a_budget_file_older_than_a_column_still_gives_a_report(suffix, tmp_path):
    budget = polars.read_parquet(CASES / "format-1/tokens/budget/000000.parquet")
    getattr(budget, f"write_{suffix.replace('jsonl', 'ndjson')}")(tmp_path / f"b.{suffix}")
    patchweave.write_report(tmp_path / f"b.{suffix}", tmp_path / "r.html")
    assert f">{budget['sequence_tokens'].sum():,}<" in (tmp_path / "r.html").read_text()
