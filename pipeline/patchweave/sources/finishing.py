"""The last steps for every sample: its container, the join to downloads, and `--prompt`."""

import functools
from collections.abc import Callable

from msgspec.structs import replace

from patchweave.config.settings import Settings
from patchweave.samples import ContainerKind, Sample
from patchweave.sources.downloads import with_downloads
from patchweave.sources.formats.conversations import with_prompt


def finisher(
    settings: Settings, source: str, container: str, kind: ContainerKind, run: str
) -> Callable[[Sample], Sample]:
    """Return the picklable function that finishes one container's samples. Downloads are indexed once a `run`."""
    return functools.partial(_finish, settings, source, container, kind, run)


def _finish(settings: Settings, source: str, container: str, kind: ContainerKind, run: str, sample: Sample) -> Sample:
    if settings.sources.media:
        sample = with_downloads(sample, settings.sources, run)
    if settings.dataset.prompt is not None:
        sample = with_prompt(sample, settings.dataset.prompt)
    return replace(sample, source=source, container=container, container_kind=kind)
