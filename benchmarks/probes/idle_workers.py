"""Runs a build whose workers do nothing, as driver_cost.py runs a real one. The dataset that it writes is no use.

Each worker does one task of each kind in earnest. It answers later ones with copies of that result, which have the same
size and hashes of their own, so the driver has all the work and memory of a real build.
"""

import dataclasses
import os

import numpy as np
from msgspec.structs import replace

from patchweave.build import driver, listing
from patchweave.build.listing import list_in_worker
from patchweave.build.unit import build_unit
from patchweave.shards.manifest import shard_name
from patchweave.sources import folder

_first = {}


def list_nothing(to_batch, job, entry):
    if "batch" not in _first:
        _first["batch"] = list_in_worker(to_batch, job, entry)
    batch, salt = _first["batch"], np.frombuffer(os.urandom(8), np.uint64)
    rows, items = batch.rows.copy(), batch.items.copy()
    for column in (rows["place"], rows["id"], rows["stamp"], items["stamp"]):
        column ^= salt
    return dataclasses.replace(batch, rows=rows, items=items)


def build_nothing(job, unit):
    if "unit" not in _first:
        return _first.setdefault("unit", build_unit(job, unit))
    receipt, name = _first["unit"].receipt, shard_name(unit.number, 0)
    files = {}
    for table, file in receipt.shard.files.items():
        files[table] = replace(file, path=file.path.replace(receipt.shard.name, name))
        os.link(f"{job.root}/{file.path}", f"{job.root}/{files[table].path}")
    shard = replace(receipt.shard, number=unit.number, files=files)
    return dataclasses.replace(_first["unit"], receipt=replace(receipt, shard=shard))


if __name__ == "__main__":
    import driver_cost
    import idle_workers  # under the name by which workers import it

    listing.list_in_worker, driver.build_unit = idle_workers.list_nothing, idle_workers.build_nothing
    folder.real_location = str  # so that many links to one folder are listed as many folders
    driver_cost.run()
