"""What a worker is asked to do, whether it is our own child process or Ray's."""

import contextlib
import ctypes
import functools
import gc
import os
import pickle
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from patchweave.errors import PatchweaveError

# One core for each worker, and nothing phones home.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # pyarrow's own allocator reserves a gigabyte of address space, and we hand it only small tables.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


@dataclass(frozen=True, slots=True)
class Task:
    """`function(job, argument)`. It is named, not imported, so that the driver never loads a decoder."""

    function: str
    argument: Any
    wants_gpu: bool = False


@dataclass(frozen=True, slots=True)
class Shared:
    """The pickled job, which a worker unpickles once."""

    token: str
    data: bytes
    stall_seconds: float


_jobs: dict[str, Any] = {}


def execute(task: Task, shared: Shared) -> Any:
    """Returns the result, or the exception for the driver to raise."""
    try:
        if shared.token not in _jobs:
            _jobs.clear()
            _jobs[shared.token] = pickle.loads(shared.data)
        return pkgutil.resolve_name(task.function)(_jobs[shared.token], task.argument)
    except PatchweaveError as error:
        return error
    except Exception:
        return RuntimeError(f"a worker failed:\n{traceback.format_exc()}")


@functools.cache
def prepare_worker(preload: tuple[str, ...]) -> None:
    os.environ.update(WORKER_ENVIRONMENT)
    warnings.simplefilter("ignore")  # decoders warn about files that they go on to read well
    # glibc would give every picture's buffer back to the kernel and fault it in again: a quarter of the job's time.
    with contextlib.suppress(AttributeError):
        mmap_threshold, trim_threshold, arena_max = -3, -1, -8
        for setting, value in ((mmap_threshold, 2**25), (trim_threshold, 2**26), (arena_max, 2)):
            ctypes.CDLL(None).mallopt(setting, value)
    with importing():
        for module in preload:
            pkgutil.resolve_name(module)
        if "pyarrow" in sys.modules:
            keep_pandas_out()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """What is imported stays for good, so the garbage collector need not walk it, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_pandas_out() -> None:
    """pyarrow's first array imports pandas, where that is installed, at a third of a second. It only tries once."""
    import pyarrow

    class Absent:
        def find_spec(self, name: str, *_: object) -> None:
            if name == "pandas":
                raise ImportError(name)

    sys.meta_path.insert(0, Absent())
    try:
        pyarrow.array([])
    finally:
        del sys.meta_path[0]
