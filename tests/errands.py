"""Tasks for the executors' tests. Workers import this module, so it imports little."""

import ctypes
import os
import signal
import time

from patchweave import watchdog
from patchweave.errors import StorageError


def echo(job, argument):
    return job, argument


def nap(job, seconds):
    time.sleep(seconds)
    return seconds


def environment(job, name):
    return os.getpid(), os.environ.get(name)


def decode(job, names):
    for position, name in enumerate(names):
        with watchdog.watching(position):
            if name == "crash":
                ctypes.string_at(0)
            if name == "hang":
                ctypes.PyDLL(None).sleep(1000)
            if name == "memory" or (name.endswith(".once") and not os.path.exists(name)):
                if name != "memory":
                    open(name, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
    return names


def blame(names, position, cause):
    return (*names[:position], cause, *names[position + 1 :])


def fail(job, how):
    if how == "exit":
        os.write(2, b"out of luck")
        os._exit(3)
    raise StorageError("the disk is gone") if how == "storage" else KeyError("a bug")
