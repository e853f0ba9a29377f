"""One build at a time for each output."""

import contextlib
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from patchweave.errors import PatchweaveError, StorageError
from patchweave.storage import files

LOCK = "state/lock"
_LEASE_SECONDS = 120


def exclusive(root: str) -> contextlib.AbstractContextManager[None]:
    return _lease(root) if files.is_remote(root) else _file_lock(root)


def _busy(root: str, advice: str = "") -> PatchweaveError:
    return PatchweaveError(f"another build is writing to {root}; wait for it or choose another output{advice}")


@contextlib.contextmanager
def _file_lock(root: str) -> Iterator[None]:
    with files.writing_to(root):
        os.makedirs(f"{root}/state", exist_ok=True)
        descriptor = os.open(f"{root}/{LOCK}", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(root) from None
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _lease(root: str) -> Iterator[None]:
    """pyarrow has no create-if-absent, so write a claim, wait out any rival's write, and see whose stands."""
    location = f"{root}/{LOCK}"
    if _is_held(location):
        raise _busy(root, f". The lease of a killed build ends after {_LEASE_SECONDS} s")
    claim = json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "token": uuid.uuid4().hex}).encode()
    files.write_bytes(root, LOCK, claim)
    time.sleep(1)
    if files.read_bytes(location) != claim:
        raise _busy(root)

    done = threading.Event()

    def renew() -> None:
        while not done.wait(_LEASE_SECONDS / 6):
            with contextlib.suppress(StorageError):  # the build's own writes report a lasting outage
                files.write_bytes(root, LOCK, claim)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        with contextlib.suppress(StorageError):
            files.remove(location)


def _is_held(location: str) -> bool:
    import psutil

    entry = files.stat(location)
    if entry is None or time.time() - entry.modified_ns / 1e9 > _LEASE_SECONDS:
        return False
    holder = json.loads(files.read_bytes(location))
    return bool(holder["host"] != socket.gethostname() or psutil.pid_exists(holder["pid"]))
