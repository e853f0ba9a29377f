"""Samples from record to arrays. `build`, `Processor` and `check` all come through `build_samples`."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from patchweave import watchdog
from patchweave.build.job import BuildJob
from patchweave.build.planning import Prepared, Tokeniser, lose, prepare, prober
from patchweave.errors import SampleError
from patchweave.plan.budget import BudgetRow, rejected_row
from patchweave.plan.overflow import Row, items_of
from patchweave.plan.profile import ItemPlan
from patchweave.samples import Media, Sample, part_id
from patchweave.sequence.assemble import assemble
from patchweave.sequence.attachment import attach_previous
from patchweave.stores.items import ItemRecord, Payload
from patchweave.stores.scratch import Scratch
from patchweave.stores.source import PlannedItem

_Numbers = dict[tuple[Media, ItemPlan], int]  # that `Items` gave to a sample's items
_Given = TypeVar("_Given")
_Made = TypeVar("_Made")


class Items(Protocol):
    """Where a sample's items go. Each gets a number there, and one that is there already is not decoded again."""

    def find(self, media: Media, record: ItemRecord) -> int | None: ...

    def add(self, media: Media, record: ItemRecord, payload: Payload) -> int: ...


class CollectedItems(list[tuple[ItemRecord, Payload]]):
    """Keeps a sample's items in memory."""

    def find(self, media: Media, record: ItemRecord) -> None:
        return None

    def add(self, media: Media, record: ItemRecord, payload: Payload) -> int:
        self.append((record, Payload(payload.data.copy(), payload.piece_ends)))
        return len(self) - 1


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

    def prepare(self, sample: Sample, lost: Mapping[Media, str]) -> Prepared:
        return prepare(sample, self.job.profile, self.job.settings, self.tokenise, self.probe, lost)


def build_samples(
    samples: Mapping[int, Sample], tools: Tools, items: Items, threads: int = 1
) -> dict[int, BuiltSample]:
    """Plan, decode and tokenise a few samples. Their keys are the places that the watchdog names after a crash.

    Each step is done for all before the next, since decoding pushes the other steps out of the processor's cache.
    """
    built: dict[int, BuiltSample] = {}

    def for_each(values: Mapping[int, _Given], step: Callable[[Sample, _Given], _Made]) -> dict[int, _Made]:
        made = {}
        with watchdog.watching():
            for place, value in values.items():
                watchdog.move_to(place)
                try:
                    made[place] = step(samples[place], value)
                except SampleError as error:
                    built[place] = BuiltSample(rejected_row(samples[place].id, tools.job.profile, error.rejection), {})
        return made

    planned = for_each(samples, lambda sample, _: tools.prepare(sample, {}))
    stored = for_each(planned, lambda sample, prepared: _store(sample, prepared, tools, items, threads))
    built |= for_each(stored, lambda sample, result: _assembled(sample, *result, tools.job))
    return {place: built[place] for place in samples}


def build_sample(sample: Sample, tools: Tools, items: Items) -> BuiltSample:
    return build_samples({0: sample}, tools, items)[0]


def _store(sample: Sample, prepared: Prepared, tools: Tools, items: Items, threads: int) -> tuple[Prepared, _Numbers]:
    """Store a sample's items. A web document is planned again without each image that fails."""
    lost: dict[Media, str] = {}
    while True:
        numbers, failures = _store_items(sample, prepared, tools, items, threads)
        if not failures:
            return prepared, numbers
        lost |= failures
        prepared = tools.prepare(sample, lost)


def _assembled(sample: Sample, prepared: Prepared, numbers: _Numbers, job: BuildJob) -> BuiltSample:
    parts = {}
    for part, row in enumerate(prepared.rows, 1):
        own = [numbers[prepared.probes[item.number].media, item.plan] for item in items_of(row)]
        name = part_id(sample.id, part) if prepared.budget.status == "split" else sample.id
        parts[name] = _columns(row, prepared, job, own)
    return BuiltSample(prepared.budget, parts)


def _store_items(
    sample: Sample, prepared: Prepared, tools: Tools, items: Items, threads: int
) -> tuple[_Numbers, dict[Media, str]]:
    """Make a sample's new items, and add them only once all have been tried.

    Return the number that `items` gave each, and why a web document lost those that it did.
    """
    limits = tools.job.settings.sources
    planned = ((prepared.probes[item.number], item.plan) for row in prepared.rows for item in items_of(row))
    sources = {
        (probe.media, plan): PlannedItem(probe, plan, tools.store.patching, limits, threads) for probe, plan in planned
    }
    numbers = {key: n for key, item in sources.items() if (n := items.find(key[0], item.record)) is not None}
    new = {key: item for key, item in sources.items() if key not in numbers}
    *offsets, size = itertools.accumulate(map(tools.store.max_bytes, new.values()), initial=0)
    made, failures = {}, {}
    with tools.scratch.holding(size):
        for (key, item), offset in zip(new.items(), offsets, strict=True):
            try:
                made[key] = offset, tools.store.make(item, tools.scratch, offset)
            except SampleError as error:
                failures[key[0]] = lose(sample, error)
        with watchdog.paused():
            for key, place in made.items():
                numbers[key] = items.add(key[0], new[key].record, tools.scratch.payload(*place))
    return numbers, failures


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
