"""The process that ends our Ray and removes its folder when standard input closes, which the caller's death also does.

A thread in Ray's driver could not: `ray.init` holds the GIL while it waits for its first workers, perhaps for ever.
"""

import contextlib
import os
import shutil
import signal
import sys

import psutil


def _running_in(session: int) -> list[int]:
    """Return the processes of a session, other than its leader and this one."""
    found = []
    for pid in set(psutil.pids()) - {session, os.getpid()}:
        with contextlib.suppress(OSError, psutil.Error):
            if pid and os.getsid(pid) == session and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def _kill(pids: list[int], how: signal.Signals = signal.SIGKILL) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, how)


def main(folder: str, driver: int) -> None:
    """`driver` leads the session in which Ray runs. A graceful exit would take a second, and save nothing."""
    os.read(0, 1)
    _kill([driver], signal.SIGSTOP)  # it must start nothing more, and its end tells the caller that all is done
    while pids := _running_in(driver):
        _kill(pids)
    shutil.rmtree(folder, ignore_errors=True)
    _kill([driver])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
