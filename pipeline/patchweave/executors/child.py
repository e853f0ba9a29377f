"""A Python process that we talk to over a socket, and that ends when we do, however we end."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe

from patchweave.executors.tasks import WORKER_ENVIRONMENT, Call


class Child:
    """Runs `main()` of a module. It is not forked, so the caller may have threads and needs no `__main__` guard."""

    def __init__(self, module: str, environment: Mapping[str, str], *descriptors: int) -> None:
        self.connection, theirs = Pipe()
        self._log, self._job_id = tempfile.TemporaryFile(), ""  # noqa: SIM115
        # Our own module path, and not the working folder, which may be a download.
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
        passed = (theirs.fileno(), *descriptors)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {module} import main; main()", *map(str, passed)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=passed,
                env={**os.environ, **WORKER_ENVIRONMENT, "PYTHONPATH": path, **environment},
                start_new_session=True,  # Ctrl-C is for the driver
            )

    def send(self, request: object) -> None:
        """Send a request, without a job that the child has already. A dead child is noticed when reading from it."""
        if isinstance(request, Call):
            known, self._job_id = self._job_id, request.job_id
            request = replace(request, job=b"") if request.job_id == known else request
        with contextlib.suppress(OSError):
            self.connection.send(request)

    def last_words(self) -> str:
        """The end of what the child has printed."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, 2000, max(0, os.fstat(descriptor).st_size - 2000)).decode(errors="replace").strip()

    def stop(self, patience_seconds: float = 0) -> int:
        """Ask the child to end, kill it if it takes longer than that, and return its exit status."""
        assert self._process.stdin
        if not self._process.stdin.closed:
            self._process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(patience_seconds)
            with contextlib.suppress(OSError):  # the whole group, since a child that was killed leaves its own behind
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()

    def close(self) -> None:
        self.connection.close()
        self._log.close()


def connect_to_parent() -> Connection:
    """Return the child's end of the socket."""
    os.set_inheritable(int(sys.argv[1]), False)
    return Connection(int(sys.argv[1]))


def exit_with_parent() -> None:
    """Arrange to exit when the parent stops us or dies, either of which closes our standard input."""

    def wait_and_exit() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=wait_and_exit, daemon=True).start()
