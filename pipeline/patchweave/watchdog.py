"""Ends a worker that is stuck inside a decoder, and leaves word of the sample that it was on.

An unhandled SIGALRM ends the process even while native code holds the GIL, and arming it is one system call.
Outside worker processes every function here does nothing.
"""

import os
import signal
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

POSITION = struct.Struct("q")
NO_SAMPLE = -1


@dataclass
class _State:
    stall_seconds: float = 0
    trail: int | None = None
    watching: bool = False


_state = _State()


def install(stall_seconds: float, trail: int | None) -> None:
    """`trail` is a descriptor that the supervising process reads after a crash."""
    _state.stall_seconds, _state.trail = stall_seconds, trail


@contextmanager
def watching(position: int) -> Iterator[None]:
    _leave_word(position)
    _state.watching = True
    progress()
    try:
        yield
    finally:
        _set_timer(0)
        _state.watching = False
        _leave_word(NO_SAMPLE)


@contextmanager
def paused() -> Iterator[None]:
    """Waiting for storage is not a hung decoder."""
    _set_timer(0)
    try:
        yield
    finally:
        progress()


def progress() -> None:
    _set_timer(_state.stall_seconds)


def _set_timer(seconds: float) -> None:
    if _state.stall_seconds and _state.watching:
        signal.setitimer(signal.ITIMER_REAL, seconds)


def _leave_word(position: int) -> None:
    if _state.trail is not None:
        os.pwrite(_state.trail, POSITION.pack(position), 0)
