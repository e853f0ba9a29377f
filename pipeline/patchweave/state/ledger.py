"""Records a build as it goes: a receipt for each unit, snapshots of dataset.json, and at the end what was replaced."""

import functools
import json
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import xxhash
from msgspec.structs import asdict, replace

from patchweave.errors import UsageError
from patchweave.plan.budget import add_totals
from patchweave.shards import manifest as layout
from patchweave.shards.description import Description
from patchweave.shards.integrity import DAMAGED, report_damage
from patchweave.shards.manifest import Manifest
from patchweave.shards.verify import problems_with_shards
from patchweave.state import output
from patchweave.state.built import Built, read_built, read_whole
from patchweave.state.decide import Action
from patchweave.state.ids import Ids
from patchweave.state.inputs import STORED, Flag, Mask, has
from patchweave.state.receipts import Receipt, write_receipt
from patchweave.state.revise import revise
from patchweave.storage import files, lock

_SNAPSHOT_SECONDS = 1
_SNAPSHOT_SHARE = 0.05  # of the time, so that a large dataset's snapshots come less often
_RECORDERS = 8


class _Member(NamedTuple):
    """One of the shards that name a media file."""

    brief: Receipt
    stays: Mask  # for each of its inputs
    read: Callable[[], Receipt]
    may_change: bool
    is_updated: bool = False
    is_damaged: bool = False


class Ledger:
    """The state of a locked output during one build."""

    def __init__(
        self,
        root: str,
        held: lock.Lock,
        before: Manifest | None,
        description: Description,
        own_files: Mapping[str, bytes],
    ) -> None:
        self.root, self._held, self._before = root, held, before
        self._description, self._own_files = description, own_files
        self._hashes = {name: xxhash.xxh3_128_hexdigest(data) for name, data in own_files.items()}
        self._refuse_other_files()
        self.first_number, self.first_position = (before.next_shard or 0, before.next_position) if before else (0, 0)
        self.built: Built = read_built(root, before)
        receipts = self.built.receipts
        self.is_recent = np.array([receipt.shard.number >= self.first_number for receipt in receipts], bool)
        self.damage, self.damaged_media = self._find_damage()
        self.built.flag(self.is_recent, Flag.is_recent)
        self.built.flag([receipt.text_rules != description.text_rules for receipt in receipts], Flag.is_outdated)
        self.built.flag([index in self.damage for index in range(len(receipts))], Flag.is_damaged)
        self.actions = np.where(self.built.is_replaced, np.uint8(Action.remove), np.uint8(Action.undecided))
        self.is_updated = np.zeros(len(receipts), bool)  # which receipts have changed in memory
        self._new: dict[int, Receipt] = {}
        self._partly_used: set[int] = set()  # new shards that name a media file with rows that they do not use
        self._taken = {receipt.shard.number for receipt in receipts}
        self._next_number, self._open_numbers = self.first_number, set[int]()
        self._recorders = ThreadPoolExecutor(_RECORDERS)
        self._recording: deque[tuple[Future[None], Receipt]] = deque()
        self._next_snapshot, self._shown = 0.0, len(before.shards) if before else 0
        self.has_begun = False

    @functools.cached_property
    def ids(self) -> Ids:
        """The ids in use. A rejection that goes gives up its own, but a pruned sample's stays taken for this build."""
        return Ids(self.built.inputs["id"][(self.actions != Action.remove) | has(self.built.inputs, Flag.has_sample)])

    def close(self) -> None:
        self._recorders.shutdown()

    def begin(self) -> None:
        """Mark the dataset as unfinished, before anything else is written."""
        if not self.has_begun:
            self.has_begun = True
            if not files.stat(f"{self.root}/{layout.SETTINGS}"):
                files.write_bytes(self.root, layout.SETTINGS, layout.to_json(self._description))
            self._write_own_files()
            if self._before:
                self._held.publish(layout.MANIFEST, layout.to_json(replace(self._before, is_finished=False)))

    def take_number(self) -> int:
        """Return the lowest free number, which gives a resumed build the names of an unbroken one."""
        while self._next_number in self._taken:
            self._next_number += 1
        self._taken.add(self._next_number)
        self._open_numbers.add(self._next_number)
        return self._next_number

    def record(self, number: int, receipt: Receipt | None) -> None:
        """Start to record a finished unit. Other threads wait for the disk, so that workers need not."""
        self._held.check()
        if receipt is None:
            self._open_numbers.remove(number)
            return
        if np.count_nonzero(np.bincount(np.frombuffer(receipt.stored, STORED)["row"])) < receipt.shard.items:
            self._partly_used.add(number)
        self._recording.append((self._recorders.submit(self._write_new, receipt), receipt.brief()))
        self._collect(at_most=2 * _RECORDERS)

    def tick(self) -> None:
        """Publish the shards that are finished, in order, if it is time. Edits wait for the end of the build."""
        self._collect(at_most=2 * _RECORDERS)
        started = time.monotonic()
        if started < self._next_snapshot or not self._new:
            return
        limit = min(self._open_numbers, default=self._next_number + 1)
        shown = {shard.number for shard in self._before.shards} if self._before else set()
        receipts = [
            receipt
            for receipt in (*self.built.receipts, *self._new.values())
            if receipt.shard.number in shown or (receipt.shard.number < limit and not receipt.has_edits)
        ]
        is_news = len(receipts) > self._shown
        if is_news:
            self._shown = len(receipts)
            vanished = self._before.vanished_inputs if self._before else 0
            manifest = self._manifest(receipts, vanished, self.first_number, self.first_position)
            self._held.publish(layout.MANIFEST, layout.to_json(replace(manifest, is_finished=False)))
        self._next_snapshot = started + max(_SNAPSHOT_SECONDS * is_news, (time.monotonic() - started) / _SNAPSHOT_SHARE)

    def finish(self, next_position: int) -> tuple[Manifest, int]:
        """Take out what was replaced or removed, and publish the result. Return it, and the size of retired files."""
        self._collect(at_most=0)
        stays = self.actions != Action.remove
        if not stays.all() or self.is_updated.any() or self.is_recent.any():
            self.begin()
        receipts = self._revised(stays)
        vanished = int(((self.actions == Action.vanished) & has(self.built.inputs, Flag.has_sample)).sum())
        positions = [r.shard.positions[1] + 1 for r in receipts if r.shard.positions]
        next_position = max(self.first_position, *positions, next_position * bool(self._new))
        next_number = max(self.first_number, max(self._taken, default=-1) + 1)
        manifest = self._manifest(receipts, vanished, next_number, next_position)
        if not (receipts or self._before):
            return manifest, 0
        data, path = layout.to_json(manifest), f"{self.root}/{layout.MANIFEST}"
        self._write_own_files()
        if not files.stat(path) or files.read_bytes(path) != data:
            self._held.publish(layout.MANIFEST, data)
            files.write_bytes(self.root, output.LAST_MANIFEST, data)
        self._held.check()
        names = {shard.name for shard in manifest.shards}
        damaged = (self.built.receipts[index].shard for index in self.damage)
        report_damage(self.root, [shard.number for shard in damaged if shard.name in names])
        return manifest, output.sweep(self.root, manifest)

    def report_damaged_file(self, path: str) -> None:
        """Leave word for the next build, which then builds the shards with that file again."""
        shards = [receipt.shard for receipt in self.built.receipts]
        numbers = [
            s.number for i, s in enumerate(shards) if i in self.damage or path in (f.path for f in s.files.values())
        ]
        report_damage(self.root, numbers)

    def _write_new(self, receipt: Receipt) -> None:
        write_receipt(self.root, receipt)
        files.remove(f"{self.root}/state/staging/{receipt.shard.name}.arrow")  # if it waited there for an encoder

    def _collect(self, at_most: int) -> None:
        while self._recording and (self._recording[0][0].done() or len(self._recording) > at_most):
            future, receipt = self._recording.popleft()
            future.result()
            self._new[receipt.shard.number] = receipt
            self._open_numbers.remove(receipt.shard.number)

    def _revised(self, stays: Mask) -> list[Receipt]:
        """Return the receipts of all shards, after revising those that lose inputs or whose media has unused rows."""
        sharing: defaultdict[str, list[_Member]] = defaultdict(list)
        for index, brief in enumerate(self.built.receipts):
            own = stays[self.built.rows_of(index)]
            is_updated, is_damaged = bool(self.is_updated[index]), index in self.damage
            read, may_change = functools.partial(self.built.current, index), is_updated or self.is_recent[index]
            member = _Member(brief, own, read, may_change or not own.all(), is_updated, is_damaged)
            sharing[brief.shard.files["media"].path].append(member)
        for number, brief in sorted(self._new.items()):
            read, own = functools.partial(read_whole, self.root, brief.shard.name), np.ones(brief.shard.inputs, bool)
            sharing[brief.shard.files["media"].path].append(_Member(brief, own, read, number in self._partly_used))
        return [receipt for members in sharing.values() for receipt in self._revise_sharing(members)]

    def _revise_sharing(self, members: Sequence[_Member]) -> Iterator[Receipt]:
        staying = [member for member in members if member.stays.any()]
        if not any(member.may_change for member in members):
            yield from (member.brief for member in members)
        elif staying:
            self._held.check()
            whole = [(member.read(), member.stays) for member in staying]
            is_sound = not any(member.is_damaged for member in staying)
            revised = revise(self.root, self._description.open_store(), whole, is_sound)
            for member, receipt in zip(staying, revised, strict=True):
                if member.is_updated or receipt.shard != member.brief.shard:
                    write_receipt(self.root, receipt)
                yield receipt.brief()

    def _manifest(self, receipts: Sequence[Receipt], vanished: int, next_number: int, next_position: int) -> Manifest:
        receipts = sorted(receipts, key=lambda receipt: receipt.shard.number)
        return Manifest(
            **asdict(self._description),
            totals=add_totals(receipt.totals for receipt in receipts),
            vanished_inputs=vanished,
            outdated_inputs=sum(r.shard.inputs for r in receipts if r.text_rules != self._description.text_rules),
            next_shard=next_number,
            next_position=next_position,
            file_hashes=self._hashes,
            shards=[receipt.shard for receipt in receipts],
        )

    def _find_damage(self) -> tuple[dict[int, str], set[str]]:
        """Check the shards that `verify` reported, which may since have been restored, and those of a wrong size."""
        report = f"{self.root}/{DAMAGED}"
        reported = json.loads(files.read_bytes(report)) if files.stat(report) else []
        sizes = {f"{t}/{n}": e.size for t in layout.TABLES for n, e in files.list_entries(f"{self.root}/{t}").items()}
        damage, media = {}, set()
        for index, shard in enumerate(receipt.shard for receipt in self.built.receipts):
            is_suspect = shard.number in reported or any(sizes.get(f.path) != f.size for f in shard.files.values())
            is_suspect = is_suspect or any(has(self.built.inputs[self.built.rows_of(index)][:1], Flag.is_damaged))
            if is_suspect and (
                problem := problems_with_shards(self.root, self._description, [shard]).get(shard.number)
            ):
                damage[index] = problem.message
                media |= {shard.files["media"].path} if problem.spoils_media else set()
        return damage, media

    def _refuse_other_files(self) -> None:
        before = self._before
        if before and before.text_rules == self._description.text_rules:
            for name in before.file_hashes.keys() | self._hashes.keys() if before.file_hashes else ():
                if before.file_hashes.get(name) != self._hashes.get(name):
                    what = name.partition(".")[0].replace("_", " ")
                    raise UsageError(f"{self.root} was built with another {what}. Use the same settings, or --reuse.")

    def _write_own_files(self) -> None:
        for name, data in self._own_files.items():
            if not files.stat(f"{self.root}/{name}") or files.read_bytes(f"{self.root}/{name}") != data:
                files.write_bytes(self.root, name, data)
