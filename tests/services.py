"""The services of docker-compose.yml, and Azurite, as local processes on loopback."""

import base64
import contextlib
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import botocore.session
import psutil
import pytest
import yaml
from azure.storage.blob import BlobServiceClient

from support import ROOT, descendants, need, wait_for

HUB_CACHE = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
# The switch that keeps Ray on loopback also makes `ray start` take the machine for a Mac, where it declines to add a
# node. Only the command's own view of that changes here: the node and everything it starts stay on loopback.
_LOOPBACK_WORKER = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


def tool(name):
    folders = [
        str(Path(sys.executable).parent),
        str(ROOT / ".tools/bin"),
        str(ROOT / ".tools/node_modules/.bin"),
        os.environ["PATH"],
    ]
    return need(shutil.which(name, path=os.pathsep.join(folders)), name)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def command_of(service, replacements=()):
    command = SERVICES[service]["command"].replace("0.0.0.0", "127.0.0.1")
    for old, new in dict(replacements).items():
        command = command.replace(old, str(new))
    words = shlex.split(command)
    if service == "worker":
        return [sys.executable, "-c", _LOOPBACK_WORKER, *words[1:]]
    return [tool("weed"), *words] if service == "store" else [tool(words[0]), *words[1:]]


class Service:
    def __init__(self, command, environment, log):
        self._arguments = (command, environment, log)
        self.start()

    def start(self):
        command, environment, log = self._arguments
        with open(log, "a") as file:
            self.process = psutil.Popen(command, env=environment, cwd=log.parent, stdout=file, stderr=subprocess.STDOUT)

    def listening_on(self):
        sockets = (entry for process in [self.process, *descendants(self.process)] for entry in _sockets(process))
        return {entry.laddr.ip.removeprefix("::ffff:") for entry in sockets if entry.status == psutil.CONN_LISTEN}

    def kill(self):
        for process in [self.process, *descendants(self.process)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


def _sockets(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.net_connections()
    return []


@contextlib.contextmanager
def s3_server(folder):
    """SeaweedFS with a bucket named `bucket`, and this process's environment pointing at it."""
    ports = free_ports(8)
    names = [f"{part}.port{end}" for part in ("s3", "master", "volume", "filer") for end in ("", ".grpc")]
    local = [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    local += [f"-{part}.localSocket={part}.sock" for part in ("s3", "filer")] + ["-volume.preStopSeconds=0"]
    keys = {"AWS_ACCESS_KEY_ID": secrets.token_hex(10), "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20)}
    with _environment(**keys, AWS_ENDPOINT_URL=f"http://127.0.0.1:{ports[0]}", AWS_REGION="us-east-1"):
        service = Service([*command_of("store", {"/data": folder}), *local], dict(os.environ), folder / "log")
        try:
            wait_for(lambda: "S3 API Server" in (folder / "log").read_text())
            service.client = botocore.session.Session().create_client("s3")
            service.client.create_bucket(Bucket="bucket")
            yield service
        finally:
            service.kill()


@contextlib.contextmanager
def azure_server(folder):
    """Azurite with a container named `bucket`, and this process's environment pointing at it."""
    (port,), key = free_ports(1), base64.b64encode(secrets.token_bytes(32)).decode()
    endpoint = f"http://127.0.0.1:{port}/account"
    flags = f"--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry --skipApiVersionCheck"
    accounts = os.environ | {"AZURITE_ACCOUNTS": f"account:{key}"}
    service = Service([tool("azurite-blob"), "--silent", *flags.split()], accounts, folder / "log")
    try:
        wait_for(lambda: "successfully listens" in (folder / "log").read_text())
        service.client = BlobServiceClient(endpoint, {"account_name": "account", "account_key": key})
        service.client.create_container("bucket")
        with _environment(
            AZURE_STORAGE_ACCOUNT_NAME="account", AZURE_STORAGE_ACCOUNT_KEY=key, AZURE_STORAGE_ENDPOINT=endpoint
        ):
            yield service
    finally:
        service.kill()


@contextlib.contextmanager
def _environment(**variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


def upload(store, folder, prefix):
    def put(path):
        store.client.put_object(Bucket="bucket", Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(put, (path for path in folder.rglob("*") if path.is_file())))
    return f"s3://bucket/{prefix}"


def keys_under(store, prefix):
    pages = store.client.get_paginator("list_objects_v2").paginate(Bucket="bucket", Prefix=f"{prefix}/")
    return [entry["Key"] for page in pages for entry in page.get("Contents", ()) if not entry["Key"].endswith("/")]


def download(store, prefix, folder):
    for key in keys_under(store, prefix):
        path = folder / key.removeprefix(f"{prefix}/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(store.client.get_object(Bucket="bucket", Key=key)["Body"].read())
    return folder


class Cluster:
    """A Ray head without CPUs, to which tests add workers."""

    def __init__(self, folder):
        self.folder, self.services, (port, dashboard, client) = folder, [], free_ports(3)
        self.address, self.names = f"127.0.0.1:{port}", {"head:": "127.0.0.1:", "6379": port, "8265": dashboard}
        self.head_flags = (f"--dashboard-port={dashboard}", f"--ray-client-server-port={client}")

    def add(self, *flags, service="worker", **variables):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        modules = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
        ours = {"HOME": str(self.folder), "HF_HOME": HUB_CACHE, "PATH": path, "PYTHONPATH": modules}
        environment = os.environ | ours | variables
        side_by_side = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        log = self.folder / f"{len(self.services)}.log"
        self.services.append(Service([*command_of(service, self.names), *side_by_side, *flags], environment, log))
        wait_for(lambda: "Ray runtime started" in log.read_text())
        return self.services[-1]

    def remove_workers(self):
        """Stops them in good order, so that the head knows at once."""
        for service in self.services[1:]:
            family = descendants(service.process)
            if service.process.poll() is None:
                service.process.terminate(), service.process.wait()
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()


@contextlib.contextmanager
def ray_cluster():
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="ray", dir="/tmp")))
    (cluster.folder / "ray_bootstrap_config.yaml").write_text("{}")  # as in the Dockerfile
    with _environment(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(20), RAY_TMPDIR=str(cluster.folder)):
        try:
            cluster.add(*cluster.head_flags, service="head")
            yield cluster
        finally:
            for service in reversed(cluster.services):
                service.kill()
            shutil.rmtree(cluster.folder, ignore_errors=True)
