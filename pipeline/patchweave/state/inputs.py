"""Inputs as rows of numbers: what identifies each, and what tells whether it has changed.

Millions of inputs fit in memory this way. Receipts store these rows, so a change to a hash here needs a migration.
"""

import os
import re
from collections.abc import Sequence
from enum import IntFlag
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchweave.plan.groups import Indices as Indices
from patchweave.samples import Media

Rows = NDArray[Any]  # of one of the record types below
Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

INPUT = np.dtype([
    ("place", "<u8"),  # its container and its key there
    ("label", "<u4"),  # its given id or tar key, which moves with it
    ("source", "<u4"),
    ("id", "<u8"),
    ("text", "<u8"),  # all of it but the bytes of its media
    ("stamp", "<u8"),  # where its media lies, with sizes and times
    ("content", "<u8"),  # the bytes of its media, or UNKNOWN
    ("position", "<i8"),
    ("items", "<u4"),
    ("missing", "<u4"),  # a bit for each item whose file was not found
    ("declined", "<u4"),  # the version of it in the sources that is poorer, and so did not replace this one
    ("seconds", "<f4"),  # of work, apart from decoding
    ("lost", "<u2"),  # images that a web document went without
    ("flags", "<u2"),
])  # fmt: skip
ITEM = np.dtype([("stamp", "<u8"), ("content", "<u8"), ("size", "<u4"), ("seconds", "<f4")])
STORED = np.dtype([("stamp", "<u8"), ("content", "<u8"), ("size", "<u4"), ("row", "<i4")])  # an item in a media table

UNKNOWN, ABSENT = 0, 1  # in place of a hash of content
_ODD = 0x9E3779B97F4A7C15
_REPEAT = re.compile(r"#([2-9]|[1-9]\d{1,11})\Z")


class Flag(IntFlag):
    has_text = 1
    has_given_id = 2
    in_tar = 4
    in_stream = 8
    is_faulty = 16  # its reader rejected it
    is_unreadable = 32  # for want of permission, say, and not for what it holds
    hides_inputs = 64  # it stands for a folder or the rest of a tar that could not be listed
    is_unsettled = 128  # one of its files is still being written
    has_sample = 256
    is_unplaced = 512  # built by release 0.1, which kept no containers
    # These three follow from a row's shard, and are never stored.
    is_outdated = 1024  # its text was rendered under other rules
    is_damaged = 2048
    is_recent = 4096  # from a build that was stopped


def has(rows: Rows, flags: int) -> Mask:
    """Tell which rows have any of the flags."""
    return np.asarray(rows["flags"] & int(flags) != 0)


def hash_of(*values: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(values).encode())


def mixed(*columns: NDArray[Any]) -> Hashes:
    """Combine columns into one hash for each row."""
    result = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        result ^= column.astype(np.uint64, copy=False)
        result *= np.uint64(_ODD)
        result ^= result >> np.uint64(29)
    return result


def version_of(rows: Rows) -> NDArray[np.uint32]:
    """Hash an input's media and text together, for the `declined` column."""
    return mixed(np.where(rows["content"] == UNKNOWN, rows["stamp"], rows["content"]), rows["text"]).astype(np.uint32)


def source_hash(source: str) -> int:
    return xxhash.xxh3_64_intdigest(os.fsencode(source)) >> 1 & 0xFFFFFFFF


def id_hash(sample_id: str) -> int:
    """Hash an id so that `repeat_hash` gives those of its numbered repeats, without their text."""
    numbers: list[int] = []
    while (at := sample_id.rfind("#")) >= 0 and len(numbers) < 9 and (match := _REPEAT.match(sample_id, at)):
        sample_id = sample_id[:at]
        numbers.append(int(match[1]))
    result: int = xxhash.xxh3_64_intdigest(sample_id.encode())
    for number in reversed(numbers):
        result = repeat_hash(result, number)
    return result


def repeat_hash(base: Any, number: int) -> Any:
    """Return the hash of a numbered repeat, given an id's hash or an array of them."""
    return (base * _ODD + number) & 0xFFFFFFFFFFFFFFFF


def stamp_of(media: Media) -> int:
    """Hash what tells, without reading an item, that it is the same as before."""
    blobs = [
        (b.page, b.content_hash or (b.location or b.data, b.size, b.modified_ns, b.etag, b.offset, b.inner, b.url))
        for b in media.blobs
    ]
    return hash_of(media.kind, media.frame_rate, media.start, media.end, blobs)


def size_of(media: Media) -> int:
    return sum(blob.size for blob in media.blobs) & 0xFFFFFFFF


def content_of(blob_hashes: Sequence[int]) -> int:
    """Return an item's hash of content, given those of its files."""
    if len(blob_hashes) == 1:
        return blob_hashes[0]
    return hash_of(*blob_hashes) if all(blob_hashes) else UNKNOWN


def over_items(rows: Rows, hashes: Hashes) -> Hashes:
    """Combine the hashes of each row's items, in order. The result is UNKNOWN if one of them is."""
    stops = np.cumsum(rows["items"], dtype=np.int64)
    starts = stops - rows["items"]
    numbered = mixed(hashes, np.arange(len(hashes)) - np.repeat(starts, rows["items"]))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(numbered, dtype=np.uint64)])
    combined: Hashes = sums[stops] - sums[starts] + np.uint64(ABSENT)
    combined[np.searchsorted(stops, np.flatnonzero(hashes == UNKNOWN), side="right")] = UNKNOWN
    return combined
