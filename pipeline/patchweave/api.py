"""The Python interface. The commands' flags are its keyword arguments.

Each function imports its own machinery, so that `--help` and the loader do without it, and so that a first worker can
start while this process imports.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from patchweave.config.parsing import gather_settings, parse_settings
from patchweave.config.settings import Location, Settings
from patchweave.errors import PatchweaveError, UsageError
from patchweave.executors.workers import Workers
from patchweave.report.progress import progress_bar
from patchweave.storage import files

if TYPE_CHECKING:
    from patchweave.build.counting import Count
    from patchweave.build.driver import BuildSummary
    from patchweave.loading.dataset import Dataset
    from patchweave.plan.profile import Profile
    from patchweave.shards.verify import Verification

Sources = Location | Sequence[Location]

_WATCH_PAUSE_SECONDS = 1


class NothingKept(PatchweaveError):
    def __init__(self, summary: "BuildSummary") -> None:
        reasons = "".join(f"\n  {reason}" for _, _, reason in summary.totals.examples)
        super().__init__(f"none of the {summary.inputs:,} inputs was kept.{reasons}")
        self.summary = summary


def build(
    sources: Sources,
    output: Location,
    *,
    config: Location | None = None,
    watch: Callable[["BuildSummary"], object] | bool = False,
    **settings: Any,
) -> "BuildSummary":
    """Build a dataset, or resume or extend it. Raises PatchweaveError if nothing was kept.

    With `watch` it goes on until interrupted. If that is a function, it gets the summary of each change.
    """
    chosen, *others = map(_with_absolute_paths, gather_settings(config, settings))
    if others:
        raise UsageError("a dataset has one model; only count takes several")
    listed, root = _listed(sources), files.absolute(output)
    with progress_bar() as on_progress, _workers("patchweave.build.unit", listed, chosen) as workers:
        from patchweave.build.driver import building

        with building(listed, root, chosen, workers, on_progress, bool(watch)) as build_once:
            summary, vanished = build_once(), None
            while watch:
                has_news = summary.processed or summary.removed or summary.repaired_shards
                if callable(watch) and (has_news or summary.vanished != vanished):
                    watch(summary)
                # Looking at a large folder should not take most of the time.
                time.sleep(_WATCH_PAUSE_SECONDS + (0 if summary.processed else 2 * summary.seconds))
                vanished, summary = summary.vanished, build_once()
    if not summary.samples:
        raise NothingKept(summary)
    return summary


def count(sources: Sources, *, config: Location | None = None, **settings: Any) -> Any:
    """Return the budget as a pyarrow.Table, from headers. `model` may be a list, which gives a row for each model."""
    with counting(sources, gather_settings(config, settings)) as result:
        return result.table()


@contextlib.contextmanager
def counting(sources: Sources, variants: Sequence[Settings]) -> Iterator["Count"]:
    """Count the sources under each of `variants`, which differ only in what is written."""
    listed, variants = _listed(sources), list(map(_with_absolute_paths, variants))
    with progress_bar() as on_progress, _workers("patchweave.build.counting", listed, variants[0]) as workers:
        from patchweave.build.counting import count_sources

        with count_sources(listed, variants, workers, on_progress) as result:
            yield result


def open(location: Location, **cache_settings: Any) -> "Dataset":
    """Open a built dataset. `cache_dir` and `cache_bytes` apply to one in an object store."""
    from patchweave.loading.dataset import Dataset

    return Dataset(location, **cache_settings)


def profile(model: Location = "vit-b16", **settings: Any) -> "Profile":
    """Return a built-in profile, a YAML definition or a checkpoint's, with any settings such as `fps` or `patch`."""
    from patchweave.models.resolve import resolve_profile

    return resolve_profile(parse_settings({"model": model, **settings}).dataset)


def verify(location: Location) -> "Verification":
    """Check a dataset from its bytes up. It is sound if `problems` is empty."""
    from patchweave.shards.verify import verify_dataset

    return verify_dataset(files.absolute(location))


def write_report(
    source: Location, output: Location, *, ids: Sequence[str] = (), samples: int = 12, seed: int = 0
) -> None:
    """Write one HTML page about a dataset, or about a budget file from `count`."""
    from patchweave.report.page import write_page

    write_page(source, output, ids, samples, seed)


def _listed(sources: Sources) -> list[str]:
    return [files.absolute(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]


def _with_absolute_paths(settings: Settings) -> Settings:
    folders = tuple(map(files.absolute, settings.sources.media))
    for folder in folders:
        if not (entry := files.stat(folder)):
            raise UsageError(f"the media folder {folder} does not exist")
        if not entry.is_folder:
            raise UsageError(f"--media takes a folder, and {folder} is a file; unpack it, and name the folder")
    return replace(settings, sources=replace(settings.sources, media=folders))


def _workers(task_module: str, sources: Sequence[str], settings: Settings) -> Workers:
    # Up to the first pattern, every node must see the sources.
    fixed = dict.fromkeys(re.sub(r"/[^/]*[*?[{].*", "", source) or "/" for source in sources)
    paths = (*list(fixed)[:20], *settings.sources.media)
    return Workers(settings.job, settings.job.stall_seconds, (task_module,), paths)
