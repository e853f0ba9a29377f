"""`patchweave show`"""

import pyarrow.compute as pc

from patchweave.build.summary import summarise
from patchweave.cli.flags import print_json
from patchweave.errors import PatchweaveError
from patchweave.loading.dataset import Dataset, StoredSample
from patchweave.report.sample import print_sample
from patchweave.report.summary import print_summary
from patchweave.report.words import counted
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
