"""The lock on an output in an object store: a claim that its holder renews, and others may take once it lapses."""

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
from patchweave.storage import claims, fence, objects
from patchweave.storage.entry import AbsentError

LEASE_SECONDS = 120


class Lease:
    def __init__(self, root: str, name: str) -> None:
        self._ours = claims.Claim(root, f"{root}/{name}", uuid.uuid4().hex)
        self._renewing, self._released = threading.Lock(), threading.Event()
        self._renewed_at = 0.0

    def acquire(self) -> bool:
        if not self._claim(may_take_over=True):
            return False
        fence.clear_staged(self._ours, of_any_holder=True)
        claims.held.append(self._ours)
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return True

    def is_taken(self) -> bool:
        found = self._read()
        return found is not None and _is_live(found)

    def check(self) -> None:
        if time.time() - self._renewed_at > LEASE_SECONDS / 3:
            self._renew()

    def publish(self, name: str, data: bytes) -> None:
        fence.write(f"{self._ours.root}/{name}", data, self._ours)

    def release(self) -> None:
        self._released.set()
        claims.held.remove(self._ours)
        with self._renewing, contextlib.suppress(StorageError):
            is_ours = self._claim(may_take_over=False)
            fence.clear_staged(self._ours, of_any_holder=is_ours)  # a worker that was killed may have left something
            if is_ours:
                objects.remove(self._ours.location)

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(StorageError):  # the build's next `check` reports it
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            if not self._claim(may_take_over=False):
                self._renewed_at = 0
                raise fence.lost_lock(self._ours)

    def _claim(self, may_take_over: bool) -> bool:
        """Write our claim over the one that is there, if that is ours or may be taken over."""
        while True:
            found = self._read()
            is_ours = found is not None and _holder(found).get("token") == self._ours.token
            if not is_ours and (not may_take_over or (found and _is_live(found))):
                return False
            now = time.time()  # in the claim, so that each renewal changes its ETag
            claim = {"host": socket.gethostname(), "pid": os.getpid(), "token": self._ours.token, "time": now}
            # A refusal means that a rival was quicker, or that a retry met our own first write. Look again.
            if objects.write_if_unchanged(
                self._ours.location, json.dumps(claim).encode(), found.entry.etag if found else None
            ):
                self._renewed_at = now
                return True
            time.sleep(0.1)

    def _read(self) -> objects.Part | None:
        try:
            return objects.read(self._ours.location)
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
