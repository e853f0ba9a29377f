"""A progress bar on a terminal, and an occasional line anywhere else. Both go to stderr."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from rich import progress as bars
from rich.console import Console

from patchweave.build.progress import OnProgress, Progress
from patchweave.report.words import in_time

_LINE_SECONDS = 10


@contextlib.contextmanager
def progress_bar() -> Iterator[OnProgress]:
    started = last_line = time.monotonic()
    bar: Any = None
    is_terminal = sys.stderr.isatty()  # asked now, since a running bar puts its own stream in that place

    def show(progress: Progress) -> None:
        nonlocal started, last_line, bar
        now = time.monotonic()
        if progress.done == 0:
            started = now
        words = _in_words(progress, now - started)
        if not is_terminal:
            if now - last_line > _LINE_SECONDS:
                last_line = now
                print(words, file=sys.stderr, flush=True)
            return
        bar = bar or _start_bar()
        bar.update(bar.task_ids[0], description=words, total=progress.total and 1, completed=progress.fraction)
        if progress.done == progress.total:
            bar.stop()
            bar = None

    try:
        yield show
    finally:
        if bar:
            bar.stop()


def _in_words(progress: Progress, seconds: float) -> str:
    if progress.total is None:
        return f"listing inputs: {progress.done:,} so far" + f", {progress.built:,} built" * bool(progress.built)
    words = f"{progress.done:,} of {progress.total:,} inputs"
    if not (progress.fraction and seconds):
        return words
    left = seconds * max(0, 1 - progress.fraction) / progress.fraction
    rate = progress.done / seconds
    return f"{words}, {rate:,.{int(rate < 10)}f} a second, {in_time(round(left))} left"


def _start_bar() -> Any:
    columns = (bars.SpinnerColumn(), bars.BarColumn(), bars.TextColumn("{task.description}"))
    bar = bars.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
    )
    bar.add_task("", total=None)
    bar.start()
    return bar
