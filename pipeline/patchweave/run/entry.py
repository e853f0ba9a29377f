"""Starts a build or a count. A worker is started before anything heavy is imported, so that both load at once."""

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import replace

from patchweave.errors import PatchweaveError, UsageError
from patchweave.options import Options
from patchweave.run.progress import OnProgress
from patchweave.run.workers.pool import Pool
from patchweave.sources.names import kind_of
from patchweave.storage import files

if TYPE_CHECKING:
    from patchweave.run.builder import BuildSummary
    from patchweave.run.counter import Count

_WATCH_PAUSE_SECONDS = 1


class NothingKept(PatchweaveError):
    def __init__(self, summary: "BuildSummary") -> None:
        reasons = "".join(f"\n  {reason}" for _, _, reason in summary.totals.examples)
        super().__init__(f"none of the {summary.inputs:,} inputs was kept.{reasons}")
        self.summary = summary


def run_build(sources: Sequence[str], root: str, options: Options, on_progress: OnProgress) -> "BuildSummary":
    with contextlib.closing(_builds(sources, root, options, on_progress, watching=False)) as passes:
        summary = next(passes)
    if not summary.samples:
        raise NothingKept(summary)
    return summary


def run_watch(
    sources: Sequence[str],
    root: str,
    options: Options,
    on_progress: OnProgress,
    on_change: Callable[["BuildSummary"], object],
) -> NoReturn:
    """Reports the first pass, and each that changed something."""
    vanished = None
    with contextlib.closing(_builds(sources, root, options, on_progress, watching=True)) as passes:
        while True:
            summary = next(passes)
            if summary.processed or summary.removed or summary.repaired_shards or summary.vanished != vanished:
                on_change(summary)
            vanished = summary.vanished
            # Looking at a large folder should not take most of the time.
            time.sleep(_WATCH_PAUSE_SECONDS + (0 if summary.processed else 2 * summary.seconds))


def _builds(
    sources: Sequence[str], root: str, options: Options, on_progress: OnProgress, watching: bool
) -> Generator["BuildSummary", None, None]:
    options, root = _absolute(options), files.absolute(root)
    with contextlib.ExitStack() as stack:
        workers = stack.enter_context(contextlib.ExitStack())
        is_new = not files.is_remote(root) and not os.path.exists(f"{root}/state")
        pool = workers.enter_context(_pool("build_unit", sources, options, is_new))

        from patchweave.run.builder import build_once
        from patchweave.run.job import build_job
        from patchweave.run.output import claimed
        from patchweave.sources.discover import expand_sources

        expanded = expand_sources(sources)
        job = build_job(root, options)
        stack.enter_context(claimed(job))
        stack.push(workers.pop_all())  # so that workers stop before the output is tidied and unlocked
        while True:
            yield build_once(job, expanded, pool, on_progress, watching)
            job = dataclasses.replace(job, options=replace(options, retry=False)) if job.options.retry else job


@contextlib.contextmanager
def run_count(
    sources: Sequence[str], models: Sequence[str], options: Options, on_progress: OnProgress
) -> Iterator["Count"]:
    options = replace(_absolute(options), store="tokens")
    with _pool("count_unit", sources, options) as pool:
        from patchweave.run.counter import counting

        with counting(sources, models, options, pool, on_progress) as count:
            yield count


def _absolute(options: Options) -> Options:
    folders = tuple(map(files.absolute, options.media))
    for folder in folders:
        if not ((entry := files.stat(folder)) and entry.is_folder):
            raise UsageError(f"the media folder {folder} does not exist")
    return replace(options, media=folders)


def _pool(module: str, sources: Sequence[str], options: Options, is_new_dataset: bool = False) -> Pool:
    is_video = sources and kind_of(sources[0]) == "video"
    preload = [f"patchweave.run.{module}", f"patchweave.media.{'video_probe' if is_video else 'image_probe'}"]
    if module == "build_unit":
        preload += [f"patchweave.media.{'video_decode' if is_video else 'image_decode'}"]
        preload += ["onnxruntime"] * (options.store == "tokens")
    # Up to the first pattern, every node must see the sources.
    fixed = dict.fromkeys(re.sub(r"/[^/]*[*?[{].*", "", files.absolute(source)) or "/" for source in sources)
    return Pool(options, tuple(preload), (*list(fixed)[:20], *options.media), sources if is_new_dataset else ())
