"""patchweave against its peers on the same input."""

from dataclasses import dataclass
from functools import partial

from bench import TUNED_MALLOC

NAMES = {
    "pool": "process pool",
    "ray-data": "Ray Data",
    "daft": "Daft",
    "datasets": "`datasets.map`",
    "pool-draft": "process pool with Pillow's reduced-size decoding",
    "tar-pool": "process pool over `webdataset`",
    "qwen-processor": "process pool over `Qwen2VLImageProcessor`",
    "metadata-pool": "process pool over torchcodec's metadata",
}


@dataclass(frozen=True)
class Race:
    title: str
    inputs: str
    target: float
    peers: tuple[str, ...]  # the first also runs with tuned malloc
    flags: tuple[str, ...] = ()
    floors: tuple[str, ...] = ("decode", "all")
    decoding_target: float | None = None  # times the cost of decoding alone


_QWEN = ("--model", "qwen2-vl", "--store", "patches", "--tokenizer", "openai-community/gpt2")
_SNAP = ("--frames", "8", "--snap", "1")
RACES = {
    "photos": Race("10,000 photos of 0.2 MP", "photos", 2, ("pool", "ray-data", "daft", "datasets")),
    "large": Race("800 photos of 12 MP", "large", 2, ("pool", "ray-data", "daft", "pool-draft")),
    "clips": Race("135 H.264 clips at 1 fps", "clips", 1.5, ("pool", "ray-data"), decoding_target=1.1),
    "snap": Race("300 one-minute clips, `--frames 8 --snap 1`", "many_minutes", 3, ("pool",), _SNAP),
    "tars": Race("WebDataset, 10,000 captioned JPEGs of 256 px", "tars", 2, ("tar-pool",)),
    "png": Race("4,000 PNGs of 0.2 MP", "png", 2, ("pool",)),
    "webp": Race("4,000 WebPs of 0.2 MP", "webp", 2, ("pool",)),
    "qwen": Race("Qwen2-VL patches of 3,000 photos", "qwen", 2, ("qwen-processor",), _QWEN),
    "count": Race("`count` of 3,000 MP4 files", "many_clips", 3, ("metadata-pool",), floors=("decode",)),
}


def run_race(bench, name):
    race = RACES[name]
    source = bench.inputs.folder(race.inputs)
    arguments = {"snap": ["8"], "tars": [bench.tokenizer]}.get(name, [])
    ours = partial(bench.patchweave, "count", source) if name == "count" else partial(bench.build, source, *race.flags)
    tools = {"patchweave": ours} | {NAMES[peer]: partial(bench.peer, peer, source, *arguments) for peer in race.peers}
    first = NAMES[race.peers[0]]
    tools[f"{first}, tuned malloc"] = partial(tools[first], environment=TUNED_MALLOC)
    floors = {kind: partial(bench.floor, name, kind, source) for kind in race.floors}
    # In turns, so that a slow spell of the machine or a cold cache does not fall on one tool.
    rounds = [{label: run() for label, run in (tools | floors).items()} for _ in range(bench.rounds)]
    runs = {label: [results[label] for results in rounds] for label in tools | floors}
    return {
        "rows": {label: _summary(runs[label]) for label in tools},
        "floors": {kind: _summary(runs[kind])[0] for kind in floors},
    }


def _summary(runs):
    seconds, largest, total = zip(*((run.seconds, run.largest_mb, run.total_mb) for run in runs), strict=True)
    return min(seconds), max(seconds), max(largest), max(total)
