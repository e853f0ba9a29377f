"""The errors that users see. Any other exception is a bug."""

from typing import Literal, NamedTuple

RejectionKind = Literal[
    "missing", "unreadable", "damaged", "unsupported", "limit", "record", "duplicate", "template", "model", "crash",
    "preference",
]  # fmt: skip


class Rejection(NamedTuple):
    """Why an input cannot be kept. The report groups by kind, and the message becomes the budget's reason."""

    kind: RejectionKind
    message: str

    def at(self, place: str) -> "Rejection":
        """Return this rejection with a file or line named in front of its message."""
        return Rejection(self.kind, f"{place}: {self.message}")


class PatchweaveError(Exception):
    """A failure whose message says what to do. The command prints it and exits with 1."""


class UsageError(PatchweaveError, ValueError):
    """A wrong setting or argument. The command exits with 2."""


class SourceError(UsageError):
    """A source is absent, or cannot be read to its end. `--watch` waits for it."""


class SampleError(PatchweaveError, ValueError):
    """The only error that rejects a sample."""

    def __init__(self, kind: RejectionKind, message: str) -> None:
        super().__init__(kind, message)
        self.rejection = Rejection(kind, message)

    def __str__(self) -> str:
        return self.rejection.message


class StorageError(PatchweaveError):
    """The disk or object store failed, which says nothing about the media."""


class DatasetError(PatchweaveError):
    """A dataset is absent, unfinished, damaged or of a newer format."""
