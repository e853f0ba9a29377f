"""Building again: resuming, adding, changing, repairing and watching."""

import json
import os
import shutil
import signal
import time

import numpy as np
import pytest

import patchweave
from support import SMALL, SMALL_FLAGS, built, flat, noise, run, started, text_of, tree, wait_for, write_lines

SETTINGS = SMALL | {"shard_samples": 3}


@pytest.fixture
def photos(tmp_path):
    for index in range(8):
        noise(tmp_path / f"in/m{index}.png", (40, 30), index)
    return tmp_path / "in"


@pytest.fixture
def output(photos, tmp_path):
    patchweave.build(photos, tmp_path / "out", **SETTINGS)
    return tmp_path / "out"


def shard_files(root):
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns)
        for table in ("samples", "media", "budget")
        for path in (root / table).iterdir()
    }


def pixels_by_id(dataset):
    return {sample.id: sample.media[0].tokens.tobytes() for sample in dataset}


def test_only_new_inputs_are_processed_wherever_they_sort(photos, output):
    before = shard_files(output)
    assert patchweave.build(photos, output, **SETTINGS).processed == 0
    flat(photos / "a.png", "red"), flat(photos / "z/z.png", "blue")
    assert patchweave.build(photos, output, **SETTINGS).processed == 2
    assert before.items() <= shard_files(output).items() and len(patchweave.open(output)) == 10


def test_rows_added_above_others_leave_those_alone(photos, tmp_path):
    rows = [{"image": f"m{index}.png", "caption": f"number {index}"} for index in range(8)]
    patchweave.build(write_lines(photos / "a.jsonl", rows[2:]), tmp_path / "out", **SETTINGS)
    assert patchweave.build(write_lines(photos / "a.jsonl", rows), tmp_path / "out", **SETTINGS).processed == 2


def test_changed_inputs_are_replaced_while_a_reader_keeps_its_snapshot(photos, output, tmp_path):
    old, expected_old = patchweave.open(output), pixels_by_id(patchweave.open(output))
    flat(photos / "m1.png", "red")
    (photos / "m4.txt").write_text("now with a caption")
    assert "2 changed" in run("build", photos, "-o", output, *SMALL_FLAGS).stdout
    new = built(photos, output, **SETTINGS)
    assert pixels_by_id(new) == pixels_by_id(built(photos, tmp_path / "fresh", **SETTINGS)) and len(new) == 8
    assert "now with a caption" in text_of(new["m4.png"]) and pixels_by_id(old) == expected_old


def test_vanished_inputs_stay_with_a_notice_until_pruned(photos, output):
    for index in range(4):
        (photos / f"m{index}.png").unlink()
    for command in (("build", photos, "-o", output, *SMALL_FLAGS), ("show", output), ("verify", output)):
        assert "4 inputs no longer in the sources" in run(*command).stdout
    assert len(patchweave.open(output)) == 8
    assert [sample.id for sample in built(photos, output, **SETTINGS, prune=True)] == [f"m{i}.png" for i in range(4, 8)]


def test_a_file_that_arrives_late_replaces_its_rejection(photos, tmp_path):
    manifest = write_lines(photos / "a.jsonl", [{"image": "m0.png"}, {"image": "late.png"}, '{"image": "m1.p'])
    assert patchweave.build(manifest, tmp_path / "out", **SETTINGS).totals.statuses == {"ok": 1, "rejected": 2}
    (
        flat(photos / "late.png", "red"),
        write_lines(manifest, [{"image": name} for name in ("m0.png", "late.png", "m1.png")]),
    )
    assert built(manifest, tmp_path / "out", **SETTINGS).budget()["status"].to_pylist() == ["ok"] * 3


def test_another_source_cannot_overwrite_a_sample_of_the_same_name(photos, output, tmp_path):
    other = flat(tmp_path / "other/m0.png", "red").parent
    before = pixels_by_id(patchweave.open(output))
    assert patchweave.build(other, output, **SETTINGS).processed == 1
    assert before.items() < pixels_by_id(patchweave.open(output)).items()
    assert patchweave.build([shutil.move(photos, tmp_path / "moved"), other], output, **SETTINGS).processed == 0


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (("--size", 64), "size"),
        (("--fps", 2), "fps"),
        (("--store", "tokens"), "store"),
        (("--layout", "cross"), "layout"),
        (("--context", "1k"), "context"),
    ],
)
def test_other_settings_are_refused_untouched(flags, name, photos, output):
    before = tree(output)
    assert f"built with {name}" in run("build", photos, "-o", output, *SMALL_FLAGS, *flags, status=2).stderr
    assert tree(output) == before


def test_spelling_out_a_default_is_no_change(photos, output):
    assert patchweave.build(photos, output, **SETTINGS, fps=1, patch=16, context="8k", workers=1).processed == 0


def test_a_folder_with_anything_else_is_refused_untouched(photos, tmp_path):
    before = tree(flat(tmp_path / "mine/keep.png", "red").parent)
    assert "keep.png" in run("build", photos, "-o", tmp_path / "mine", status=2).stderr
    assert tree(tmp_path / "mine") == before and os.listdir(tmp_path / "mine") == ["keep.png"]


@pytest.mark.parametrize("damaged", ["media/000001.arrow", "samples/000001.arrow", "budget/000001.parquet"])
def test_verify_names_a_damaged_shard_and_build_redoes_only_it(damaged, photos, output):
    before = list(pixels_by_id(patchweave.open(output)).items())
    others = {path: stamp for path, stamp in shard_files(output).items() if path.stem != "000001"}
    data = bytearray((output / damaged).read_bytes())
    data[len(data) // 2] ^= 1
    (output / damaged).write_bytes(data)
    assert damaged in run("verify", output, status=1).stdout
    assert patchweave.build(photos, output, **SETTINGS).repaired_shards == 1
    assert list(pixels_by_id(patchweave.open(output)).items()) == before and not (output / damaged).exists()
    assert others.items() <= shard_files(output).items() and patchweave.verify(output).problems == []


@pytest.mark.parametrize(
    ("column", "words"), [("attachment", "disagree"), ("input_ids", "disagree"), ("tokens", "not finite")]
)
def test_verify_looks_past_the_hashes(column, words, photos, tmp_path):
    import xxhash

    sample = built(photos, tmp_path / "out", size=32)[0]
    table, right = ("media", sample.media[0].tokens) if column == "tokens" else ("samples", getattr(sample, column))
    path = tmp_path / f"out/{table}/000000.arrow"
    data = path.read_bytes().replace(
        right.tobytes(), np.full_like(right, np.inf if column == "tokens" else 1).tobytes(), 1
    )
    path.write_bytes(data)
    manifest = json.loads((tmp_path / "out/dataset.json").read_text())
    manifest["shards"][0]["files"][table]["xxh3_128"] = xxhash.xxh3_128_hexdigest(data)
    (tmp_path / "out/dataset.json").write_text(json.dumps(manifest))
    assert words in patchweave.verify(tmp_path / "out").problems[0]


def test_open_refuses_a_newer_format_and_an_unfinished_dataset(output):
    manifest = json.loads((output / "dataset.json").read_text())
    (output / "dataset.json").write_text(json.dumps(manifest | {"format_version": 3}))
    with pytest.raises(patchweave.DatasetError, match="upgrade"):
        patchweave.open(output)
    (output / "dataset.json").unlink()
    with pytest.raises(patchweave.DatasetError, match="unfinished"):
        patchweave.open(output)


@pytest.mark.slow
def test_watch_waits_for_files_that_are_being_written(photos, tmp_path):
    output, data = tmp_path / "out", noise(tmp_path / "slow.png", (200, 200)).read_bytes()
    with started("build", photos, "-o", output, *SMALL_FLAGS, "--watch", "--settle-seconds", 2, "--json") as process:
        wait_for(lambda: (output / "dataset.json").exists() and len(patchweave.open(output)) == 8)
        assert "another build" in run("build", photos, "-o", output, *SMALL_FLAGS, status=1).stderr
        with open(photos / "slow.png", "wb", buffering=0) as file:
            for start in range(0, len(data), len(data) // 150):
                file.write(data[start : start + len(data) // 150])
                time.sleep(0.02)
        wait_for(lambda: len(patchweave.open(output)) == 9)
        process.send_signal(signal.SIGINT)
        summaries = list(map(json.loads, process.communicate()[0].splitlines()))
    assert not any("rejected" in summary["totals"]["statuses"] for summary in summaries)
