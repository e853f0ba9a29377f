"""patchweave against its peers on the same input."""

from dataclasses import dataclass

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
    floors: tuple[str, ...] = ("decode", "all")
    flags: tuple[str, ...] = ()


_QWEN = ("--model", "qwen2-vl", "--store", "patches", "--tokenizer", "openai-community/gpt2")
RACES = {
    "photos": Race("10,000 photos of 0.2 MP", "photos", 2, ("pool", "ray-data", "daft", "datasets")),
    "large": Race("800 photos of 12 MP", "large", 2, ("pool", "ray-data", "daft", "pool-draft")),
    "clips": Race("135 H.264 clips at 1 fps", "clips", 1.5, ("pool", "ray-data"), ("decode",)),
    "snap": Race(
        "300 one-minute clips, `--frames 8 --snap 1`",
        "many_minutes",
        3,
        ("pool",),
        (),
        ("--frames", "8", "--snap", "1"),
    ),
    "tars": Race("WebDataset, 10,000 captioned JPEGs of 256 px", "tars", 2, ("tar-pool",)),
    "png": Race("4,000 PNGs of 0.2 MP", "png", 2, ("pool",)),
    "webp": Race("4,000 WebPs of 0.2 MP", "webp", 2, ("pool",)),
    "qwen": Race("Qwen2-VL patches of 3,000 photos", "qwen", 2, ("qwen-processor",), ("decode",), _QWEN),
    "count": Race("`count` of 3,000 MP4 files", "many_clips", 3, ("metadata-pool",), ()),
}


def run_race(bench, name):
    race = RACES[name]
    source = bench.inputs.folder(race.inputs)
    arguments = {"snap": ["8"], "tars": [bench.tokenizer]}.get(name, [])
    ours = bench.patchweave("count", source) if name == "count" else bench.build(source, *race.flags)
    peers = {NAMES[peer]: bench.peer(peer, source, *arguments) for peer in race.peers}
    peers[f"{NAMES[race.peers[0]]}, tuned malloc"] = bench.peer(
        race.peers[0], source, *arguments, environment=TUNED_MALLOC
    )
    floors = {kind: bench.floor(kind, source).seconds for kind in race.floors}
    rows = {label: [m.seconds, m.largest_mb, m.total_mb] for label, m in ({"patchweave": ours} | peers).items()}
    return {"rows": rows, "floors": floors}
