"""Everyday changes to the sources lose no sample, double none, and decode nothing twice."""

import gzip
import io
import json
import os
import random
import shutil
import signal
import tarfile
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchweave
from support import CHAT, SMALL, SMALL_FLAGS, flat, noise, run, started, tree, video, wait_for, write_lines

SETTINGS = SMALL | {"shard_samples": 3, "workers": 1}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def photos(tmp_path):
    for index in range(6):
        flat(tmp_path / f"in/{index}.png", (index, 0, 0)).with_suffix(".txt").write_text(f"caption {index}")
    return tmp_path / "in"


def build(sources, out, **settings):
    summary = patchweave.build(sources, out, **SETTINGS | settings)
    assert patchweave.verify(out).problems == []
    return summary


def held(out):
    """By id and in order, each sample's text and the red of its pictures."""
    dataset = patchweave.open(out)
    return {
        sample.id: (
            dataset.tokenizer.decode(sample.input_ids[sample.token_types == 1].tolist()),
            *(int(item.pixels()[0, 0, 0, 0]) for item in sample.media),
        )
        for sample in dataset
    }


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def tar_of(path, reds):
    with tarfile.open(path, "w") as archive:
        for key, red in enumerate(reds):
            data = flat(path.with_suffix(".png"), (red, 0, 0)).read_bytes()
            member = tarfile.TarInfo(f"{key:03}.png")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize("name", ["a.tar", "b.tar"])
def test_a_new_tar_with_the_same_keys_is_added(name, tmp_path, out):
    build(tar_of(tmp_path / "a.tar", [1, 2]), out)
    (tmp_path / "a.tar").unlink()
    assert build(tar_of(tmp_path / name, [3, 4]), out).vanished == 2
    assert held(out) == {"000": ("", 1), "001": ("", 2), "000#2": ("", 3), "001#2": ("", 4)}


def test_ids_stay_when_one_of_two_namesakes_goes(tmp_path, out):
    folders = [flat(tmp_path / f"{red}/0.png", (red, 0, 0)).parent for red in (1, 2)]
    build(folders, out)
    (folders[0] / "0.png").unlink()
    assert build(folders, out).processed == 0 and held(out) == {"0.png": ("", 1), "0.png#2": ("", 2)}


def test_a_row_without_an_id_affects_only_itself(photos, out):
    rows = [{"image": "0.png", "caption": word} for word in ("one", "two", "three")]
    build(write_lines(photos / "a.jsonl", rows), out)
    before = held(out)
    assert build(write_lines(photos / "a.jsonl", rows[1:]), out).processed == 0 and held(out) == before
    summary = build(write_lines(photos / "a.jsonl", [{"image": "0.png", "caption": "new"}, *rows]), out)
    assert (summary.processed, summary.decoded_items) == (1, 0) and held(out) == before | {"0.png#4": ("new", 0)}


def test_a_folder_and_its_subfolder_give_each_file_once(photos, out):
    flat(photos / "sub/9.png", "red")
    assert build([photos, photos / "sub", photos / "0.png"], out).samples == 7
    assert build([photos / "sub", photos], out).processed == 0


def test_a_renamed_folder_with_a_touched_file_is_the_same_source(photos, out, tmp_path):
    build(photos, out)
    before, moved = tree(out, state=False), photos.rename(tmp_path / "moved")
    os.utime(moved / "1.png", (5, 5))
    summary = build(moved, out)
    assert (summary.processed, summary.vanished) == (0, 0) and tree(out, state=False) == before
    (moved / "1.txt").write_text("edited")
    assert build(moved, out).decoded_items == 0 and list(held(out).values())[:2] == [("caption 0", 0), ("edited", 1)]


def test_a_sample_stays_when_its_caption_or_picture_goes_or_breaks(photos, out):
    page = {"url": "page", "text_list": ["a", "b"]}
    page["image_info"] = [{"image_name": f"{n + 4}.png", "matched_text_index": n} for n in range(2)]
    sources = [photos, write_lines(photos / "pages.jsonl", [page])]
    build(sources, out)
    before = held(out)
    (photos / "0.txt").unlink(), (photos / "1.png").write_bytes(b"not a picture"), (photos / "4.png").unlink()
    assert build(sources, out).vanished == 4 and held(out) == before
    assert build(sources, out).processed == 0
    assert build(sources, out, prune=True).vanished == 0
    assert held(out) == {n: v for n, v in before.items() if n not in ("1.png", "4.png")} | {
        "0.png": ("", 0),
        "page": ("ab", 5),
    }


def test_an_edit_that_drops_a_record_removes_it(photos, out):
    turns = [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": "Red."}]
    rows = [{"images": [f"{n}.png"], "messages": turns, "label": True} for n in range(2)]
    build(write_lines(photos / "a.jsonl", rows), out)
    summary = build(write_lines(photos / "a.jsonl", [rows[0] | {"label": False}, rows[1]]), out)
    assert summary.totals.statuses == {"ok": 1, "dropped": 1} and list(held(out)) == ["1.png"]


def test_prune_is_refused_for_most_of_a_source(photos, out):
    build(photos, out)
    before = tree(out)
    shutil.rmtree(photos), photos.mkdir()
    assert "--force-prune" in run("build", photos, "-o", out, *SMALL_FLAGS, "--prune", status=2).stderr
    assert tree(out) == before
    flat(photos / "new.png", "red")
    assert build(photos, out, force_prune=True).removed == 6 and list(held(out)) == ["new.png"]


def without_privileges(*arguments, **more):
    """Run the command as one whom permissions bind, also where the tests run as root."""
    drop = ("setpriv", "--bounding-set=-dac_override,-dac_read_search") if os.geteuid() == 0 else ()
    return run(*arguments, prefix=drop, **more)


def test_what_cannot_be_read_is_not_pruned_and_is_tried_again(photos, out):
    flat(photos / "sub/9.png", (9, 0, 0)), (photos / "0.png").chmod(0)
    arguments = ("build", photos, "-o", out, *SMALL_FLAGS, "--json")
    assert json.loads(without_privileges(*arguments).stdout)["totals"]["statuses"] == {"ok": 6, "rejected": 1}
    assert json.loads(without_privileges(*arguments).stdout)["processed"] == 0
    (photos / "0.png").chmod(0o644), (photos / "sub").chmod(0)
    assert "cannot be read" in without_privileges(*arguments, "--prune", status=2).stderr
    (photos / "sub").chmod(0o755)
    assert json.loads(without_privileges(*arguments).stdout)["totals"]["statuses"] == {"ok": 7}


def test_given_ids_that_repeat_are_numbered(photos, out, tmp_path):
    manifest = write_lines(photos / "a.jsonl", [{"id": 7, "image": "0.png", "caption": word} for word in "abc"])
    build(manifest, out)
    assert held(out) == {"7": ("a", 0), "7#2": ("b", 0), "7#3": ("c", 0)}
    assert build(manifest, tmp_path / "strict", duplicate_ids="reject").totals.statuses == {"ok": 1, "rejected": 2}


def test_rotten_bytes_are_named_and_never_copied(photos, out):
    build(photos, out)
    expected = held(out) | {"0.png": ("caption 0", 99)}
    flip(out / "media/000000.arrow"), flat(photos / "0.png", (99, 0, 0))
    with pytest.raises(patchweave.DatasetError, match=r"media/000000\.arrow is damaged"):
        build(photos, out)
    assert build(photos, out).repaired_shards == 1 and held(out) == expected


def test_a_damaged_shard_whose_sources_are_gone_keeps_its_intact_files(photos, out):
    build(photos, out)
    before, budget = held(out), (out / "budget/000000.parquet").read_bytes()
    flip(out / "budget/000000.parquet"), (photos / "0.png").unlink(), flat(photos / "new.png", (9, 0, 0))
    assert patchweave.verify(out).damaged_shards == [0]
    assert "budget/000000.parquet" in patchweave.build(photos, out, **SETTINGS).damaged[0]
    assert held(out) == before | {"new.png": ("", 9)}
    (out / "budget/000000.parquet").write_bytes(budget)
    summary = build(photos, out)
    assert (summary.processed, summary.damaged) == (0, [])


def test_lost_receipts_are_refused_and_a_lost_manifest_is_restored(photos, out, tmp_path):
    build(photos, out)
    before = tree(out, state=False)
    (out / "dataset.json").write_text("{")
    assert build(photos, out).processed == 0 and tree(out, state=False) == before
    for lose in (lambda: (out / "state/receipts/000001.json").unlink(), lambda: shutil.rmtree(out / "state")):
        lose()
        with pytest.raises(patchweave.DatasetError, match="--reuse"):
            build(photos, out)
        assert tree(out, state=False) == before
    assert build(photos, tmp_path / "new", reuse=out).decoded_items == 0 and held(tmp_path / "new") == held(out)


def test_verify_fails_on_an_edited_tokenizer_and_build_mends_it(photos, out):
    build(photos, out)
    (out / "tokenizer.json").write_text((out / "tokenizer.json").read_text().replace("<EOC>", "<eoc>"))
    assert "tokenizer.json" in patchweave.verify(out).problems[0]
    assert build(photos, out).processed == 0


@pytest.mark.parametrize(("line", "name"), [("latents: 8", "latents"), ("mrope: true", "mrope")])
def test_a_profile_that_has_changed_is_refused(line, name, photos, out, tmp_path):
    (profile := tmp_path / "own.yaml").write_text("base: vit-b16\n")
    build(photos, out, model=profile)
    profile.write_text(f"base: vit-b16\n{line}\n")
    with pytest.raises(patchweave.UsageError, match=f"built with {name}"):
        build(photos, out, model=profile)


@pytest.mark.slow
def test_features_are_borrowed_and_another_layer_is_refused(photos, out):
    settings = {"store": "features", "weights": "facebook/dinov2-small", "size": 28, "ray": "off"}
    build(photos, out, **settings)
    old = patchweave.open(out)["0.png"].media[0].tokens.copy()
    flat(photos / "new.png", "blue")
    manifest = write_lines(photos / "a.jsonl", [{"id": "both", "parts": [{"image": "0.png"}, {"image": "new.png"}]}])
    assert build(manifest, out, **settings).decoded_items == 1
    first, second = (item.tokens for item in patchweave.open(out)["both"].media)
    assert (first == old).all() and not (second == old).all()
    with pytest.raises(patchweave.UsageError, match="built with feature_layer"):
        build(photos, out, **settings, feature_layer=-2)


def test_nothing_of_a_pruned_sample_is_left_after_a_day(photos, out):
    (photos / "zq9top.txt").write_text("private words")
    pixels = patchweave.open(build([photos, noise(photos / "zq9top.png", (40, 30))], out).output)["zq9top.png"]
    traces = (b"zq9top", pixels.media[0].tokens.tobytes())
    (photos / "zq9top.png").unlink()
    assert (
        build(photos, out, prune=True).retired_bytes == sum(p.stat().st_size for p in out.glob("state/retired/*")) > 0
    )
    for path in out.glob("state/retired/*"):
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    assert build(photos, out).retired_bytes == 0
    assert not any(trace in path.read_bytes() for path in out.rglob("*") if path.is_file() for trace in traces)


def test_shuffled_questions_share_their_video_and_keep_their_order(tmp_path, out):
    names = [video(tmp_path / f"{n}.mp4", 10 + n).name for n in range(4)]
    rows = [{"id": f"{name}-{n}", "video": name, "caption": f"question {n}"} for name in names for n in range(7)]
    random.Random(0).shuffle(rows)
    assert build(write_lines(tmp_path / "a.jsonl", rows), out).decoded_items == 4
    dataset, media = patchweave.open(out), tree(out / "media")
    assert [sample.id for sample in dataset] == [row["id"] for row in rows] and len(dataset.manifest.shards) > 1
    assert [b["sample_ids"][0][0] for b in patchweave.Loader(dataset, 1, shuffle=False)] == [row["id"] for row in rows]

    rows = [row | {"caption": "fixed"} if index % 3 else row for index, row in enumerate(rows)]
    rows.insert(0, {"id": "copied", "video": shutil.copy(tmp_path / "0.mp4", tmp_path / "copy.mp4").name})
    summary = build(write_lines(tmp_path / "a.jsonl", rows), out)
    assert (summary.changed, summary.decoded_items) == (18, 0) and tree(out / "media") == media
    assert [(name, text) for name, (text, _) in held(out).items()] == [
        (r["id"], r.get("caption", "")) for r in (*rows[1:], rows[0])
    ]
    assert (
        build(write_lines(tmp_path / "a.jsonl", [*rows, rows[0] | {"id": "late", "start": 0.5}]), out).decoded_items
        == 1
    )


def test_reuse_links_the_old_media_and_either_dataset_can_go(photos, out, tmp_path):
    build(photos, old := tmp_path / "old")
    before, settings = tree(old), {"tokenizer": CHAT, "layout": "cross", "context": 64}
    assert build(photos, out, reuse=old, **settings).decoded_items == 0 and tree(old) == before
    assert all(path.stat().st_nlink == 2 for path in out.glob("media/*"))
    assert build(photos, tmp_path / "larger", reuse=old, size=48).decoded_items == 6
    with pytest.raises(patchweave.UsageError, match="store"):
        build(photos, tmp_path / "other", reuse=old, store="encoded")
    shutil.rmtree(old)
    build(photos, tmp_path / "fresh", **settings)
    assert held(out) == held(tmp_path / "fresh") and build(photos, out, **settings).processed == 0


@pytest.mark.slow
def test_watch_waits_for_sources_that_are_not_ready(photos, out, tmp_path):
    parquet = pa.BufferOutputStream()
    pq.write_table(pa.table({"image": ["0.png"], "id": ["parquet"]}), parquet)
    whole = {"a.parquet": parquet.getvalue().to_pybytes(), "b.jsonl.gz": gzip.compress(b'{"image": "1.png"}\n' * 3)}
    sources = (photos / "*.parquet", photos / "*.jsonl.gz", away := tmp_path / "away")
    with open(log := tmp_path / "log", "w") as errors:
        flags = (*SMALL_FLAGS, "--watch", "--settle-seconds", 0)
        with started("build", *sources, "-o", out, *flags, stderr=errors) as process:
            wait_for(lambda: "away" in log.read_text())
            flat(away / "9.png", "red")
            for name, data in whole.items():
                wait_for(lambda name=name: f"*{name[1:]}" in log.read_text())
                (photos / name).write_bytes(data[:-10])
                wait_for(lambda name=name: name in log.read_text())
                (photos / name).write_bytes(data)
            wait_for(lambda: (out / "dataset.json").exists() and len(patchweave.open(out)) == 5)
            process.send_signal(signal.SIGINT)
    waits = [line for line in log.read_text().splitlines() if line.startswith("waiting")]
    assert len(waits) == len(set(waits)) == 5
