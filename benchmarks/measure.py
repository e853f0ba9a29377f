"""Times a whole process, and watches its descendants' memory."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass

import psutil

_PATIENCE_SECONDS = 1200


@dataclass(frozen=True)
class Measurement:
    seconds: float
    processor_seconds: float  # with those of the descendants that it waited for
    largest_mb: float  # peak resident memory of the largest process
    output: str


def measure(command, environment, until=None):
    """Run a command to its end, or interrupt it once `until()` holds."""
    os.sync()  # so that nobody pays for the writes of the run before
    peaks, done = [0], threading.Event()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        spent, started = _spent_by_children(), time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=output, stderr=errors)
        watcher = threading.Thread(target=_watch, args=(psutil.Process(process.pid), peaks, done))
        watcher.start()
        while until and process.poll() is None and not until():
            time.sleep(0.05)
        has_failed = process.poll() if until else process.wait()
        seconds = time.perf_counter() - started
        process.send_signal(signal.SIGTERM)
        process.wait()
        done.set()
        watcher.join()
        output.seek(0), errors.seek(0)
        if has_failed:
            raise RuntimeError(f"{command} failed with status {has_failed}:\n{errors.read()[-3000:]}")
        return Measurement(seconds, _spent_by_children() - spent, max(peaks) / 1e6, output.read())


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as file:
        return next((1024 * int(line.split()[1]) for line in file if line.startswith("VmHWM")), 0)


def _spent_by_children():
    times = os.times()
    return times.children_user + times.children_system


def _watch(parent, peaks, done):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not done.wait(0.5):
        with contextlib.suppress(psutil.Error, OSError):
            for process in (parent, *parent.children(recursive=True)):
                peaks.append(peak_bytes(process.pid))
                if time.monotonic() > deadline:  # a case that hangs must not hold up the others
                    process.kill()
