"""What runs inside Ray's workers."""

import contextlib
import dataclasses
import functools
import os
import socket
from pathlib import Path
from typing import NamedTuple

import xxhash

from patchweave.errors import PatchweaveError
from patchweave.executors.processes import WorkerProcess
from patchweave.executors.tasks import Call, Outcome, execute, prepare_worker
from patchweave.storage import files
from patchweave.version import __version__


@functools.cache
def code_version() -> str:
    """The version with a hash of the source, since two checkouts can share a version number."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"{__version__}+{xxhash.xxh32_hexdigest(b''.join(map(Path.read_bytes, sources)))}"


class Node(NamedTuple):
    """What the driver expects of every worker."""

    version: str
    paths: tuple[str, ...]
    preload: tuple[str, ...]
    home: str | None  # to restore, where Ray was started with another


@functools.cache
def check_node(node: Node) -> None:
    """Fail unless this worker has the driver's code and sees its paths."""
    worker = f"the worker on {socket.gethostname()}"
    if node.version != code_version():
        raise PatchweaveError(f"{worker} has patchweave {code_version()}, and the driver has {node.version}")
    for path in node.paths:
        try:
            entry = files.stat(path)
        except (OSError, PatchweaveError) as error:
            raise PatchweaveError(f"{worker} cannot read {path}: {error}") from None
        if entry is None:
            raise PatchweaveError(f"{worker} cannot see {path}; use an object store, or the same path on every node")


def run_call(node: Node, call: Call | None = None, job: bytes = b"") -> Outcome:
    """Check the node, which may have joined just now, and run the call if there is one."""
    if node.home:
        os.environ["HOME"] = node.home
    check_node(node)
    if call is None:
        return b""
    call = dataclasses.replace(call, job=job)
    if call.needs_diagnosis:  # Ray does not say how or where its own workers die
        with contextlib.closing(WorkerProcess(node.preload)) as worker:
            return worker.run(call)
    prepare_worker(node.preload)
    return execute(call)


class GpuWorker:
    """The actor that holds one GPU."""

    def ready(self) -> None:
        """Return once Ray has placed the actor."""

    def run(self, node: Node, call: Call, job: bytes) -> Outcome:
        return run_call(node, call, job)
