"""One build at a time for each output."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from typing import Protocol

from patchweave.errors import PatchweaveError, StorageError
from patchweave.storage import files

LOCK = "state/lock"


class Lock(Protocol):
    def acquire(self) -> bool:
        """Take the lock, unless another build has it."""

    def is_taken(self) -> bool:
        """Say whether any build has the lock, without writing anything."""

    def check(self) -> None:
        """Fail if we have lost the lock. This is cheap."""

    def publish(self, name: str, data: bytes) -> None:
        """Replace a file of the output in one step, which cannot happen once we have lost the lock."""

    def release(self) -> None: ...


@contextlib.contextmanager
def exclusive(root: str) -> Iterator[Lock]:
    lock = _lock_of(root)
    if not lock.acquire():
        advice = ". The lock of a build that was killed lapses after two minutes" if files.is_remote(root) else ""
        raise PatchweaveError(f"another build is writing to {root}; wait for it or choose another output{advice}")
    try:
        yield lock
    finally:
        lock.release()


def is_held(root: str) -> bool:
    """Say whether a build is running. Asking writes nothing, and never keeps a build from starting."""
    return _lock_of(root).is_taken()


def _lock_of(root: str) -> Lock:
    if not files.is_remote(root):
        return _FileLock(root)
    from patchweave.storage.lease import Lease  # loading the object stores' clients would slow every local command

    return Lease(root, LOCK)


class _FileLock:
    """The kernel frees it when its holder dies. It is lost only if someone deletes the file."""

    def __init__(self, root: str) -> None:
        self._root, self._path = root, f"{root}/{LOCK}"

    def acquire(self) -> bool:
        with files.writing_to(self._root):
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        while not _try_flock(self._descriptor, fcntl.LOCK_EX):
            if self.is_taken():
                self.release()
                return False
            time.sleep(0.001)  # only a reader, which holds a shared lock for a moment to look
        return True

    def is_taken(self) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(self._path, "rb") as file:
            return not _try_flock(file.fileno(), fcntl.LOCK_SH)
        return False

    def check(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._descriptor), os.stat(self._path)):
                return
        raise StorageError(f"this build has lost its lock, since {self._path} was deleted, so it stops here")

    def publish(self, name: str, data: bytes) -> None:
        self.check()
        files.write_bytes(self._root, name, data)

    def release(self) -> None:
        os.close(self._descriptor)


def _try_flock(descriptor: int, kind: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        return True
    return False
