"""Ends a worker that is stuck inside a decoder, and leaves word of the sample that it was on.

An unhandled SIGALRM ends the process even while native code holds the GIL, and arming it is one system call.
Outside worker processes every function here does nothing.
"""

import os
import signal
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

POSITION = struct.Struct("q")
NO_SAMPLE = -1
_SLACK = 1.05


@dataclass
class _State:
    stall_seconds: float = 0
    trail: int | None = None
    watching: bool = False
    alarm_at: float = 0  # 0 while the timer is not set


_state = _State()


def install(stall_seconds: float, trail: int | None) -> None:
    """`trail` is a descriptor that the supervising process reads after a crash."""
    _state.stall_seconds, _state.trail = stall_seconds, trail


@contextmanager
def watching(position: int = NO_SAMPLE) -> Iterator[None]:
    _state.watching = True
    move_to(position)
    try:
        yield
    finally:
        _disarm()
        _state.watching = False
        _leave_word(NO_SAMPLE)


def move_to(position: int) -> None:
    """Go on to another sample, inside `watching`."""
    _leave_word(position)
    progress()


@contextmanager
def paused() -> Iterator[None]:
    """Waiting for storage is not a hung decoder."""
    _disarm()
    try:
        yield
    finally:
        progress()


def progress() -> None:
    """Allow another `stall_seconds`. The timer is set a little longer, so that most calls need not set it."""
    if _state.stall_seconds and _state.watching and _state.alarm_at < (now := time.monotonic()) + _state.stall_seconds:
        signal.setitimer(signal.ITIMER_REAL, _SLACK * _state.stall_seconds)
        _state.alarm_at = now + _SLACK * _state.stall_seconds


def _disarm() -> None:
    if _state.alarm_at:
        signal.setitimer(signal.ITIMER_REAL, 0)
        _state.alarm_at = 0


def _leave_word(position: int) -> None:
    if _state.trail is not None:
        os.pwrite(_state.trail, POSITION.pack(position), 0)
