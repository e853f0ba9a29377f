"""Measurements with a target of their own. Each yields rows of what, result, target and whether it holds."""

import json
import os
import shutil
import struct
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from bench import median_of
from inputs import joined
from patchweave.loading.order import Recipe, Source, plan_epoch
from patchweave.shards.schema import BUDGET


def under(what, seconds, limit):
    return what, f"{seconds:.2f} s", f"under {limit:g} s", seconds < limit


def lean(what, measurement):
    return what, f"{measurement.largest_mb:.0f} MB", "under 500 MB", measurement.largest_mb < 500


def start_up(bench):
    yield under("`--help`", median_of(7, lambda: bench.patchweave("--help")).seconds, 0.2)
    yield under("`build` of 20 photos", median_of(7, lambda: bench.build(bench.inputs.folder("twenty"))).seconds, 1.5)
    clip = min(bench.inputs.folder("minutes").iterdir())
    yield under("`count` of one video", median_of(7, lambda: bench.patchweave("count", clip)).seconds, 0.5)
    picture = bench.work / "oversized.jpg"
    Image.new("RGB", (8, 8)).save(picture)
    start, marker, rest = picture.read_bytes().partition(b"\xff\xc0")
    picture.write_bytes(start + marker + rest[:3] + struct.pack(">HH", 60_000, 60_000) + rest[7:])
    refusal = median_of(7, lambda: bench.build(picture, min(bench.inputs.folder("twenty").iterdir())))
    yield under("`build` that refuses a 3,600 MP photo and keeps a small one", refusal.seconds, 1)


def cores(bench):
    clips, long = (bench.build(bench.inputs.folder(name)) for name in ("minutes", "long"))
    result = f"{long.seconds:.1f} s against {clips.seconds:.1f} s; idlest core {long.idle_share:.0%} idle"
    yield (
        "One 24-minute video against the same footage as clips",
        result,
        "within 20%",
        long.seconds < 1.2 * clips.seconds,
    )
    mix = bench.build(bench.inputs.folder("mix"))
    yield (
        "Three such videos and 3,000 photos",
        f"idlest core {mix.idle_share:.0%} idle",
        "under 10%",
        mix.idle_share < 0.1,
    )


def long_videos(bench):
    minute = min(bench.inputs.folder("minutes").iterdir())
    minutes = max(2, round(120 * bench.scale))
    for suffix in ("mkv", "mp4"):
        paths = [joined([minute] * count, bench.work / f"{count}-minutes.{suffix}") for count in (1, minutes)]
        short, long = (median_of(5, lambda path=path: bench.build(path, "--frames", 8)).seconds for path in paths)
        what = f"Eight frames of two hours against one minute, {suffix.upper()}"
        yield what, f"{long:.2f} s against {short:.2f} s", "about equal", long < 1.25 * short
    yield lean("Largest process, two hours at 1 fps", bench.build(paths[1]))


def _drivers_cost(bench, *arguments):
    """Seconds, processor seconds and peak megabytes of the calling process alone."""
    program = f"""
import json, sys, time
from patchweave.cli.main import main
sys.argv[1:] = {list(map(str, arguments))!r} + ["--json"]
main()
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([time.process_time(), peak / 1000]))"""
    measurement = bench.python(program)
    return measurement, *json.loads(measurement.output.splitlines()[-1])


def scale(bench):
    small = ("-o", bench.output, "--store", "patches", "--size", 16)
    picture = bench.work / "dot.png"
    Image.new("RGB", (16, 16)).save(picture)
    runs = {}
    for rows in (200_000, 2_000_000):
        with open(bench.work / "rows.jsonl", "w") as file:
            file.writelines(
                f'{{"id": "{row}", "image": "dot.png", "caption": "row {row}"}}\n'
                for row in range(round(rows * bench.scale))
            )
        runs[rows] = _drivers_cost(bench, "build", bench.work / "rows.jsonl", *small)
    (fewer, _, _), (more, _, megabytes) = runs.values()
    yield "Driver, manifest of 2,000,000 rows", f"{megabytes:.0f} MB", "under 500 MB", megabytes < 500
    result = f"{more.seconds:.0f} s against {fewer.seconds:.1f} s"
    yield "That build against one of 200,000 rows", result, "linear", more.seconds < 11 * fewer.seconds
    program = f"import patchweave; patchweave.open({str(bench.output)!r})[-1].input_ids"
    opening = median_of(5, lambda: bench.python(program, keep_output=True))
    yield under("Import, `open` and last sample of those 2,000,000", opening.seconds, 0.5)

    folder, peaks = bench.work / "dots", []
    shutil.rmtree(folder, ignore_errors=True), folder.mkdir()
    for count in (10_000, 100_000):
        for index in range(len(os.listdir(folder)), round(count * bench.scale)):
            (folder / f"{index:06}.png").write_bytes(picture.read_bytes())
        peaks.append(_drivers_cost(bench, "build", folder, *small))
    (_, few_seconds, few_mb), (many, many_seconds, many_mb) = peaks
    result = f"{many_mb:.0f} MB against {few_mb:.0f} MB; largest worker {many.largest_mb:.0f} MB"
    yield "Driver, 100,000 images against 10,000", result, "flat", many_mb < 1.5 * few_mb
    unit_size = max(1, round(50 * bench.scale))
    in_units, in_units_seconds, _ = _drivers_cost(bench, "build", folder, *small, "--shard-samples", unit_size)
    units = json.loads(in_units.output.splitlines()[0])["shards"] - json.loads(many.output.splitlines()[0])["shards"]
    each_input, each_unit = (
        (many_seconds - few_seconds) / (90_000 * bench.scale),
        (in_units_seconds - many_seconds) / units,
    )
    yield "Driver's processor time", f"{1e3 * each_unit:.1f} ms a unit and {1e6 * each_input:.0f} µs an input", "", None


def planning(bench):
    def lengths(count, sigma):
        values = np.random.default_rng(0).lognormal(np.log(8192 / 5) - sigma**2 / 2, sigma, count)
        return values.clip(1, 8192).astype(np.int64)

    def rows(sizes):
        source = Source(sizes, np.ones_like(sizes), np.array([0, len(sizes)]), None)
        return plan_epoch([source], Recipe(8192, True, None, True, 0, None, "samples"), 0).rows

    fills = [(sizes := lengths(100_000, sigma)).sum() / 8192 / rows(sizes) for sigma in (0.25, 0.5, 1)]
    what = "Fill of packed rows: 100,000 log-normal lengths, mean a fifth of the window, sigma 0.25, 0.5 and 1"
    yield what, ", ".join(f"{fill:.2%}" for fill in fills), "99%", min(fills) >= 0.99
    sizes, started = lengths(round(10_000_000 * bench.scale), 1), time.perf_counter()
    rows(sizes)
    yield under("Packing 10,000,000 samples", time.perf_counter() - started, 30)

    sizes = lengths(1_000_000, 1)
    columns = {name: np.full(len(sizes), 8192) if name == "context" else sizes for name in BUDGET.names}
    rejected = sizes % 20 == 0
    columns |= {
        "id": [f"clips/{index:07}.mp4" for index in range(len(sizes))],
        "model": np.full(len(sizes), "vit-b16"),
        "status": np.where(rejected, "rejected", "ok"),
        "reason": [f"clips/{index:07}.mp4: no such file" * bool(bad) for index, bad in enumerate(rejected)],
        "parts": 1 - rejected,
        "video_seconds": sizes / 196,
        "estimate": np.zeros(len(sizes), bool),
    }
    pq.write_table(pa.table(columns, BUDGET), bench.work / "budget.parquet")
    report = bench.patchweave("report", bench.work / "budget.parquet", "-o", bench.work / "report.html")
    megabytes = (bench.work / "report.html").stat().st_size / 1e6
    result = f"{report.seconds:.1f} s, {megabytes:.2f} MB"
    yield "`report` on 1,000,000 budget rows", result, "under 10 s and 5 MB", report.seconds < 10 and megabytes < 5


def loader(bench):
    tars, dataset, arrays = bench.inputs.folder("tars"), bench.work / "tokens", bench.work / "arrays"
    for folder in (dataset, arrays):
        shutil.rmtree(folder, ignore_errors=True)
    bench.patchweave("build", tars, "-o", dataset)
    bench.peer("datasets-convert", dataset, output=arrays)
    shutil.rmtree(arrays / "cache")
    program = f"""
import time
from patchweave import Loader
started = time.perf_counter()
images = sum(len(batch["item_grids"]) for batch in Loader({str(dataset)!r}, 32, context=256))
print(images, time.perf_counter() - started)"""
    runs = (
        (dataset, lambda: bench.python(program)),
        (tars, lambda: bench.peer("webdataset-loader", tars)),
        (arrays, lambda: bench.peer("datasets-loader", arrays / "saved")),
    )

    def rate(run):
        images, seconds = map(float, run().output.split())
        return images / seconds

    rates = [(_forget(folder) or rate(run), rate(run)) for folder, run in runs]
    for cache, (ours, *peers) in zip(("cold", "warm"), zip(*rates, strict=True), strict=True):
        for name, theirs, target in zip(
            ("WebDataset + `DataLoader` on the JPEGs", "`datasets` on the same arrays"), peers, (5, 2), strict=True
        ):
            result = f"{ours:,.0f} against {theirs:,.0f} images a second: {ours / theirs:.1f}x"
            yield f"Loader against {name}, {cache} cache", result, f"{target}x", ours >= target * theirs
    shutil.rmtree(dataset), shutil.rmtree(arrays)


def _forget(folder):
    os.sync()
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


CHECKS = {check.__name__: check for check in (start_up, cores, long_videos, scale, planning, loader)}
