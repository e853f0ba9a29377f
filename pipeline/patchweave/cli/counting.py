"""`patchweave count`"""

import contextlib
from collections.abc import Sequence
from typing import Any

from patchweave.api import counting
from patchweave.config.parsing import gather_settings
from patchweave.errors import PatchweaveError, UsageError
from patchweave.storage import files


def count_command(
    sources: Sequence[str],
    output: str | None,
    config: str | None,
    as_json: bool,
    resolution: str | None,
    duration: str | None,
    **settings: Any,
) -> None:
    if not sources and len(settings["size"]) == 1 and "x" in settings["size"][0]:
        (resolution,), settings["size"] = settings["size"], None
    if bool(sources) == bool(resolution) or (duration and not resolution):
        raise UsageError("give sources, or else --resolution WxH, with --duration for a video")
    if output and files.absolute(output) in map(files.absolute, sources):
        raise UsageError("the budget would overwrite its own source")
    variants = gather_settings(config, settings)
    with contextlib.ExitStack() as stack:
        if resolution:
            frame_rate = variants[0].sources.frame_rate if settings["frame_rate"] else 30
            from patchweave.cli.imagined import count_imagined

            count = count_imagined(resolution, duration, frame_rate, variants)
        else:
            count = stack.enter_context(counting(sources, variants))
        from patchweave.cli.count_output import show_count  # only now, so that a worker starts while this one imports

        # Several values of a setting are there to be compared, and a page for each would bury the table.
        only_compares = len({settings.dataset.model for settings in variants}) < len(variants)
        if not show_count(count, output and files.absolute(output), as_json, only_compares):
            raise PatchweaveError("no input could be counted")
