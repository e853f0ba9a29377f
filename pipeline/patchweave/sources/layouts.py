"""Recognises folders whose samples are in tables, and not in the loose files beside them."""

from patchweave.config.settings import SourceSettings
from patchweave.errors import SourceError
from patchweave.sources.arrow_files import open_arrow_file
from patchweave.sources.folder import Folder, walk
from patchweave.sources.names import is_tar
from patchweave.sources.records import is_header

_METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet")


def is_metadata(name: str) -> bool:
    return name.lower() in _METADATA_NAMES


def metadata_in(folder: Folder) -> str | None:
    """Return the name of the table that describes a folder's media, as `datasets` lays out an image folder."""
    return next(filter(is_metadata, folder.names), None)


def companions_in(folder: Folder) -> set[str]:
    """Return the tables and statistics that img2dataset leaves beside each shard. They are not more samples."""
    shards = [name.partition(".")[0] for name in folder.names if is_tar(name)]
    return {shard + end for shard in shards for end in (".parquet", "_stats.json")}


def data_tables(folder: Folder, settings: SourceSettings) -> list[tuple[Folder, str]]:
    """Return the tables that are the data of a `save_to_disk` folder or a hub repository. Other folders have none."""
    if "dataset_info.json" in folder.names:
        saved = [name for name in folder.names if name.endswith(".arrow") and not name.startswith("cache-")]
        if saved:
            return [(folder, name) for name in saved]
    if "README.md" not in folder.names:
        return []
    tables = []
    for below in walk(folder):
        if metadata_in(below) or any(is_tar(name) or name.endswith("_stats.json") for name in below.names):
            return []
        tables += [(below, name) for name in below.names if name.lower().endswith(".parquet")]
    return tables if any(_holds_records(below, name, settings) for below, name in tables[:8]) else []


def _holds_records(folder: Folder, name: str, settings: SourceSettings) -> bool:
    if (file := folder.blob(name)).problem:
        raise SourceError(f"{file.name}: {file.problem.message}")
    with open_arrow_file(file) as table:
        return table.holds_files or is_header(table.schema.names, settings)
