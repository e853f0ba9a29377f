"""patchweave against its peers on the same input."""

import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bench import HERE, ONE_THREAD, last_json, size_of
from inputs import CHATS
from patchweave.embed.projector import cpu_has_8_bit_dot_product

OURS, BASELINE, POOL = "patchweave", "patchweave, baseline", "tokens:run_pool"
PEERS = {
    POOL: "process pool",
    "tokens:run_pool_draft": "process pool with Pillow's reduced-size decoding",
    "tokens:run_ray_data": "Ray Data",
    "tokens:run_daft": "Daft",
    "tokens:run_datasets": "`datasets.map`",
    "tokens:run_tar_pool": "process pool over `webdataset`",
    "tokens:run_metadata_pool": "process pool over torchcodec's metadata",
    "processors:run_image_pool": "process pool over the image processor",
    "processors:run_video_pool": "process pool over torchcodec and the video processor",
    "processors:run_chat_pool": "process pool over the processor",
    "processors:run_chat_map": "`datasets.map` with the processor",
}


@dataclass(frozen=True)
class Race:
    title: str
    inputs: str
    peers: tuple[str, ...] = (POOL,)
    target: float | None = None  # times the fastest peer, or else `target_peer`
    target_peer: str | None = None
    floor_target: float | None = None  # this close to the library calls alone also meets the target
    disk_target: float | None = None  # of what the first peer writes
    slow_peers: tuple[str, ...] = ()  # these get one round
    model: str = "vit"
    command: str = "build"
    settings: dict[str, object] = field(default_factory=dict)
    variants: tuple[str, ...] = ()  # further flags, each with a row of its own
    has_floors: bool = False
    has_baseline: bool = False


_tokens = partial(Race, has_floors=True, has_baseline=True)
_qwen = partial(Race, target=2, model="qwen", has_floors=True)
_chats = partial(Race, peers=("processors:run_chat_map",), target=5, variants=("--store patches",))
RACES = {
    "photos": _tokens(
        "10,000 photos of 0.2 MP to ViT tokens",
        "photos",
        target=2 if cpu_has_8_bit_dot_product() else 1.4,
        slow_peers=("tokens:run_ray_data", "tokens:run_daft", "tokens:run_datasets"),
        variants=("--ray local",),
    ),
    "large": _tokens("500 photos of 12 MP to ViT tokens", "large", (POOL, "tokens:run_pool_draft"), 1.6, POOL),
    "clips": _tokens(
        "135 H.264 clips at 1 fps to ViT tokens",
        "clips",
        target=2,
        floor_target=1.15,
        slow_peers=("tokens:run_ray_data",),
        variants=("--ray local",),
    ),
    "qwen_photos": _qwen(
        "5,000 photos to Qwen2.5-VL `patches`",
        "photos_5000",
        ("processors:run_image_pool",),
        disk_target=0.5,
        settings={"store": "patches"},
    ),
    "qwen_clips": _qwen(
        "64 clips at 2 fps to Qwen2.5-VL `patches`",
        "clips_64",
        ("processors:run_video_pool",),
        settings={"store": "patches", "fps": 2},
    ),
    "smolvlm_chats": _chats("500 conversations for SmolVLM", "chats_500", model="smolvlm"),
    "qwen_chats": _chats("4,000 conversations for Qwen2.5-VL", "chats_4000", model="qwen"),
}
# One round each, with no target.
SWEEP = {
    "hevc": Race("48 HEVC clips, 720p, a keyframe in 250", "hevc"),
    "vp9": Race("40 VP9 clips, 720p, a keyframe in 128", "vp9"),
    "av1": Race("40 AV1 clips, 720p, a keyframe in 160", "av1"),
    "short_gop": Race("160 H.264 clips, 720p, a keyframe in 12", "short_gop"),
    "1080p": Race("24 H.264 clips, 1080p, a keyframe in 60", "1080p"),
    "4k": Race("12 H.264 clips, 4K, a keyframe in 60", "4k"),
    "snap": Race("300 one-minute clips, `--frames 8 --snap 1`", "minutes", settings={"frames": 8, "snap": 1}),
    "png": Race("3,000 PNGs of 0.2 MP", "png"),
    "webp": Race("2,500 WebPs of 0.2 MP", "webp"),
    "tars": Race("WebDataset, 10,000 captioned JPEGs of 256 px", "tars", ("tokens:run_tar_pool",)),
    "short_turns": Race(
        "2,000 conversations of 60 short turns to Qwen2.5-VL `patches`",
        "short_turns",
        ("processors:run_chat_pool",),
        model="qwen",
        settings={"store": "patches"},
    ),
    "count": Race("`count` of 1,250 MP4 files", "clips_1250", ("tokens:run_metadata_pool",), command="count"),
}


def run_race(bench, race, rounds):
    """Return the runs of each tool and of each floor, by label."""
    source = bench.inputs.folder(race.inputs) / ("chats.jsonl" if race.inputs in CHATS else "")
    model = "vit-b16" if race.model == "vit" else bench.models[race.model]
    flags = ("--model", model, *(part for name, value in race.settings.items() for part in (f"--{name}", value)))
    ours = (
        partial(_build, bench, source, *flags)
        if race.command == "build"
        else partial(bench.patchweave, "count", source)
    )
    tools = {OURS: ours} | {f"{OURS} `{variant}`": partial(ours, *variant.split()) for variant in race.variants}
    if bench.baseline and race.has_baseline:
        older = {"PYTHONPATH": str(Path(bench.baseline, "pipeline").absolute())}
        tools[BASELINE] = partial(bench.build, source, *flags, environment=older)
    more = [bench.models["gpt2"]] if race.inputs == "tars" else filter(None, [race.settings.get("frames")])
    peer = partial(_peer, bench, source, race.model, list(more))
    tools |= {PEERS[name]: partial(peer, name) for name in (*race.peers, *race.slow_peers)}
    for kind in ("decode", "all") if race.has_floors else ():
        command = (sys.executable, HERE / "floor.py", kind, source, model, *filter(None, [race.settings.get("fps")]))
        tools[kind] = partial(bench.run, *command, environment=ONE_THREAD)
    once, runs = {"decode", *map(PEERS.get, race.slow_peers)}, {label: [] for label in tools}
    for path in source.parent.iterdir() if source.is_file() else source.iterdir():
        path.read_bytes()  # so that the first tool does not pay for a cold cache
    # In turns, so that a slow spell of the machine does not fall on one tool.
    for number in range(rounds):
        for label in (label for label in tools if number == 0 or label not in once):
            run = tools[label]()
            runs[label].append({"seconds": run.seconds, "largest_mb": run.largest_mb, "bytes": size_of(bench.output)})
    return runs


def _build(bench, source, *flags):
    """Build, and fail if that was quick only because inputs were rejected or shared."""
    summary = last_json(run := bench.build(source, *flags))
    if not summary["inputs"] == summary["samples"] == summary["decoded_items"]:
        raise RuntimeError(f"not every input of {source} was decoded and kept: {summary}")
    return run


def _peer(bench, source, model, arguments, name):
    return bench.peer(name, source, model, *arguments)
