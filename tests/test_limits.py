"""Oversized and indirect files are refused, and cost no memory or connection."""

import resource
import socket
import struct
import zlib

import pytest

import patchweave
from support import SMALL_FLAGS, by_id, flat, run, video, write_lines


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
