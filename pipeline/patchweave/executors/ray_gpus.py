"""One Ray actor for each GPU.

A process stays on the first GPU that it uses, so tasks that share Ray's ordinary workers would crowd onto one. An actor
keeps its GPU, and the model that it has loaded.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import ray

from patchweave.executors.ray_node import GpuWorker

_CALLS_PER_ACTOR = 2  # so that the next is there when one ends
_GpuWorker = ray.remote(num_gpus=1, num_cpus=0)(GpuWorker)


class GpuActors:
    def __init__(self) -> None:
        self.waiting_calls = 0
        self._starting: set[asyncio.Task[None]] = set()
        self._calls: dict[Any, int] = {}  # for each actor that has started
        self._changed = asyncio.Condition()

    def __len__(self) -> int:
        return len(self._calls)

    def grow_to(self, count: int) -> None:
        """Ask for that many actors. One that finds no GPU gets no calls, and tells an autoscaler what we lack."""
        while len(self._starting) + len(self._calls) < count:
            self._starting.add(task := asyncio.create_task(self._start()))
            task.add_done_callback(self._starting.discard)

    @contextlib.asynccontextmanager
    async def least_busy(self) -> AsyncIterator[Any]:
        """Wait for an actor that has room for a call."""
        self.waiting_calls += 1
        async with self._changed:
            await self._changed.wait_for(lambda: any(calls < _CALLS_PER_ACTOR for calls in self._calls.values()))
            actor = min(self._calls, key=self._calls.__getitem__)
            self._calls[actor] += 1
        self.waiting_calls -= 1
        yield actor
        async with self._changed:
            if actor in self._calls:
                self._calls[actor] -= 1
                self._changed.notify()

    def drop(self, actor: Any) -> None:
        self._calls.pop(actor, None)
        ray.kill(actor)

    async def _start(self) -> None:
        actor = _GpuWorker.remote()
        with contextlib.suppress(ray.exceptions.RayError):  # its first call reports the failure
            await actor.ready.remote()
        async with self._changed:
            self._calls[actor] = 0
            self._changed.notify(_CALLS_PER_ACTOR)
