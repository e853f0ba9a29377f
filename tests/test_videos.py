import json
import os
import shutil

import av
import numpy as np
import pytest

import patchweave
from support import (
    CASES,
    GPT2,
    QUADRANTS,
    built,
    by_id,
    noise_image,
    numbered_frame,
    numbers_of,
    quadrants_of,
    video,
    write_lines,
)

ANSWERS = {name: a for name, a in json.loads((CASES / "awkward.json").read_text()).items() if a["kind"] == "video"}
SLOW = pytest.mark.slow
SAMPLINGS = [{"fps": 1}, *(pytest.param(s, marks=SLOW) for s in ({"fps": "all"}, {"fps": 0.37}, {"frames": 3}))]
# Each with 130 frames at 25 fps.
ENCODINGS = {
    "h264.mkv": {}, "h264.mov": {}, "h264.m2ts": {}, "h264.flv": {}, "h264-b.avi": {"bf": "3"},
    "open-gop.mp4": {"x264-params": "open-gop=1"}, "open-gop.ts": {"x264-params": "open-gop=1"},
    "open-gop.avi": {"x264-params": "open-gop=1"}, "intra-refresh.mp4": {"x264-params": "intra-refresh=1"},
    "interlaced.ts": {"x264-params": "interlaced=1"},
    "hevc.mkv": {"codec": "libx265"}, "hevc.ts": {"codec": "libx265"},
    "layers.mp4": {"codec": "libx265", "x265-params": "log-level=0:temporal-layers=3"},
    "vp8.webm": {"codec": "libvpx"}, "vp9.webm": {"codec": "libvpx-vp9"}, "vp9.mp4": {"codec": "libvpx-vp9"},
    "av1.mp4": {"codec": "libsvtav1", "b": "0"}, "av1.mkv": {"codec": "libsvtav1", "b": "0"},
    "mpeg4-b.avi": {"codec": "mpeg4", "bf": "2"}, "mpeg4-b.mp4": {"codec": "mpeg4", "bf": "2"},
    "mpeg2.mpg": {"codec": "mpeg2video", "bf": "2"}, "mpeg2.ts": {"codec": "mpeg2video", "bf": "2"},
    "mpeg1.mpg": {"codec": "mpeg1video"}, "h264.mpg": {}, "mjpeg.avi": {"codec": "mjpeg"}, "wmv.wmv": {"codec": "wmv2"},
    "long-audio.mkv": {"audio_seconds": 9}, "long-audio.mp4": {"audio_seconds": 9},
}  # fmt: skip


def on_screen(times, end, sampling):
    if sampling.get("fps") == "all":
        return list(range(len(times)))
    instants = np.arange(0, end - 1e-6, 1 / sampling["fps"] if "fps" in sampling else end / sampling["frames"])
    return np.unique(np.searchsorted(times, instants + 1e-6) - 1).tolist()


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
def test_awkward_videos(sampling, tmp_path):
    dataset = built(CASES / "awkward", tmp_path, store="patches", **sampling)
    for name, answer in ANSWERS.items():
        (item,) = dataset[name].media
        expected = [
            answer["frames"][i] for i in on_screen([f["time"] for f in answer["frames"]], answer["duration"], sampling)
        ]
        assert (item.width, item.height) == (answer["width"], answer["height"]), name
        assert numbers_of(item.pixels()) == [frame["index"] for frame in expected], name
        assert item.frame_seconds == pytest.approx([frame["time"] for frame in expected]), name
        for frame in item.pixels():
            assert np.abs(quadrants_of(frame[:112]) - answer["quadrants"]).max() <= answer["tolerance"], name


@pytest.fixture(scope="module")
def encodings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encodings")
    backdrop = noise_image((400, 96))

    def frames():  # motion makes every frame depend on its references
        for index in range(130):
            frame = numbered_frame(index)
            frame.paste(backdrop.crop((index, 0, index + 160, 48)))
            yield frame

    for name, settings in ENCODINGS.items():
        video(folder / name, 130, 25, frames=frames(), **settings)
    return folder


@pytest.mark.parametrize("sampling", [*SAMPLINGS, {"fps": 7}], ids=str)
def test_sampled_frames_equal_those_of_a_sequential_decode(encodings, sampling, tmp_path):
    dataset = built(encodings, tmp_path, store="patches", **sampling)
    assert [row["reason"] for row in dataset.budget().to_pylist() if not row["parts"]] == []
    expected = on_screen(np.arange(130) / 25, 5.2, sampling)
    for sample in dataset:
        with av.open(encodings / sample.id) as container:
            frames = [frame.reformat(224, 224, "rgb24").to_ndarray() for frame in container.decode(video=0)]
        (item,) = sample.media
        assert numbers_of(item.pixels()) == expected, sample.id
        assert item.frame_seconds == pytest.approx(np.array(expected) / 25), sample.id
        assert np.array_equal(item.pixels(), np.stack(frames)[expected]), sample.id


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_every_display_matrix(suffix, tmp_path):
    for degrees in (0, 90, 180, 270):
        for mirrored in (False, True):
            shown = numbered_frame(5)
            stored = (shown.transpose(0) if mirrored else shown).rotate(-degrees, expand=True)
            video(
                tmp_path / f"in/{degrees}-{mirrored}.{suffix}",
                2,
                size=stored.size,
                frames=[stored] * 2,
                turn=(degrees, mirrored),
            )
    for sample in built(tmp_path / "in", tmp_path / "out", store="patches"):
        (item,) = sample.media
        assert (item.width, item.height, numbers_of(item.pixels())) == (160, 96, [5]), sample.id
        assert np.abs(quadrants_of(item.pixels()[0, :112]) - QUADRANTS).max() <= 8, sample.id


def test_a_pixel_shape_that_only_the_codec_states(tmp_path):
    path = video(tmp_path / "a.mp4", 5, size=(120, 96), **{"x264-params": "sar=4/3"})
    assert b"pasp" not in path.read_bytes()
    assert built(path, tmp_path / "out", store="patches")[0].media[0].width == 160


def test_joined_recordings_play_one_after_the_other(tmp_path):
    halves = (
        video(tmp_path / f"{first}.ts", 20, frames=map(numbered_frame, range(first, first + 20))) for first in (0, 20)
    )
    (tmp_path / "joined.ts").write_bytes(b"".join(path.read_bytes() for path in halves))
    assert numbers_of(built(tmp_path / "joined.ts", tmp_path / "out", store="patches")[0].media[0].pixels()) == [
        0,
        10,
        20,
        30,
    ]


@pytest.mark.parametrize("shift", [0, 3])
def test_a_stream_copy_that_starts_at_an_open_gop(encodings, shift, tmp_path):
    (tmp_path / "in").mkdir()
    for suffix in ("mkv", "mp4", "ts"):
        cut = av.open(tmp_path / f"in/cut.{suffix}", "w", options={"avoid_negative_ts": "disabled"})
        with av.open(encodings / "layers.mp4") as source, cut:
            stream = cut.add_stream_from_template(source.streams.video[0])
            packets = [packet for packet in source.demux(video=0) if packet.size]
            first = next(i for i, p in enumerate(packets) if p.is_keyframe and packets[i + 1].pts < p.pts)
            start = packets[first].pts + shift * packets[first].duration - (suffix == "ts") * 10**5
            for packet in packets[first:]:
                packet.pts, packet.dts, packet.stream = packet.pts - start, packet.dts - start, stream
                cut.mux(packet)
    every, few = (built(tmp_path / "in", tmp_path / str(fps), store="patches", fps=fps) for fps in ("all", 0.5))
    for sample, sparse in zip(every, few, strict=True):
        with av.open(tmp_path / "in" / sample.id) as container:
            shown = numbers_of(np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]))
        assert numbers_of(sample.media[0].pixels()) == shown and numbers_of(sparse.media[0].pixels()) == shown[::50]
    assert len(every) == 3


def test_an_avi_written_to_a_pipe_has_placeholder_counts(tmp_path):
    path = video(tmp_path / "a.avi", 20, codec="mpeg4")
    data = bytearray(path.read_bytes())
    length = data.index(b"strh") + 40
    data[4:8], data[length : length + 4] = b"\xff" * 4, (2**30).to_bytes(4, "little")
    path.write_bytes(data)
    assert numbers_of(built(path, tmp_path / "out", store="patches")[0].media[0].pixels()) == [0, 10]


def test_cut_and_damaged_videos_are_never_taken_for_whole(encodings, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(encodings / "h264.mkv", tmp_path / "in/whole.mkv")
    for source in (
        *(encodings / name for name in ("h264.mkv", "vp9.webm", "mpeg4-b.avi", "h264.mov")),
        CASES / "awkward/fragmented.mp4",
    ):
        data = source.read_bytes()
        (tmp_path / "in" / source.name).write_bytes(data[: len(data) * 2 // 3])
    data = bytearray((encodings / "open-gop.mp4").read_bytes())
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    (tmp_path / "in/hole.mp4").write_bytes(data)
    budget = by_id(built(tmp_path / "in", tmp_path / "out", store="patches", fps="all").budget())
    assert budget.pop("whole.mkv")["frames"] == 130 and len(budget) == 6
    assert all(row["status"] == "rejected" and "truncated" in row["reason"] for row in budget.values()), budget


def test_start_end_and_frame_folders(tmp_path):
    video(tmp_path / "a.mp4", 100)
    (tmp_path / "frames").mkdir()
    for index in range(12):
        numbered_frame(index, (160, 96) if index < 6 else (320, 192)).save(tmp_path / f"frames/Frame{index}.PNG")
    parts = [
        {"video": "a.mp4", "start": 2.5, "end": 5},
        {"video": "frames"},
        {"video": "frames", "frame_rate": 4},
        {"video": ["frames/Frame3.PNG", "frames/Frame11.PNG"]},
    ]
    records = [{"parts": parts}, {"id": "late", "parts": [{"video": "a.mp4", "start": 11}]}]
    dataset = built(write_lines(tmp_path / "in.jsonl", records), tmp_path / "out", store="patches")
    assert [numbers_of(item.pixels()) for item in dataset[0].media] == [
        [25, 35, 45],
        list(range(12)),
        [0, 4, 8],
        [3, 11],
    ]
    assert dataset[0].media[0].frame_seconds == (2.5, 3.5, 4.5)
    assert "ends at 10 s" in by_id(dataset.budget())["late"]["reason"]


@pytest.fixture(scope="module")
def long_videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    for name, settings in {
        "a.mp4": {},
        "a.mkv": {"audio_seconds": 210},
        "a.webm": {"codec": "libvpx"},
        "a.avi": {},
    }.items():
        video(folder / name, 1000, 5, g="10", sc_threshold="0", **settings)
    return folder


def test_long_videos_by_seeking_and_snapping(long_videos, tmp_path):
    for sample in built(long_videos, tmp_path / "exact", store="patches", frames=7):
        assert numbers_of(sample.media[0].pixels()) == [0, 142, 285, 428, 571, 714, 857], sample.id
    for sample in built(long_videos, tmp_path / "snapped", store="patches", frames=7, snap=1):
        assert numbers_of(sample.media[0].pixels()) == [0, 140, 280, 430, 570, 710, 860], sample.id
        assert sample.media[0].frame_seconds == (0, 28, 56, 86, 114, 142, 172)


@pytest.mark.parametrize("store", ["patches", pytest.param("encoded", marks=SLOW)])
def test_a_video_too_large_for_memory_is_the_same_on_several_threads(store, long_videos, tmp_path):
    for name in ("a.mp4", "a.avi"):
        one, two = (built(long_videos / name, tmp_path / f"{name}{n}", store=store, fps=2.5, workers=n) for n in (1, 2))
        assert one.manifest.shards == two.manifest.shards
        assert numbers_of(two[0].media[0].pixels()) == list(range(0, 1000, 2))
        # Mapped from the shard: a copy would be writeable, and would lie elsewhere each time.
        first, again = (i.tokens if store == "patches" else i.payload.data for i in (two[0].media[0], two[0].media[0]))
        assert np.shares_memory(first, again) and not first.flags.writeable


@pytest.mark.parametrize(
    "model",
    ["qwen2.5-vl", *(pytest.param(m, marks=SLOW) for m in ("vit-b16", "flamingo", "qwen3-vl", "siglip2-naflex"))],
)
@pytest.mark.parametrize("overflow", ["fit", "split"])
def test_count_and_build_agree(model, overflow, tmp_path):
    settings = {"model": model, "tokenizer": GPT2, "overflow": overflow, "context": 600}
    counted = by_id(patchweave.count(CASES / "awkward", **settings))
    dataset = built(CASES / "awkward", tmp_path, store="patches", **settings)
    kept = {name: row for name, row in by_id(dataset.budget()).items() if row["status"] != "rejected"}
    assert len(kept) >= 43 and kept == {name: counted[name] for name in kept}
    assert len(counted) == len(os.listdir(CASES / "awkward"))
    assert max(len(sample.input_ids) for sample in dataset) <= 600
