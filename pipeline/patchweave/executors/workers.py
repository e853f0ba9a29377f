"""Chooses an executor, and keeps it supplied with a bounded number of tasks.

This module imports little, so that a first worker can start while the driver is still importing.
"""

import contextlib
import logging
import math
import os
import pickle
import queue
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

from patchweave.config.settings import JobSettings
from patchweave.executors.processes import ProcessExecutor
from patchweave.executors.ray_executor import RaySettings, start_ray
from patchweave.executors.retries import task_to_retry
from patchweave.executors.tasks import Call, Death, Outcome, Task
from patchweave.storage import claims

_RAY_WORTH_SECONDS = 60
_TASKS_FOR_AN_EMPTY_CLUSTER = 64
_POLL_SECONDS = 0.02
_log = logging.getLogger(__name__)


class Executor(Protocol):
    name: str
    count: int  # of calls that can run at once

    def submit(self, call: Call) -> Future[Outcome]:
        """Queue one attempt. The future raises only if the executor cannot go on."""

    def check_paths(self, paths: tuple[str, ...]) -> None:
        """Fail unless every worker sees these paths."""

    def close(self) -> None:
        """Stop every worker, without waiting for its call."""


class _Attempt(NamedTuple):
    submitted: Task
    task: Task  # the submitted one, less any sample that has been blamed
    job: tuple[bytes, str]
    deaths: tuple[Death, ...] = ()


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:  # a container's share of a large host
            quota, period = file.read().split()
        return max(1, min(cores, -(-int(quota) // int(period))))
    except (OSError, ValueError):
        return cores


class Workers:
    """Runs tasks. Each worker first imports the modules in `preload`, and every node of a cluster must see `paths`."""

    def __init__(
        self, settings: JobSettings, stall_seconds: float, preload: tuple[str, ...] = (), paths: tuple[str, ...] = ()
    ) -> None:
        self.name: str | None = None
        self.wants_gpu = False  # whether any task will, which Ray must know when it starts
        self._settings, self._stall_seconds, self._preload, self._paths = settings, stall_seconds, preload, paths
        self._processes = ProcessExecutor(settings.workers or available_cores(), preload)
        self._executor: Executor = self._processes
        self.share(None)
        self.warm_up(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.close()

    @property
    def count(self) -> int:
        return max(1, min(self._executor.count, self._settings.workers or self._executor.count))

    def warm_up(self, count: int) -> None:
        """Start that many child processes in all ahead of their work, unless Ray was asked for."""
        if self._settings.ray in (None, "off"):
            self._processes.warm_up(count)

    def is_worth_ray(self, estimated_seconds: float) -> bool:
        return estimated_seconds / self.count >= _RAY_WORTH_SECONDS

    def start_if_chosen(self) -> None:
        """Start the executor that the settings name. If they name none, child processes serve until `start`."""
        if self._settings.ray:
            self.start(0)

    def start(self, estimated_seconds: float) -> None:
        """Choose the executor for a job of that much processor time. Only the first call has any effect."""
        if self.name:
            return
        choice = self._settings.ray or ("local" if self.is_worth_ray(estimated_seconds) else "off")
        if choice == "off":
            self._processes.warm_up(math.ceil(min(estimated_seconds, self.count)))
        else:
            self._processes.finish()
            self._executor = start_ray(RaySettings(choice, self.count, self.wants_gpu, self._preload))
            self._executor.check_paths(self._paths)
        self.name = self._executor.name
        _log.info("running on %s with %d workers, for about %.0f s of work", self.name, self.count, estimated_seconds)

    def share(self, job: Any) -> None:
        """Set the first argument of every task submitted from now on."""
        self._job = (pickle.dumps(job), uuid.uuid4().hex)

    def check_paths(self, *paths: str) -> None:
        self._executor.check_paths(paths)

    def run(
        self,
        tasks: Iterable[Task | None],
        then: Callable[[Task, Any], Task | None] = lambda *_: None,
        tick: Callable[[], object] = lambda: None,
    ) -> Iterator[tuple[Task, Any]]:
        """Yield tasks with their results as they finish. `then` may turn a result into a further task instead.

        `tasks` is read only as workers have room, and may yield None when it has nothing yet. `tick` is called many
        times a second, also while nothing finishes.
        """
        running: dict[Future[Outcome], _Attempt] = {}
        ended: queue.SimpleQueue[Future[Outcome]] = queue.SimpleQueue()

        def submit(attempt: _Attempt) -> None:
            task, needs_diagnosis = attempt.task, bool(attempt.deaths and attempt.task.blame)
            data, locks = pickle.dumps(task), tuple(claims.held)
            call = Call(data, *attempt.job, self._stall_seconds, task.wants_gpu, needs_diagnosis, locks)
            running[future := self._executor.submit(call)] = attempt
            future.add_done_callback(ended.put)

        remaining, is_exhausted = iter(tasks), False
        while running or not is_exhausted:
            tick()
            task = None
            if not is_exhausted and len(running) < self._room():
                try:
                    task = next(remaining)
                except StopIteration:
                    is_exhausted = True
                    continue
            if task:
                submit(_Attempt(task, task, self._job))
            for future in _drain(ended, 0 if task else _POLL_SECONDS):
                attempt, outcome = running.pop(future), future.result()
                if isinstance(outcome, Death):
                    _log.info("a worker died, so its task runs again: %s", outcome)
                    deaths = (*attempt.deaths, outcome)
                    retried = task_to_retry(attempt.task, deaths, self._stall_seconds)
                    submit(attempt._replace(task=retried, deaths=deaths))
                elif isinstance(result := pickle.loads(outcome), Exception):
                    raise result
                elif following := then(attempt.submitted, result):
                    submit(_Attempt(following, following, attempt.job))
                else:
                    yield attempt.submitted, result

    def map(self, tasks: Iterable[Task | None]) -> Iterator[Any]:
        """Yield results in the order of `tasks`."""
        order: deque[Task] = deque()
        early: dict[int, Any] = {}

        def paced() -> Iterator[Task | None]:
            for task in tasks:
                if task:
                    order.append(task := replace(task))  # a copy, since one task may be given twice
                yield task
                while len(early) >= 4 * self.count:  # one slow task must not pile up the results of all the rest
                    yield None

        for task, result in self.run(paced()):
            early[id(task)] = result
            while order and id(order[0]) in early:
                yield early.pop(id(order.popleft()))

    def _room(self) -> int:
        """Return how many tasks to keep in flight: two for each worker, so that none waits for the driver."""
        if self.name != "cluster":
            return 2 * self.count
        # Queued tasks are what an autoscaler answers. Unlike a standing request, they go away if we are killed.
        return self._settings.workers or 2 * self._executor.count or _TASKS_FOR_AN_EMPTY_CLUSTER


def _drain(ended: queue.SimpleQueue[Future[Outcome]], patience_seconds: float) -> Iterator[Future[Outcome]]:
    """Yield what is in the queue now, waiting that long for a first entry."""
    with contextlib.suppress(queue.Empty):
        yield ended.get(timeout=patience_seconds)
        for _ in range(ended.qsize()):
            yield ended.get()
