"""Reduces a budget of any length to what the terminal and the page show."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from patchweave.loading.packing import pack
from patchweave.plan.budget import STATUSES
from patchweave.plan.facts import Integers
from patchweave.plan.profile import Profile
from patchweave.stores.arrays import as_numpy
from patchweave.stores.table import STORES

_SUMMED = (
    "images", "videos", "frames", "text_tokens", "control_tokens", "visual_tokens", "audio_tokens", "sequence_tokens",
    "patches", "image_bytes", "video_seconds", "parts",
)  # fmt: skip
_LARGEST, _PACKED = 10, 20_000
_POSITION_BYTES = 9  # in a sample table


@dataclass(slots=True)
class Cause:
    """The inputs that have one status for one kind of reason."""

    status: str
    kind: str
    example_id: str
    example: str
    count: int = 0


@dataclass(slots=True)
class Statistics:
    """Budget totals and length distribution for one model."""

    model: str
    context: int
    estimate: bool
    statuses: Counter[str] = field(default_factory=Counter)
    sums: Counter[str] = field(default_factory=Counter)
    largest: list[dict[str, Any]] = field(default_factory=list)
    causes: dict[tuple[str, str], Cause] = field(default_factory=dict)
    # For each input that could be read, before any overflow policy:
    lengths: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    video_seconds: Any = field(default_factory=lambda: np.zeros(0))
    kept_lengths: Integers = field(default_factory=lambda: np.zeros(0, np.int64))  # after it, for each sample

    @property
    def inputs(self) -> int:
        return self.statuses.total()

    @property
    def past_window(self) -> int:
        return int((self.lengths > self.context).sum())

    @property
    def ordered_statuses(self) -> dict[str, int]:
        return {status: self.statuses[status] for status in STATUSES if self.statuses[status]}

    @property
    def common_causes(self) -> list[Cause]:
        return sorted(self.causes.values(), key=lambda cause: -cause.count)

    @property
    def percentiles(self) -> dict[str, int]:
        if not len(self.lengths):
            return {}
        values = np.percentile(self.lengths, [0, 50, 90, 99, 100], method="inverted_cdf")
        return dict(zip(("min", "p50", "p90", "p99", "max"), map(int, values), strict=True))

    def share_within(self, context: int) -> float:
        return float((self.lengths <= context).mean()) if len(self.lengths) else 0

    def histogram(self, bins_an_octave: int) -> tuple[Any, Integers]:
        """Edges and counts. A bin includes its upper edge, and the window is an edge."""
        steps = np.ceil(np.log2(self.lengths.clip(1) / self.context) * bins_an_octave - 1e-9).astype(np.int64)
        edges = self.context * 2 ** (np.arange(steps.min() - 1, steps.max() + 1) / bins_an_octave)
        return edges, np.bincount(steps - steps.min())

    def packed_rows(self) -> int:
        """The training rows that the samples fill when packed. For many samples, scaled up from a seeded selection."""
        lengths = self.kept_lengths.clip(1, self.context)
        some = np.random.default_rng(0).permutation(lengths)[:_PACKED]
        return round(len(pack(some, self.context)[1]) * int(lengths.sum()) / max(1, int(some.sum())))

    def padding(self) -> tuple[float, float]:
        """The share of padding in full-length rows: one sample a row, and packed."""
        full_rows = self.kept_lengths.clip(1, self.context).sum() / self.context
        return (1 - full_rows / len(self.kept_lengths), 1 - full_rows / self.packed_rows()) if full_rows else (0, 0)


def gather(batches: Iterable[Any]) -> list[Statistics]:
    """Reduce Arrow tables or record batches of budget rows to statistics for each model."""
    models: dict[str, Statistics] = {}
    columns: dict[str, list[tuple[Any, ...]]] = {}
    for batch in batches:
        for model in pc.unique(batch["model"]).to_pylist():
            rows = pa.table(batch).filter(pc.equal(batch["model"], model)).combine_chunks().to_batches()[0]
            if model not in models:
                models[model] = Statistics(model, max(1, rows["context"][0].as_py()), rows["estimate"][0].as_py())
            columns.setdefault(model, []).append(_add(models[model], rows))
    for model, statistics in models.items():
        statistics.lengths, statistics.video_seconds, statistics.kept_lengths = map(
            np.concatenate, zip(*columns[model], strict=True)
        )
    return list(models.values())


def _add(statistics: Statistics, rows: Any) -> tuple[Any, ...]:
    """Add rows to the totals, and return their lengths, video seconds and kept lengths."""
    statistics.statuses.update(rows["status"].to_pylist())
    statistics.sums.update({name: pc.sum(rows[name]).as_py() for name in _SUMMED})
    lengths, kept, parts = (as_numpy(rows[name], np.int64) for name in ("input_tokens", "sequence_tokens", "parts"))
    top = rows.take(pa.array(np.argsort(-lengths, kind="stable")[:_LARGEST].tolist(), pa.int64())).to_pylist()
    candidates = statistics.largest + [row for row in top if row["input_tokens"]]
    statistics.largest = heapq.nlargest(_LARGEST, candidates, key=lambda row: row["input_tokens"])

    noted = rows.filter(
        pc.and_(pc.not_equal(rows["reason"], ""), pc.is_in(rows["status"], pa.array(["ok", "dropped", "rejected"])))
    )
    if len(noted):
        _add_causes(statistics, noted)
    readable = lengths > 0
    return (
        lengths[readable],
        as_numpy(rows["video_seconds"], np.float64)[readable],
        np.repeat(kept // parts.clip(1), parts.clip(0)),
    )


def _add_causes(statistics: Statistics, noted: Any) -> None:
    """Count rows by status and kind of reason, and keep the first of each group as its example."""
    numbered = pa.table(noted.select(["status", "reason_kind"])).append_column("row", pa.arange(0, len(noted)))
    groups = numbered.group_by(["status", "reason_kind"], use_threads=False)
    for group in groups.aggregate([("row", "min"), ("row", "count")]).to_pylist():
        key = (group["status"], group["reason_kind"])
        example = (noted[name][group["row_min"]].as_py() for name in ("id", "reason"))
        statistics.causes.setdefault(key, Cause(*key, *example)).count += group["row_count"]


def disk_range(statistics: Statistics, profile: Profile, store: str) -> tuple[int, int]:
    """The least and the most disk to expect of a store."""
    least, most = STORES[store].estimate_range(profile, statistics.sums)
    return least + (sequences := _POSITION_BYTES * statistics.sums["sequence_tokens"]), most + sequences


def disk_bytes(statistics: Statistics, profile: Profile) -> dict[str, int]:
    """The likeliest disk for each store."""
    sequences = _POSITION_BYTES * statistics.sums["sequence_tokens"]
    stores = STORES if profile.builds else {}
    return {name: store.estimate_bytes(profile, statistics.sums) + sequences for name, store in stores.items()}
