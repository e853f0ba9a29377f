"""A Python process that we talk to over a socket, and that ends when we do, however we end."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe

from patchweave.executors.tasks import WORKER_ENVIRONMENT


class Child:
    """Started afresh, not forked: that is safe whatever threads the caller has, and needs no `__main__` guard."""

    def __init__(self, module: str, environment: Mapping[str, str], descriptors: Sequence[int] = ()) -> None:
        self.connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # Our own module path, and not the working folder, which may be a download.
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
        passed = (theirs.fileno(), *descriptors)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {module} import main; main()", *map(str, passed)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=passed,
                env={**os.environ, **WORKER_ENVIRONMENT, "PYTHONPATH": path, **environment},
                start_new_session=True,  # Ctrl-C is for the driver
            )

    def last_words(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, 2000, max(0, os.fstat(descriptor).st_size - 2000)).decode(errors="replace").strip()

    def stop(self, patience_seconds: float = 0) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience_seconds)
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def close(self) -> None:
        self.connection.close()
        self._log.close()


def connect_to_parent(clean_up: Callable[[], None] = lambda: None) -> Connection:
    """For the child's `main`. Its standard input closes when the parent stops it or dies."""

    def wait_for_the_end() -> None:
        os.read(0, 1)
        try:
            clean_up()
        finally:
            os._exit(0)

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    os.set_inheritable(int(sys.argv[1]), False)
    return Connection(int(sys.argv[1]))
