"""The lock on an output in an object store: a claim that its holder renews, and that others may take once it lapses.

A holder can be paused for any time between checking its claim and writing, so checking is not enough. It stages a file,
renews its claim, and then has the store copy the file into place; and whoever takes the claim deletes what is staged.
A late copy then has no source.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from typing import Any

import psutil

from patchweave.errors import StorageError
from patchweave.storage import objects
from patchweave.storage.entry import AbsentError

LEASE_SECONDS = 120


class Lease:
    def __init__(self, root: str, name: str) -> None:
        self._root, self._location, self._token = root, f"{root}/{name}", uuid.uuid4().hex
        self._renewing, self._released = threading.Lock(), threading.Event()
        self._renewed_at = 0.0

    def acquire(self) -> bool:
        if not self._claim(may_take_over=True):
            return False
        folder, _, name = self._location.rpartition("/")
        for staged in objects.list_folder(folder):
            if staged.startswith(f"{name}."):
                objects.remove(f"{folder}/{staged}")
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return True

    def is_taken(self) -> bool:
        found = self._read()
        return found is not None and _is_live(found)

    def check(self) -> None:
        if time.time() - self._renewed_at > LEASE_SECONDS / 3:
            self._renew()

    def publish(self, name: str, data: bytes) -> None:
        staged = f"{self._location}.{uuid.uuid4().hex}"
        objects.write(staged, data)
        try:
            self._renew()
            objects.move(staged, f"{self._root}/{name}")
        except StorageError:
            objects.remove(staged)
            self._renew()  # if the claim is lost, say that
            raise

    def release(self) -> None:
        self._released.set()
        with self._renewing, contextlib.suppress(StorageError):
            if self._claim(may_take_over=False):
                objects.remove(self._location)

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(StorageError):  # the build's next `check` reports it
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            if not self._claim(may_take_over=False):
                self._renewed_at = 0
                raise StorageError(f"this build has lost its lock on {self._root} to another, so it stops here")

    def _claim(self, may_take_over: bool) -> bool:
        """Write our claim over the one that is there, if that is ours or may be taken over."""
        while True:
            found = self._read()
            is_ours = found is not None and _holder(found).get("token") == self._token
            if not is_ours and (not may_take_over or (found and _is_live(found))):
                return False
            now = time.time()  # in the claim, so that each renewal changes its ETag
            claim = {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token, "time": now}
            # A refusal means that a rival was quicker, or that a retry met our own first write. Look again.
            if objects.write_if_unchanged(
                self._location, json.dumps(claim).encode(), found.entry.etag if found else None
            ):
                self._renewed_at = now
                return True
            time.sleep(0.1)

    def _read(self) -> objects.Part | None:
        try:
            return objects.read(self._location)
        except AbsentError:
            return None


def _holder(claim: objects.Part) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(claim.data))
    return {}


def _is_live(claim: objects.Part) -> bool:
    holder = _holder(claim)
    has_died = holder.get("host") == socket.gethostname() and not psutil.pid_exists(holder["pid"])
    return not has_died and time.time() - claim.entry.modified_ns / 1e9 < LEASE_SECONDS
