"""Starts our own Ray, or joins a cluster, through `ray.init` alone."""

import logging
import os
import socket
from pathlib import Path

import psutil
import ray

from patchweave.errors import PatchweaveError

_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}


def start_local(folder: str, cpus: int, wants_gpu: bool) -> None:
    # A head asks cloud metadata addresses who the host is, even with usage statistics off, unless it finds this file.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = folder
    ray.init(
        "local",
        num_cpus=cpus,
        num_gpus=None if wants_gpu else 0,
        resources={"TPU": 0},  # Ray asks a cloud metadata address about any TPU that it finds
        object_store_memory=2**28,
        include_dashboard=False,
        **_QUIET,
    )


def join(address: str) -> None:
    """Join a cluster. Ray itself would try for minutes where this machine is no node of it, or nothing answers."""
    host, _, port = address.rpartition(":")
    if "://" not in address and not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise PatchweaveError(
            f"--ray {address} works only on a node of the cluster, and this machine is none. Submit a job instead: "
            f"ray job submit --address http://{host or 'HEAD'}:8265 -- patchweave build SOURCE -o OUT --ray auto"
        )
    if port.isdigit() and "://" not in address:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    ray.init(address, **_QUIET)
