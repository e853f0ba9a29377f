"""The driver's side of `build`: list the inputs, find what is left, run it, and record it."""

import dataclasses
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import asdict

from patchweave.plan.budget import Totals, add_totals
from patchweave.run import output
from patchweave.run.backlog import Backlog, find_backlog
from patchweave.run.inventory import Inventory, Stamp
from patchweave.run.job import BuildJob
from patchweave.run.progress import OnProgress, Progress
from patchweave.run.receipts import Built, Receipt, publish_shard, read_receipt, waiting_path, write_receipt
from patchweave.run.units import Unit, build_seconds, threads_for
from patchweave.run.workers.pool import Pool
from patchweave.run.workers.tasks import Task
from patchweave.samples import Sample
from patchweave.sequence.vocabulary import with_chat_template
from patchweave.shards import manifest as layout
from patchweave.shards.manifest import Manifest
from patchweave.storage import files

_BUILD, _ENCODE = "patchweave.run.build_unit:build_unit", "patchweave.run.encode_unit:encode_unit"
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
    used_ray: bool = False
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


def build_once(
    job: BuildJob, sources: Sequence[str], pool: Pool, on_progress: OnProgress, watching: bool
) -> BuildSummary:
    """Brings a claimed output up to date with the sources."""
    started, root = time.monotonic(), job.root
    with Inventory(job.options, build_seconds) as inventory:
        inventory.read(sources, pool, job.options.settle_seconds * watching, lambda count: on_progress(Progress(count)))
        if not watching and not files.stat(f"{root}/{layout.SETTINGS}"):
            inventory.refuse_empty()
        if inventory.has_conversations:
            job = dataclasses.replace(job, vocabulary=with_chat_template(job.vocabulary, job.profile.tokenizer))
            output.refuse_other_template(job)
        backlog = find_backlog(root, inventory, job.options)
        has_work = bool(backlog.cuts or backlog.repairs or backlog.retirements)
        if has_work:
            output.begin(job, backlog.first_number)
            pool.check_paths(f"{root}/{layout.SETTINGS}")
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
        used_ray=pool.used_ray,
        seconds=time.monotonic() - started,
    )


def _is_committed(root: str, manifest: Manifest) -> bool:
    if files.stat(f"{root}/{layout.UNFINISHED}") or not files.stat(f"{root}/{layout.MANIFEST}"):
        return False
    return files.read_bytes(f"{root}/{layout.MANIFEST}") == layout.to_json(manifest)


def _retire(job: BuildJob, backlog: Backlog) -> None:
    for number, keys in backlog.retirements.items():
        from patchweave.run.retire import without_inputs  # needs pyarrow, which the driver otherwise does not

        receipt = without_inputs(job.root, job.description, read_receipt(job.root, number), keys)
        backlog.finished[number] = (receipt.shard, receipt.totals)


def _run_units(job: BuildJob, backlog: Backlog, inventory: Inventory, pool: Pool, on_progress: OnProgress) -> None:
    seconds = sum(cut.seconds for cut in backlog.cuts.values())
    total = sum(cut.inputs for cut in backlog.cuts.values())
    pool.expect([cut.seconds * (_ENCODER_COST if job.encoder else 1) for cut in backlog.cuts.values()])
    pool.share(job)
    stamps: dict[int, list[Stamp]] = {}

    def tasks() -> Iterator[Task]:
        for number in backlog.repairs:
            unit, stamps[number] = _repair_unit(read_receipt(job.root, number), inventory)
            yield Task(_BUILD, unit)
        # Long videos first, so that none is left running alone at the end.
        for number, cut in sorted(backlog.cuts.items(), key=lambda entry: -entry[1].seconds * (entry[1].inputs == 1)):
            stamps[number] = inventory.stamps(cut)
            yield Task(_BUILD, Unit(number, inventory.samples(cut), threads=threads_for(cut, seconds, pool.workers)))

    def then(task: Task, built: Built) -> Task | None:
        return Task(_ENCODE, built, wants_gpu=True) if job.encoder and task.function == _BUILD else None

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
            stamp.key, stamp.key, problem=f"{stamp.key}: its shard was damaged, and the sources no longer have it"
        )
        samples.append(inventory.sample(stamp.key) or lost)
        stamps.append(inventory.stamp(stamp.key)[0] or stamp._replace(fingerprint=0, home=0))
    return Unit(receipt.shard.number, tuple(samples), receipt.shard.revision), stamps


def _record(job: BuildJob, built: Built, stamps: list[Stamp]) -> None:
    """A unit is done only once its files are safely in place."""
    publish_shard(job.root, built)
    write_receipt(job.root, Receipt(built.shard, built.totals, built.flawed, list(stamps), built.origins))
    if job.encoder:
        files.remove(f"{job.root}/{waiting_path(built.shard.files['media'].path)}")
