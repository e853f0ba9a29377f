"""Hands tasks to workers, a bounded number at a time.

Child processes take a job that is shorter than Ray's start-up, and the start of a longer one while Ray comes up.
For a job that is plainly long, Ray comes up while the driver lists the inputs, and no child is needed.
"""

import os
import pickle
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, Self

from patchweave.config.settings import JobSettings
from patchweave.executors.guard import Guard
from patchweave.executors.tasks import Shared, Task
from patchweave.state.units import surely_outlasts

if TYPE_CHECKING:
    from patchweave.executors.ray_link import RayLink

_RAY_WORTH_SECONDS = 3.5  # of work for each worker
_RAY_PATIENCE_SECONDS = 5  # children then start on a long job after all


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:  # a container's share of a large host
            quota, period = file.read().split()
        return max(1, min(cores, -(-int(quota) // int(period))))
    except (OSError, ValueError):
        return cores


class Pool:
    def __init__(
        self, options: JobSettings, preload: tuple[str, ...], paths: tuple[str, ...], new_sources: Sequence[str]
    ) -> None:
        """Starts Ray or a first child at once, to overlap the driver's start. `new_sources` are to be built whole."""
        self.workers = options.workers or available_cores()
        self.used_ray = False
        self._options, self._preload, self._paths = options, preload, paths
        self._threads = ThreadPoolExecutor(self.workers)
        self._link: RayLink | None = None
        self._guards: list[Guard] = []
        self._idle: list[Guard] = []
        self._ray_tasks: set[Future[Any]] = set()
        self._no_children_until = 0.0
        self.share(None)
        if options.ray or surely_outlasts(new_sources, _RAY_WORTH_SECONDS, self.workers):
            self._start_ray()
            self._no_children_until = time.monotonic() + _RAY_PATIENCE_SECONDS
        else:
            self._idle.append(self._new_guard())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for guard in self._guards:
            guard.close()
        if self._link:
            self._link.close()
        self._threads.shutdown()
        for guard in self._guards:
            guard.release()

    def share(self, job: Any) -> None:
        self._shared = Shared(uuid.uuid4().hex, pickle.dumps(job), self._options.stall_seconds)

    def expect(self, task_seconds: Sequence[float]) -> None:
        """Starts Ray if it is worth it for the tasks that will not already be running when it is up."""
        later = sum(sorted(task_seconds)[: -self.workers]) if not self._wants_gpu else sum(task_seconds)
        if self._link is None and later / self.workers > _RAY_WORTH_SECONDS:
            self._start_ray()

    def warm_up(self) -> None:
        """Starts the other workers while the driver is still listing."""
        while self._link is None and len(self._guards) < self.workers:
            self._idle.insert(0, self._new_guard())

    def check_paths(self, *paths: str) -> None:
        if self._link and self._options.ray:
            self._link.check_paths(paths)

    def run(
        self, tasks: Iterable[Task], then: Callable[[Task, Any], Task | None] = lambda *_: None
    ) -> Iterator[tuple[Task, Any]]:
        """Results as they come. `then` may turn a result into a further task."""
        return self._run(iter(tasks), then, lambda: True)

    def map(self, tasks: Iterable[Task]) -> Iterator[Any]:
        """Results in order."""
        order: deque[Task] = deque()
        ready: dict[int, Any] = {}

        def noted() -> Iterator[Task]:
            for task in tasks:
                order.append(task)
                yield task

        for task, result in self._run(noted(), lambda *_: None, lambda: len(ready) < 4 * self.workers):
            ready[id(task)] = result
            while order and id(order[0]) in ready:
                yield ready.pop(id(order.popleft()))

    def _run(
        self, tasks: Iterator[Task], then: Callable[[Task, Any], Task | None], may_take: Callable[[], bool]
    ) -> Iterator[tuple[Task, Any]]:
        running: dict[Future[Any], Task] = {}
        urgent: deque[Task] = deque()
        finished: list[tuple[Task, Any]] = []
        exhausted = False
        while True:
            while (urgent or (not exhausted and may_take())) and self._has_room():
                task = urgent.popleft() if urgent else next(tasks, None)
                if task is None:
                    exhausted = True
                else:
                    running[self._submit(task)] = task
            # Only now, so that workers are busy again while the caller deals with results.
            yield from finished
            finished.clear()
            if exhausted and not (running or urgent):
                return
            starting = [self._link.settled] if self._link and not self._link.settled.done() else []
            # The timeout notices room that another run of this pool has left.
            done, _ = wait([*running, *starting], timeout=1, return_when=FIRST_COMPLETED)
            for future in done & running.keys():
                task, result = running.pop(future), future.result()
                if self._is_lost_embedded_ray(result):
                    urgent.append(task)
                elif isinstance(result, Exception):
                    raise result
                elif following := then(task, result):
                    urgent.append(following)
                else:
                    finished.append((task, result))

    def _start_ray(self) -> None:
        from patchweave.executors.ray_link import RayLink

        self._link = RayLink(self._options.ray, self.workers, self._wants_gpu, self._preload, self._paths)

    @property
    def _wants_gpu(self) -> bool:
        return self._options.store == "features"

    @property
    def _ray_is_up(self) -> bool:
        link = self._link
        return bool(link and link.settled.done() and (self._options.ray or not link.failure))

    def _is_lost_embedded_ray(self, result: Any) -> bool:
        """Our own children then take over."""
        return bool(self._link and self._link.failure and result is self._link.failure and not self._options.ray)

    def _has_room(self) -> bool:
        if self._link and self._ray_is_up:
            while self._idle:
                self._idle.pop().close()
            self._ray_tasks = {future for future in self._ray_tasks if not future.done()}
            # Two tasks for each core, so that none waits for the driver.
            limit = (
                self._options.workers if self._options.ray and self._options.workers else 2 * max(1, self._link.cpus)
            )
            return len(self._ray_tasks) < limit
        # An encoder must not run on a CPU here and on a GPU later.
        waits_for_ray = self._options.ray or self._wants_gpu or time.monotonic() < self._no_children_until
        if self._link and not self._link.settled.done() and waits_for_ray:
            return False
        return sum(guard.is_open for guard in self._guards) - len(self._idle) < self.workers

    def _submit(self, task: Task) -> Future[Any]:
        if self._link and self._ray_is_up:
            self.used_ray = True
            future = self._link.submit(task, self._shared)
            self._ray_tasks.add(future)
            return future
        guard = self._idle.pop() if self._idle else self._new_guard()

        def run(shared: Shared) -> Any:
            try:
                return guard.run(task, shared)
            finally:
                self._idle.append(guard)

        return self._threads.submit(run, self._shared)

    def _new_guard(self) -> Guard:
        self._guards.append(Guard(self._preload))
        return self._guards[-1]
