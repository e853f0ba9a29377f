"""Changes to objects, which inside a locked output are possible only while the lock is ours.

A process can be suspended for any time between checking its lock and writing, so checking is not enough. It stages the
object, checks the lock, and then has the store copy the object into place; and whoever takes the lock deletes what is
staged. A late copy then has no source.
"""

import contextlib
import uuid
from pathlib import Path

from patchweave.errors import StorageError
from patchweave.storage import objects
from patchweave.storage.claims import Claim, claim_over
from patchweave.storage.entry import AbsentError

_COPY_ATTEMPTS = 3


def lost_lock(claim: Claim) -> StorageError:
    return StorageError(f"this build has lost its lock on {claim.root} to another, so it stops here")


def write(location: str, content: bytes | Path, claim: Claim | None = None) -> None:
    if not (claim := claim or claim_over(location)):
        objects.write(location, content)
        return
    # A store that is shutting down may refuse a copy as if its source were gone. Only the lock tells the two apart.
    for attempt in range(1, _COPY_ATTEMPTS + 1):
        objects.write(staged := f"{claim.location}.{claim.token}-{uuid.uuid4().hex}", content)
        try:
            _check(claim)
            objects.move(staged, location)
            return
        except StorageError:
            objects.remove(staged)
            _check(claim)
            if attempt == _COPY_ATTEMPTS:
                raise


def move(location: str, target: str) -> None:
    _check(claim_over(location))
    objects.move(location, target)


def remove(location: str) -> None:
    _check(claim_over(location))
    objects.remove(location)


def clear_staged(claim: Claim, of_any_holder: bool) -> None:
    """Delete the objects that were staged under this claim, or under any claim on its lock."""
    prefix = f"{claim.location}.{'' if of_any_holder else claim.token}"
    folder = claim.location.rpartition("/")[0]
    for name in objects.list_folder(folder):
        if (location := f"{folder}/{name}").startswith(prefix):
            objects.remove(location)


def _check(claim: Claim | None) -> None:
    with contextlib.suppress(AbsentError):
        if claim is None or claim.token.encode() in objects.read(claim.location).data:
            return
    assert claim
    raise lost_lock(claim)
