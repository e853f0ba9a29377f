"""The driver's side of `build`: list the inputs, have `state` say what to do, hand out the units, and record them."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from patchweave.build.feed import Feed
from patchweave.build.identify import identify
from patchweave.build.job import BuildJob, build_job
from patchweave.build.listing import Findings, Inputs, waves
from patchweave.build.progress import OnProgress, Progress
from patchweave.build.scheduling import Cut, Naming, cut_segment
from patchweave.build.summary import BuildSummary, summarise
from patchweave.build.unit import Edit, Unit, UnitResult, blame, build_unit, encode_unit
from patchweave.config.settings import Settings
from patchweave.errors import UsageError
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers
from patchweave.shards import manifest as layout
from patchweave.state import output
from patchweave.state.decide import NO_PARTNER, Action, Decision, decide, note_whereabouts, spare_damaged_shards
from patchweave.state.earlier import Earlier, Shelf, reused_shelf, shelf_of
from patchweave.state.ids import Ids
from patchweave.state.inputs import INPUT, UNKNOWN, Flag, Indices, Mask, Rows, has, version_of
from patchweave.state.ledger import Ledger
from patchweave.state.settings import first_difference
from patchweave.state.unchanged import Unchanged
from patchweave.state.units import threads_for

_ENCODER_COST = 30  # times the cost of making patches
_LONG_SECONDS = 72  # a job with that much work in tars starts before they are all listed


@contextlib.contextmanager
def building(
    feed: Feed, root: str, settings: Settings, workers: Workers, on_progress: OnProgress, is_watching: bool
) -> Iterator[Callable[[], BuildSummary]]:
    """Claim the output, and yield a function that brings it up to date with the sources."""
    if not is_watching:
        feed.sources()  # names an absent one before any weights are downloaded
    old = layout.read_manifest(settings.job.reuse) if settings.job.reuse else None
    job = build_job(root, settings, output.read_output(root)[0] or old)
    reused = reused_shelf(settings.job.reuse, old, job.description) if settings.job.reuse and old else None

    def build_once() -> BuildSummary:
        nonlocal job
        description, before = output.read_output(root)  # again, since another build may have come and gone
        if description and (difference := first_difference(description, job.description)):
            raise UsageError(f"{root} was built with {difference}. Use the same settings, or another output.")
        with contextlib.closing(Ledger(root, held, before, job.description, job.files)) as ledger:
            try:
                summary = _Build(job, feed, ledger, reused, workers, on_progress).run(is_watching)
            except layout.DamagedFile as error:
                if error.root == root:
                    ledger.report_damaged_file(error.path)
                raise
        if job.settings.job.retry:
            job = dataclasses.replace(job, settings=replace(settings, job=replace(settings.job, retry=False)))
        return summary

    with output.claimed(root) as held, workers:  # workers stop before the output is tidied and unlocked
        yield build_once


def _indices(mask: Mask, start: int, stop: int) -> Indices:
    return np.arange(start, stop, dtype=np.int32)[mask[start:stop]]


class _Build:
    """One pass over the sources."""

    def __init__(
        self, job: BuildJob, feed: Feed, ledger: Ledger, reused: Shelf | None, workers: Workers, on_progress: OnProgress
    ) -> None:
        self._job, self._feed, self._ledger, self._workers, self._on_progress = job, feed, ledger, workers, on_progress
        self._built, self._reused = ledger.built, [reused] if reused else []
        self._findings, self._counts = Findings(), Counter[str]()
        self._unchanged = Unchanged(ledger.built.inputs, ledger.actions == Action.undecided, job.settings.job.retry)
        self._ids: Ids | None = None
        self._running: dict[int, tuple[float, Indices]] = {}  # each unit's seconds, and its inputs' partners
        self._inputs, self._seconds, self._done_seconds, self._is_listed = 0, 0.0, 0.0, False

    def run(self, is_watching: bool) -> BuildSummary:
        started, ledger = time.monotonic(), self._ledger
        self._workers.share(self._job)
        units: dict[int, Unit] = {}

        def tasks() -> Iterator[Task | None]:
            for unit in self._units(is_watching):
                yield Task(build_unit, units.setdefault(unit.number, unit), blame=blame) if unit else None

        def then(_: Task, result: UnitResult) -> Task | None:
            return None if result.waiting_loans is None else Task(encode_unit, result, wants_gpu=True)

        for task, result in self._workers.run(tasks(), then, ledger.tick):
            self._record(units.pop(result.receipt.shard.number if result.receipt else task.argument.number), result)
        manifest, retired_bytes = ledger.finish(ledger.first_position + self._findings.inputs)
        left = {shard.name for shard in manifest.shards}
        is_left = {index: self._built.receipts[index].shard.name in left for index in ledger.damage}
        fates = ("it was built again", "its sources are gone, so it stays as it is; restore either, or --prune it")
        return summarise(
            self._job.root,
            manifest,
            **self._counts,
            repaired_shards=len(is_left) - sum(is_left.values()),
            damaged=[f"{problem}; {fates[is_left[index]]}" for index, problem in ledger.damage.items()],
            retired_bytes=retired_bytes,
            other_files=self._findings.other_files,
            unused_fields=self._findings.unused_fields,
            executor=self._workers.name,
            seconds=time.monotonic() - started,
        )

    def _start(self, seconds: float) -> None:
        store = self._job.store
        self._workers.start(seconds * (_ENCODER_COST if store.has_encoder else 1), store.has_encoder)

    def _start_for_listing(self, packed_seconds: float = 0) -> None:
        """Unless Ray was asked for, or the job is plainly long, child processes list and the choice waits for that."""
        if self._job.settings.job.ray or (packed_seconds > _LONG_SECONDS and not len(self._built.inputs)):
            self._start(packed_seconds)

    def _is_changed(self, listed: Rows) -> Mask:
        is_unchanged, rows = self._unchanged.take(listed)
        self._ledger.actions[rows] = Action.keep
        self._counts["unchanged"] += len(rows)
        return ~is_unchanged

    def _may_start(self) -> bool:
        """Tell whether what is listed so far can be decided without the rest."""
        if len(self._built.inputs):
            return self._feed.is_stream and not self._ledger.damage
        has_fields = self._findings.kept_fields >= set(self._job.settings.dataset.keep)
        return has_fields and (self._feed.is_stream or self._workers.name is not None)

    def _units(self, is_watching: bool) -> Iterator[Unit | None]:
        settings, findings = self._job.settings, self._findings
        settle_seconds = settings.job.settle_seconds * is_watching
        batches = self._feed.batches(settings, self._workers, findings, settle_seconds, self._start_for_listing)
        noted = (self._show_progress() or batch for batch in batches)  # type: ignore[func-returns-value]
        for wave in waves(
            noted, findings, self._ledger.first_position, self._is_changed, self._may_start, self._feed.is_stream
        ):
            if wave is None:
                yield None
                continue
            listed, self._is_listed = wave
            if self._is_listed and not len(self._built.inputs) and (findings.inputs or not is_watching):
                findings.refuse_empty()
                findings.refuse_absent_fields(settings.dataset.keep)
            yield from self._wave_units(listed, self._decide(listed))

    def _decide(self, listed: Inputs) -> Decision:
        ledger, built, settings = self._ledger, self._built, self._job.settings.job
        shelves = [built.stored, *(shelf.stored for shelf in self._reused)]
        is_migrating = has(built.inputs, Flag.is_unplaced)
        if len(built.inputs) or self._reused:
            identify(listed, built.inputs, shelves, self._workers, self._start_for_listing)
        ledger.is_updated[built.shard_of(np.flatnonzero(is_migrating))] = True
        is_open = ledger.actions == Action.undecided
        if not self._is_listed:
            is_open &= np.isin(built.inputs["place"], listed.rows["place"])
        sources = self._feed.source_hashes() if self._is_listed else None
        decision = decide(listed.rows, built.inputs, settings, sources, is_open)
        if ledger.damage:
            spare_damaged_shards(decision, built.inputs, built.shard_of(np.arange(len(is_open))))
        ledger.actions[is_open] = decision.built[is_open]
        self._counts["unchanged"] += int((decision.listed == Action.keep).sum())
        self._counts["unsettled"] += int(has(listed.rows, Flag.is_unsettled).sum())
        self._counts["removed"] += int(((decision.built == Action.remove) & has(built.inputs, Flag.has_sample)).sum())
        ledger.is_updated[built.shard_of(note_whereabouts(decision, listed.rows, built.inputs))] = True
        return decision

    def _wave_units(self, listed: Inputs, decision: Decision) -> Iterator[Unit]:
        has_work, built, settings = decision.has_work, self._built, self._job.settings
        if not has_work.any():
            return
        is_edit = decision.partners != NO_PARTNER
        # Cutting as a stopped build did, and leaving out what it finished, gives the bytes of an unbroken build.
        is_cut = has_work.copy()
        is_cut[is_edit] |= has(built.inputs, Flag.is_recent)[decision.partners[is_edit]]
        earlier = self._earlier(listed, self._edits_recent(decision))
        self._ids = self._ids or Ids(built.inputs["id"][~self._frees_id()])
        naming = Naming(listed, settings.sources.duplicate_ids == "reject")
        cuts: list[tuple[int, Cut]] = []
        segments = list(itertools.pairwise([0, *listed.segment_stops]))
        for start, stop in segments:
            chosen, is_last = _indices(is_cut, start, stop), self._is_listed and stop == len(listed)
            for cut in cut_segment(listed, chosen, earlier, settings.job.shard_samples, is_last):
                if len(rows := cut.rows[has_work[cut.rows]]):
                    cuts.append((self._ledger.take_number(), dataclasses.replace(cut, rows=rows)))
        for start, stop in segments:
            naming.claim(self._ids, _indices(has_work & ~is_edit, start, stop))
        left = sum(cut.seconds for _, cut in cuts)
        self._inputs, self._seconds = self._inputs + int(has_work.sum()), self._seconds + left
        self._start(left if self._is_listed else left * self._feed.times_longer(len(listed)))
        is_first = not self._ledger.has_begun
        self._ledger.begin()
        if is_first:
            self._workers.check_paths(f"{self._job.root}/{layout.SETTINGS}")
        self._show_progress()
        # Long videos first, so that none is left running alone at the end.
        for number, cut in sorted(cuts, key=lambda entry: -entry[1].seconds * (entry[1].seconds > 6)):
            threads = threads_for(cut.seconds, left if self._is_listed else math.inf, self._workers.count)
            yield replace(self._unit(listed, decision, naming, earlier, number, cut), threads=threads)
            left -= cut.seconds

    def _frees_id(self) -> Mask:
        """Tell which built inputs give up their ids. A pruned sample's is not given to another in the same build."""
        return np.asarray((self._ledger.actions == Action.remove) & ~has(self._built.inputs, Flag.has_sample))

    def _edits_recent(self, decision: Decision) -> bool:
        return bool((has(self._built.inputs, Flag.is_recent) & ~np.isin(decision.built, (0, Action.keep))).any())

    def _earlier(self, listed: Inputs, with_recent: bool) -> Earlier:
        own = shelf_of(self._built)
        is_sound = np.array([media.file.path not in self._ledger.damaged_media for media in own.media], bool)
        usable = is_sound & (with_recent | ~self._ledger.is_recent)
        reused = ((shelf, np.ones(len(shelf.media), bool)) for shelf in self._reused)
        return Earlier([(own, usable), *reused], listed.items["content"])

    def _unit(
        self, listed: Inputs, decision: Decision, naming: Naming, earlier: Earlier, number: int, cut: Cut
    ) -> Unit:
        built, partners = self._built, decision.partners[cut.rows]
        positions = listed.rows["position"][cut.rows]
        is_edit = partners != NO_PARTNER
        positions[is_edit] = built.inputs["position"][partners[is_edit]]  # an edit keeps its place and its id
        order = np.argsort(positions, kind="stable")
        chosen, partners = cut.rows[order], partners[order]
        inputs, edits = listed.rows[chosen], {}
        inputs["position"] = positions[order]
        for place in np.flatnonzero(partners != NO_PARTNER).tolist():
            row = int(partners[place])
            shard, before = int(built.shard_of(np.array(row))), built.inputs[row]
            name, offset = built.receipts[shard].shard.name, row - int(built.input_starts[shard])
            edits[place], inputs["id"][place] = Edit(name, offset, built.id_of(row), int(before["lost"])), before["id"]
        contents = listed.items["content"][listed.items_of(chosen)[0]]
        holdings = earlier.holdings(contents[contents != UNKNOWN], cut.media_file)
        self._running[number] = (cut.seconds, partners)
        return replace(naming.unit_of(chosen), number=number, inputs=inputs.tobytes(), edits=edits, earlier=holdings)

    def _record(self, unit: Unit, result: UnitResult) -> None:
        ledger, built = self._ledger, self._built
        ledger.record(unit.number, result.receipt)
        seconds, partners = self._running.pop(unit.number)
        for place, kind in result.declined.items():
            row, partners[place] = partners[place], NO_PARTNER
            ledger.actions[row], ledger.is_updated[built.shard_of(row)] = Action.vanished, True
            built.inputs["declined"][row] = version_of(np.frombuffer(unit.inputs, INPUT)[place : place + 1])[0]
            built.inputs["flags"][row] |= int(Flag.is_unreadable) * (kind == "unreadable")
        replaced = partners[partners != NO_PARTNER]
        ledger.actions[replaced] = Action.remove
        before = built.inputs[replaced]
        is_outdated = has(before, Flag.is_outdated)
        self._counts["rewritten"] += int(is_outdated.sum())
        self._counts["changed"] += int((~is_outdated & ~has(before, Flag.is_damaged)).sum())
        self._counts["processed"] += len(partners)
        self._counts["decoded_items"] += result.decoded_items
        self._done_seconds += seconds
        self._show_progress()

    def _show_progress(self) -> None:
        if self._is_listed and self._seconds:
            self._on_progress(Progress(self._counts["processed"], self._inputs, self._done_seconds / self._seconds))
        else:
            self._on_progress(Progress(self._findings.inputs, built=self._counts["processed"]))
