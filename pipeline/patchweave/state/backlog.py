"""Compares the receipts of earlier runs with today's inputs, to find what is left to do."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from patchweave.config.settings import JobSettings
from patchweave.errors import UsageError
from patchweave.plan.budget import Totals
from patchweave.shards.manifest import DAMAGED, TABLES, UNFINISHED, Shard
from patchweave.state.inventory import Inventory, Stamp
from patchweave.state.receipts import Receipt, read_receipt, receipt_numbers
from patchweave.state.units import Cut
from patchweave.storage import files

Verdict = Literal["unchanged", "changed", "retried", "removed", "vanished"]


@dataclass(slots=True)
class Backlog:
    first_number: int  # of the shards that this build adds
    finished: dict[int, tuple[Shard, Totals]] = field(default_factory=dict)
    cuts: dict[int, Cut] = field(default_factory=dict)
    repairs: list[int] = field(default_factory=list)
    retirements: dict[int, set[str]] = field(default_factory=dict)  # the keys to take out of each shard
    verdicts: Counter[Verdict] = field(default_factory=Counter)


def verdict_on(before: Stamp, needs_retry: bool, now: Stamp | None, options: JobSettings, homes: set[int]) -> Verdict:
    """What was built is never removed just because its source is gone: landing folders get cleared, and mounts fail."""
    if now is None:
        return "removed" if options.prune or (needs_retry and before.home in homes) else "vanished"
    if now.fingerprint == before.fingerprint:
        return "retried" if needs_retry and options.retry else "unchanged"
    if before.home not in homes and not options.prune and not needs_retry:
        raise UsageError(
            f"the output already has another sample called {before.key!r}, from a source that this run does not name. "
            "Name both sources to keep both samples, or pass --prune to make the output match this run's sources."
        )
    return "vanished" if now.missing_files > before.missing_files and not options.prune else "changed"


def find_backlog(root: str, inventory: Inventory, options: JobSettings) -> Backlog:
    numbers = receipt_numbers(root)
    after_all = max(numbers, default=-1) + 1
    interrupted = files.stat(f"{root}/{UNFINISHED}")
    backlog = Backlog(int(files.read_bytes(f"{root}/{UNFINISHED}")) if interrupted else after_all)
    reported = json.loads(files.read_bytes(f"{root}/{DAMAGED}")) if files.stat(f"{root}/{DAMAGED}") else []
    sizes = _file_sizes(root)

    def is_intact(shard: Shard) -> bool:
        return shard.number not in reported and all(sizes.get(f.path) == f.size for f in shard.files.values())

    def review(receipt: Receipt) -> None:
        if is_intact(receipt.shard):
            _review(receipt, backlog, inventory, options)
        else:
            backlog.repairs.append(receipt.shard.number)
            inventory.mark_done(stamp[0] for stamp in receipt.stamps)

    for number in (number for number in numbers if number < backlog.first_number):
        review(read_receipt(root, number))

    # Cutting as the interrupted build did, and skipping what it finished, gives the bytes of an unbroken build.
    backlog.cuts = dict(enumerate(inventory.pending_cuts(), backlog.first_number))
    recent = [number for number in numbers if number >= backlog.first_number]
    if all(n in backlog.cuts and read_receipt(root, n).stamps == inventory.stamps(backlog.cuts[n]) for n in recent):
        for receipt in (read_receipt(root, number) for number in recent):
            if is_intact(receipt.shard):
                backlog.finished[receipt.shard.number] = (receipt.shard, receipt.totals)
                backlog.verdicts["unchanged"] += backlog.cuts.pop(receipt.shard.number).inputs
    else:  # the inputs have changed since, so its shards count as an earlier build's
        for number in recent:
            review(read_receipt(root, number))
        backlog.first_number = after_all
        backlog.cuts = dict(enumerate(inventory.pending_cuts(), after_all))
    return backlog


def _review(receipt: Receipt, backlog: Backlog, inventory: Inventory, options: JobSettings) -> None:
    staying, leaving = [], set()
    for stamp, needs_retry in zip(map(Stamp._make, receipt.stamps), receipt.needs_retry, strict=True):
        now, unsettled = inventory.stamp(stamp.key)
        verdict = "unchanged" if unsettled else verdict_on(stamp, needs_retry, now, options, inventory.homes)
        backlog.verdicts[verdict] += 1
        staying.append(stamp.key) if verdict in ("unchanged", "vanished") else leaving.add(stamp.key)
    inventory.mark_done(staying)
    backlog.finished[receipt.shard.number] = (receipt.shard, receipt.totals)
    if leaving:
        backlog.retirements[receipt.shard.number] = leaving


def _file_sizes(root: str) -> dict[str, int]:
    return {
        f"{table}/{name}": entry.size
        for table in TABLES
        for name, entry in files.list_entries(f"{root}/{table}").items()
    }
