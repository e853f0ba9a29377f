"""What a worker is asked to do, and how it does it, whether it is our own child process or Ray's."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import pickle
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from patchweave import watchdog
from patchweave.errors import PatchweaveError
from patchweave.storage import claims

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
    """Call `function(job, argument)` in a worker. It may run more than once.

    When workers keep dying at one position given to `watchdog.watching`, `blame(argument, position, cause)` returns the
    argument to try instead. Both functions must be importable.
    """

    function: Callable[[Any, Any], Any]
    argument: Any
    wants_gpu: bool = False
    blame: Callable[[Any, int, str], Any] | None = None


@dataclass(frozen=True, slots=True)
class Call:
    """One attempt at a task. The task and job are pickled, so a process can pass them on without importing them."""

    task: bytes
    job: bytes  # empty if the receiver has it from the call before
    job_id: str
    stall_seconds: float
    wants_gpu: bool
    needs_diagnosis: bool  # if the worker dies, the position and exit status must be reported
    locks: tuple[claims.Claim, ...]  # the driver's, without which the worker may not write to its output


@dataclass(frozen=True, slots=True)
class Death:
    """What is known of a worker that died during a call."""

    last_words: str
    status: int | None = None
    position: int = watchdog.NO_SAMPLE


Outcome = bytes | Death  # the bytes are a pickled result, or a pickled exception to raise
_jobs: dict[str, Any] = {}


def execute(call: Call, trail: int | None = None) -> bytes:
    """Run a call in this process. `trail` is the descriptor on which the watchdog leaves its position."""
    watchdog.install(call.stall_seconds, trail)
    claims.held[:] = call.locks
    try:
        if call.job_id not in _jobs:
            _jobs.clear()
            _jobs[call.job_id] = pickle.loads(call.job)
        task: Task = pickle.loads(call.task)
        return pickle.dumps(task.function(_jobs[call.job_id], task.argument))
    except PatchweaveError as error:
        return pickle.dumps(error)
    except Exception:
        return pickle.dumps(RuntimeError(f"a worker failed:\n{traceback.format_exc()}"))


@functools.cache
def prepare_worker(preload: tuple[str, ...] = ()) -> None:
    """Tune this process for decoding on one core, and import the modules in `preload`."""
    os.environ.update(WORKER_ENVIRONMENT)
    warnings.simplefilter("ignore")  # decoders warn about files that they go on to read well
    # glibc would give every picture's buffer back to the kernel and fault it in again: a quarter of the job's time.
    with contextlib.suppress(AttributeError):
        mmap_threshold, trim_threshold, arena_max = -3, -1, -8
        for setting, value in ((mmap_threshold, 2**25), (trim_threshold, 2**26), (arena_max, 2)):
            ctypes.CDLL(None).mallopt(setting, value)
    # What is imported stays for good, so the garbage collector need not walk it, now or later.
    gc.disable()
    for module in preload:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
