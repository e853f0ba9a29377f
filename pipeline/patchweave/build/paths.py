"""The folders that a run's settings name."""

from msgspec.structs import replace

from patchweave.config.settings import Settings
from patchweave.errors import UsageError
from patchweave.storage import files


def with_absolute_paths(settings: Settings) -> Settings:
    """Make the folders in the settings absolute, since workers have another current folder, and check them."""
    folders = tuple(map(files.absolute, settings.sources.media))
    for folder in folders:
        if not (entry := files.stat(folder)):
            raise UsageError(f"the media folder {folder} does not exist")
        if not entry.is_folder:
            raise UsageError(f"--media takes a folder, and {folder} is a file; unpack it, and name the folder")
    job = replace(settings.job, reuse=settings.job.reuse and files.absolute(settings.job.reuse))
    return replace(settings, sources=replace(settings.sources, media=folders), job=job)
