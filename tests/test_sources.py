import base64
import gzip
import io
import itertools
import json
import os
import tarfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

import patchweave
from support import SMALL, built, by_id, flat, run, text_of, video, write_lines

CAPTIONS = {"red": 'A "red" one, café; 日本語', "blue": "007"}
COLOURS = {(255, 0, 0): "red", (0, 0, 255): "blue"}


def contents(dataset):
    """Each sample's text, with its pictures named by colour."""
    found = []
    for sample in dataset:
        text = text_of(sample).replace("<|endoftext|>", "").replace("<EOC>", "")
        for item in sample.media:
            text = text.replace("<image><patch>", f"[{COLOURS[tuple(item.pixels()[0, 0, 0])]}]", 1)
        found.append(text)
    return found


@pytest.fixture
def folder(tmp_path):
    for colour in CAPTIONS:
        flat(tmp_path / f"in/pictures/{colour}.png", colour)
    return tmp_path / "in"


def rows(path="image", text="caption", prefix="pictures/"):
    return [{path: f"{prefix}{colour}.png", text: caption} for colour, caption in CAPTIONS.items()]


def write(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def as_csv(separator, header=("image", "caption"), prefix="pictures/"):
    lines = [header, *((f"{prefix}{c}.png", '"' + text.replace('"', '""') + '"') for c, text in CAPTIONS.items())]
    return "".join(separator.join(line) + "\n" for line in lines)


def write_tar(path, samples):
    path.parent.mkdir(exist_ok=True)
    with webdataset.TarWriter(str(path)) as writer:
        for sample in samples:
            writer.write(sample)
    return path


def pairs(folder):
    return [
        {
            "__key__": f"{key:09}",
            "png": (folder / f"pictures/{colour}.png").read_bytes(),
            "txt": caption,
            "json": {"url": f"https://example.org/{colour}"},
        }
        for key, (colour, caption) in enumerate(CAPTIONS.items())
    ]


def sidecars(folder):
    (
        write(folder / "pictures/red.TXT", CAPTIONS["red"] + "\r\n", "utf-8-sig"),
        write(folder / "pictures/blue.png.txt", "007"),
    )
    return folder


def real_datasets(folder):
    images = [{"bytes": sample["png"], "path": None} for sample in pairs(folder)]
    table = datasets.Dataset.from_dict({"image": images, "text": list(CAPTIONS.values())})
    table.cast_column("image", datasets.Image()).to_parquet(folder / "a.parquet", batch_size=1)
    return folder / "a.parquet"


def parquet(path, records):
    pq.write_table(pa.Table.from_pylist(records), path)
    return path


def coco(folder, copies=1):
    images = [{"id": n, "file_name": f"pictures/{colour}.png"} for n, colour in enumerate(CAPTIONS)]
    notes = [
        {"id": 10 * k + n, "image_id": n, "caption": f" {text}\n"}
        for k in range(copies)
        for n, text in enumerate(CAPTIONS.values())
    ]
    return write(folder / "coco.json", json.dumps({"info": {}, "annotations": notes[::-1], "images": images}))


def gzipped(path):
    path.with_name(path.name + ".gz").write_bytes(gzip.compress(path.read_bytes()))
    return path.with_name(path.name + ".gz")


FORMATS = {
    "folder": sidecars,
    "glob": lambda f: sidecars(f) / "**/*.PNG",
    "native": lambda f: write_lines(
        f / "a.jsonl", [{"parts": [{"image": r["image"]}, {"text": r["caption"]}]} for r in rows()]
    ),
    "metadata.jsonl": lambda f: write_lines(f / "metadata.jsonl", rows("file_name", "text")).parent,
    "metadata.csv": lambda f: write(f / "pictures/metadata.csv", as_csv(",", ("file_name", "text"), "")).parents[1],
    "metadata.parquet": lambda f: parquet(f / "metadata.parquet", rows("file_name")).parent,
    "tsv": lambda f: write(f / "a.tsv", as_csv("\t", ("filepath", "title"))),
    "spreadsheet": lambda f: write(
        f / "A.CSV",
        ("My photos;\n;\n" + as_csv(";", ("Image Path", " CAPTION"), "pictures\\") + ";\n\n").replace("\n", "\r\n"),
        "utf-8-sig",
    ),
    "jsonl.gz": lambda f: gzipped(write_lines(f / "a.jsonl", ["", *rows("Path", "Text")])),
    "json array": lambda f: write(f / "a.json", json.dumps(rows(), indent=1), "utf-8-sig"),
    "parquet bytes": lambda f: parquet(f / "a.parquet", [{"png": s["png"], "caption": s["txt"]} for s in pairs(f)]),
    "datasets": real_datasets,
    "coco": coco,
    "webdataset": lambda f: (
        [write_tar(f / f"t/{n:02}.tar", [s]) for n, s in enumerate(pairs(f))] and f / "t/{00..01}.tar"
    ),
    "tar.gz": lambda f: write_tar(f / "a.tar.gz", pairs(f)),
    "img2dataset": lambda f: (
        parquet(write_tar(f / "t/00000.tar", pairs(f)).with_suffix(".parquet"), rows("url")).parent
    ),
}


def test_the_same_pairs_in_every_format(tmp_path):
    for number, colour in itertools.product(range(len(FORMATS)), CAPTIONS):
        flat(tmp_path / f"{number}/pictures/{colour}.png", colour)
    sources = [write_source(tmp_path / str(number)) for number, write_source in enumerate(FORMATS.values())]
    dataset = built(sources, tmp_path / "out", **SMALL)
    found = contents(dataset)
    by_format = {name: sorted(found[2 * number : 2 * number + 2]) for number, name in enumerate(FORMATS)}
    assert by_format == dict.fromkeys(FORMATS, sorted(f"[{colour}]{caption}" for colour, caption in CAPTIONS.items()))
    assert len(found) == 2 * len(FORMATS) and by_id(patchweave.count(sources, size=32)) == by_id(dataset.budget())


def test_captions_of_one_image_store_it_once(folder, tmp_path):
    dataset = built(coco(folder, 5), tmp_path / "out", **SMALL, shard_samples=3)
    assert len(dataset) == 10 and sum(shard.items for shard in dataset.manifest.shards) == 2


def test_webvid_and_video2dataset(tmp_path):
    clip = video(tmp_path / "videos/000101_000150/0044.mp4", 20)
    table = 'videoid,contentUrl,page_dir,name\n0044,https://example.org/v,000101_000150,"Rain, close up"\n'
    failed = {"__key__": "2", "txt": "gulls", "json": {"status": "failed_to_download", "error_message": "timed out"}}
    tar = write_tar(
        tmp_path / "a.tar",
        [{"__key__": "1_0", "mp4": clip.read_bytes(), "txt": "Rain, close up", "json": {"clips": [[12, 14]]}}, failed],
    )
    dataset = built([write(tmp_path / "a.csv", table), tar], tmp_path / "out", **SMALL)
    assert [sample.id for sample in dataset] == ["0044", "1_0"] and text_of(dataset[0]) == text_of(dataset[1])
    assert (dataset[0].media[0].tokens == dataset[1].media[0].tokens).all()
    assert "timed out" in by_id(dataset.budget())["2"]["reason"]


def mmc4(**extra):
    matches = (("blue", 2), ("gone", 1), ("red", 0))
    images = [
        {"image_name": f"{c}.png", "raw_url": f"https://example.org/{c}", "matched_text_index": i} | extra.get(c, {})
        for c, i in matches
    ]
    return {"url": "https://example.org/page", "text_list": ["Mix.", "Rest.", "Bake."], "image_info": images}


@pytest.mark.parametrize("form", ["by name", "by url", "base64"])
def test_mmc4_loses_an_image_with_its_tag(form, folder, tmp_path):
    source, media = write_lines(tmp_path / "docs/a.jsonl", [mmc4()]), folder
    if form == "by url":
        media = write_tar(tmp_path / "download/0.tar", pairs(folder)).parent
    if form == "base64":
        red, blue = (base64.b64encode(sample["png"]) for sample in pairs(folder))
        record = mmc4(red={"image_base64": red.decode()}, blue={"image_base64": str(blue)})
        source, media = write_tar(tmp_path / "a.tar", [{"__key__": "x", "json": record}]), None
    dataset = built(source, tmp_path / "out", **SMALL, media=media)
    assert contents(dataset) == ["[red]Mix. Rest.[blue]Bake."]
    assert "lost 1 image" in dataset.budget()["reason"][0].as_py()


def test_obelics_joins_by_url_and_splits_at_topic_breaks(folder, tmp_path):
    whole = flat(tmp_path / "whole.png", "green", (300, 300)).read_bytes()
    cut = {"__key__": "9", "png": whole[:-200], "json": {"url": "https://example.org/cut"}}
    media = write_tar(tmp_path / "download/0.tar", [*pairs(folder), cut]).parent
    images = [None, "https://example.org/cut", None, "https://example.org/red", None, "https://example.org/blue"]
    texts = ["One.", None, "Two.", None, "Three.\n\nEND_OF_DOCUMENT_TOKEN_TO_BE_REPLACED\n\nFour.", None]
    records = [{"images": images, "texts": texts}, {"images": images, "texts": texts[:2]}]
    dataset = built(parquet(tmp_path / "a.parquet", records), tmp_path / "out", **SMALL, media=media)
    assert contents(dataset) == ["One.\n\nTwo.[red]Three.", "Four.[blue]"]
    assert "a.parquet, row 2: images has 6 entries and texts has 2" in dataset.budget()["reason"][2].as_py()


def test_a_manifest_cannot_reach_outside_its_folders(folder, tmp_path):
    secret = flat(tmp_path / "in-private/secret.png", "red")
    os.symlink(secret.parent, folder / "linked")
    os.symlink(flat(tmp_path / "blobs/1.png", "blue"), folder / "cached.png")
    outside = [
        "../in-private/secret.png",
        str(secret),
        f"file://{secret}",
        "..\\in-private\\secret.png",
        "s3://b/k.png",
    ]
    paths = [*outside, "linked/../blobs/1.png", "cached.png", str(folder / "pictures/red.png")]
    manifest = write_lines(folder / "a.jsonl", [{"id": n, "parts": [{"image": path}]} for n, path in enumerate(paths)])
    budget = patchweave.count(manifest).to_pylist()
    assert [row["status"] for row in budget] == ["rejected"] * 6 + ["ok"] * 2
    assert all("--media" in row["reason"] for row in budget[:6])
    assert patchweave.count(manifest, media=secret.parent)["status"].to_pylist()[:4] == ["ok"] * 4


def test_faulty_rows_are_reported_with_file_and_line(folder):
    good = {"id": "a", "parts": [{"image": "pictures/red.png"}]}
    faults = {
        "duplicate id, first used at a.jsonl:1": good,
        "malformed JSON": '{"id": ',
        "no such file": {"parts": [{"image": "absent.png"}]},
        "exactly one of": {"parts": [{"txt": "x"}]},
        "not UTF-8": '{"parts": [{"text": "\\ud800"}]}',
        "must be an object": "[1]",
        "neither text nor media": {"parts": []},
        "--text-column": {"image": "pictures/red.png", "beschreibung": "ein Bild"},
    }
    manifest = write_lines(folder / "a.jsonl", [good, *faults.values()])
    first, *rest = patchweave.count(manifest, duplicate_ids="reject").to_pylist()
    assert first["status"] == "ok"
    for line, (cause, row) in enumerate(zip(faults, rest, strict=True), 2):
        assert row["status"] == "rejected" and row["reason"].startswith(f"a.jsonl:{line}:") and cause in row["reason"]
    assert patchweave.count(manifest)["id"].to_pylist()[:2] == ["a", "a#2"]


def test_a_stray_quote_or_comma_costs_one_row(folder):
    table = 'image,caption\npictures/red.png,"open\npictures/red.png,one, two\npictures/blue.png,"two\nlines"\n'
    budget = patchweave.count(write(folder / "a.csv", table)).to_pylist()
    assert ["a.csv:2: unbalanced" in budget[0]["reason"], "a.csv:3: 3 cells" in budget[1]["reason"]] == [True, True]
    assert [row["status"] for row in budget] == ["rejected", "rejected", "ok"]


def test_other_encodings_are_named_and_never_guessed(folder, tmp_path):
    table = "image,caption\npictures/red.png,café\n"
    assert "--encoding" in patchweave.count(write(folder / "a.csv", table, "cp1252"))["reason"][0].as_py()
    assert "--encoding" in run("count", write(folder / "b.csv", table, "utf-16"), status=2).stderr
    for name, encoding in (("a", "cp1252"), ("b", "utf-16")):
        assert contents(built(folder / f"{name}.csv", tmp_path / name, **SMALL, encoding=encoding)) == ["[red]café"]


def test_named_columns(folder, tmp_path):
    source = write(folder / "a.csv", "Nummer,Bild,Inhalt\n007,pictures/red.png,rot\n")
    assert "--media-column" in run("count", source, status=2).stderr
    dataset = built(source, tmp_path / "out", **SMALL, media_column="bild", text_column="INHALT", id_column="Nummer")
    assert (dataset[0].id, contents(dataset)) == ("007", ["[red]rot"])


def test_a_cut_tar_keeps_its_start_and_says_so(folder):
    tar = write_tar(
        folder / "a.tar",
        [sample | {"__key__": f"{n}-{sample['__key__']}"} for n in range(3) for sample in pairs(folder)],
    )
    with tarfile.open(fileobj=io.BytesIO(tar.read_bytes())) as archive:
        tar.write_bytes(tar.read_bytes()[: archive.getmembers()[10].offset])
    budget = patchweave.count(tar).to_pylist()
    assert [row["status"] for row in budget] == ["ok"] * 3 + ["rejected"] and "truncated" in budget[-1]["reason"]


def test_what_a_folder_skips(folder):
    for name in ("__MACOSX/red.png", ".cache/red.png", "pictures/._red.png"):
        flat(folder / name, "red")
    write(folder / "notes.pdf", "x"), write(folder / "orphan.txt", "x")
    (
        os.symlink(folder, folder / "pictures/loop"),
        os.symlink("nowhere", folder / "broken.jpg"),
        os.mkfifo(folder / "pipe.jpg"),
    )
    for _ in range(2):  # the output, inside its own source, is not an input the second time
        summary = patchweave.build(folder, folder / "out", **SMALL)
        assert (summary.totals.statuses, summary.other_files) == ({"ok": 2, "rejected": 2}, {".pdf": 1, ".txt": 1})


def test_a_file_named_alone_gets_the_caption_that_its_folder_would_give_it(tmp_path):
    for stem, colour in (("A", "red"), ("a", "blue")):
        flat(tmp_path / f"in/{stem}.png", colour), write(tmp_path / f"in/{stem}.txt", colour)
    for number, source in enumerate((tmp_path / "in", sorted(tmp_path.glob("in/*.png")))):
        assert contents(built(source, tmp_path / str(number), **SMALL)) == ["[red]red", "[blue]blue"]
