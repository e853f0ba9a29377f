"""`patchweave show` and `patchweave verify`"""

import sys

import click
import pyarrow.compute as pc

from patchweave import api
from patchweave.build.summary import summarise
from patchweave.cli.flags import print_json
from patchweave.errors import PatchweaveError
from patchweave.loading.dataset import Dataset, StoredSample
from patchweave.report.terminal import print_sample, print_summary, vanished_notice
from patchweave.report.words import counted, inert
from patchweave.samples import printable
from patchweave.shards.schema import POSITION_COLUMNS, item_cells


def show_command(location: str, sample_id: str | None, as_json: bool) -> None:
    dataset = Dataset(location)
    manifest = dataset.manifest
    if sample_id is None:
        summary = summarise(dataset.root, manifest)
        kind = f"{manifest.model} {manifest.store}, {manifest.layout} layout"
        title = f"{dataset.root}: {counted(len(dataset), 'sample')}, {kind}"
        print_json(summary) if as_json else print_summary(summary, title)
        return
    sample = _find(dataset, sample_id)
    if as_json:
        columns = {name: getattr(sample, name).tolist() for name in POSITION_COLUMNS}
        print_json({"id": sample.id, **columns, "media": [item_cells(item.record) for item in sample.media]})
    else:
        print_sample(sample)


def _find(dataset: Dataset, sample_id: str) -> StoredSample:
    """Find a sample by id, or else by position."""
    sample_id = printable(sample_id)
    try:
        return dataset[sample_id]
    except KeyError:
        pass
    for budget in map(dataset.shard_budget, range(len(dataset.manifest.shards))):
        for row in budget.filter(pc.equal(budget["id"], sample_id)).to_pylist():
            raise PatchweaveError(f"{sample_id} was {row['status']}: {row['reason']}")
    if sample_id.isdecimal() and int(sample_id) < len(dataset):
        return dataset[int(sample_id)]
    hint = f"; its first is {dataset[0].id!r}" if len(dataset) else ""
    raise PatchweaveError(f"the dataset has no sample {sample_id!r}{hint}")


def verify_command(location: str, as_json: bool) -> None:
    result = api.verify(location)
    lines = list(result.problems)
    if result.damaged_shards:
        lines.append(f"Run the same build again to redo {counted(len(result.damaged_shards), 'damaged shard')}.")
    if not result.problems:
        size = f"{counted(result.samples, 'sample')} in {counted(result.shards, 'shard')}"
        lines.append(f"{location} is complete and consistent: {size}")
    if result.vanished:
        lines.append(vanished_notice(result.vanished))
    print_json(result) if as_json else click.echo("\n".join(map(inert, lines)))
    sys.exit(1 if result.problems else 0)
