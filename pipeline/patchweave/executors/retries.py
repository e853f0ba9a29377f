"""What to do after a worker has died, under either executor."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from patchweave import watchdog
from patchweave.errors import PatchweaveError
from patchweave.executors.tasks import Death, Task

_MAX_ALIKE_DEATHS = 10


def task_to_retry(task: Task, deaths: Sequence[Death], stall_seconds: float) -> Task:
    """Return the task to run after the last of `deaths`: the same one, or one without the sample that is to blame."""
    last = deaths[-1]
    alike = sum((death.position, death.status) == (last.position, last.status) for death in deaths)
    if alike >= _MAX_ALIKE_DEATHS:
        status = "" if last.status is None else f" (status {last.status})"
        raise PatchweaveError(f"workers keep dying{status}. {last.last_words}")
    # One death proves nothing, and a kill comes from outside, so it needs more proof than a crash.
    proof = 5 if last.status in (-signal.SIGKILL, -signal.SIGTERM) else 2
    if task.blame is None or last.status is None or last.position == watchdog.NO_SAMPLE or alike < proof:
        return task
    return replace(task, argument=task.blame(task.argument, last.position, _cause(last.status, stall_seconds)))


def _cause(status: int, stall_seconds: float) -> str:
    if status == -signal.SIGALRM:
        return f"the decoder hung, with no progress for {stall_seconds:g} s (stall_seconds)"
    if status == -signal.SIGKILL:
        return "the worker was killed each time that it decoded this, probably for want of memory"
    return f"the decoder crashed ({signal.strsignal(-status) if status < 0 else f'status {status}'})"
