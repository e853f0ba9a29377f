"""Datasets that release 0.1.2 wrote, with that release's own code taken from the history, open and grow."""

import base64
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

import patchweave
from support import ROOT, flat, need, noise, noise_image, started, video, write_lines

RELEASE = "2d62bb4"
STORES = {
    "tokens": {"size": 32},
    "patches": {"store": "patches", "size": 32},
    "encoded": {"store": "encoded", "size": 32},
    "features": {"store": "features", "weights": "facebook/dinov2-small", "size": 28, "workers": 1},
    "qwen": {"store": "patches", "model": "qwen2-vl", "size": 56, "tokenizer": "openai-community/gpt2"},
}
READ_BACK = """
import numpy, patchweave
numpy.savez({path!r}, **{{
    f"{{sample.id}}|{{n}}": item.tokens for sample in patchweave.open({out!r}) for n, item in enumerate(sample.media)
}})"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "pipeline"], cwd=ROOT, capture_output=True)
    need(archive.returncode == 0, f"the history of this repository, back to {RELEASE},")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    environment = os.environ | {"PYTHONPATH": str(folder / "pipeline")}

    def run(program):
        check = "import patchweave; assert patchweave.__version__ == '0.1.2'\n"
        subprocess.run([sys.executable, "-c", check + program], env=environment, cwd=folder, check=True, timeout=300)

    return run


def make_sources(folder):
    for index in range(4):
        noise(folder / f"photos/{index}.jpg", (80, 60), index).with_suffix(".txt").write_text(f"photo {index}")
    video(folder / "photos/clip.mp4", 25), (folder / "photos/empty.jpg").touch()
    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "Noise."}]
    rows = [{"image": "photos/0.jpg", "caption": word} for word in ("one", "two", "three")]
    rows += [{"id": "chat", "image": "photos/1.jpg", "conversations": turns}, {"id": "words", "parts": [{"text": "a"}]}]
    with tarfile.open(folder / "0.tar", "w") as archive:
        data = (folder / "photos/2.jpg").read_bytes()
        member = tarfile.TarInfo("000.jpg")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return [str(path) for path in (folder / "photos", write_lines(folder / "a.jsonl", rows), folder / "0.tar")]


def build_with_release(release, sources, out, settings):
    path = str(out.with_suffix(".npz"))
    program = f"patchweave.build({sources!r}, {str(out)!r}, shard_samples=3, **{settings!r})"
    release(program + READ_BACK.format(path=path, out=str(out)))
    return dict(np.load(path))


def assert_holds(out, arrays, more=()):
    assert patchweave.verify(out).problems == []
    found = {f"{sample.id}|{n}": item.tokens for sample in patchweave.open(out) for n, item in enumerate(sample.media)}
    assert list(found) == [*arrays, *more] and all(np.array_equal(found[name], arrays[name]) for name in arrays)


@pytest.mark.parametrize("store", STORES)
def test_a_released_dataset_opens_and_grows(store, release, tmp_path):
    sources, out, settings = make_sources(tmp_path / "in"), tmp_path / "out", STORES[store]
    arrays = build_with_release(release, sources, out, settings)
    assert_holds(out, arrays)
    assert patchweave.build(sources, tmp_path / "new", reuse=out, **settings).decoded_items == 0

    flat(tmp_path / "in/photos/added.png", "red"), (tmp_path / "in/photos/3.jpg").unlink()
    summary = patchweave.build(sources, out, **settings)
    assert (summary.samples, summary.inputs, summary.decoded_items) == (12, 13, 1)
    assert (summary.rewritten, summary.vanished, summary.outdated) == (10, 1, 1)
    assert_holds(out, arrays, ["added.png|0"])
    assert patchweave.build(sources, out, **settings).processed == 0


def test_media_inside_records_is_not_decoded_again(release, tmp_path):
    def picture(colour):  # of one size whatever its colour, so that only its place in a record tells it apart
        return flat(tmp_path / "a.bmp", colour).read_bytes()

    def uri(colour):
        return {"image": f"data:image/bmp;base64,{base64.b64encode(picture(colour)).decode()}"}

    colours = (["red"], ["blue"], ["green", "yellow", "green"], ["red"])
    records = [{"id": f"row{n}", "parts": [*map(uri, own), {"text": "a"}]} for n, own in enumerate(colours)]
    records.append(uri("white") | {"caption": "without an id"})
    pq.write_table(pa.table({"image": [picture("pink"), picture("grey")], "text": ["a", "b"]}), tmp_path / "a.parquet")
    sources = [str(write_lines(tmp_path / "a.jsonl", records)), str(tmp_path / "a.parquet")]
    out, settings = tmp_path / "out", STORES["patches"]
    arrays = build_with_release(release, sources, out, settings)
    assert patchweave.build(sources, tmp_path / "new", reuse=out, **settings).decoded_items == 0

    write_lines(tmp_path / "a.jsonl", [*records, {"id": "added", "parts": [uri("black")]}])
    summary = patchweave.build(sources, out, **settings)
    assert (summary.samples, summary.decoded_items, summary.vanished) == (8, 1, 0)
    assert_holds(out, arrays, ["added|0"])


def test_reuse_leaves_behind_the_metadata_that_the_release_stored(release, tmp_path):
    sources, settings = make_sources(tmp_path / "in"), STORES["encoded"]
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "the owner's name"
    noise_image((80, 60)).save(tmp_path / "in/photos/signed.jpg", exif=exif)
    arrays = build_with_release(release, sources, tmp_path / "old", settings)
    assert patchweave.build(sources, tmp_path / "new", reuse=tmp_path / "old", **settings).decoded_items == 1
    assert_holds(tmp_path / "new", arrays)
    for name, has_name in (("old", True), ("new", False)):
        assert any(b"the owner's name" in path.read_bytes() for path in tmp_path.glob(f"{name}/media/*")) == has_name


def test_moved_sources_and_a_removed_row_are_told_apart(release, tmp_path):
    out, settings = tmp_path / "out", STORES["patches"]
    arrays = build_with_release(release, make_sources(tmp_path / "in"), out, settings)
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    write_lines(moved / "a.jsonl", (moved / "a.jsonl").read_text().splitlines()[1:])
    summary = patchweave.build([moved / "photos", moved / "a.jsonl", moved / "0.tar"], out, **settings)
    assert (summary.samples, summary.decoded_items, summary.vanished) == (11, 0, 1)
    assert_holds(out, arrays)
    dataset = patchweave.open(out)
    texts = [dataset.tokenizer.decode(dataset[f"photos/0.jpg{end}"].input_ids.tolist()) for end in ("", "#2", "#3")]
    assert texts == ["one", "two", "three"]


def test_a_stopped_build_of_the_release_resumes(release, tmp_path):
    sources, out, settings = make_sources(tmp_path / "in"), tmp_path / "out", STORES["patches"]
    arrays = build_with_release(release, sources, out, settings)
    (out / "dataset.json").unlink(), (out / "state/unfinished").write_text("0")
    max(out.glob("state/receipts/*")).unlink()
    assert patchweave.build(sources, out, **settings).samples == 11
    assert_holds(out, arrays)


def test_a_kill_during_the_migration_loses_nothing(release, tmp_path):
    sources, settings = make_sources(tmp_path / "in"), STORES["patches"]
    arrays = build_with_release(release, sources, tmp_path / "old", settings)
    (tmp_path / "in/photos/3.jpg").unlink()
    # Each time after one more change to the output's files, until the build is over before that.
    for changes in range(1, 100, 3):
        out = shutil.copytree(tmp_path / "old", tmp_path / f"out{changes}")
        with started("build", *sources, "-o", out, "--store", "patches", "--size", 32, "--shard-samples", 3) as process:
            seen, last = 0, None
            while process.poll() is None and seen <= changes:
                now = {(p, os.stat(p).st_ino) for p in out.glob("*.json")} | set(out.glob("state/re*/*"))
                seen, last = seen + len(now ^ last) if last else 0, now
                time.sleep(0.0005)
        assert {name.split("|")[0] for name in arrays} <= {sample.id for sample in patchweave.open(out)}
        assert patchweave.build(sources, out, **settings, shard_samples=3).decoded_items == 0
        assert_holds(out, arrays)
        if seen <= changes:
            break
    assert changes > 4 and json.loads((out / "dataset.json").read_text())["is_finished"]
