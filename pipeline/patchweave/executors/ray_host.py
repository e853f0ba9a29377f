"""The Ray driver.

It is a process of its own. So the switches that keep Ray on loopback are set before Ray is imported, a Ray that the
calling program uses is never touched, and whatever kills the caller also takes our Ray down.
"""

import contextlib
import logging
import os
import pickle
import queue
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from patchweave import watchdog
from patchweave.errors import PatchweaveError
from patchweave.executors import ray_worker
from patchweave.executors.child import connect_to_parent
from patchweave.executors.guard import Guard
from patchweave.executors.ray_link import HostSettings, code_version
from patchweave.executors.tasks import Shared, execute, prepare_worker
from patchweave.storage import files

_MAX_ATTEMPTS = 20
_folders: list[str] = []


def main() -> None:
    parent = connect_to_parent(_clean_up)
    settings: HostSettings = parent.recv()
    _folders.append(settings.folder)
    os.chdir(settings.folder)  # Ray puts its driver's working folder on every worker's module path
    events: queue.Queue[tuple[Any, ...]] = queue.Queue()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                events.put(parent.recv())

    threading.Thread(target=listen, daemon=True).start()
    try:
        _serve(settings, events, parent.send)
    except PatchweaveError as error:
        parent.send(("failed", error))
    finally:
        _clean_up()


def _clean_up() -> None:
    """Nothing of Ray's is worth a graceful exit, which takes over a second."""
    while alive := [p for p in psutil.Process().children(recursive=True) if _is_running(p)]:
        for process in reversed(alive):
            with contextlib.suppress(psutil.Error):
                process.kill()
    for folder in _folders:
        shutil.rmtree(folder, ignore_errors=True)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _start_embedded(ray: Any, settings: HostSettings) -> None:
    from ray import _raylet
    from ray._private import node, services

    # Ray imports these where it finds them, which takes as long as starting. This process has no use for them.
    sys.modules.update(dict.fromkeys(("aiohttp", "pyarrow", "pydantic")))  # type: ignore[arg-type]
    # The API server asks cloud metadata addresses who the host is, even with usage statistics off. The monitors and
    # agents serve autoscaling, logs, metrics and runtime environments, and would double the cost of starting.
    node.Node.start_api_server = node.Node.start_monitor = node.Node.start_log_monitor = lambda *_, **__: None
    start_process = services.start_ray_process
    usual_worker = subprocess.list2cmdline([str(Path(node.__file__).absolute().parent / "workers/default_worker.py")])

    def start_without_agents(command: list[str], *arguments: Any, **keywords: Any) -> Any:
        flags = dict(flag.partition("=")[::2] for flag in command)
        if "--dashboard_agent_command" in flags:
            # The raylet insists on a process and a port for each. This process just ends when the raylet does, and -1
            # means none. The one port that must be a number is never called without a runtime environment.
            command = [re.sub(r"^(--\w+_agent_command)=.*", r"\1=sh -c cat agent", flag) for flag in command]
            command = [flag.replace(usual_worker, f"-P -m {ray_worker.__name__}") for flag in command]
            ports = {"METRICS_AGENT": -1, "METRICS_EXPORT": -1, "DASHBOARD_AGENT_LISTEN": -1, "RUNTIME_ENV_AGENT": 9}
            for name, port in ports.items():
                _raylet.persist_port(
                    flags["--session_dir"], flags["--node_id"], getattr(_raylet, f"{name}_PORT_NAME"), port
                )
        return start_process(command, *arguments, **keywords)

    services.start_ray_process = start_without_agents
    ray.init(
        "local",
        num_cpus=settings.workers,
        num_gpus=None if settings.wants_gpu else 0,
        resources={"TPU": 0},  # Ray asks a cloud metadata address about any TPU that it finds
        object_store_memory=2**28,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=settings.folder,
    )


def _serve(settings: HostSettings, events: "queue.Queue[tuple[Any, ...]]", send: Callable[[Any], None]) -> None:
    if settings.address is None:
        ray_worker.import_lean_ray()
    import ray

    if settings.address is None:
        _start_embedded(ray, settings)
        warm_up = ray.remote(_warm_up)
        ray.get([warm_up.remote(settings.preload) for _ in range(settings.workers)])
    else:
        try:
            ray.init(settings.address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray raises many types for an address, a token or a version that is wrong
            raise PatchweaveError(f"cannot join the Ray cluster at {settings.address}: {error}") from None
        _check_nodes(ray, settings.paths)
    # Ray would restart a worker after each GPU task, and retry memory kills for ever.
    remote = ray.remote(max_calls=0, max_retries=0)(_run)
    version, shared = code_version(), None
    resources = ray.cluster_resources()
    send(("capacity", int(resources.get("CPU", 0))))

    def submit(number: int, task: bytes, wants_gpu: bool, shared: Any, attempt: int) -> None:
        on_gpu = remote.options(num_gpus=1, num_cpus=0) if wants_gpu and resources.get("GPU") else remote
        future = on_gpu.remote(task, shared, version, settings.preload, attempt > 1).future()
        future.add_done_callback(lambda done: events.put(("ended", done, number, task, wants_gpu, shared, attempt)))

    while True:
        try:
            kind, *event = events.get(timeout=5)
        except queue.Empty:
            kind, event = "idle", []
        if kind == "share":
            shared = ray.put(event[0])
        elif kind == "task":
            submit(event[0], event[1], event[2], shared, 1)
        elif kind == "check":
            _check_nodes(ray, event[0])
        elif kind == "ended":
            future, number, task, wants_gpu, own_shared, attempt = event
            failure = future.exception()
            if failure is None:
                send(("result", number, future.result()))
            elif isinstance(failure, ray.exceptions.RayTaskError) or attempt == _MAX_ATTEMPTS:
                raise PatchweaveError(f"a Ray task failed on attempt {attempt}: {failure}")
            else:  # a lost worker or node, which names no sample; the next attempt runs under a guard that does
                submit(number, task, wants_gpu, own_shared, attempt + 1)
        if settings.address and (kind == "idle" or (kind == "ended" and event[1] % 64 == 0)):
            resources = ray.cluster_resources()
            send(("capacity", int(resources.get("CPU", 0))))


def _warm_up(preload: tuple[str, ...]) -> None:
    prepare_worker(preload)


def _run(task: bytes, shared: Shared, version: str, preload: tuple[str, ...], guarded: bool) -> bytes:
    if version != code_version():  # a node that joined after the check
        return pickle.dumps(PatchweaveError(f"a worker has patchweave {code_version()}, and the driver has {version}"))
    if guarded:
        guard = Guard(preload)
        try:
            return pickle.dumps(guard.run(pickle.loads(task), shared))
        finally:
            guard.close()
            guard.release()
    prepare_worker(preload)
    watchdog.install(shared.stall_seconds, None)
    return pickle.dumps(execute(pickle.loads(task), shared))


def _check_nodes(ray: Any, paths: tuple[str, ...]) -> None:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Nested, so that it travels as code and runs even where patchweave is not installed.
    def inspect(version: str, paths: tuple[str, ...]) -> str:
        try:
            from patchweave.executors import ray_host, ray_link
        except ImportError as error:
            return f"cannot import patchweave ({error}); install it on every node"
        if ray_link.code_version() != version:
            return f"has patchweave {ray_link.code_version()}, and the driver has {version}; they must match"
        return ray_host.unseen(paths)

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}]
    check = ray.remote(num_cpus=0)(inspect)
    strategies = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    answers = [check.options(scheduling_strategy=strategy).remote(code_version(), paths) for strategy in strategies]
    for node, answer in zip(nodes, answers, strict=True):
        with contextlib.suppress(ray.exceptions.RayError):  # a node that has just died will get no work either
            if problem := ray.get(answer):
                raise PatchweaveError(f"the worker on {node['NodeManagerAddress']} {problem}")


def unseen(paths: tuple[str, ...]) -> str:
    for path in paths:
        try:
            if files.stat(path) is None:
                return f"cannot see {path}; sources and output must be on S3, or at the same path on every node"
        except (OSError, PatchweaveError) as error:
            return f"cannot read {path}: {error}"
    return ""
