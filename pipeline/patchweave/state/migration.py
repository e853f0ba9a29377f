"""Takes over the state of release 0.1, which knew an input by its id and a file by its size and time."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import xxhash
from msgspec.structs import asdict, replace

from patchweave.errors import DatasetError
from patchweave.plan.budget import add_totals
from patchweave.samples import Media, Sample, Text, media_of
from patchweave.sequence.assemble import TokenType
from patchweave.shards.description import Description
from patchweave.shards.integrity import checked_copy
from patchweave.shards.manifest import FIRST_UNFINISHED, Manifest, Shard
from patchweave.shards.reader import SampleTable
from patchweave.shards.schema import read_budget_table
from patchweave.state.decide import pair
from patchweave.state.inputs import INPUT, STORED, UNKNOWN, Flag, Mask, Rows, has, hash_of, id_hash, mixed, size_of
from patchweave.state.receipts import FirstReceipt, Receipt, origins_of, pack_origins, read_receipt, receipt_names
from patchweave.storage import files

TRACE = np.dtype([("fingerprint", "<u8"), ("stamp", "<u8")])  # what release 0.1 would have recorded of an input


def upgraded_manifest(root: str, description: Description, manifest: Manifest | None) -> Manifest | None:
    """Add what release 0.1 did not record. If its last build was stopped, its receipts were the truth."""
    names = receipt_names(root)
    if manifest and manifest.next_shard is not None:
        return manifest
    if not manifest or files.stat(f"{root}/{FIRST_UNFINISHED}"):
        if not names or not isinstance(read_receipt(root, names[0]), FirstReceipt):
            return manifest
        receipts = [replace(read_receipt(root, name), origins=[]) for name in names]
        totals, shards = add_totals(r.totals for r in receipts), [r.shard for r in receipts if r.shard.inputs]
        common = {name: asdict(description)[name] for name in Description.__struct_fields__}
        manifest = Manifest(**common, totals=totals, vanished_inputs=0, shards=shards)
    starts = [0, *itertools.accumulate(shard.samples for shard in manifest.shards)]
    placed = [
        replace(shard, positions=(start, start + shard.samples - 1) if shard.samples else None)
        for shard, start in zip(manifest.shards, starts, strict=False)
    ]
    numbers = [*(int(name.partition("-")[0]) for name in names), *(shard.number for shard in placed)]
    return replace(manifest, shards=placed, next_shard=max(numbers, default=-1) + 1, next_position=starts[-1])


def upgraded_receipt(root: str, shard: Shard, old: FirstReceipt) -> Receipt:
    """Work out a receipt from the shard itself. Its inputs have no place until `adopt` finds them in the sources."""
    origins, rows = origins_of(old), np.zeros(len(old.stamps), INPUT)
    rows["id"] = [id_hash(key) for key, *_ in old.stamps]
    rows["place"] = [id_hash(key.rpartition("#")[0] or key) for key, *_ in old.stamps]
    rows["text"] = [fingerprint for _, fingerprint, _, _ in old.stamps]
    rows["source"] = [source & 0xFFFFFFFF for _, _, source, _ in old.stamps]
    rows["missing"] = [0xFFFFFFFF * bool(missing) for *_, missing in old.stamps]
    rows["flags"], rows["position"] = Flag.is_unplaced | Flag.has_sample, (shard.positions or (0,))[0]
    try:
        stamps = _read_shard(root, shard, origins, rows)
    except DatasetError:  # a damaged shard is built again whole, or left whole
        rows["flags"] |= int(Flag.is_damaged)
        stamps = {(row, _loose_stamp(media)) for row, media in origins.items()}
    stored = np.array([(stamp, UNKNOWN, size_of(origins[row]), row) for row, stamp in sorted(stamps)], STORED)
    ids = [key for key, *_ in old.stamps]
    return Receipt(shard, old.totals, 1, rows.tobytes(), stored.tobytes(), ids, pack_origins(origins))


def _read_shard(root: str, shard: Shard, origins: dict[int, Media], rows: Rows) -> set[tuple[int, int]]:
    """Fill in `rows` from a shard's tables. Return each media row with the stamps by which its inputs know it."""
    stamps: set[tuple[int, int]] = set()
    with checked_copy(root, shard.files["budget"]) as path, checked_copy(root, shard.files["samples"]) as samples_path:
        budget, samples = read_budget_table(path), SampleTable(samples_path)
    parts = budget["parts"].to_pylist()
    starts = np.cumsum(parts) - parts
    rows["position"] += starts
    rows["lost"] = budget["lost_items"].to_pylist()
    for row, start, count in zip(rows, starts.tolist(), parts, strict=True):
        columns = [samples.columns(index) for index in range(start, start + count)]
        item_rows = [item for one in columns for item in one["item_rows"].tolist()]
        items = [origins[item] for item in item_rows]
        row["stamp"] = _loose_stamp_of_all(items)
        stamps.update(zip(item_rows, item_stamps(int(row["text"]), items), strict=True))
        has_text = any((one["loss_mask"] & (one["token_types"] == TokenType.text)).any() for one in columns)
        row["flags"] = Flag.is_unplaced | Flag.has_sample * bool(count) | Flag.has_text * has_text
    return stamps


def item_stamps(fingerprint: int, items: Sequence[Media]) -> list[int]:
    """Return what identifies each item of an input, both in the sources and in a shard of release 0.1.

    Bytes in a record are known by the record's fingerprint, which covers them, and their turn among its items of that
    size. The number of those is part of the stamp, so that one never takes the place of another that was not stored.
    """
    sizes = list(map(size_of, items))
    totals, turns = Counter(sizes), defaultdict[int, Iterator[int]](itertools.count)
    return [
        _loose_stamp(media) or hash_of(fingerprint, size, next(turns[size]), totals[size])
        for media, size in zip(items, sizes, strict=True)
    ]


def _loose_stamp(media: Media) -> int:
    """Hash the name, size and time of an item's files, wherever they are. Bytes in a record have no such stamp."""
    places = [(os.path.basename(b.location), b.size, b.modified_ns, b.offset, b.inner) for b in media.blobs]
    return hash_of(places) if all(blob.location for blob in media.blobs) else UNKNOWN


def _loose_stamp_of_all(items: Sequence[Media]) -> int:
    return hash_of(*dict.fromkeys(map(_loose_stamp, items))) if items and all(map(_loose_stamp, items)) else UNKNOWN


def trace_of(sample: Sample) -> tuple[int, int]:
    """Return a TRACE row: the fingerprint that release 0.1 took of a sample, and the loose stamp of its media."""

    def content(media: Media) -> object:
        blobs = [
            (b.name, b.size, b.modified_ns, b.offset, b.inner, b.data, b.problem.message if b.problem else "")
            for b in media.blobs
        ]
        return media.kind, media.frame_rate, media.start, media.end, blobs

    parts = [part.text if isinstance(part, Text) else content(part) for part in sample.parts]
    turns = [(turn.role, turn.num_parts, turn.bears_loss, turn.extra_json) for turn in sample.turns]
    record = (parts, turns, sample.tools_json, sample.separator, sample.problem.message if sample.problem else "")
    found = [media for media in media_of(sample) if not media.blobs[0].problem]
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(record)) >> 1, _loose_stamp_of_all(found)


def learn_contents(stored: Rows, stamps: Rows, contents: Rows) -> None:
    """Give the items of release 0.1 the content of the listed files with their loose stamps, unless those disagree."""
    facts = np.unique(np.stack([stamps, contents], axis=1)[(stamps != UNKNOWN) & (contents != UNKNOWN)], axis=0)
    facts = facts[np.searchsorted(facts[:, 0], facts[:, 0], "right") - np.searchsorted(facts[:, 0], facts[:, 0]) == 1]
    (rows,) = np.nonzero((stored["content"] == UNKNOWN) & np.isin(stored["stamp"], facts[:, 0]))
    stored["content"][rows] = facts[np.searchsorted(facts[:, 0], stored["stamp"][rows]), 1]


def adopt(built: Rows, listed: Rows, traces: Rows, is_traced: Mask) -> None:
    """Give each unplaced input the place of the listed one that it is, so that `decide` sees an edit of it."""
    is_free, has_media = is_traced.copy(), traces["stamp"] != UNKNOWN
    place = ("place", "label", "source")
    media = (*place, "stamp", "content")
    rules: list[tuple[dict[str, Rows], Mask | bool, tuple[str, ...]]] = [
        ({"text": traces["fingerprint"], "place": listed["id"]}, True, (*media, "text")),
        ({"text": traces["fingerprint"]}, True, (*media, "text")),
        ({"source": listed["source"], "stamp": traces["stamp"], "place": listed["id"]}, has_media, media),
        ({"source": listed["source"], "stamp": traces["stamp"]}, has_media, media),
        ({"source": listed["source"], "id": listed["id"]}, ~has(listed, Flag.in_tar), place),
    ]
    for keys, may, adopted in rules:
        lefts, rights = np.flatnonzero(is_free & may), np.flatnonzero(has(built, Flag.is_unplaced))
        left, right = pair(mixed(*keys.values())[lefts], mixed(*(built[name] for name in keys))[rights])
        for name in adopted:
            built[name][rights[right]] = listed[name][lefts[left]]
        built["flags"][rights[right]] ^= int(Flag.is_unplaced)
        is_free[lefts[left]] = False
