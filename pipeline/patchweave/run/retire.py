"""Takes inputs out of a finished shard, by writing its next revision. Nothing is decoded."""

import contextlib
import itertools
from collections.abc import Set

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from patchweave.plan.budget import BudgetRow, totals_of
from patchweave.run.receipts import Receipt, write_receipt
from patchweave.shards.manifest import Description, Shard
from patchweave.shards.reader import MediaTable, SampleTable
from patchweave.shards.schema import budget_table
from patchweave.shards.writer import writing_shard
from patchweave.storage import files


def without_inputs(root: str, description: Description, receipt: Receipt, keys: Set[str]) -> Receipt:
    old = receipt.shard
    stays = [stamp[0] not in keys for stamp in receipt.stamps]
    if not any(stays):
        revised = Receipt(Shard(old.number, old.revision + 1, 0, 0, 0, {}), totals_of([]), [], [], [])
        write_receipt(root, revised)
        return revised

    table = pq.ParquetFile(pa.BufferReader(files.read_bytes(f"{root}/{old.files['budget'].path}"))).read()
    rows = [BudgetRow(**row) for row in table.to_pylist()]
    sample_stays = np.repeat(stays, [row.parts for row in rows])
    kept = list(itertools.compress(rows, stays))
    media_rows: dict[int, int] = {}
    with writing_shard(root, description) as writer, contextlib.ExitStack() as copies:
        if not sample_stays.all():
            paths = {
                name: copies.enter_context(files.local_copy(f"{root}/{old.files[name].path}"))
                for name in ("samples", "media")
            }
            samples, media = SampleTable(paths["samples"]), MediaTable(paths["media"], description.store)
            for index in np.flatnonzero(sample_stays).tolist():
                columns = samples.columns(index)
                for row in columns["item_rows"].tolist():
                    if row not in media_rows:
                        media_rows[row] = writer.media.add(media.record(row), media.payload(row))
                columns["item_rows"] = np.array([media_rows[row] for row in columns["item_rows"].tolist()], np.int32)
                writer.add_sample(samples.ids[index].as_py(), columns)
        shard, staged = writer.finish(old.number, old.revision + 1, budget_table(kept))
    origins = [receipt.origins[row] for row in media_rows]
    if sample_stays.all():  # only rejected inputs left, so the large files stay as they are
        for name in ("samples", "media"):
            files.remove(staged.pop(shard.files[name].path))
        shard = replace(
            old, revision=shard.revision, inputs=shard.inputs, files=old.files | {"budget": shard.files["budget"]}
        )
        origins = receipt.origins
    for path, local in staged.items():
        files.publish(local, f"{root}/{path}")
    flawed, stamps = (list(itertools.compress(values, stays)) for values in (receipt.flawed, receipt.stamps))
    revised = Receipt(shard, totals_of(kept), flawed, stamps, origins)  # type: ignore[arg-type]
    write_receipt(root, revised)
    return revised
