"""Packing, subsets and the report, on millions of samples."""

import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from checks.rows import Row, under
from patchweave.loading.order import Source, plan_epoch
from patchweave.loading.recipe import Recipe
from patchweave.shards.schema import BUDGET


def _lengths(count, sigma):
    values = np.random.default_rng(0).lognormal(np.log(8192 / 5) - sigma**2 / 2, sigma, count)
    return values.clip(1, 8192).astype(np.int64)


def _packed_rows(lengths):
    source = Source(np.arange(len(lengths)), lengths, np.ones_like(lengths), np.zeros_like(lengths), None)
    return plan_epoch([source], Recipe(8192, pack=True), 0).rows


def packing(bench):
    fills = [(lengths := _lengths(100_000, sigma)).sum() / 8192 / _packed_rows(lengths) for sigma in (0.25, 0.5, 1)]
    what = "Fill of packed rows: 100,000 log-normal lengths, mean a fifth of the window, sigma 0.25, 0.5 and 1"
    yield Row(what, ", ".join(f"{fill:.2%}" for fill in fills), "99%", min(fills) >= 0.99)
    lengths, started = _lengths(bench.inputs.scaled(10_000_000), 1), time.perf_counter()
    _packed_rows(lengths)
    yield under("Packing 10,000,000 samples", time.perf_counter() - started, 30)


def subsets(bench):
    figures = bench.script("subsets.py", bench.scratch, max(2000, bench.inputs.scaled(2_000_000)))
    yield under("`open` of 2,000,000 samples", figures["open"]["seconds"], 0.5)
    calls = {"filter_kept": "`filter` on a kept column", "filter_budget": "`filter` on the budget", "split": "`split`"}
    for name, what in calls.items():
        yield under(f"`open` and {what}, 2,000,000 samples", figures[name]["seconds"], 2)


def report(bench):
    lengths = _lengths(bench.inputs.scaled(1_000_000), 1)
    count, is_rejected = len(lengths), lengths % 20 == 0
    columns = {field.name: lengths if field.type != pa.string() else np.full(count, "") for field in BUDGET} | {
        "id": [f"clips/{index:07}.mp4" for index in range(count)],
        "model": np.full(count, "vit-b16"),
        "context": np.full(count, 8192),
        "status": np.where(is_rejected, "rejected", "ok"),
        "reason": [f"clips/{index:07}.mp4: no such file" * bool(bad) for index, bad in enumerate(is_rejected)],
        "reason_kind": np.where(is_rejected, "missing", ""),
        "parts": 1 - is_rejected,
        "video_seconds": lengths / 196,
        "estimate": np.zeros(count, bool),
    }
    budget, page = bench.scratch / "budget.parquet", bench.scratch / "report.html"
    pq.write_table(pa.table(columns).cast(BUDGET), budget)
    seconds, megabytes = bench.patchweave("report", budget, "-o", page).seconds, page.stat().st_size / 1e6
    result = f"{seconds:.1f} s, {megabytes:.2f} MB"
    yield Row("`report` on 1,000,000 budget rows", result, "under 10 s and 5 MB", seconds < 10 and megabytes < 5)
