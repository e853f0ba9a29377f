"""The process that starts or joins Ray, and carries out the requests of `RayExecutor`."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import shutil
from collections.abc import Awaitable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from patchweave.errors import PatchweaveError
from patchweave.executors.child import connect_to_parent
from patchweave.executors.ray_executor import RaySettings
from patchweave.executors.ray_node import Node, code_version, run_call
from patchweave.executors.tasks import Call, Death, Outcome

# Ray would restart a worker after each GPU task, and retry memory kills for ever.
_run_call = ray.remote(max_calls=0, max_retries=0)(run_call)


def main() -> None:
    folder = os.environ["PATCHWEAVE_RAY_FOLDER"]
    parent = connect_to_parent(lambda: _clean_up(folder))
    os.chdir(folder)  # Ray puts its driver's working folder on every worker's module path
    asyncio.run(_Driver(parent, parent.recv()).serve())


def _clean_up(folder: str) -> None:
    """Kill whatever Ray has started. A graceful exit takes over a second, and saves nothing that we need."""
    while alive := [process for process in psutil.Process().children(recursive=True) if _is_running(process)]:
        for process in reversed(alive):
            with contextlib.suppress(psutil.Error):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _start_local(settings: RaySettings) -> None:
    # A head asks cloud metadata addresses who the host is, even with usage statistics off, unless it finds this file.
    os.environ["HOME"] = os.getcwd()
    Path("ray_bootstrap_config.yaml").write_text("{}")
    ray.init(
        "local",
        num_cpus=settings.cpus,
        num_gpus=None if settings.wants_gpu else 0,
        resources={"TPU": 0},  # Ray asks a cloud metadata address about any TPU that it finds
        object_store_memory=2**28,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
    )


def _join(address: str) -> None:
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)


class _Driver:
    def __init__(self, parent: Connection, settings: RaySettings) -> None:
        self._parent, self._settings = parent, settings
        self._is_local = settings.address == "local"
        self._node = Node(code_version(), (), settings.preload, str(Path.home()) if self._is_local else None)
        self._resources: dict[str, float] = {}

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
            value = PatchweaveError(f"{what}: {error or repr(error)}")
        self._send(number, value)

    def _send(self, number: int | None, value: Any) -> None:
        self._parent.send((number, value, int(self._resources.get("CPU", 0))))

    async def _start(self) -> None:
        if self._is_local:
            _start_local(self._settings)
        else:
            _join(self._settings.address)
        self._resources = ray.cluster_resources()

    async def _follow_resources(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._resources = ray.cluster_resources()
            if self._is_local and not self._resources:
                raise PatchweaveError("Ray stopped unexpectedly: its node has died")
            self._send(None, None)

    async def _check_nodes(self, paths: tuple[str, ...]) -> None:
        """Check the nodes that are there now, so that a fault shows before work starts."""
        self._node = self._node._replace(paths=tuple(dict.fromkeys((*self._node.paths, *paths))))
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}]
        places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
        checks = (_run_call.options(num_cpus=0, scheduling_strategy=place).remote(self._node) for place in places)
        await asyncio.gather(*map(_outcome, checks))

    async def _run(self, call: Call, job: Any) -> Outcome:
        on_gpu = call.wants_gpu and self._resources.get("GPU")
        remote = _run_call.options(num_gpus=1, num_cpus=0) if on_gpu else _run_call
        return await _outcome(remote.remote(self._node, call, job))


async def _outcome(reference: Awaitable[Outcome]) -> Outcome:
    try:
        return await reference
    except ray.exceptions.RayTaskError as error:  # a task's own errors come back as bytes, so this is the node's
        if isinstance(error.cause, PatchweaveError):
            raise error.cause from None
        cause = str(error).strip().splitlines()[-1]
        raise PatchweaveError(f"a Ray worker cannot run patchweave ({cause}); install it on every node") from None
    except ray.exceptions.RayError as error:
        return Death(str(error))
