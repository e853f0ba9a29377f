"""The executor that runs calls on Ray: an instance of our own on this machine, or a cluster.

Ray's driver is a child process (ray_driver.py). So the switches that keep Ray on loopback are set before Ray is
imported, a Ray that the calling program uses is never touched, and whatever kills the caller also takes our Ray down.
"""

import contextlib
import itertools
import logging
import secrets
import shutil
import tempfile
import threading
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from patchweave.errors import PatchweaveError
from patchweave.executors.child import Child
from patchweave.executors.tasks import Call, Outcome

_START_SECONDS = (30, 60, 120)  # for each attempt. Ray waits for ever for a first worker that has died.
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working folder
}
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this selects loopback on Linux too
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_AUTH_MODE": "token",
    "RAY_JOB_CONFIG_JSON_ENV_VAR": "{}",  # inside a Ray job, this would hold that job's runtime environment
}
_log = logging.getLogger(__name__)


class RaySettings(NamedTuple):
    address: str  # "local" for our own instance
    cpus: int
    wants_gpu: bool
    preload: tuple[str, ...]


def start_ray(settings: RaySettings) -> "RayExecutor":
    for seconds in _START_SECONDS:
        with contextlib.ExitStack() as stack:
            executor = stack.enter_context(contextlib.closing(RayExecutor(settings)))
            if wait([executor.started], seconds).done:
                executor.started.result()
                stack.pop_all()
                return executor
            failure = f"Ray did not start within {seconds} s. {executor.last_words()}"
        _log.info("%s", failure)
    raise PatchweaveError(failure)


class RayExecutor:
    def __init__(self, settings: RaySettings) -> None:
        address = settings.address
        self.name, self.count = "ray" if address == "local" else "cluster", 0
        # Ray's sockets go here, and their paths are limited to about 100 bytes.
        self._folder = tempfile.mkdtemp(prefix="pw", dir=None if len(tempfile.gettempdir()) <= 20 else "/tmp")
        local = _LOCAL_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": self._folder}
        environment = _ENVIRONMENT | {"PATCHWEAVE_RAY_FOLDER": self._folder} | (local if address == "local" else {})
        self._child = Child("patchweave.executors.ray_driver", environment)
        self._replies: dict[int, Future[Any]] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._failure: PatchweaveError | None = None
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self.started, self.last_words = self._ask(settings), self._child.last_words
        self._listener.start()

    def submit(self, call: Call) -> Future[Outcome]:
        return self._ask(call)

    def check_paths(self, paths: tuple[str, ...]) -> None:
        if self.name == "cluster":
            self._ask(paths).result()

    def close(self) -> None:
        self._child.stop(patience_seconds=10)
        self._listener.join()
        self._child.close()
        shutil.rmtree(self._folder, ignore_errors=True)  # still there if the child was killed

    def _ask(self, request: object) -> Future[Any]:
        """Send a request. Ray's driver numbers them as they come, and replies in any order."""
        with self._lock:
            if self._failure:
                raise self._failure
            reply = self._replies[next(self._numbers)] = Future()
        self._child.send(request)
        return reply

    def _listen(self) -> None:
        """Take replies until Ray fails or is closed. One without a number says what the cluster lacks."""
        value = shortage = None
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, value, self.count = self._child.connection.recv()
                if isinstance(value, PatchweaveError):
                    break
                if number is not None:
                    self._replies.pop(number).set_result(value)
                elif value != shortage:
                    shortage = value
                    _log.log(
                        logging.WARNING if value else logging.INFO, "%s", value or "the cluster has workers for us"
                    )
        if not isinstance(value, PatchweaveError):
            value = PatchweaveError(f"Ray stopped unexpectedly. {self._child.last_words()}")
        with self._lock:
            self._failure = value
        for reply in self._replies.values():
            reply.set_exception(value)
