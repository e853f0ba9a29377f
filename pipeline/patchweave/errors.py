"""The errors that users see. Any other exception is a bug."""


class PatchweaveError(Exception):
    """A failure whose message says what to do. The command prints it and exits with 1."""


class UsageError(PatchweaveError, ValueError):
    """A wrong setting or argument. The command exits with 2."""


class SampleError(PatchweaveError, ValueError):
    """The only error that rejects a sample. Its message becomes the budget's reason."""


class StorageError(PatchweaveError):
    """The disk or object store failed, which says nothing about the media."""


class DatasetError(PatchweaveError):
    """A dataset is absent, unfinished, damaged or of a newer format."""
