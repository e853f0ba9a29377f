"""The process that is Ray's driver, and carries out the requests of `RayExecutor`."""

import asyncio
import dataclasses
import itertools
import os
import subprocess
import sys
from collections.abc import Awaitable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from patchweave.errors import PatchweaveError
from patchweave.executors import ray_start
from patchweave.executors.child import connect_to_parent
from patchweave.executors.ray_executor import RaySettings
from patchweave.executors.ray_gpus import GpuActors
from patchweave.executors.ray_node import Node, code_version, run_call
from patchweave.executors.tasks import Call, Death, Outcome
from patchweave.storage import files

# Ray would retry memory kills for ever.
_run_call = ray.remote(max_retries=0)(run_call)


def main() -> None:
    folder = os.environ["PATCHWEAVE_RAY_FOLDER"]
    parent = connect_to_parent()
    subprocess.Popen([sys.executable, "-P", "-m", "patchweave.executors.ray_guard", folder, str(os.getpid())])
    os.chdir(folder)  # Ray puts its driver's working folder on every worker's module path
    asyncio.run(_Driver(parent, parent.recv()).serve())


class _Driver:
    def __init__(self, parent: Connection, settings: RaySettings) -> None:
        self._parent, self._settings = parent, settings
        self._is_local = settings.address == "local"
        self._node = Node(code_version(), (), settings.preload, str(Path.home()) if self._is_local else None)
        self._cpus, self._gpus = 0, GpuActors()
        self._uses_gpus = self._is_crowded_out = False

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            await self._reply(0, self._start())
            group.create_task(self._reply(None, self._follow_resources()))
            job = None
            for number in itertools.count(1):
                request = await asyncio.to_thread(self._parent.recv)
                if isinstance(request, Call):
                    job = ray.put(request.job) if request.job else job
                    group.create_task(self._reply(number, self._run(dataclasses.replace(request, job=b""), job)))
                else:
                    await self._reply(number, self._check_nodes(request))

    async def _reply(self, number: int | None, work: Awaitable[Any]) -> None:
        try:
            value = await work
        except PatchweaveError as error:
            value = error
        except Exception as error:  # Ray raises many types for an address, a token or a version that is wrong
            what = "Ray failed" if self._is_local else f"cannot use the Ray cluster at {self._settings.address}"
            value = PatchweaveError(f"{what}: {str(error) or repr(error)}")
        self._send(number, value)

    def _send(self, number: int | None, value: Any) -> None:
        self._parent.send((number, value, self._cpus))

    async def _start(self) -> None:
        if self._is_local:
            ray_start.start_local(os.getcwd(), self._settings.cpus, self._settings.wants_gpu)
        else:
            ray_start.join(self._settings.address)
            self._is_crowded_out = not ray.available_resources().get("CPU")
        self._read_resources()

    async def _follow_resources(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._read_resources()
            if self._is_local and not self._cpus:
                raise PatchweaveError("Ray stopped unexpectedly: its node has died")
            self._send(None, self._shortage())

    def _read_resources(self) -> None:
        resources = ray.cluster_resources()
        self._cpus, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
        self._uses_gpus |= gpus > 0
        if self._settings.wants_gpu:
            needs_more = not self._is_local and (gpus == 0 or self._gpus.waiting_calls > 0)
            self._gpus.grow_to(gpus + needs_more)

    def _shortage(self) -> str | None:
        """Say what the cluster lacks, if anything."""
        if not self._cpus:
            return "waiting for the cluster to add a worker with CPUs; it has none"
        if self._is_crowded_out:
            return "waiting for a free CPU; the cluster had none when this job began"
        if self._gpus.waiting_calls and not self._gpus:
            return "waiting for a free GPU"
        if self._settings.wants_gpu and not (self._uses_gpus or self._is_local):
            return "the cluster has no GPU, so the encoder runs on CPUs until it gains one"
        return None

    async def _check_nodes(self, paths: tuple[str, ...]) -> None:
        """Check the nodes that are there now, so that a fault shows before work starts."""
        self._node = self._node._replace(paths=tuple(dict.fromkeys((*self._node.paths, *paths))))
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}]
        places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
        checks = (_run_call.options(num_cpus=0, scheduling_strategy=place) for place in places)
        await asyncio.gather(*map(self._outcome, checks))

    async def _run(self, call: Call, job: Any) -> Outcome:
        if call.wants_gpu and self._uses_gpus:
            async with self._gpus.least_busy() as actor:
                outcome = await self._outcome(actor.run, call, job)
                if isinstance(outcome, Death):
                    self._gpus.drop(actor)
        else:
            outcome = await self._outcome(_run_call, call, job)
        self._is_crowded_out = False
        return outcome

    async def _outcome(self, function: Any, *arguments: Any) -> Outcome:
        """Call a remote `run_call`. A task's own errors come back as bytes, so one that is raised is the node's."""
        node = self._node
        try:
            return cast(Outcome, await function.remote(node, *arguments))
        except ray.exceptions.RayTaskError as error:
            if not isinstance(error.cause, PatchweaveError):
                cause = str(error).strip().splitlines()[-1]
                raise PatchweaveError(
                    f"a Ray worker cannot run patchweave ({cause}); install it on every node"
                ) from None
            # A source that has gone since the job began is no fault of the node's.
            self._node = self._node._replace(paths=tuple(filter(files.stat, self._node.paths)))
            if set(node.paths) <= set(self._node.paths):
                raise error.cause from None
            return Death(str(error.cause))
        except ray.exceptions.RayError as error:
            return Death(str(error))
