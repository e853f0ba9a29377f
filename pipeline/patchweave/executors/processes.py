"""The executor that runs calls in child processes of this machine."""

import contextlib
import os
import resource
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from patchweave import watchdog
from patchweave.executors.child import Child, connect_to_parent, exit_with_parent
from patchweave.executors.tasks import Call, Death, Outcome, execute, prepare_worker


class WorkerProcess:
    """A child that runs one call at a time, until it dies."""

    def __init__(self, preload: tuple[str, ...]) -> None:
        self._trail = tempfile.TemporaryFile()  # noqa: SIM115
        os.pwrite(self._trail.fileno(), watchdog.POSITION.pack(watchdog.NO_SAMPLE), 0)
        self.child = Child(__name__, {}, self._trail.fileno())
        self.child.send(preload)

    def run(self, call: Call) -> Outcome:
        self.child.send(call)
        with contextlib.suppress(EOFError, OSError):
            return self.child.connection.recv_bytes()
        status = self.child.stop(patience_seconds=5)
        (position,) = watchdog.POSITION.unpack(os.pread(self._trail.fileno(), watchdog.POSITION.size, 0))
        return Death(self.child.last_words(), status, position)

    def close(self) -> None:
        self.child.stop()
        self.child.close()
        self._trail.close()


class ProcessExecutor:
    name = "processes"

    def __init__(self, count: int, preload: tuple[str, ...]) -> None:
        self.count, self._preload = count, preload
        self._threads, self._lock = ThreadPoolExecutor(count), threading.Lock()
        self._workers: set[WorkerProcess] = set()
        self._idle: list[WorkerProcess] = []
        self._is_closed = False
        self._gpu: ProcessExecutor | None = None

    def warm_up(self, count: int) -> None:
        """Start workers ahead of their first call, up to `count` in all."""
        while len(self._workers) < min(count, self.count):
            self._workers.add(worker := WorkerProcess(self._preload))
            self._idle.insert(0, worker)

    def submit(self, call: Call) -> Future[Outcome]:
        if call.wants_gpu and os.path.exists("/dev/nvidiactl"):  # one child, since each would load its own model there
            self._gpu = self._gpu or ProcessExecutor(1, self._preload)
            return self._gpu.submit(replace(call, wants_gpu=False))
        return self._threads.submit(self._run, call)

    def check_paths(self, paths: tuple[str, ...]) -> None:
        """Children see what the driver sees."""

    def finish(self) -> None:
        """Close once the calls that were submitted have ended."""
        self._threads.shutdown()
        self.close()

    def close(self) -> None:
        if self._gpu:
            self._gpu.close()
        with self._lock:
            self._is_closed = True
            for worker in self._workers:
                worker.child.stop()
        self._threads.shutdown(cancel_futures=True)
        while self._workers:
            self._workers.pop().close()

    def _run(self, call: Call) -> Outcome:
        with self._lock:
            if self._is_closed:
                return Death("the run was stopped")
            self._workers.add(worker := self._idle.pop() if self._idle else WorkerProcess(self._preload))
        outcome = worker.run(call)
        with self._lock:
            if isinstance(outcome, Death):
                self._workers.remove(worker)
                worker.close()
            else:
                self._idle.append(worker)
        return outcome


def main() -> None:
    """The worker's side of `WorkerProcess`."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is expected here, and handled
    parent = connect_to_parent()
    exit_with_parent()
    prepare_worker(parent.recv())
    while True:
        parent.send_bytes(execute(parent.recv(), trail=int(sys.argv[2])))
