"""Containers and keys, overlapping sources, and the listings that workers read in place of the driver."""

import base64
import gzip
import io
import json
import os
import pickle
import tarfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from patchweave.config.settings import SourceSettings
from patchweave.errors import SourceError, UsageError
from patchweave.samples import blobs_of
from patchweave.sources import json_files
from patchweave.sources.blobs import content_hash
from patchweave.sources.listing import Listing, samples_of
from patchweave.sources.locate import blob_at
from patchweave.sources.tar_files import tar_members
from patchweave.storage import files
from reading import found_in, line_of, lines_in, read, tar_of
from services import upload
from support import flat, write_lines


def in_a_worker(found):
    return list(samples_of(pickle.loads(pickle.dumps(found))))


def test_each_sample_has_its_container_and_key(tmp_path):
    flat(tmp_path / "real/sub/a.png", "red"), os.symlink(tmp_path / "real", tmp_path / "link")
    table = write_lines(tmp_path / "real/a.jsonl", [{"id": 7, "image": "sub/a.png"}, {"image": "sub/a.png"}, "{"])
    tar = tar_of(tmp_path / "a.tar", {"d/0.png": "x", "d/1.txt": "alone"})
    sources = [tmp_path / "link", tmp_path / "link/a.jsonl", tmp_path / "*.tar"]
    assert [(s.source, s.container, s.container_kind, s.key) for s in read(*sources)] == [
        (str(sources[0]), str(tmp_path / "real/sub"), "folder", "a.png"),
        *((str(sources[1]), str(table), "table", key) for key in ("7", "", "")),
        *((str(sources[2]), str(tar), "tar", key) for key in ("d/0", "d/1")),
    ]


def test_what_overlapping_sources_both_reach_is_read_once(tmp_path):
    for name in ("a.png", "sub/b.png", "sub/c.png"):
        flat(tmp_path / "in" / name, "red")
    tar_of(tmp_path / "in/sub/d.tar", {"d.png": "x"}), os.symlink(tmp_path / "in/sub", tmp_path / "in/twin")
    sources = [tmp_path / "in" / name for name in ("sub/b.png", "**/c.*", "sub", "", "twin/d.tar")]
    for order in (sources, sources[::-1], sources[3:4]):
        assert sorted(sample.key for sample in read(*order)) == ["a.png", "b.png", "c.png", "d"]


def test_equal_metadata_files_in_a_hub_cache_each_describe_their_folder(tmp_path):
    shared = write_lines(tmp_path / "blobs/1", [{"file_name": "0.png"}])
    for split in ("test", "train"):
        os.symlink(shared, flat(tmp_path / f"in/{split}/0.png", "red").with_name("metadata.jsonl"))
    assert [sample.id for sample in read(tmp_path / "in", tmp_path / "in/*/*.jsonl")] == ["test/0.png", "train/0.png"]


def test_a_folder_that_cannot_be_listed_is_a_rejection(tmp_path, monkeypatch):
    flat(tmp_path / "in/locked/a.png", "red")
    scan = os.scandir

    def refusing(path):  # permissions do not hold for root
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", refusing)
    for source in ("in", "in/locked"):
        (sample,) = read(tmp_path / source)
        assert (sample.key, sample.container) == ("", str(tmp_path / "in/locked"))
        assert line_of(sample) == "unreadable: locked/: cannot list the folder: Permission denied"


def test_absent_and_half_written_sources_are_source_errors(tmp_path):
    records = [{"image": f"{number}.png"} for number in range(500)]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(write_lines(tmp_path / "lines", records).read_bytes()))
    for name in ("a.parquet", "a.json", "a.jsonl.gz"):
        os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 20)
    for name in ("a.parquet", "a.json", "a.jsonl.gz", "absent", "*.none"):
        with pytest.raises(SourceError):
            read(tmp_path / name)
    with pytest.raises(UsageError, match="choose from folder, webdataset"):
        read(tmp_path, format="excel")


def test_a_content_hash_is_the_same_wherever_the_file_lies(tmp_path):
    data = flat(tmp_path / "a.png", "red").read_bytes()
    uri = "data:image/png;base64," + base64.b64encode(data).decode()
    pq.write_table(pa.table({"image": [data]}), tmp_path / "a.parquet")
    document = {"texts": [None], "images": [uri]}
    sources = [tmp_path / "a.parquet", write_lines(tmp_path / "a.jsonl", [document]), tmp_path / "a.png"]
    sources += [tar_of(tmp_path / name, {"a.png": data, "b.json": document}) for name in ("a.tar", "a.tgz")]
    blobs = [blob for sample in read(*sources) for blob in blobs_of(sample)]
    assert list(map(content_hash, blobs)) == [xxhash.xxh3_64_intdigest(data)] * 7
    assert [blob.content_hash for blob in blobs[:2]] == [xxhash.xxh3_64_intdigest(data)] * 2


def test_a_large_folder_is_listed_in_chunks_and_a_small_one_here(tmp_path):
    for number in range(4200):
        (tmp_path / f"{number:04}.jpg").touch()
    (tmp_path / "4199.txt").write_text("last"), (tmp_path / "orphan.txt").touch()
    found = found_in(tmp_path, others=(others := Counter()), prompt="Q")
    assert list(map(type, found)) == [Listing] * 3
    samples = in_a_worker(found)
    assert {sample.container for sample in samples} == {str(tmp_path)}
    assert [sample.id for sample in samples] == [f"{number:04}.jpg" for number in range(4200)]
    assert line_of(samples[-1]) == "user: [4199.jpg]Q | assistant!: last" and others == {".txt": 1}
    assert not any(isinstance(entry, Listing) for entry in found_in(tmp_path / "00*"))


def test_ranges_of_json_lines_give_what_one_pass_gives(tmp_path):
    lines = [json.dumps({"id": n, "parts": [{"text": "é" * (n * 37 % 9000)}]}, ensure_ascii=False) for n in range(400)]
    lines[100:100] = ["", "{", json.dumps({"parts": [{"text": "x" * 2_500_000}]})]
    data = b"\xef\xbb\xbf" + "\r\n".join(lines).encode()
    (tmp_path / "a.jsonl").write_bytes(data), (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(data, 1))
    found = found_in(tmp_path / "a.jsonl", max_record_bytes=10**6)
    assert sum(isinstance(entry, Listing) for entry in found) >= 3
    whole = read(tmp_path / "a.jsonl.gz", max_record_bytes=10**6)
    assert [(s.origin, line_of(s)) for s in in_a_worker(found)] == [
        (s.origin.replace(".gz", ""), line_of(s).replace(".gz", "")) for s in whole
    ]
    (tmp_path / "a.jsonl").write_bytes(data[1000:])
    with pytest.raises(SourceError, match="rewritten"):
        in_a_worker(found)


@pytest.mark.parametrize("group_rows", [700, 10**6])
def test_parquet_is_listed_in_stretches_and_joined_to_downloads_there(group_rows, tmp_path):
    table = pa.table({"url": ["https://example.org/a"] * 9000, "text": list(map(str, range(9000)))})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=group_rows)
    (tmp_path / "download").mkdir()
    tar_of(tmp_path / "download/0.tar", {"0.png": "x", "0.json": {"url": "https://example.org/a"}})
    found = found_in(tmp_path / "a.parquet", media=str(tmp_path / "download"))
    assert list(map(type, found)) == [Listing] * 2
    expected = [(f"a.parquet, row {n + 1}", f"[https://example.org/a]{n}") for n in range(9000)]
    assert [(sample.origin, line_of(sample)) for sample in in_a_worker(found)] == expected


@pytest.mark.slow
def test_every_container_reads_from_an_object_store_as_from_a_disk(store, tmp_path, monkeypatch):
    data = flat(tmp_path / "frames/1.png", "red").read_bytes()
    table = pa.table({"image": [data], "text": ["T"]})
    pq.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    tar_of(tmp_path / "a.tgz", {"0.png": data, "0.txt": "T"})
    write_lines(tmp_path / "a.jsonl", [{"image": "frames/1.png", "text": "T" * 10_000}] * 350 + [{"video": "frames"}])
    names, root = ("frames", "a.parquet", "a.arrow", "a.tgz", "a.jsonl"), upload(store, tmp_path, "containers")
    listed, list_entries = Counter(), files.list_entries
    monkeypatch.setattr(files, "list_entries", lambda folder: listed.update([folder]) or list_entries(folder))
    remote = in_a_worker(found_in(*(f"{root}/{name}" for name in names)))
    assert list(map(line_of, remote)) == lines_in(*(tmp_path / name for name in names))
    assert {content_hash(blob) for sample in remote[:5] for blob in blobs_of(sample)} == {
        xxhash.xxh3_64_intdigest(data)
    }
    assert listed[f"{root}/frames"] == 2  # as a source and for the table, not for each of its ranges


NAMES = st.lists(st.text("ab é.", min_size=1, max_size=70), min_size=1, max_size=3).map("/".join)


@given(
    st.dictionaries(NAMES, st.binary(max_size=600), max_size=4),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT]),
)
def test_tar_headers_are_read_as_tarfile_reads_them(members, form):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=form) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name[:45] + "x" if form == tarfile.USTAR_FORMAT else name)
            header.name = f"{'d' * 90}/{header.name}"
            header.size, header.mtime = len(data), 1.5
            archive.addfile(header, io.BytesIO(data))
    stream.seek(0)
    with tarfile.open(fileobj=stream) as archive:
        expected = [(member.name, member.offset_data, member.size) for member in archive]
    assert list(tar_members(stream)) == expected


def test_joined_tars_and_links(tmp_path):
    flat(tmp_path / "in/a.png", "red"), os.link(tmp_path / "in/a.png", tmp_path / "in/b.png")
    os.symlink("a.png", tmp_path / "in/c.png")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "in", ".")
    joined = (tmp_path / "a.tar").read_bytes() + tar_of(tmp_path / "b.tar", {"a.png": "again"}).read_bytes()
    (tmp_path / "a.tar").write_bytes(joined)
    assert sorted(lines_in(tmp_path / "a.tar")) == ["[a.tar/a.png]"] * 2 + ["[a.tar/b.png]", "[a.tar/c.png?]"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('a"\\é[{\n😀', max_size=40),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a}", max_size=2), inner, max_size=3),
)


@given(values=st.lists(JSON, max_size=5), indent=st.sampled_from([None, 1]), chunk=st.integers(1, 50))
def test_a_streamed_array_is_what_json_loads_gives(values, indent, chunk, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "streamed.json"
    path.write_text(json.dumps(values, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "CHUNK_CHARACTERS", chunk)
        streamed = [value for _, value in json_files.json_records(blob_at(str(path), "a"), SourceSettings())]
    assert json.dumps(streamed) == json.dumps(values)
