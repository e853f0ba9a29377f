"""Runs tasks in a child process, so that a decoder that crashes or hangs costs one sample and not the run."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from collections import Counter
from dataclasses import replace
from typing import Any

from msgspec import structs

from patchweave import watchdog
from patchweave.errors import PatchweaveError
from patchweave.executors.child import Child, connect_to_parent
from patchweave.executors.tasks import Shared, Task, execute, prepare_worker
from patchweave.samples import Sample, media_of

_DEATHS_WITH_NO_SUSPECT = 8


class Guard:
    def __init__(self, preload: tuple[str, ...]) -> None:
        self._preload = preload
        self._token = ""  # of the job that the child holds
        self._trail = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock, self.is_open = threading.Lock(), True
        self._start()

    def run(self, task: Task, shared: Shared) -> Any:
        """Returns the result, or an exception to raise."""
        deaths: Counter[int] = Counter()
        while True:
            with contextlib.suppress(EOFError, OSError):
                os.pwrite(self._trail.fileno(), watchdog.POSITION.pack(watchdog.NO_SAMPLE), 0)
                self._child.connection.send(
                    (task, replace(shared, data=b"") if shared.token == self._token else shared)
                )
                self._token = shared.token
                return self._child.connection.recv()
            with self._lock:
                if not self.is_open:
                    return PatchweaveError("the run was stopped")
                self._child.stop(patience_seconds=5)
                status, last_words = self._child.process.returncode, self._child.last_words()
                self._child.close()
                self._start()
                (position,) = watchdog.POSITION.unpack(os.pread(self._trail.fileno(), watchdog.POSITION.size, 0))
            deaths[position] += 1
            if position == watchdog.NO_SAMPLE:
                if deaths[position] == _DEATHS_WITH_NO_SUSPECT:
                    return PatchweaveError(f"workers keep dying (status {status}). {last_words}")
            # One death proves nothing, and a kill comes from outside, so it needs more proof than a crash.
            elif deaths[position] >= (5 if status in (-signal.SIGKILL, -signal.SIGTERM) else 2):
                task = _blaming(task, position, _cause(status, shared.stall_seconds))

    def close(self) -> None:
        with self._lock:
            self.is_open = False
            self._child.stop()

    def release(self) -> None:
        """After `close`, once no thread is inside `run`."""
        self._child.close()
        self._trail.close()

    def _start(self) -> None:
        self._child, self._token = Child(__name__, {}, [self._trail.fileno()]), ""
        with contextlib.suppress(OSError):
            self._child.connection.send(self._preload)


def _cause(status: int, stall_seconds: float) -> str:
    if status == -signal.SIGALRM:
        return f"the decoder hung, with no progress for {stall_seconds:g} s (stall_seconds)"
    if status == -signal.SIGKILL:
        return "the worker was killed each time that it decoded this, probably for want of memory"
    return f"the decoder crashed ({signal.strsignal(-status) if status < 0 else f'status {status}'})"


def _blaming(task: Task, position: int, cause: str) -> Task:
    samples = list(task.argument.samples)
    suspect = samples[position]
    names = ", ".join(media.name for media in media_of(suspect)[:3]) or suspect.origin
    samples[position] = Sample(suspect.id, suspect.origin, problem=f"{names}: {cause}; --retry tries it again")
    return replace(task, argument=structs.replace(task.argument, samples=tuple(samples)))


def main() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is expected here, and handled
    parent = connect_to_parent()
    prepare_worker(parent.recv())
    while True:
        task, shared = parent.recv()
        watchdog.install(shared.stall_seconds, int(sys.argv[2]))
        parent.send(execute(task, shared))
