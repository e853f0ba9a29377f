"""The Python interface. The commands' flags are its keyword arguments.

Each function imports its own machinery, so that `--help` and the loader do without it, and so that a first worker can
start while this process imports.
"""

import contextlib
import itertools
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NoReturn

from patchweave.build.paths import with_absolute_paths
from patchweave.config.parsing import gather_one, gather_settings, parse_settings
from patchweave.config.settings import Location, Settings
from patchweave.errors import PatchweaveError, SourceError, UsageError
from patchweave.executors.workers import Workers
from patchweave.report.progress import progress_bar
from patchweave.storage import files

if TYPE_CHECKING:
    from patchweave.build.counting import Count
    from patchweave.build.summary import BuildSummary
    from patchweave.loading.dataset import Dataset
    from patchweave.plan.profile import Profile
    from patchweave.shards.verify import Verification

Sources = Location | Iterable[Any]  # a path, several, or records

_WATCH_PAUSE_SECONDS = 1
_log = logging.getLogger(__name__)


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

    `sources` are paths, or any iterable of records. With `watch` it goes on until interrupted. If that is a function,
    it gets the summary of each change.
    """
    chosen = with_absolute_paths(gather_one(config, settings))
    (locations, records), root = _locations_or_records(sources), files.absolute(output)
    if watch and locations is None:
        raise UsageError("watch is for files; a stream is built as it comes, until it ends")
    if chosen.job.reuse == root:
        raise UsageError("reuse names another dataset; a build always reuses its own output")
    with progress_bar() as on_progress, _workers("patchweave.build.unit", locations, chosen) as workers:
        from patchweave.build.driver import building
        from patchweave.build.feed import Feed

        workers.warm_up(2)  # the first has done its imports too, and would leave a core idle until the listing ends
        with building(Feed(locations, records), root, chosen, workers, on_progress, bool(watch)) as build_once:
            summary = _watch(build_once, watch if callable(watch) else lambda _: None) if watch else build_once()
    if not summary.samples:
        raise NothingKept(summary)
    return summary


def _watch(build_once: Callable[[], "BuildSummary"], on_change: Callable[["BuildSummary"], object]) -> NoReturn:
    """Build again and again. Report the first pass, each that changed something, and each new reason to wait."""
    vanished = waiting_for = None
    while True:
        started = time.monotonic()
        try:
            summary = build_once()
        except SourceError as error:
            if waiting_for != (place := str(error).partition(":")[0]):
                _log.warning("waiting: %s", error)
            waiting_for = place
        else:
            if summary.processed or summary.removed or summary.repaired_shards or summary.vanished != vanished:
                on_change(summary)
            vanished, waiting_for = summary.vanished, None
            started = time.monotonic() if summary.processed else started
        time.sleep(_WATCH_PAUSE_SECONDS + 2 * (time.monotonic() - started))  # mere looking gets a third of the time


def count(sources: Sources, *, config: Location | None = None, **settings: Any) -> Any:
    """Return the budget as a pyarrow.Table, from headers. A list for `model`, say, gives a row for each value."""
    with counting(sources, gather_settings(config, settings)) as result:
        return result.table()


@contextlib.contextmanager
def counting(sources: Sources, variants: Sequence[Settings]) -> Iterator["Count"]:
    """Count the sources under each of `variants`, which differ only in what is written."""
    (locations, records), variants = _locations_or_records(sources), list(map(with_absolute_paths, variants))
    with progress_bar() as on_progress, _workers("patchweave.build.counting", locations, variants[0]) as workers:
        from patchweave.build.counting import count_feed
        from patchweave.build.feed import Feed

        yield count_feed(Feed(locations, records), variants, workers, on_progress)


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


def _locations_or_records(sources: Sources) -> tuple[list[str] | None, Iterable[Any] | None]:
    """Tell paths from records by the first entry. Standard input, which is `-`, gives neither."""
    if isinstance(sources, Mapping):
        raise UsageError("give an iterable of records, such as a list of them or one split of a dataset, not a mapping")
    entries = [sources] if isinstance(sources, str | os.PathLike) else sources
    first: list[Any] = []
    if isinstance(entries, Iterator):
        first = list(itertools.islice(entries, 1))
        entries = itertools.chain(first, entries)
    elif isinstance(entries, list | tuple | Set):
        first = list(itertools.islice(entries, 1)) or [""]
    if not any(isinstance(entry, str | os.PathLike) for entry in first):
        return None, entries
    paths = list(entries)
    if "-" in paths and len(paths) > 1:
        raise UsageError("standard input (-) must be the only source")
    return (None if "-" in paths else list(map(files.absolute, paths))), None


def _workers(task_module: str, sources: Sequence[str] | None, settings: Settings) -> Workers:
    # Up to the first pattern, every node must see the sources.
    fixed = dict.fromkeys(re.sub(r"/[^/]*[*?[{].*", "", source) or "/" for source in sources or ())
    paths = (*list(fixed)[:20], *settings.sources.media, *filter(None, [settings.job.reuse]))
    return Workers(settings.job, settings.job.stall_seconds, (task_module,), paths)
