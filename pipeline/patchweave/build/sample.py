"""One sample from record to arrays. `build`, `Processor` and `check` all come through `build_sample`."""

import itertools
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from patchweave import watchdog
from patchweave.build.job import BuildJob
from patchweave.build.planning import LostItem, Prepared, Tokeniser, lose, prepare, prober
from patchweave.errors import SampleError
from patchweave.plan.budget import BudgetRow, rejected_row
from patchweave.plan.overflow import Row, items_of
from patchweave.samples import Media, Sample, part_id
from patchweave.sequence.assemble import assemble
from patchweave.sequence.attachment import attach_previous
from patchweave.stores.items import ItemRecord, Payload
from patchweave.stores.scratch import Scratch
from patchweave.stores.source import PlannedItem


class Items(Protocol):
    """Where a sample's items go. Each has a row there, and one that is there already is not decoded again."""

    def find(self, media: Media, record: ItemRecord) -> int | None: ...

    def add(self, media: Media, record: ItemRecord, payload: Payload) -> int: ...


@dataclass(frozen=True, slots=True)
class BuiltSample:
    budget: BudgetRow
    parts: dict[str, dict[str, Any]]  # the sample table's list columns by id: none if it is not kept, several if split


class Tools:
    """What a process sets up once for a job."""

    def __init__(self, job: BuildJob) -> None:
        self.job, self.store = job, job.store.first_stage
        self.tokenise = Tokeniser(job.vocabulary)
        self.probe = prober(job.settings, [job.profile])
        self.scratch = Scratch(job.root)


def build_sample(sample: Sample, tools: Tools, items: Items, threads: int = 1) -> BuiltSample:
    """Plan, decode and tokenise a sample. A web document is planned again without each image that fails."""
    job = tools.job
    lost: dict[Media, str] = {}
    try:
        while True:
            prepared = prepare(sample, job.profile, job.settings, tools.tokenise, tools.probe, lost)
            try:
                item_rows = _store_items(prepared, tools, items, threads)
                break
            except LostItem as error:
                lost[error.media] = lose(sample, error)
    except SampleError as error:
        return BuiltSample(rejected_row(sample.id, job.profile, error.rejection), {})
    parts = {
        part_id(sample.id, number) if prepared.budget.status == "split" else sample.id: _columns(
            row, prepared, job, rows
        )
        for number, (row, rows) in enumerate(zip(prepared.rows, item_rows, strict=True), 1)
    }
    return BuiltSample(prepared.budget, parts)


def _store_items(prepared: Prepared, tools: Tools, items: Items, threads: int) -> list[list[int]]:
    """Make a sample's new items, and add them only once all have decoded. Return the items' rows for each part."""
    planned = [[(prepared.probes[item.number], item.plan) for item in items_of(row)] for row in prepared.rows]
    sources = {
        (probe.media, plan): PlannedItem(probe, plan, tools.store.patching, tools.job.settings.sources, threads)
        for part in planned
        for probe, plan in part
    }
    rows = {key: row for key, item in sources.items() if (row := items.find(key[0], item.record)) is not None}
    new = {key: item for key, item in sources.items() if key not in rows}
    *offsets, size = itertools.accumulate(map(tools.store.max_bytes, new.values()), initial=0)
    with tools.scratch.holding(size):
        ends = [_make(item, at, tools) for item, at in zip(new.values(), offsets, strict=True)]
        with watchdog.paused():
            for (key, item), offset, piece_ends in zip(new.items(), offsets, ends, strict=True):
                rows[key] = items.add(key[0], item.record, tools.scratch.payload(offset, piece_ends))
    return [[rows[probe.media, plan] for probe, plan in part] for part in planned]


def _make(item: PlannedItem, offset: int, tools: Tools) -> list[int]:
    try:
        return tools.store.make(item, tools.scratch, offset)
    except SampleError as error:
        raise LostItem(item.probe.media, error) from None


def _columns(row: Row, prepared: Prepared, job: BuildJob, item_rows: list[int]) -> dict[str, Any]:
    sequence = assemble(row, prepared.text, prepared.framing, job.profile, job.vocabulary.control_ids)
    starts, stops = ([span[side] for span in sequence.item_spans] for side in (0, 1))
    return {
        "input_ids": sequence.input_ids,
        "attachment": attach_previous(starts, len(sequence.input_ids)),
        "loss_mask": sequence.loss_mask,
        "token_types": sequence.token_types,
        "roles": sequence.roles,
        "item_rows": np.array(item_rows, np.int32),
        "item_starts": np.array(starts, np.int32),
        "item_stops": np.array(stops, np.int32),
    }
