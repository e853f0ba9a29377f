"""Times `open`, `filter` and `split` on two million samples, in shards of a thousand.

python benchmarks/subsets.py WORK_FOLDER [SAMPLES]

One small shard is built. The others repeat its rows, with ids, shuffled positions, a kept `quality` and content hashes
of their own. A picture has three samples, one picture in a hundred is in two shards, and a tenth of samples are text.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

import patchweave

SHARD_SAMPLES = 1000


def write_large_dataset(folder, samples):
    folder.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (16, 16), "red").save(folder / "a.png")
    parts = ([{"image": "a.png"}] * (n > 0) + [{"text": "a word " * (1 + n)}] for n in range(10))
    (folder / "a.jsonl").write_text("".join(json.dumps({"parts": own, "quality": 0}) + "\n" for own in parts))
    patchweave.build(folder / "a.jsonl", out := folder / "dataset", store="patches", size=16, keep="quality")

    manifest, random = json.loads((out / "dataset.json").read_text()), np.random.default_rng(0)
    (first,) = manifest["shards"]
    repeated = np.arange(SHARD_SAMPLES) % 10
    table = pa.ipc.open_file(out / first["files"]["samples"]["path"]).read_all().take(repeated)
    budget = pq.read_table(out / first["files"]["budget"]["path"]).take(repeated)
    offsets, count = table["item_rows"].combine_chunks().offsets, samples // SHARD_SAMPLES
    hashes = random.integers(1, 2**63, (count, offsets[-1].as_py() // 3), np.uint64)
    hashes[:, :3] = random.permutation(hashes[:, -3:])
    positions, manifest["shards"] = np.sort(random.permutation(count * SHARD_SAMPLES).reshape(count, -1)), []
    for number in range(count):
        own = {
            "id": pc.cast(pa.array(positions[number]), pa.string()),
            "position": positions[number],
            "item_hashes": pa.LargeListArray.from_arrays(offsets, hashes[number].repeat(3)),
            "quality": random.integers(10, size=SHARD_SAMPLES),
        }
        rows = pa.table({name: own.get(name, table[name]) for name in table.column_names}).combine_chunks()
        paths = {"samples": f"samples/large{number}.arrow", "budget": f"budget/large{number}.parquet"}
        with pa.ipc.new_file(out / paths["samples"], rows.schema) as writer:
            writer.write_table(rows)
        pq.write_table(budget.set_column(0, "id", own["id"]), out / paths["budget"])
        files = {
            name: first["files"][name] | {"path": p, "size": (out / p).stat().st_size} for name, p in paths.items()
        }
        sizes = {"inputs": SHARD_SAMPLES, "samples": SHARD_SAMPLES, "positions": positions[number, [0, -1]].tolist()}
        manifest["shards"].append(first | sizes | {"number": number, "files": first["files"] | files})
    (out / "dataset.json").write_text(json.dumps(manifest))
    return out


def run(folder, samples=2_000_000, clock=time.perf_counter):
    """Seconds for each call, which includes opening the dataset afresh, and the samples that it gave."""
    out, figures = write_large_dataset(folder, samples), {}
    calls = {
        "open": lambda dataset: dataset,
        "filter_kept": lambda dataset: dataset.filter(pc.field("quality") >= 8),
        "filter_budget": lambda dataset: dataset.filter(pc.field("text_tokens") > 10),
        "split": lambda dataset: dataset.split(0.05)[1],
    }
    for name, call in calls.items():
        started = clock()
        size = len(call(patchweave.open(out)))
        figures[name] = {"seconds": clock() - started, "samples": size}
    return figures


if __name__ == "__main__":
    print(json.dumps(run(Path(sys.argv[1]), *map(int, sys.argv[2:]))))
