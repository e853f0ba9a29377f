"""Takes inputs out of a finished shard, by writing its next revision. Nothing is decoded."""

import itertools
from collections.abc import Set

import numpy as np
import pyarrow as pa

from patchweave.plan.budget import BudgetRow, totals_of
from patchweave.shards.description import Description
from patchweave.shards.manifest import Shard, shard_name
from patchweave.shards.reader import MediaTable, SampleTable
from patchweave.shards.schema import budget_table, read_budget_table
from patchweave.shards.writer import MediaWriter, new_file, sample_table, write_tables
from patchweave.state.receipts import Receipt, write_receipt
from patchweave.storage import files


def without_inputs(root: str, description: Description, receipt: Receipt, keys: Set[str]) -> Receipt:
    old = receipt.shard
    stays = [stamp[0] not in keys for stamp in receipt.stamps]
    if not any(stays):
        revised = Receipt(Shard(old.number, old.revision + 1, 0, 0, 0, {}), totals_of([]), [], [], [])
        write_receipt(root, revised)
        return revised

    table = read_budget_table(pa.BufferReader(files.read_bytes(f"{root}/{old.files['budget'].path}")))
    rows = [BudgetRow(**row) for row in table.to_pylist()]
    kept_rows = np.flatnonzero(np.repeat(stays, [row.parts for row in rows])).tolist()
    kept, name, store = (
        list(itertools.compress(rows, stays)),
        shard_name(old.number, old.revision + 1),
        description.open_store(),
    )
    with (
        files.local_copy(f"{root}/{old.files['samples'].path}") as samples_path,
        files.local_copy(f"{root}/{old.files['media'].path}") as media_path,
        new_file(root) as file,
    ):
        samples, media, writer = SampleTable(samples_path), MediaTable(media_path, store), MediaWriter(file, store)
        columns = [samples.columns(row) for row in kept_rows]
        used = dict.fromkeys(row for sample in columns for row in sample["item_rows"].tolist())
        moved = {row: writer.add(media.record(row), media.payload(row)) for row in used}
        for sample in columns:
            sample["item_rows"] = np.array([moved[row] for row in sample["item_rows"].tolist()], np.int32)
        written = write_tables(
            root, name, sample_table([samples.ids[row].as_py() for row in kept_rows], columns), budget_table(kept)
        )
        written["media"] = writer.publish(f"media/{name}.arrow")
    shard = Shard(old.number, old.revision + 1, len(kept), len(columns), len(moved), written)
    needs_retry, stamps = (list(itertools.compress(values, stays)) for values in (receipt.needs_retry, receipt.stamps))
    revised = Receipt(shard, totals_of(kept), needs_retry, stamps, [receipt.origins[row] for row in moved])  # type: ignore[arg-type]
    write_receipt(root, revised)
    return revised
