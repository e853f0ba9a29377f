import os
import re
import shutil
import subprocess
import sys

import pytest

from support import COMMAND, need, own_network

# Our own switches must be enough, so the ones that the test suite sets are left out.
BARE = {
    name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "ORT_", "DO_NOT", "HF_HUB_OFF"))
}
# Ray finds a TPU by its device file, and then asks a cloud metadata address what kind it is.
PRETEND_TPU = """
import glob
real = glob.glob
glob.glob = lambda pattern, **more: ["/dev/accel0"] if pattern == "/dev/accel*" else real(pattern, **more)
"""
COUNT_TPUS = (
    "from ray._private.accelerators import TPUAcceleratorManager as M; print(M.get_current_node_num_accelerators())"
)


@pytest.mark.parametrize("tpus", [0, 1])
def test_a_default_build_binds_and_connects_to_loopback_only(tpus, ray_sized_photos, tmp_path):
    environment = BARE
    if tpus:
        (tmp_path / "sitecustomize.py").write_text(PRETEND_TPU)
        environment = BARE | {"PYTHONPATH": str(tmp_path)}
        assert int(subprocess.check_output([*own_network(), sys.executable, "-c", COUNT_TPUS], env=environment)) == 1
    trace = [
        need(shutil.which("strace"), "strace"),
        "-f",
        "--seccomp-bpf",
        "-e",
        "bind,connect,sendto",
        "-o",
        tmp_path / "trace",
    ]
    build = [*COMMAND, "build", ray_sized_photos, "-o", tmp_path / "out", "--size", "32", "--workers", "2", "--json"]
    assert '"used_ray": true' in subprocess.check_output(
        [*own_network(), *trace, *build], env=environment, text=True, timeout=300
    )
    calls = re.findall(
        r'(bind|connect|sendto)\(.*?htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"',
        (tmp_path / "trace").read_text(),
    )
    assert {"bind", "connect"} <= {call for call, _, _ in calls}
    assert {
        entry for entry in calls if entry[2] not in ("127.0.0.1", "::1", "::ffff:127.0.0.1") or entry[1] == "53"
    } == set()


def test_the_callers_own_ray_is_left_alone(ray_sized_photos, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # stops the caller's Ray from asking who the host is
    program = f"""
import os, ray, patchweave
ray.init("local", num_cpus=1, include_dashboard=False)
held, before = ray.put("still here"), dict(os.environ)
source, output = {str(ray_sized_photos)!r}, {str(tmp_path / "out")!r}
assert patchweave.build(source, output, store="patches", size=32, workers=2).used_ray
assert dict(os.environ) == before
print(ray.get(ray.remote(lambda value: value).remote(held)))
"""
    cache = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    environment = os.environ | {"HOME": str(tmp_path), "HF_HOME": cache}
    assert "still here" in subprocess.check_output(
        [sys.executable, "-c", program], env=environment, text=True, timeout=300
    )
