"""The worker's side of `build`: one unit in, one shard out. Running it twice gives the same bytes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import astuple, replace

from patchweave import watchdog
from patchweave.errors import SampleError
from patchweave.media.items import Probe
from patchweave.plan.budget import BudgetRow, rejected_row, totals_of
from patchweave.plan.overflow import items_of
from patchweave.plan.profile import ItemPlan
from patchweave.run.job import BuildJob
from patchweave.run.payloads import Item, PayloadMaker
from patchweave.run.prepare import LostItem, Prepared, Tokeniser, lose, prepare, prober
from patchweave.run.receipts import Built, origin_of, publish_shard, waiting_path
from patchweave.run.units import Unit
from patchweave.samples import Media, Sample, blobs_of, part_id
from patchweave.sequence.assemble import assemble
from patchweave.sequence.attachment import attach_previous
from patchweave.shards.schema import ItemRecord, Payload, budget_table
from patchweave.shards.writer import ShardWriter, writing_shard
from patchweave.sources.blobs import prefetched, unpacked

_GROUP_SAMPLES, _GROUP_BYTES = 32, 2**24

_Key = tuple[Media, ItemPlan]


@dataclass(slots=True)
class _Progress:
    job: BuildJob
    unit: Unit
    writer: ShardWriter
    probe: Callable[[Media], Probe]
    stored: dict[_Key, int] = field(default_factory=dict)  # media rows, so that each is stored once
    ready: dict[_Key, Payload] = field(default_factory=dict)  # made ahead of their samples


@functools.lru_cache(maxsize=1)
def _tools(job: BuildJob) -> tuple[Tokeniser, PayloadMaker]:
    return Tokeniser(job.vocabulary), PayloadMaker(job)


def build_unit(job: BuildJob, unit: Unit) -> Built:
    description = job.description
    if description.store == "features":  # patches first; `encode_unit` then replaces the media file
        description = replace(description, store="patches", width=description.patching.patch_length)
    with writing_shard(job.root, description) as writer:
        progress = _Progress(job, unit, writer, prober(job.options, [job.profile]))
        rows = [row for group in _groups(prefetched(unit.samples)) for row in _build_group(progress, group)]
        shard, staged = writer.finish(unit.number, unit.revision, budget_table(rows))
    flawed = [row.status == "rejected" or row.lost_items > 0 for row in rows]
    built = Built(shard, totals_of(rows), flawed, [origin_of(media) for media, _ in progress.stored], staged)
    if job.description.store == "features":
        built = replace(built, staged={waiting_path(path): local for path, local in staged.items()})
        return publish_shard(job.root, built)
    return built if job.driver_publishes else publish_shard(job.root, built)


def _groups(samples: Sequence[Sample]) -> Iterator[dict[int, Sample]]:
    """A few samples at a time, by position."""
    group: dict[int, Sample] = {}
    size = 0
    for position, sample in enumerate(samples):
        group[position] = unpacked(sample)
        size += sum(blob.size for blob in blobs_of(sample))
        if len(group) == _GROUP_SAMPLES or size > _GROUP_BYTES or position == len(samples) - 1:
            yield group
            group, size = {}, 0


def _build_group(progress: _Progress, samples: dict[int, Sample]) -> list[BudgetRow]:
    """Stage by stage: decoding and projecting push the interpreter out of the cache, and it runs far slower cold."""
    rows: dict[int, BudgetRow] = {}
    plans: dict[int, Prepared] = {}

    def for_each(stage: Callable[[Sample, int], Prepared]) -> None:
        for position in [position for position in samples if position not in rows]:
            with watchdog.watching(position):
                try:
                    plans[position] = stage(samples[position], position)
                except SampleError as error:
                    rows[position] = rejected_row(samples[position].id, progress.job.profile, str(error))

    for_each(lambda sample, _: _prepare(progress, sample, {}))
    _make_images_ahead(progress, plans)
    for_each(lambda sample, position: _store_what_decodes(progress, sample, plans[position]))
    return [rows.get(position) or _add_sequences(progress, samples[position], plans[position]) for position in samples]


def _prepare(progress: _Progress, sample: Sample, lost: dict[Media, str]) -> Prepared:
    job = progress.job
    return prepare(sample, job.profile, job.options, _tools(job)[0], progress.probe, lost)


def _make_images_ahead(progress: _Progress, plans: dict[int, Prepared]) -> None:
    """As many as fit in a group's memory. `_store_items` makes the others, and meets any failure again."""
    maker, room = _tools(progress.job)[1], _GROUP_BYTES
    progress.ready.clear()
    if progress.job.options.store == "encoded":
        return
    chosen: dict[_Key, tuple[int, Item]] = {}
    for position, prepared in plans.items():
        for key, item in _new_items(progress, prepared).items():
            if item[1].kind == "image" and key not in chosen and (size := maker.memory_needed(item)) <= room:
                chosen[key], room = (position, item), room - size
    pictures = []
    for key, (position, item) in chosen.items():
        with watchdog.watching(position), contextlib.suppress(LostItem):
            pictures.append((key, maker.image_pixels(item)))
    progress.ready.update([(key, maker.image_payload(key[1], pixels)) for key, pixels in pictures])


def _store_what_decodes(progress: _Progress, sample: Sample, prepared: Prepared) -> Prepared:
    """A web document is planned again without each image that fails."""
    lost: dict[Media, str] = {}
    while True:
        try:
            _store_items(progress, prepared)
        except LostItem as error:
            lost[error.media] = lose(sample, error)
            prepared = _prepare(progress, sample, lost)
        else:
            return prepared


def _add_sequences(progress: _Progress, sample: Sample, prepared: Prepared) -> BudgetRow:
    job = progress.job
    for part, row in enumerate(prepared.rows, 1):
        sequence = assemble(row, prepared.text, prepared.framing, job.profile, job.vocabulary.control_ids)
        starts, stops = ([span[side] for span in sequence.item_spans] for side in (0, 1))
        media_rows = [progress.stored[prepared.probes[item.number].media, item.plan] for item in items_of(row)]
        columns = {
            "input_ids": sequence.input_ids,
            "attachment": attach_previous(starts, len(sequence.input_ids)),
            "loss_mask": sequence.loss_mask,
            "token_types": sequence.token_types,
            "roles": sequence.roles,
            "item_rows": np.array(media_rows, np.int32),
            "item_starts": np.array(starts, np.int32),
            "item_stops": np.array(stops, np.int32),
        }
        is_split = prepared.budget.status == "split"
        progress.writer.add_sample(part_id(sample.id, part) if is_split else sample.id, columns)
    return prepared.budget


def _new_items(progress: _Progress, prepared: Prepared) -> dict[_Key, Item]:
    planned = ((prepared.probes[item.number], item.plan) for row in prepared.rows for item in items_of(row))
    return {key: (probe, plan) for probe, plan in planned if (key := (probe.media, plan)) not in progress.stored}


def _store_items(progress: _Progress, prepared: Prepared) -> None:
    maker, new = _tools(progress.job)[1], _new_items(progress, prepared)
    items = [item for key, item in new.items() if key not in progress.ready]
    with maker.scratch.holding(sum(map(maker.room_needed, items))):
        payloads = iter(maker.make(items, progress.unit.threads) if items else ())
        with watchdog.paused():
            for key in new:
                payload = progress.ready.get(key) or next(payloads)
                progress.stored[key] = progress.writer.media.add(_record(*key), payload)


def _record(media: Media, plan: ItemPlan) -> ItemRecord:
    assert plan.shape.placement
    size, times = (plan.width, plan.height), (plan.frame_seconds, plan.step_seconds)
    return ItemRecord(plan.kind, media.name, *size, plan.grid, astuple(plan.shape.placement), *times)
