"""The driver's end of the line to the Ray host process."""

import contextlib
import functools
import itertools
import os
import pickle
import secrets
import shutil
import tempfile
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from patchweave.errors import PatchweaveError
from patchweave.executors.child import Child
from patchweave.executors.tasks import Shared, Task
from patchweave.version import __version__

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working folder
}
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this selects loopback on Linux too
    "RAY_AUTH_MODE": "token",
    "RAY_JOB_CONFIG_JSON_ENV_VAR": "{}",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    "RAY_enable_ray_event": "0",
    "RAY_enable_core_worker_ray_event_to_aggregator": "0",
    "RAY_task_events_report_interval_ms": "0",
}


@dataclass(frozen=True, slots=True)
class HostSettings:
    address: str | None
    workers: int
    wants_gpu: bool
    preload: tuple[str, ...]
    paths: tuple[str, ...]  # that every node must see
    folder: str


@functools.cache
def code_version() -> str:
    """Two checkouts can share a version number, so the code is hashed too."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return f"{__version__}+{xxhash.xxh32_hexdigest(b''.join(map(Path.read_bytes, sources)))}"


class RayLink:
    def __init__(
        self, address: str | None, workers: int, wants_gpu: bool, preload: tuple[str, ...], paths: tuple[str, ...]
    ) -> None:
        # Ray's sockets go here, and their paths are limited to about 100 bytes.
        short = len(tempfile.gettempdir()) <= 20
        self._folder = tempfile.mkdtemp(prefix="pw", dir=None if short else "/tmp")
        embedded = _EMBEDDED | {"RAY_AUTH_TOKEN": secrets.token_hex(32)} if address is None else {}
        self._child = Child("patchweave.executors.ray_host", _ALWAYS | embedded)
        self.settled: Future[None] = Future()  # done once Ray is up, or has failed
        self.cpus = 0
        self.failure: PatchweaveError | None = None
        self._futures: dict[int, Future[Any]] = {}
        self._numbers, self._lock, self._token = itertools.count(), threading.Lock(), ""
        self._send(HostSettings(address, workers, wants_gpu, preload, paths, self._folder))
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def submit(self, task: Task, shared: Shared) -> Future[Any]:
        future: Future[Any] = Future()
        number = next(self._numbers)
        with self._lock:
            if self.failure:
                future.set_result(self.failure)
                return future
            self._futures[number] = future
        if shared.token != self._token:
            self._token = shared.token
            self._send(("share", shared))
        self._send(("task", number, pickle.dumps(task), task.wants_gpu))
        return future

    def check_paths(self, paths: tuple[str, ...]) -> None:
        """A failure is the result of every task submitted after this."""
        self._send(("check", paths))

    def close(self) -> None:
        self._child.stop(patience_seconds=10)
        self._listener.join()
        self._child.close()
        if os.path.exists(self._folder):  # the host was killed
            shutil.rmtree(self._folder, ignore_errors=True)

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # the listener reports a host that is gone
            self._child.connection.send(message)

    def _listen(self) -> None:
        failure = None
        with contextlib.suppress(EOFError, OSError):
            while failure is None:
                kind, *message = self._child.connection.recv()
                if kind == "result":
                    self._futures.pop(message[0]).set_result(pickle.loads(message[1]))
                elif kind == "capacity":
                    self.cpus = message[0]
                    self._settle()
                else:
                    failure = message[0]
        with self._lock:
            self.failure = failure or PatchweaveError(f"Ray stopped unexpectedly. {self._child.last_words()}")
            for future in self._futures.values():
                future.set_result(self.failure)
        self._settle()

    def _settle(self) -> None:
        if not self.settled.done():
            self.settled.set_result(None)
