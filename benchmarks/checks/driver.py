"""The driver's own time and memory, where the workers have little or nothing to do."""

import json
import sys

from bench import HERE
from checks.rows import Row, under

_TINY = ("--store", "patches", "--size", 16)


def first_shard(bench):
    path = bench.output / "dataset.json"
    run = bench.build(bench.inputs.folder("dot_tars"), until=lambda: path.exists() and _shards(bench))
    yield under("First shard of 1,000,000 samples in 200 tars", run.seconds, 15)


def driver(bench):
    photos = _cost(bench, [bench.inputs.folder("photos")], "--ray", "off")
    photo = photos["worker_seconds"] / photos["inputs"]
    # Tiny pictures would go into larger units than photos do, and the driver also pays for each unit.
    flags = (*_TINY, "--ray", "off", "--shard-samples", max(shard["inputs"] for shard in _shards(bench)))
    dots, tables = bench.inputs.folder("dots"), bench.inputs.folder("dot_tables")
    for name, target, original, copies, more in (
        ("tars", 10, bench.inputs.files("dot_tars")[0], 2000, ()),
        ("Parquet", 10, tables / "200000.parquet", 50, ()),
        ("folders", 25, dots, 50, ()),
        ("JSON Lines", 25, tables / "2000000.jsonl", 5, ("--media", dots)),
    ):
        links = [tables.parent / f"links/{n}-{original.name}" for n in range(bench.inputs.scaled(copies))]
        for link in (link for link in links if not link.exists()):
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(original) if original.is_dir() else link.hardlink_to(original)
        cost = _cost(bench, links, *flags, *more, probe="idle_workers")
        each = cost["driver_seconds"] / cost["processed"]
        yield under(f"Driver's processor time an input, {name}", 1e6 * each, target, "µs")
        result = f"{cost['driver_mb']:.0f} MB for {cost['processed']:,}"
        yield Row(f"Driver's memory for ten million inputs, {name}", result, "under 500 MB", cost["driver_mb"] < 500)
        if name in ("tars", "folders"):
            result = f"{photo / each:,.0f}, at {1e3 * photo:.1f} ms a photo"
            yield Row(f"Cores that one driver could feed with photos from {name}", result, "500", photo / each >= 500)


def manifest(bench):
    source = [bench.inputs.folder("dot_tables") / "2000000.jsonl"]
    for which in ("first", "second"):
        cost = _cost(bench, source, *_TINY, "--media", bench.inputs.folder("dots"), keep_output=which == "second")
        result = f"{cost['driver_mb']:.0f} MB"
        yield Row(f"Driver's memory, 2,000,000 rows, {which} build", result, "under 500 MB", cost["driver_mb"] < 500)


def _cost(bench, sources, *flags, probe="driver_cost", **more):
    command = (sys.executable, HERE / f"probes/{probe}.py", "build", *sources, "-o", bench.output, "--json", *flags)
    summary, spent = map(json.loads, bench.run(*command, **more).output.splitlines())
    cost = summary | spent
    if cost["samples"] != cost["inputs"]:
        raise RuntimeError(f"some inputs of {sources} were rejected: {cost}")
    return cost


def _shards(bench):
    return json.loads((bench.output / "dataset.json").read_text())["shards"]
