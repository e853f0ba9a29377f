"""Times a whole process, and watches its descendants' memory and the machine's cores."""

import contextlib
import os
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Measurement:
    seconds: float
    largest_mb: float  # peak resident memory of the largest process
    total_mb: float  # of all processes at once, shared pages counted in each
    idle_share: float  # of the idlest core
    output: str


def measure(command, environment):
    os.sync()  # so that nobody pays for the writes of the run before
    peaks, done = [0, 0], threading.Event()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        idle_before, started = _idle_seconds(), time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=output, stderr=errors)
        watcher = threading.Thread(target=_watch, args=(psutil.Process(process.pid), peaks, done))
        watcher.start()
        status = process.wait()
        seconds = time.perf_counter() - started
        idle = max(after - before for before, after in zip(idle_before, _idle_seconds(), strict=True))
        done.set()
        watcher.join()
        output.seek(0), errors.seek(0)
        if status:
            raise RuntimeError(f"{command} failed:\n{errors.read()[-3000:]}")
        return Measurement(seconds, peaks[0] / 1e6, peaks[1] / 1e6, idle / seconds, output.read())


def _idle_seconds():
    return [core.idle + core.iowait for core in psutil.cpu_times(percpu=True)]


def _watch(parent, peaks, done):
    while not done.wait(0.5):
        with contextlib.suppress(psutil.Error, OSError, KeyError):
            statuses = [_status(process.pid) for process in (parent, *parent.children(recursive=True))]
            peaks[0] = max(peaks[0], *(status["VmHWM"] for status in statuses))
            peaks[1] = max(peaks[1], sum(status["VmRSS"] for status in statuses))


def _status(pid):
    with open(f"/proc/{pid}/status") as file:
        return {line.partition(":")[0]: 1024 * int(line.split()[1]) for line in file if line.startswith("Vm")}
