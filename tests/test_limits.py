"""Oversized and indirect files are refused, and cost no memory or connection."""

import gzip
import json
import os
import resource
import socket
import struct
import tarfile
import zlib

import pytest

import patchweave
from reading import lines_in, tar_of
from support import SMALL_FLAGS, by_id, flat, noise, run, video, write_lines


def one_gigabyte():
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))


def patched(path, marker, offset, data):
    content = bytearray(path.read_bytes())
    start = content.index(marker) + offset
    content[start : start + len(data)] = data
    path.write_bytes(content)


def oversized_files(folder):
    """Each one's name, and the default limit that it is past."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    patched(flat(folder / "huge.png", "red"), b"IHDR", 0, header + struct.pack(">I", zlib.crc32(header)))
    patched(flat(folder / "huge.jpg", "red"), b"\xff\xc0", 5, struct.pack(">HH", 60_000, 60_000))
    patched(flat(folder / "huge.gif", "red"), b"GIF8", 6, struct.pack("<HH", 60_000, 60_000))
    patched(video(folder / "huge.mp4", 2), b"avc1\0\0\0\0\0\0\0\1", 28, struct.pack(">HH", 16_000, 16_000))
    patched(video(folder / "many.mp4", 2), b"stsz", 8, struct.pack(">II", 1, 10**9))
    video(folder / "long.mkv", 30, "1/3600")
    for path, size in ((flat(folder / "heavy.jpg", "red"), 2**31), (video(folder / "heavy.mp4", 2), 2**41)):
        with open(path, "r+b") as file:
            file.truncate(size)
    return {
        **dict.fromkeys(("huge.png", "huge.jpg", "huge.gif"), "max_image_pixels"),
        "huge.mp4": "max_video_pixels",
        "many.mp4": "max_video_frames",
        "long.mkv": "max_video_seconds",
        "heavy.jpg": "max_image_bytes",
        "heavy.mp4": "max_video_bytes",
    }


def test_files_past_each_limit_are_refused_within_a_gigabyte(tmp_path):
    limits = oversized_files(tmp_path / "in")
    flat(tmp_path / "in/fine.png", "red")
    run("build", tmp_path / "in", "-o", tmp_path / "out", preexec_fn=one_gigabyte)
    budget = by_id(patchweave.open(tmp_path / "out").budget())
    assert budget["fine.png"]["status"] == "ok"
    for name, limit in limits.items():
        assert limit in budget[name]["reason"], budget[name]
        (tmp_path / "in" / name).unlink()


def test_a_raised_limit_and_retry_recover_the_file_alone(tmp_path):
    flat(tmp_path / "in/large.png", "red", (100, 100)), flat(tmp_path / "in/small.png", "blue")
    run("build", tmp_path / "in", "-o", tmp_path / "out", *SMALL_FLAGS, "--max-image-pixels", 5000)
    (media,) = (tmp_path / "out/media").iterdir()
    before = media.stat()
    summary = patchweave.build(tmp_path / "in", tmp_path / "out", store="patches", size=32, retry=True)
    assert (summary.processed, summary.totals.statuses, media.stat().st_mtime_ns) == (1, {"ok": 2}, before.st_mtime_ns)
    assert patchweave.verify(tmp_path / "out").problems == []


def test_playlists_and_scripts_reach_nothing(tmp_path):
    video(tmp_path / "neighbour.bin.mp4", 5)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        (tmp_path / "concat.mp4").write_text("ffconcat version 1.0\nfile neighbour.bin.mp4\n")
        for name in ("list.mp4", "list.m3u8"):
            (tmp_path / name).write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n")
        records = [{"parts": [{"video": name}]} for name in ("concat.mp4", "list.mp4", "list.m3u8", url)]
        reasons = patchweave.count(write_lines(tmp_path / "in.jsonl", records))["reason"].to_pylist()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert ["playlist" in reason for reason in reasons] == [True, True, True, False] and "--media" in reasons[3]


def test_long_and_deep_records_cost_only_themselves(tmp_path):
    records = [{"parts": [{"text": "x" * 500_000}]}, '{"parts": ' + "[" * 100_000, {"parts": [{"text": "fine"}]}]
    rows = patchweave.count(write_lines(tmp_path / "in.jsonl", records), max_record_bytes=200_000).to_pylist()
    assert "max_record_bytes" in rows[0]["reason"] and "nested" in rows[1]["reason"] and rows[2]["status"] == "ok"


def test_json_is_read_to_64_levels_in_every_container(tmp_path):
    def call(depth):
        arguments = "[" * depth + "]" * depth
        turn = '{"role": "assistant", "content": "A", "tool_calls": [{"name": "f", "arguments": %s}]}'
        return ['{"messages": [%s]}' % (turn % form) for form in (arguments, json.dumps(arguments))]

    records = [*call(59), *call(65), *call(900), *call(300_000), *call(1)]
    (tmp_path / "a.json").write_text(f"[{','.join(records)}]")
    tar = tar_of(tmp_path / "a.tar", {f"{number}.json": record for number, record in enumerate(records)})
    for source in (tmp_path / "a.json", write_lines(tmp_path / "a.jsonl", records), tar):
        too_deep = [line.endswith("nested more than 64 levels deep") for line in lines_in(source)]
        assert too_deep == [False] * 2 + [True] * 6 + [False] * 2


def test_a_csv_row_past_the_limit_is_rejected_and_not_cut(tmp_path):
    rows = ["a.png," + "x" * 250, 'a.png,"' + "x\n" * 125 + '"', 'a.png,"open', "a.png," + "x" * 250, "a.png,fine"]
    *refused, last = lines_in(write_lines(tmp_path / "a.csv", ["image,caption", *rows]), max_record_bytes=100)
    assert ["max_record_bytes" in line for line in refused] == [True] * 4 and last == "[a.png?]fine"


@pytest.mark.slow
def test_huge_members_of_a_compressed_tar_are_refused_within_a_gigabyte(tmp_path):
    zeros = gzip.compress(bytes(2**24))  # a gzip file may be several, joined
    with open(tmp_path / "a.tar.gz", "wb") as file:
        for name, blocks in (("a.jpg", 96), ("b.mp4", 66), ("c.txt", 9)):
            header = tarfile.TarInfo(name)
            header.size = blocks * 2**24
            file.write(gzip.compress(header.tobuf()) + zeros * blocks)
        file.write(tar_of(tmp_path / "end.tgz", {"d.png": flat(tmp_path / "d.png", "red").read_bytes()}).read_bytes())
    run("build", tmp_path / "a.tar.gz", "-o", tmp_path / "out", *SMALL_FLAGS, "--ray", "off", preexec_fn=one_gigabyte)
    budget = by_id(patchweave.open(tmp_path / "out").budget())
    assert "max_image_bytes" in budget["a"]["reason"] and "max_record_bytes" in budget["c"]["reason"]
    assert "format" in budget["b"]["reason"] and budget["d"]["status"] == "ok"


@pytest.mark.slow
def test_a_20_mb_caption_is_built_within_a_gigabyte(tmp_path):
    flat(tmp_path / "in/a.png", "red"), (tmp_path / "in/a.txt").write_text("A red card, number 7. " * 950_000)
    run("build", tmp_path / "in", "-o", tmp_path / "out", *SMALL_FLAGS, "--ray", "off", preexec_fn=one_gigabyte)
    assert len(patchweave.open(tmp_path / "out")[0].input_ids) > 6_000_000


@pytest.mark.slow
def test_a_documents_bad_images_take_linear_time(tmp_path):
    whole = noise(tmp_path / "whole.png", (64, 64)).read_bytes()

    def processor_seconds(count):
        for number in range(count):
            (tmp_path / f"{number}.png").write_bytes(
                whole[: -200 - number]
            )  # its header is sound, so only decoding fails
        names = [entry for number in range(count) for entry in (None, f"{number}.png")]
        record = {"images": names, "texts": [None if name else "Some words between them. " * 9 for name in names]}
        before = sum(os.times()[:4])
        run("build", write_lines(tmp_path / "a.jsonl", [record]), "-o", tmp_path / f"out{count}", *SMALL_FLAGS)
        assert f"lost {count} image" in patchweave.open(tmp_path / f"out{count}").budget()["reason"][0].as_py()
        return sum(os.times()[:4]) - before

    assert processor_seconds(900) < 4 * processor_seconds(9)
