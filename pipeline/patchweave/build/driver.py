"""The driver's side of `build`: list the inputs, have `state` say what to do, hand out the units, and record them."""

import contextlib
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from patchweave.build.feed import Feed
from patchweave.build.findings import Findings
from patchweave.build.identify import identify
from patchweave.build.job import BuildJob, build_job
from patchweave.build.listed import Inputs
from patchweave.build.listing import Batch
from patchweave.build.progress import OnProgress, Progress
from patchweave.build.scheduling import Schedule
from patchweave.build.summary import BuildSummary, summarise
from patchweave.build.unit import Unit, UnitResult, blame, build_unit, encode_unit
from patchweave.build.waves import waves
from patchweave.config.settings import Settings
from patchweave.errors import UsageError
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers
from patchweave.shards import manifest as layout
from patchweave.shards.integrity import DamagedFile
from patchweave.state import output
from patchweave.state.decide import NO_PARTNER, Action, Decision, decide, note_whereabouts, spare_damaged_shards
from patchweave.state.earlier import Shelf, reused_shelf
from patchweave.state.inputs import INPUT, Flag, Indices, Mask, Rows, has, version_of
from patchweave.state.ledger import Ledger
from patchweave.state.settings import first_difference
from patchweave.state.unchanged import Unchanged
from patchweave.state.units import threads_for

_ENCODER_COST = 30  # times the cost of making patches
_LONG_UNIT_SECONDS = 6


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
            except DamagedFile as error:
                if error.root == root:
                    ledger.report_damaged_file(error.path)
                raise
        if job.settings.job.retry:
            job = dataclasses.replace(job, settings=replace(settings, job=replace(settings.job, retry=False)))
        return summary

    with output.claimed(root) as held, workers:  # workers stop before the output is tidied and unlocked
        yield build_once


class _Build:
    """One pass over the sources."""

    def __init__(
        self, job: BuildJob, feed: Feed, ledger: Ledger, reused: Shelf | None, workers: Workers, on_progress: OnProgress
    ) -> None:
        self._job, self._feed, self._ledger, self._workers, self._on_progress = job, feed, ledger, workers, on_progress
        self._built, self._reused = ledger.built, [reused] if reused else []
        self._findings, self._counts = Findings(), Counter[str]()
        self._unchanged = Unchanged(ledger.built.inputs, ledger.actions == Action.undecided, job.settings.job.retry)
        self._running: dict[int, tuple[float, Indices]] = {}  # each unit's seconds, and its inputs' partners
        self._inputs, self._seconds, self._done_seconds = 0, 0.0, 0.0
        self._inputs_to_come: int | None = None  # after the present wave; None while listing goes on
        self._cost = _ENCODER_COST if job.store.has_encoder else 1

    @property
    def _is_last_wave(self) -> bool:
        return self._inputs_to_come == 0

    def run(self, is_watching: bool) -> BuildSummary:
        started, ledger = time.monotonic(), self._ledger
        self._workers.share(self._job)
        self._workers.wants_gpu = self._job.store.has_encoder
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

    def _is_changed(self, listed: Rows) -> Mask:
        """Note the unchanged inputs of a batch as kept, and tell which are the others."""
        is_unchanged, rows = self._unchanged.take(listed)
        self._ledger.actions[rows] = Action.keep
        self._counts["unchanged"] += len(rows)
        return ~is_unchanged

    def _may_start(self, seconds: float) -> bool:
        """Tell whether the inputs so far, with that much work, can be decided and built without the rest."""
        if len(self._built.inputs):
            return self._feed.is_stream and not self._ledger.damage
        has_fields = self._findings.kept_fields >= set(self._job.settings.dataset.keep)
        is_executor_known = self._job.settings.job.ray or self._workers.name
        return has_fields and bool(
            self._feed.is_stream or is_executor_known or self._workers.is_worth_ray(seconds * self._cost)
        )

    def _units(self, is_watching: bool) -> Iterator[Unit | None]:
        """List the inputs and yield their units, or None while a stream has nothing new."""
        settings, findings = self._job.settings, self._findings
        settle_seconds = settings.job.settle_seconds * is_watching

        def batches() -> Iterator[Batch | None]:
            for batch in self._feed.batches(settings, self._workers, findings, settle_seconds):
                yield batch
                self._show_progress()

        rules = (self._is_changed, self._may_start, self._feed.is_stream, settings.sources.duplicate_ids == "reject")
        for wave in waves(batches(), findings, self._ledger.first_position, *rules):
            if wave is None:
                yield None
                continue
            listed, self._inputs_to_come = wave
            if self._is_last_wave and not len(self._built.inputs) and (findings.inputs or not is_watching):
                findings.refuse_empty()
                findings.refuse_absent_fields(settings.dataset.keep)
            yield from self._wave_units(listed, self._decide(listed))

    def _decide(self, listed: Inputs) -> Decision:
        """Hash what may have been built before, ask `decide` about a wave, and note its answer in the ledger."""
        ledger, built, settings = self._ledger, self._built, self._job.settings.job
        shelves = [built.stored, *(shelf.stored for shelf in self._reused)]
        is_migrating = has(built.inputs, Flag.is_unplaced)
        if len(built.inputs) or self._reused:
            identify(listed, built.inputs, shelves, self._workers)
        ledger.is_updated[built.shard_of(np.flatnonzero(is_migrating))] = True
        is_open = ledger.actions == Action.undecided
        if not self._is_last_wave:
            is_open &= np.isin(built.inputs["place"], listed.rows["place"])
        sources = self._feed.source_hashes() if self._is_last_wave else None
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
        if not (inputs := int(decision.has_work.sum())):
            return
        schedule = Schedule(listed, decision, self._ledger, self._reused, self._job.settings, self._is_last_wave)
        seconds = {number: cut.seconds for number, cut in schedule.cuts.items()}
        left = sum(seconds.values())
        self._inputs, self._seconds = self._inputs + inputs, self._seconds + left
        to_come = self._feed.inputs_after(len(listed)) if self._inputs_to_come is None else self._inputs_to_come
        self._workers.start(self._cost * left * (1 + to_come / len(listed)))
        if not self._ledger.has_begun:
            self._ledger.begin()
            self._workers.check_paths(f"{self._job.root}/{layout.SETTINGS}")
        self._show_progress()
        # Long videos first, so that none is left running alone at the end.
        for number in sorted(seconds, key=lambda number: -seconds[number] * (seconds[number] > _LONG_UNIT_SECONDS)):
            unit, partners = schedule.unit(number)
            self._running[number] = (seconds[number], partners)
            threads = threads_for(seconds[number], left if self._is_last_wave else math.inf, self._workers.count)
            yield replace(unit, threads=threads)
            left -= seconds[number]

    def _record(self, unit: Unit, result: UnitResult) -> None:
        """Note a finished unit. What it replaces goes when the build ends, and what it could not replace stays."""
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
        if self._inputs_to_come is not None and self._seconds:
            total = self._inputs + self._inputs_to_come
            fraction = self._done_seconds / self._seconds * self._inputs / total
            self._on_progress(Progress(self._counts["processed"], total, fraction))
        else:
            self._on_progress(Progress(self._findings.inputs, built=self._counts["processed"]))
