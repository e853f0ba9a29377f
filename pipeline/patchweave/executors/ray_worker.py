"""Starts a worker of the embedded Ray, without the imports that our tasks never use."""

import runpy
import sys
from types import ModuleType

from patchweave.executors.tasks import importing


def import_lean_ray() -> None:
    """The embedded Ray has no web service to call, and carries no value that needs another library's serialiser."""
    sys.modules["requests"] = ModuleType("requests")
    with importing():
        from ray._common.usage import usage_lib  # noqa: F401
        from ray.util import serialization_addons
    del sys.modules["requests"]  # an encoder may need the real one
    serialization_addons.apply = lambda _: None


if __name__ == "__main__":
    import_lean_ray()
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__")
