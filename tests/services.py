"""The services of docker-compose.yml, as local processes on loopback."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import yaml

from support import ROOT, descendants, need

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
    folders = [str(Path(sys.executable).parent), str(ROOT / ".tools/bin"), os.environ["PATH"]]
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
