"""Images, videos and text to training data for vision-language models."""

import importlib
from typing import TYPE_CHECKING, Any

from patchweave.errors import DatasetError, PatchweaveError, SampleError, StorageError, UsageError
from patchweave.loading import display
from patchweave.version import __version__

if TYPE_CHECKING:
    from patchweave.api import build, count, open, profile, verify, write_report
    from patchweave.build.processor import Processor
    from patchweave.loading.dataset import Dataset
    from patchweave.loading.loader import Loader
    from patchweave.loading.mixture import Mixture

__all__ = [
    "Dataset",
    "DatasetError",
    "Loader",
    "Mixture",
    "PatchweaveError",
    "Processor",
    "SampleError",
    "StorageError",
    "UsageError",
    "__version__",
    "build",
    "count",
    "open",
    "profile",
    "verify",
    "write_report",
]

# Python names a folder in its parent when it first imports it. Doing that now leaves the name free for the function.
importlib.import_module("patchweave.build")
del globals()["build"]

# Loaded on first use, so that `--help` and training jobs import only what they need.
_CLASSES = {
    "Dataset": "loading.dataset",
    "Loader": "loading.loader",
    "Mixture": "loading.mixture",
    "Processor": "build.processor",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'patchweave' has no attribute {name!r}")
    return getattr(importlib.import_module(f"patchweave.{_CLASSES.get(name, 'api')}"), name)


def _sample_html(sample: Any) -> str:
    from patchweave.report.page import sample_html

    return sample_html(sample)


display.renderers["html"] = _sample_html


def __dir__() -> list[str]:
    return __all__
