"""A worker's tasks in a build: one unit in, one shard out. Running one twice gives the same bytes."""

import functools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from patchweave import watchdog
from patchweave.build.items import Loan, UnitItems, copy_loans
from patchweave.build.job import BuildJob
from patchweave.build.sample import BuiltSample, Tools, build_samples
from patchweave.errors import Rejection
from patchweave.plan.budget import totals_of
from patchweave.samples import Sample, blobs_of, media_of
from patchweave.shards.manifest import ShardFile, shard_name
from patchweave.shards.reader import MediaTable
from patchweave.shards.schema import budget_table
from patchweave.shards.writer import MediaWriter, new_file, sample_table, write_shard
from patchweave.sources.blobs import unpacked
from patchweave.sources.prefetch import prefetched
from patchweave.state.earlier import Holding
from patchweave.state.inputs import INPUT, UNKNOWN, Flag, over_items
from patchweave.state.receipts import Receipt, pack_origins
from patchweave.storage import files

_GROUP_SAMPLES, _GROUP_BYTES = 32, 2**22
_tools = functools.lru_cache(maxsize=1)(Tools)


class Edit(NamedTuple):
    """The built input that a unit's input is a new version of."""

    shard: str
    row: int
    id: str
    lost_items: int  # the new version may go without no more than that


class Unit(Struct, frozen=True):
    """The work of one task. Dictionaries are keyed by an input's place in the unit."""

    pickles: list[bytes]
    repeats: dict[int, int] = {}  # the number to add to an id that is taken
    number: int = 0
    inputs: bytes = b""  # INPUT rows
    edits: dict[int, Edit] = {}
    earlier: list[Holding] = []
    threads: int = 1  # changes only speed

    def samples(self) -> list[Sample]:
        """Return the samples, under the ids that they get in the dataset."""
        samples: list[Sample] = list(map(pickle.loads, self.pickles))
        for place, number in self.repeats.items():
            samples[place] = replace(samples[place], id=f"{samples[place].id}#{number}")
        for place, edit in self.edits.items():
            samples[place] = replace(samples[place], id=edit.id)
        return samples


@dataclass(frozen=True, slots=True)
class UnitResult:
    receipt: Receipt | None  # None if every input was declined
    declined: dict[int, str]  # the edits that came out poorer than what they would replace, with the kind of reason
    decoded_items: int
    waiting_loans: list[Loan] | None = None  # set while the media waits for `encode_unit`


def build_unit(job: BuildJob, unit: Unit) -> UnitResult:
    """Write a unit's shard. If the store has an encoder, what was decoded waits in staging for `encode_unit`."""
    tools, name = _tools(job), shard_name(unit.number, 0)
    built: dict[int, tuple[Sample, BuiltSample]] = {}
    declined, contents = {}, []
    with new_file(job.root) as file:
        writer = MediaWriter(file, tools.store)
        items = UnitItems(job.root, writer, job.store, unit.earlier)
        for group in _groups(unit):
            samples = {}
            with watchdog.watching():
                for place, listed in group.items():
                    watchdog.move_to(place)
                    samples[place] = unpacked(listed)
            for place, result in build_samples(samples, tools, items, unit.threads).items():
                if _is_poorer(result, unit.edits.get(place), job.settings.job.prune):
                    declined[place] = result.budget.reason_kind
                    continue
                built[place] = (group[place], result)
                contents += [items.content(media) if result.parts else UNKNOWN for media in media_of(samples[place])]
        if not built:
            return UnitResult(None, declined, 0)
        decoded, whole = writer.rows, items.whole_loan()
        rows, waits = items.rows(bool(whole)), job.store.has_encoder and not whole
        if not (whole or waits):
            copy_loans(items.loans, job.store, writer)
        folder = "state/staging" if waits else "media"
        media, length = whole or (writer.publish(f"{folder}/{name}.arrow"), decoded + len(items.loans))
    receipt = _write_shard(job, unit, built, np.array(contents, np.uint64), items, rows, media, length)
    return UnitResult(receipt, declined, decoded, items.loans if waits else None)


def encode_unit(job: BuildJob, result: UnitResult) -> UnitResult:
    """Run the store's encoder over a unit's waiting media, on a GPU if the task was given one."""
    assert result.receipt
    shard = result.receipt.shard
    with files.local_copy(f"{job.root}/{shard.files['media'].path}") as path, new_file(job.root) as file:
        waiting, writer = MediaTable(path, job.store.first_stage), MediaWriter(file, job.store)
        items = [(waiting.record(row), waiting.payload(row)) for row in range(len(waiting))]
        for (record, _), payload in zip(items, job.store.encode(items, _tools(job).scratch), strict=True):
            writer.add(record, payload)
        copy_loans(result.waiting_loans or [], job.store, writer)
        shard = replace(shard, files=shard.files | {"media": writer.publish(f"media/{shard.name}.arrow")})
    return UnitResult(replace(result.receipt, shard=shard), result.declined, result.decoded_items)


def blame(unit: Unit, place: int, cause: str) -> Unit:
    """Return the unit with the sample that keeps crashing or stalling its worker rejected."""
    suspect: Sample = pickle.loads(unit.pickles[place])
    names = ", ".join(media.name for media in media_of(suspect)[:3]) or suspect.origin
    blamed = replace(suspect, problem=Rejection("crash", f"{names}: {cause}; --retry tries it again"))
    return replace(unit, pickles=[*unit.pickles[:place], pickle.dumps(blamed), *unit.pickles[place + 1 :]])


def _groups(unit: Unit) -> Iterator[dict[int, Sample]]:
    """Yield runs of a unit's samples, by place, that are small enough to be held in memory together."""
    group: dict[int, Sample] = {}
    held = 0
    for place, sample in enumerate(prefetched(unit.samples())):
        size = len(unit.pickles[place]) + sum(blob.size for blob in blobs_of(sample))
        if group and (held + size > _GROUP_BYTES or len(group) == _GROUP_SAMPLES):
            yield group
            group, held = {}, 0
        group[place] = sample
        held += size
    yield group


def _is_poorer(result: BuiltSample, edit: Edit | None, prune: bool) -> bool:
    """Tell whether an edit would leave less than was built. `prune` allows that, but not for a passing fault."""
    budget = result.budget
    if edit is None or (prune and budget.reason_kind not in ("unreadable", "crash")):
        return False
    return budget.status == "rejected" or budget.lost_items > edit.lost_items


def _write_shard(
    job: BuildJob,
    unit: Unit,
    built: dict[int, tuple[Sample, BuiltSample]],
    contents: np.typing.NDArray[np.uint64],
    items: UnitItems,
    rows: np.typing.NDArray[np.int64],
    media: ShardFile,
    length: int,
) -> Receipt:
    """Write the sample table and the budget. `rows` turns the numbers that `items` gave out into media rows."""
    inputs, stored = np.frombuffer(unit.inputs, INPUT)[list(built)], items.stored(rows)
    budget = [result.budget for _, result in built.values()]
    inputs["content"], inputs["lost"] = over_items(inputs, contents), [min(row.lost_items, 2**16 - 1) for row in budget]
    is_unreadable = [row.reason_kind == "unreadable" or row.lost_items > 0 for row in budget]
    inputs["flags"] &= ~np.uint16(Flag.is_unreadable)
    inputs["flags"][(inputs["content"] == UNKNOWN) & is_unreadable] |= int(Flag.is_unreadable)
    inputs["flags"][[row.parts > 0 for row in budget]] |= int(Flag.has_sample)
    samples = [
        columns
        | {"id": name, "position": position, "meta": sample.meta}
        | {"item_rows": rows[columns["item_rows"]], "item_hashes": stored["content"][columns["item_rows"]]}
        for (sample, result), position in zip(built.values(), inputs["position"].tolist(), strict=True)
        for name, columns in result.parts.items()
    ]
    used = np.unique(np.concatenate([rows[:0], *(sample["item_rows"] for sample in samples)]))
    table = sample_table(samples, job.settings.dataset.keep)
    return Receipt(
        write_shard(job.root, unit.number, 0, table, budget_table(budget), media, length),
        totals_of(budget),
        job.description.text_rules,
        inputs.tobytes(),
        stored[np.isin(rows, used)].tobytes(),
        [row.id for row in budget],
        pack_origins(dict(zip(rows.tolist(), items.media, strict=True))),
        [(edit.shard, edit.row) for place, edit in unit.edits.items() if place in built],
    )
