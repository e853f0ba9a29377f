"""The driver's own time and memory, on pictures of 16 px, which leave the workers nearly nothing to do."""

import json
import sys

from bench import HERE
from checks.rows import Row, under


def first_shard(bench):
    path = bench.output / "dataset.json"
    run = bench.build(bench.inputs.folder("dot_tars"), until=lambda: path.exists() and _shards(bench))
    yield under("First shard of 1,000,000 samples in 200 tars", run.seconds, 15)


def driver(bench):
    photos = _cost(bench, [bench.inputs.folder("photos")], "--ray", "off")
    # Tiny pictures would go into larger units than photos do, and the driver also pays for each unit.
    flags = (*_tiny(bench), "--ray", "off", "--shard-samples", max(shard["inputs"] for shard in _shards(bench)))
    tars, tables = bench.inputs.files("dot_tars"), bench.inputs.folder("dot_tables")
    seconds = {}
    for name, target, sources in (
        ("tars", 10, (tars[:4], tars[:40])),
        ("Parquet", 10, ([tables / "20000.parquet"], [tables / "200000.parquet"])),
        ("a folder", 25, ([bench.inputs.folder("few_dots")], [bench.inputs.folder("dots")])),
        ("JSON Lines", 25, ([tables / "20000.jsonl"], [tables / "200000.jsonl"])),
    ):
        few, many = (_cost(bench, paths, *flags) for paths in sources)
        seconds[name] = _slope(few, many, "driver_seconds")
        yield under(f"Driver's processor time an input, {name}", 1e6 * seconds[name], target, "µs")
        each = max(0, _slope(few, many, "driver_mb"))
        projected = many["driver_mb"] + each * (10_000_000 - many["inputs"])
        result = f"{many['driver_mb']:.0f} MB at 200,000, and {1e6 * each:.0f} bytes an input: {projected:,.0f} MB"
        yield Row(f"Driver's memory, projected to 10,000,000 inputs, {name}", result, "under 500 MB", projected < 500)
    photo = photos["worker_seconds"] / photos["inputs"]
    for name in ("tars", "a folder"):
        cores = photo / max(seconds[name], 1e-9)
        result = f"{cores:,.0f}, at {1e3 * photo:.1f} ms a photo"
        yield Row(f"Cores that one driver could feed with photos from {name}", result, "500", cores >= 500)


def manifest(bench):
    source = [bench.inputs.folder("dot_tables") / "2000000.jsonl"]
    for which in ("first", "second"):
        cost = _cost(bench, source, *_tiny(bench), keep_output=which == "second")
        result = f"{cost['driver_mb']:.0f} MB"
        yield Row(f"Driver's memory, 2,000,000 rows, {which} build", result, "under 500 MB", cost["driver_mb"] < 500)


def _tiny(bench):
    return "--store", "patches", "--size", 16, "--media", bench.inputs.folder("dots")


def _cost(bench, sources, *flags, **more):
    command = (sys.executable, HERE / "probes/driver_cost.py", "build", *sources, "-o", bench.output, "--json", *flags)
    summary, spent = map(json.loads, bench.run(*command, **more).output.splitlines())
    cost = summary | spent
    if cost["samples"] != cost["inputs"]:
        raise RuntimeError(f"some inputs of {sources} were rejected: {cost}")
    return cost


def _slope(few, many, name):
    """Return what one more input costs, which leaves out the cost of starting."""
    return (many[name] - few[name]) / (many["inputs"] - few["inputs"])


def _shards(bench):
    return json.loads((bench.output / "dataset.json").read_text())["shards"]
