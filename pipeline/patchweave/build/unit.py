"""A worker's tasks in a build: one unit in, one shard out. Running one twice gives the same bytes."""

import functools

from msgspec.structs import replace

from patchweave import watchdog
from patchweave.build.job import BuildJob
from patchweave.build.sample import Tools, build_sample
from patchweave.errors import Rejection
from patchweave.plan.budget import totals_of
from patchweave.samples import Media, Sample, media_of
from patchweave.shards.manifest import Shard, shard_name
from patchweave.shards.reader import MediaTable
from patchweave.shards.schema import budget_table
from patchweave.shards.writer import MediaWriter, new_file, sample_table, write_tables
from patchweave.sources.blobs import prefetched, unpacked
from patchweave.state.receipts import Receipt, origin_of
from patchweave.state.units import Unit
from patchweave.storage import files
from patchweave.stores.items import ItemRecord, Payload

_tools = functools.lru_cache(maxsize=1)(Tools)


class _ShardItems:
    """The items of the shard that is being written."""

    def __init__(self, writer: MediaWriter) -> None:
        self._writer = writer
        self.rows: dict[tuple[Media, ItemRecord], int] = {}

    def find(self, media: Media, record: ItemRecord) -> int | None:
        return self.rows.get((origin_of(media), record))

    def add(self, media: Media, record: ItemRecord, payload: Payload) -> int:
        return self.rows.setdefault((origin_of(media), record), self._writer.add(record, payload))


def build_unit(job: BuildJob, unit: Unit) -> Receipt:
    """Write a unit's shard. If the store has an encoder, its media waits in staging for `encode_unit`."""
    tools, name, built = _tools(job), shard_name(unit.number, unit.revision), []
    with new_file(job.root) as file:
        writer = MediaWriter(file, tools.store)
        items = _ShardItems(writer)
        for position, sample in enumerate(map(unpacked, prefetched(unit.samples))):
            with watchdog.watching(position):
                built.append(build_sample(sample, tools, items, unit.threads))
        media = writer.publish(f"{'state/staging' if job.store.has_encoder else 'media'}/{name}.arrow")
    rows, parts = [sample.budget for sample in built], [part for sample in built for part in sample.parts.items()]
    samples = sample_table([name for name, _ in parts], [columns for _, columns in parts])
    written = write_tables(job.root, name, samples, budget_table(rows)) | {"media": media}
    shard = Shard(unit.number, unit.revision, len(rows), len(parts), writer.rows, written)
    needs_retry = [row.status == "rejected" or row.lost_items > 0 for row in rows]
    return Receipt(shard, totals_of(rows), needs_retry, [], [media for media, _ in items.rows])


def encode_unit(job: BuildJob, receipt: Receipt) -> Receipt:
    """Run the store's encoder over a unit's waiting media, on a GPU if the task was given one."""
    shard = receipt.shard
    with files.local_copy(f"{job.root}/{shard.files['media'].path}") as path, new_file(job.root) as file:
        waiting, writer = MediaTable(path, job.store.first_stage), MediaWriter(file, job.store)
        items = [(waiting.record(row), waiting.payload(row)) for row in range(len(waiting))]
        for (record, _), payload in zip(items, job.store.encode(items, _tools(job).scratch), strict=True):
            writer.add(record, payload)
        media = writer.publish(f"media/{shard.name}.arrow")
    return replace(receipt, shard=replace(shard, files=shard.files | {"media": media}))


def blame(unit: Unit, position: int, cause: str) -> Unit:
    """Return the unit with the sample that keeps crashing or stalling its worker rejected."""
    samples, suspect = list(unit.samples), unit.samples[position]
    names = ", ".join(media.name for media in media_of(suspect)[:3]) or suspect.origin
    problem = Rejection("crash", f"{names}: {cause}; --retry tries it again")
    samples[position] = Sample(suspect.id, suspect.origin, problem=problem)
    return replace(unit, samples=tuple(samples))
