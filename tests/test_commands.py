import csv
import json
import os
import pty
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import patchweave
from support import CHAT, COMMAND, SMALL_FLAGS, flat, run, video, write_lines


@pytest.fixture
def media(tmp_path):
    flat(tmp_path / "in/=SUM(1).png", "red", (640, 480)), flat(tmp_path / "in/\x1b[2J[bold]b.png", "blue")
    video(tmp_path / "in/clip.mp4", 600)
    (tmp_path / "in/empty.jpg").touch()
    return tmp_path / "in"


def test_build_says_what_it_made(media, tmp_path):
    output = run("build", media, "-o", tmp_path / "out").stdout
    for words in (
        "2 ok, 1 over, 1 rejected",
        "12,164 positions",
        "1 past the window of 8,192",
        "MB",
        "empty.jpg",
        "patchweave report",
        "child processes",
    ):
        assert words in output
    assert json.loads(run("show", tmp_path / "out", "--json").stdout)["samples"] == 3
    assert "zero bytes" in run("show", tmp_path / "out", "empty.jpg", status=1).stderr
    assert "60 frames from 0.00 to 59.00 s" in run("show", tmp_path / "out", "clip.mp4").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--fps", "0"], "fps"), (["--fps", "1", "--frames", "2"], "one of them"), (["--context", "lots"], "128k"),
        (["--model", "gpt"], "vit-b16"), (["--workers", "0"], "workers"), (["--size", "8"], "smaller than one patch"),
        (["--weights", "./absent"], "absent"), (["-c", "absent.yaml"], "absent.yaml"), (["absent"], "does not exist"),
        (["--store", "jpeg"], "tokens, patches"), (["--media", "absent"], "does not exist"),
        (["--model", "qwen2-vl", "--store", "tokens"], "--store patches"),
    ],
)  # fmt: skip
def test_wrong_usage_exits_2_and_writes_nothing(arguments, words, tmp_path):
    assert words in run("build", flat(tmp_path / "a.png", "red"), "-o", tmp_path / "out", *arguments, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_keeping_nothing_exits_1(media, tmp_path):
    assert "zero bytes" in run("build", media / "empty.jpg", "-o", tmp_path / "a", status=1).stderr
    (tmp_path / "bare").mkdir()
    assert "no samples" in run("build", tmp_path / "bare", "-o", tmp_path / "b", status=1).stderr
    assert not (tmp_path / "b").exists()


def test_flags_win_over_yaml(media, tmp_path):
    (tmp_path / "a.yaml").write_text("store: Patches\nfps: 2\nmax-frames: 100\ncontext: 128k\n")
    (row,) = json.loads(run("count", media / "clip.mp4", "-c", tmp_path / "a.yaml", "--frames", 7, "--json").stdout)[
        "models"
    ]
    assert (row["frames"], row["context"]) == (7, 131_072)
    (tmp_path / "a.yaml").write_text("contxt: 5\n")
    assert "did you mean 'context'" in run("count", media, "-c", tmp_path / "a.yaml", status=2).stderr


def test_count_breaks_down_one_video_with_no_models_at_hand(media, tmp_path):
    offline = os.environ | {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    output = run(
        "count", media / "clip.mp4", "--model", "vit-b16", "--model", "qwen3-vl", "--model", "gemini", env=offline
    ).stdout
    for words in (
        "60 frames x 196",
        "144% of 8,192",
        "206%",
        "0.683 fps (41 frames)",
        "up to 41 s",
        "gemini (estimate)",
    ):
        assert words in output


def test_count_needs_no_file():
    arguments = ("--resolution", "1920x1080", "--duration", "5m", "--model", "qwen3-vl", "--json")
    assert json.loads(run("count", *arguments).stdout)["models"][0]["visual_tokens"] == 9600


def test_count_compares_models_and_writes_the_budget(media, tmp_path):
    models = ("--model", "vit-b16", "--model", "qwen2-vl")
    output = run("count", media, *models, "-o", tmp_path / "b.parquet").stdout
    assert all(words in output for words in ("p90", "histogram", "largest", "patches 9.4 MB", "past it"))
    table = pq.read_table(tmp_path / "b.parquet")
    assert table.equals(patchweave.count(media, model=["vit-b16", "qwen2-vl"])) and len(table) == 8
    run("count", media, *models, "-o", tmp_path / "b.jsonl"), run("count", media, *models, "-o", tmp_path / "b.csv")
    assert list(map(json.loads, (tmp_path / "b.jsonl").read_text().splitlines())) == table.to_pylist()
    with open(tmp_path / "b.csv", newline="") as file:
        assert "'=SUM(1).png" in [row["id"] for row in csv.DictReader(file)]


def in_terminal(*arguments):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm-256color"}
    ):
        os.close(theirs)
        chunks = []
        try:
            while chunk := os.read(ours, 65536):
                chunks.append(chunk)
        except OSError:
            os.close(ours)
    return b"".join(chunks).decode()


def test_users_text_cannot_drive_the_terminal(media, tmp_path):
    name = "\x1b[2J[bold]b.png"
    manifest = write_lines(
        media / "a.jsonl", [{"id": name, "parts": [{"image": name}, {"text": "\x1b]0;title\x07 [red]x"}]}]
    )
    assert "of 1 inputs" in in_terminal("build", manifest, "-o", tmp_path / "out", *SMALL_FLAGS)
    output = in_terminal("show", tmp_path / "out", name) + in_terminal("count", media)
    assert "\x1b[2J" not in output and "\x1b]0" not in output
    assert "\\x1b[2J[bold]b.png" in output and "[red]x" in output and "\x1b[4;94m" in output


def test_reading_imports_no_ray_decoder_or_torch(media, tmp_path):
    patchweave.build(media, tmp_path / "out", frames=2)
    program = f"""
import sys, patchweave
patchweave.open({str(tmp_path / "out")!r})[0].media[0].tokens, next(iter(patchweave.Loader({str(tmp_path / "out")!r})))
print([name for name in ("ray", "av", "torch", "PIL", "onnxruntime") if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_count_compares_several_values_in_one_table(media):
    flags = ("--fps", "1", "--fps", "1/2", "--context", "4k", "--context", "8k", "--store", "encoded")
    title, heading, *rows = (line.split() for line in run("count", media, *flags).stdout.splitlines()[:6])
    assert " ".join(title) == "4 inputs under vit-b16"
    assert " ".join(heading) == "positions median largest window past it packed rows rejected disk"
    assert [row[:3] + row[5:9] for row in rows] == [
        ["fps=1", "context=4096", "12,164", "4,096", "25%", "2", "1"],
        ["fps=1", "context=8192", "12,164", "8,192", "25%", "2", "1"],
        ["fps=0.5", "context=4096", "6,284", "4,096", "25%", "2", "1"],
        ["fps=0.5", "context=8192", "6,284", "8,192", "0%", "1", "1"],
    ]
    assert rows[0][11] == "to" and rows[0][-1] == "encoded"


def test_each_compared_value_counts_as_it_does_alone(media):
    together = patchweave.count(media, size=[32, 64], max_frames=[3, 5]).to_pylist()
    alone = patchweave.count(media, size=64, max_frames=3).to_pylist()
    (name,) = {row["model"] for row in together if "size=64" in row["model"] and "max_frames=3" in row["model"]}
    assert [row | {"model": "vit-b16"} for row in together if row["model"] == name] == alone and len(together) == 16


def test_summaries_list_unused_fields(media, tmp_path):
    records = [{"parts": [{"text": text}], "licence": "x", "\x1b[2Jscore": 1} for text in "ab"]
    source = write_lines(tmp_path / "a.jsonl", records)
    for output in (run("count", source).stdout, run("build", source, "-o", tmp_path / "out", *SMALL_FLAGS).stdout):
        assert "licence (2 records)" in output and "\\x1b[2Jscore" in output


def test_the_summary_says_what_fitting_gave_up(media, tmp_path):
    flags = ("--store", "patches", "--overflow", "fit")
    output = run("build", media / "clip.mp4", "-o", tmp_path / "a", *flags).stdout
    assert "1 input gave up 19 of 60 frames (32%) and no resolution" in output
    picture, flags = media / "=SUM(1).png", (*flags, "--model", "qwen2-vl", "--tokenizer", CHAT)
    output = run("build", picture, "-o", tmp_path / "b", *flags, "--context", 100).stdout
    _, rows, columns = patchweave.open(tmp_path / "b")[0].media[0].grid
    assert f"1 input gave up {1 - rows * columns / (34 * 46):.0%} of the pixels in a picture" in output
