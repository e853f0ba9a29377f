"""The media table of the shard that a unit writes. An item that an earlier build stored is borrowed, not decoded."""

import contextlib
import itertools
import os
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from patchweave.build.identify import hash_item
from patchweave.samples import Media
from patchweave.shards.integrity import checked_copy, sized_copy
from patchweave.shards.manifest import ShardFile
from patchweave.shards.reader import MediaTable
from patchweave.shards.writer import MediaWriter
from patchweave.state.earlier import Holding, MediaFile
from patchweave.state.inputs import STORED, Indices, size_of, stamp_of
from patchweave.storage import files
from patchweave.stores.base import Store
from patchweave.stores.items import ItemRecord, Payload

Loan = tuple[MediaFile, int]  # a row of an earlier media file


class UnitItems:
    """Numbers a unit's items as they come. Their rows are known only at the end, from `rows`."""

    def __init__(self, root: str, writer: MediaWriter, store: Store, earlier: Sequence[Holding]) -> None:
        self.media: list[Media] = []
        self._root, self._writer, self._store, self._earlier = root, writer, store, earlier
        self._numbers: dict[tuple[int, ItemRecord], int] = {}
        self._places: list[int | Loan] = []
        self._contents: dict[int, int] = {}
        self._tables: dict[MediaFile, MediaTable] = {}

    def content(self, media: Media) -> int:
        if (stamp := stamp_of(media)) not in self._contents:
            self._contents[stamp] = hash_item(media)
        return self._contents[stamp]

    def find(self, media: Media, record: ItemRecord) -> int | None:
        # Hashed before it is decoded, so that a file which changes meanwhile is seen to have changed.
        content, key = self.content(media), _key(media, record)
        if key not in self._numbers and (loan := self._loan(content, record)):
            self._note(key, media, loan)
        return self._numbers.get(key)

    def add(self, media: Media, record: ItemRecord, payload: Payload) -> int:
        if (key := _key(media, record)) not in self._numbers:  # one sample may name a file in two ways
            self._note(key, media, self._writer.add(record, payload))
        return self._numbers[key]

    @property
    def loans(self) -> list[Loan]:
        return sorted(
            {place for place in self._places if not isinstance(place, int)}, key=lambda p: (p[0].file.path, p)
        )

    def whole_loan(self) -> tuple[ShardFile, int] | None:
        """Return the earlier file that holds all of the unit's items, and its length, if the shard can name it."""
        lenders = {lender for lender, _ in self.loans}
        if self._writer.rows or len(lenders) != 1:
            return None
        (lender,) = lenders
        file = lender.file if lender.root == self._root else _linked(lender, self._root)
        return (file, len(self._tables[lender])) if file else None

    def rows(self, is_whole_loan: bool) -> Indices:
        """Return each item's row. Unless the shard names an earlier file, copied rows follow the decoded ones."""
        copied = {loan: loan[1] if is_whole_loan else self._writer.rows + n for n, loan in enumerate(self.loans)}
        return np.array([place if isinstance(place, int) else copied[place] for place in self._places], np.int32)

    def stored(self, rows: Indices) -> np.typing.NDArray[np.void]:
        facts = zip(self._numbers, self.media, rows.tolist(), strict=True)
        return np.array([(stamp, self._contents[stamp], size_of(m), row) for (stamp, _), m, row in facts], STORED)

    def _note(self, key: tuple[int, ItemRecord], media: Media, place: int | Loan) -> None:
        self._numbers[key] = len(self._places)
        self._places.append(place)
        self.media.append(media)

    def _loan(self, content: int, record: ItemRecord) -> Loan | None:
        for root, file, rows in self._earlier:
            if content in rows:
                if (lender := MediaFile(root, file)) not in self._tables:
                    with sized_copy(root, file) as path:
                        self._tables[lender] = MediaTable(path, self._store)
                records = {row: self._tables[lender].record(row) for row in rows[content]}
                alike = [row for row, found in records.items() if replace(found, source=record.source) == record]
                if root != self._root:
                    alike = [row for row in alike if self._store.may_pass_on(record, self._tables[lender].payload(row))]
                if alike:  # of two files with the same bytes, each takes its own row
                    return lender, next((row for row in alike if records[row] == record), alike[0])
        return None


def copy_loans(loans: Sequence[Loan], store: Store, writer: MediaWriter) -> None:
    """Add borrowed items to a media table, once their file has been checked against its hash."""
    for lender, rows in itertools.groupby(loans, key=lambda loan: loan[0]):
        with checked_copy(*lender) as path:
            table = MediaTable(path, store)
        for _, row in rows:
            writer.add(table.record(row), table.payload(row))


def _key(media: Media, record: ItemRecord) -> tuple[int, ItemRecord]:
    return stamp_of(media), replace(record, source="")


def _linked(lender: MediaFile, root: str) -> ShardFile | None:
    """Give another dataset's file a name in this one too, where both are on one file system."""
    file = replace(lender.file, path=f"media/reused-{lender.file.xxh3_128[:16]}.arrow")
    if files.is_remote(root) or files.is_remote(lender.root):
        return None
    try:
        os.makedirs(f"{root}/media", exist_ok=True)
        with contextlib.suppress(FileExistsError):  # another shard names it too
            os.link(f"{lender.root}/{lender.file.path}", f"{root}/{file.path}")
    except OSError:
        return None
    return file
