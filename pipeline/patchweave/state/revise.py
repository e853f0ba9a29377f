"""Takes inputs out of finished shards, by writing their next revisions. Nothing is decoded."""

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from patchweave.plan.budget import BudgetRow, totals_of
from patchweave.shards.integrity import checked_copy
from patchweave.shards.manifest import ShardFile, shard_name
from patchweave.shards.reader import MediaTable, SampleTable
from patchweave.shards.schema import read_budget_table
from patchweave.shards.writer import MediaWriter, new_file, write_shard
from patchweave.state.inputs import INPUT, STORED, Mask
from patchweave.state.receipts import Receipt, origins_of, pack_origins
from patchweave.stores.base import Store


def revise(root: str, store: Store, sharing: Sequence[tuple[Receipt, Mask]], may_compact: bool) -> list[Receipt]:
    """Return the receipts of the shards that name one media file, keeping the inputs that each mask marks.

    If items are left unused, the others are copied to a new file, so that nothing of a removed input remains.
    """
    tables = {index: _staying(root, *member) for index, member in enumerate(sharing) if not member[1].all()}
    used = [
        _item_rows(tables[index][0]) if index in tables else np.frombuffer(receipt.stored, STORED)["row"]
        for index, (receipt, _) in enumerate(sharing)
    ]
    first, kept_rows = sharing[0][0].shard, np.unique(np.concatenate(used))
    media, new_rows = first.files["media"], np.arange(first.items, dtype=np.int32)
    if may_compact and len(kept_rows) < first.items:
        name = shard_name(first.number, first.revision + 1)
        media = _copy_items(root, store, media, kept_rows.tolist(), f"media/{name}.arrow")
        new_rows[kept_rows] = np.arange(len(kept_rows))
    items = first.items if media == first.files["media"] else len(kept_rows)
    revised = []
    for index, (receipt, stays) in enumerate(sharing):
        if index in tables or media != first.files["media"]:
            samples, budget = tables.get(index) or _staying(root, receipt, stays)
            receipt = _next_revision(root, receipt, stays, samples, budget, media, items, new_rows)
        revised.append(receipt)
    return revised


def _staying(root: str, receipt: Receipt, stays: Mask) -> tuple[pa.RecordBatch, pa.Table]:
    """Read the samples and budget rows of the inputs that stay."""
    shard = receipt.shard
    with checked_copy(root, shard.files["budget"]) as path, checked_copy(root, shard.files["samples"]) as samples_path:
        budget, samples = read_budget_table(path), SampleTable(samples_path)
    batch = samples.batch
    if samples.positions is None:  # format 1 has them only in its order
        batch = batch.append_column("position", pa.array(np.arange(len(samples)) + (shard.positions or (0,))[0]))
    return batch.filter(np.repeat(stays, budget["parts"].to_pylist())), budget.filter(stays)


def _item_rows(samples: pa.RecordBatch) -> np.typing.NDArray[np.int32]:
    return np.array(samples["item_rows"].flatten().to_pylist(), np.int32)


def _copy_items(root: str, store: Store, old: ShardFile, rows: list[int], path: str) -> ShardFile:
    with new_file(root) as file:
        writer = MediaWriter(file, store)
        if rows:
            with checked_copy(root, old) as local:
                table = MediaTable(local, store)
            for row in rows:
                writer.add(table.record(row), table.payload(row))
        return writer.publish(path)


def _next_revision(
    root: str,
    receipt: Receipt,
    stays: Mask,
    samples: pa.RecordBatch,
    budget: pa.Table,
    media: ShardFile,
    items: int,
    new_rows: np.typing.NDArray[np.int32],
) -> Receipt:
    old_rows = _item_rows(samples)
    renumbered = pa.LargeListArray.from_arrays(samples["item_rows"].offsets, pa.array(new_rows[old_rows]))
    samples = samples.set_column(samples.schema.get_field_index("item_rows"), "item_rows", renumbered)
    stored = np.frombuffer(receipt.stored, STORED)
    stored, origins = stored[np.isin(stored["row"], old_rows)], origins_of(receipt)
    kept_origins = {int(new_rows[row]): origins[row] for row in stored["row"].tolist()}
    stored["row"] = new_rows[stored["row"]]
    return replace(
        receipt,
        shard=write_shard(root, receipt.shard.number, receipt.shard.revision + 1, samples, budget, media, items),
        totals=totals_of([BudgetRow(**row) for row in budget.to_pylist()]),
        inputs=np.frombuffer(receipt.inputs, INPUT)[stays].tobytes(),
        stored=stored.tobytes(),
        ids=list(itertools.compress(receipt.ids, stays)),
        origins=pack_origins(kept_origins),
        replaces=[],
    )
