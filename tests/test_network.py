"""A build listens on loopback only, contacts nobody, and leaves the user's own Ray alone."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from support import CASES, COMMAND, SMALL_FLAGS, need, noise, own_network, tree

pytestmark = [pytest.mark.slow, pytest.mark.ray_release]
HUB_CACHE = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
# Our own switches must be enough, so the ones that the test suite sets are left out.
BARE = {
    name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "ORT_", "DO_NOT", "HF_HUB_OFF"))
}
# Without an address and a route, Ray would settle for loopback whatever it was told. These lead nowhere.
PRETEND_ROUTE = [
    "sh",
    "-c",
    'ip addr add 192.0.2.1/32 dev lo && ip route add default dev lo src 192.0.2.1 && exec "$@"',
    "sh",
]
# Ray finds a TPU by its device file, and then asks a cloud metadata address what kind it is.
PRETEND_TPU = """
import glob
real = glob.glob
def pretend(pattern, **more):
    return ["/dev/accel0"] if pattern == "/dev/accel*" else real(pattern, **more)
glob.glob = pretend
"""
COUNT_TPUS = (
    "from ray._private.accelerators import TPUAcceleratorManager as M; print(M.get_current_node_num_accelerators())"
)


def addresses_used(traces):
    """The (call, port, host) of each socket. A bind counts once it listens: Ray 2.52 binds just to find free ports."""
    for trace in traces:
        bound = {}
        for call, socket, rest in re.findall(
            r"^(bind|listen|connect|sendto|close)\((\d+)(.*)", trace.read_text(), re.M
        ):
            address = re.search(r'htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', rest)
            if call == "bind" and address:
                bound[socket] = address.groups()
            elif call == "close":
                bound.pop(socket, None)
            elif address:
                yield call, *address.groups()
            elif call == "listen" and socket in bound:
                yield call, *bound.pop(socket)
        yield from (("bind", *address) for address in bound.values())


@pytest.mark.parametrize("ray", ["off", "local"])
def test_a_build_listens_and_connects_on_loopback_only(ray, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PRETEND_TPU)
    (tmp_path / "home").mkdir(), noise(tmp_path / "in/a.jpg", (60, 40))
    path = os.pathsep.join(filter(None, [str(tmp_path), BARE.get("PYTHONPATH")]))
    environment = BARE | {"PYTHONPATH": path, "HOME": str(tmp_path / "home"), "HF_HOME": HUB_CACHE}
    if ray == "local":
        assert int(subprocess.check_output([*own_network(), sys.executable, "-c", COUNT_TPUS], env=environment)) == 1
    strace = [need(shutil.which("strace"), "strace"), "-ff", "--seccomp-bpf", "-e", "bind,listen,connect,sendto,close"]
    build = [*COMMAND, "build", tmp_path / "in", "-o", tmp_path / "out", "--size", "32", "--ray", ray, "--json"]
    command = [*own_network(), *PRETEND_ROUTE, *strace, "-o", tmp_path / "trace", *build]
    assert json.loads(subprocess.check_output(command, env=environment, timeout=300))["samples"] == 1
    used = set(addresses_used(tmp_path.glob("trace.*")))
    assert ray == "off" or {"listen", "connect"} <= {call for call, _, _ in used}
    assert not {use for use in used if use[2] not in ("127.0.0.1", "::1", "::ffff:127.0.0.1") or use[1] == "53"}
    assert not (tmp_path / "home/.ray").exists()


def test_the_callers_own_ray_is_left_alone_and_ours_gives_the_bytes_of_processes(tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # stops the caller's Ray from asking who the host is
    source = CASES / "awkward"
    program = f"""
import os, pathlib, ray, patchweave
ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
def surroundings():
    return dict(os.environ), [path.read_bytes() for path in pathlib.Path.home().glob(".ray/*token*")]
held, before = ray.put("still here"), surroundings()
assert patchweave.build({str(source)!r}, "ray", store="patches", size=32, workers=2, ray="local").executor == "ray"
assert surroundings() == before
print(ray.get(ray.remote(lambda value: value).remote(held)))
"""
    environment = os.environ | {"HOME": str(tmp_path), "HF_HOME": HUB_CACHE}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=tmp_path, timeout=300)
    assert b"still here" in output
    subprocess.run([*COMMAND, "build", source, "-o", tmp_path / "off", *SMALL_FLAGS, "--ray", "off"], check=True)
    assert tree(tmp_path / "ray") == tree(tmp_path / "off")
