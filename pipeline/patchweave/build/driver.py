"""The driver's side of `build`: list the inputs, find what is left, run it, and record it."""

import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import asdict, replace

from patchweave.build.job import BuildJob, build_job
from patchweave.build.progress import OnProgress, Progress
from patchweave.build.unit import blame, build_unit, encode_unit
from patchweave.config.settings import Settings
from patchweave.errors import Rejection
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers
from patchweave.plan.budget import Totals, add_totals
from patchweave.samples import Sample
from patchweave.sequence.vocabulary import with_chat_template
from patchweave.shards import manifest as layout
from patchweave.shards.manifest import Manifest
from patchweave.sources.discover import expand_sources
from patchweave.state import output
from patchweave.state.backlog import Backlog, find_backlog
from patchweave.state.inventory import Inventory, Stamp
from patchweave.state.receipts import Receipt, read_receipt, write_receipt
from patchweave.state.retire import without_inputs
from patchweave.state.units import Unit, build_seconds, threads_for
from patchweave.storage import files

_ENCODER_COST = 30  # times the cost of making patches
_RECORDERS = 8


class BuildSummary(Struct, frozen=True, kw_only=True):
    """The whole dataset, then what this run did to it."""

    output: str
    samples: int
    inputs: int
    totals: Totals
    context: int
    size_bytes: int
    shards: int
    vanished: int  # inputs that stay in the dataset although the sources no longer have them
    processed: int = 0
    unchanged: int = 0
    changed: int = 0
    removed: int = 0
    repaired_shards: int = 0
    unsettled: int = 0  # inputs that `watch` is waiting for
    other_files: dict[str, int] = {}  # not media, by extension
    executor: str | None = None  # `processes`, `ray` or `cluster`; None if there was no work
    seconds: float = 0


def summarise(root: str, manifest: Manifest, **this_run: object) -> BuildSummary:
    return BuildSummary(
        output=root,
        samples=sum(shard.samples for shard in manifest.shards),
        inputs=sum(shard.inputs for shard in manifest.shards),
        totals=manifest.totals,
        context=manifest.context,
        size_bytes=sum(file.size for shard in manifest.shards for file in shard.files.values()),
        shards=len(manifest.shards),
        vanished=manifest.vanished_inputs,
        **this_run,  # type: ignore[arg-type]
    )


@contextlib.contextmanager
def building(
    sources: Sequence[str], root: str, settings: Settings, workers: Workers, on_progress: OnProgress, watching: bool
) -> Iterator[Callable[[], BuildSummary]]:
    """Claim the output, and yield a function that brings it up to date with the sources."""
    expanded, job = expand_sources(sources), build_job(root, settings)

    def build_once() -> BuildSummary:
        nonlocal job
        summary = _build_once(job, expanded, workers, on_progress, watching)
        job = dataclasses.replace(job, settings=replace(settings, job=replace(settings.job, retry=False)))
        return summary

    # Workers stop before the output is tidied and unlocked.
    with output.claimed(root, job.description), workers:
        yield build_once


def _build_once(
    job: BuildJob, sources: Sequence[str], pool: Workers, on_progress: OnProgress, watching: bool
) -> BuildSummary:
    """Brings a claimed output up to date with the sources."""
    started, root = time.monotonic(), job.root
    with Inventory(job.settings, build_seconds) as inventory:
        inventory.read(
            sources, pool, job.settings.job.settle_seconds * watching, lambda count: on_progress(Progress(count))
        )
        if not watching and not files.stat(f"{root}/{layout.SETTINGS}"):
            inventory.refuse_empty()
        if inventory.has_conversations:
            job = dataclasses.replace(job, vocabulary=with_chat_template(job.vocabulary, job.profile.tokenizer))
            output.refuse_other_files(root, job.files)
        backlog = find_backlog(root, inventory, job.settings.job)
        has_work = bool(backlog.cuts or backlog.repairs or backlog.retirements)
        if has_work:
            output.begin(root, job.description, job.files, backlog.first_number)
            _retire(job, backlog)
            _run_units(job, backlog, inventory, pool, on_progress)
    finished = [backlog.finished[number] for number in sorted(backlog.finished)]
    manifest = Manifest(
        **asdict(job.description),
        totals=add_totals(totals for _, totals in finished),
        vanished_inputs=backlog.verdicts["vanished"],
        shards=[shard for shard, _ in finished if shard.inputs],
    )
    if finished and (has_work or not _is_committed(root, manifest)):
        output.commit(root, manifest)
    return summarise(
        root,
        manifest,
        processed=sum(cut.inputs for cut in backlog.cuts.values()),
        unchanged=backlog.verdicts["unchanged"],
        changed=backlog.verdicts["changed"],
        removed=backlog.verdicts["removed"],
        repaired_shards=len(backlog.repairs),
        unsettled=inventory.unsettled,
        other_files=inventory.other_files,
        executor=pool.name,
        seconds=time.monotonic() - started,
    )


def _is_committed(root: str, manifest: Manifest) -> bool:
    if files.stat(f"{root}/{layout.UNFINISHED}") or not files.stat(f"{root}/{layout.MANIFEST}"):
        return False
    return files.read_bytes(f"{root}/{layout.MANIFEST}") == layout.to_json(manifest)


def _retire(job: BuildJob, backlog: Backlog) -> None:
    for number, keys in backlog.retirements.items():
        receipt = without_inputs(job.root, job.description, read_receipt(job.root, number), keys)
        backlog.finished[number] = (receipt.shard, receipt.totals)


def _run_units(job: BuildJob, backlog: Backlog, inventory: Inventory, pool: Workers, on_progress: OnProgress) -> None:
    seconds = sum(cut.seconds for cut in backlog.cuts.values())
    total = sum(cut.inputs for cut in backlog.cuts.values())
    pool.start(seconds * (_ENCODER_COST if job.store.has_encoder else 1), job.store.has_encoder)
    pool.check_paths(f"{job.root}/{layout.SETTINGS}")
    pool.share(job)
    stamps: dict[int, list[Stamp]] = {}

    def tasks() -> Iterator[Task]:
        for number in backlog.repairs:
            unit, stamps[number] = _repair_unit(read_receipt(job.root, number), inventory)
            yield Task(build_unit, unit, blame=blame)
        # Long videos first, so that none is left running alone at the end.
        for number, cut in sorted(backlog.cuts.items(), key=lambda entry: -entry[1].seconds * (entry[1].inputs == 1)):
            stamps[number] = inventory.stamps(cut)
            yield Task(
                build_unit,
                Unit(number, inventory.samples(cut), threads=threads_for(cut, seconds, pool.count)),
                blame=blame,
            )

    def then(task: Task, built: Receipt) -> Task | None:
        return (
            Task(encode_unit, built, wants_gpu=True) if job.store.has_encoder and task.function is build_unit else None
        )

    done, done_seconds = 0, 0.0
    on_progress(Progress(0, total))
    recording: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_RECORDERS) as recorders:
        for _, built in pool.run(tasks(), then):
            number = built.shard.number
            recording.append(recorders.submit(_record, job, built, stamps.pop(number)))
            while recording and (recording[0].done() or len(recording) > 2 * _RECORDERS):
                recording.popleft().result()
            backlog.finished[number] = (built.shard, built.totals)
            if cut := backlog.cuts.get(number):
                done, done_seconds = done + cut.inputs, done_seconds + cut.seconds
                on_progress(Progress(done, total, done_seconds / seconds))
        for future in recording:
            future.result()


def _repair_unit(receipt: Receipt, inventory: Inventory) -> tuple[Unit, list[Stamp]]:
    samples, stamps = [], []
    for stamp in map(Stamp._make, receipt.stamps):
        lost = Sample(
            stamp.key,
            stamp.key,
            problem=Rejection("missing", f"{stamp.key}: its shard was damaged, and the sources no longer have it"),
        )
        samples.append(inventory.sample(stamp.key) or lost)
        stamps.append(inventory.stamp(stamp.key)[0] or stamp._replace(fingerprint=0, home=0))
    return Unit(receipt.shard.number, tuple(samples), receipt.shard.revision), stamps


def _record(job: BuildJob, built: Receipt, stamps: list[Stamp]) -> None:
    write_receipt(job.root, replace(built, stamps=list(stamps)))
    files.remove(f"{job.root}/state/staging/{built.shard.name}.arrow")
