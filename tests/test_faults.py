"""Crashes, hangs, kills and full disks, under both executors. PATCHWEAVE_FAULT_KILLS sets the random run's length."""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
import time

import psutil
import pytest

import patchweave
from patchweave.executors import ray_executor
from support import SMALL, SMALL_FLAGS, by_id, descendants, is_gone, noise, run, started, tree, wait_for

pytestmark = pytest.mark.slow
both_executors = pytest.mark.parametrize("ray", ["off", "local"])
FLAGS = (*SMALL_FLAGS, "--shard-samples", 8, "--json")
PHOTOS = 160
# The real decoder, except that it takes its time, and meets its end in native code on a file that says so.
SABOTAGE = """
import ctypes, sys, time
if "default_worker" in str(sys.orig_argv) or "executors.processes" in str(sys.orig_argv):
    import simplejpeg
    decode = simplejpeg.decode_jpeg
    def sabotaged(data, **settings):
        if b"CRASH" in bytes(data[-9:]):
            ctypes.string_at(0)
        if b"HANG" in bytes(data[-9:]):
            ctypes.PyDLL(None).sleep(1000)
        time.sleep(0.03)
        return decode(data, **settings)
    simplejpeg.decode_jpeg = sabotaged
"""


def with_module(folder, name, source):
    """An environment in which that module is found first."""
    (folder / f"{name}.py").write_text(source)
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def sabotaged(tmp_path_factory):
    environment = with_module(tmp_path_factory.mktemp("sabotage"), "sitecustomize", SABOTAGE)
    return environment | {"RAY_worker_register_timeout_seconds": "15"}  # its wait for a worker killed as it starts


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for index in range(PHOTOS):
        noise(folder / f"{index:04}.jpg", (60, 40), index)
    return folder


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    run("build", photos, "-o", output, *FLAGS, "--workers", 1, "--ray", "off")
    return tree(output)


@pytest.fixture
def build(sabotaged):
    """Starts a build that lasts a few seconds."""
    return lambda source, output, ray: started(
        "build", source, "-o", output, *FLAGS, "--workers", 2, "--ray", ray, env=sabotaged
    )


def receipts(output):
    return set(output.glob("state/receipts/*"))


def workers_of(process):
    return [one for word in ("ray::run_call", "ray::IDLE", "executors.processes") for one in descendants(process, word)]


@both_executors
def test_two_workers_give_the_bytes_of_one(ray, photos, unbroken, tmp_path):
    summary = json.loads(run("build", photos, "-o", tmp_path, *FLAGS, "--workers", 2, "--ray", ray).stdout)
    assert summary["executor"] == {"off": "processes", "local": "ray"}[ray] and tree(tmp_path) == unbroken


@both_executors
def test_a_crashing_or_hanging_file_costs_only_itself(ray, sabotaged, tmp_path):
    for name in ("x1", "x2-CRASH", "x3", "x4-HANG", "x5"):
        with open(noise(tmp_path / f"in/{name}.jpg", (60, 40)), "ab") as file:
            file.write(name.encode())
    arguments = ("build", tmp_path / "in", "-o", tmp_path / "out", *FLAGS, "--workers", 2)
    result = run(*arguments, "--ray", ray, "--stall-seconds", 1, "-v", env=sabotaged)
    budget = by_id(patchweave.open(tmp_path / "out").budget())
    assert "crashed" in budget["x2-CRASH.jpg"]["reason"] and "hung" in budget["x4-HANG.jpg"]["reason"]
    assert json.loads(result.stdout)["samples"] == 3 and "a worker died" in result.stderr
    retried = json.loads(run(*arguments, "--retry").stdout)
    assert (retried["processed"], retried["samples"]) == (2, 5)


@both_executors
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_build_leaves_no_process_and_resumes(stop, ray, build, photos, unbroken, tmp_path):
    with build(photos, tmp_path, ray) as process:
        wait_for(lambda: len(receipts(tmp_path)) > 2)
        family = descendants(process)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    wait_for(lambda: all(map(is_gone, family)), 10)
    verdict = run("verify", tmp_path, status=1)
    assert "unfinished" in verdict.stdout + verdict.stderr
    finished = {path: path.stat().st_mtime_ns for path in receipts(tmp_path)}
    run("build", photos, "-o", tmp_path, *FLAGS)
    assert tree(tmp_path) == unbroken and all(path.stat().st_mtime_ns == then for path, then in finished.items())


def test_inputs_added_during_an_interruption_do_not_undo_finished_units(build, photos, tmp_path):
    source = shutil.copytree(photos, tmp_path / "in")
    with build(source, tmp_path / "out", "off"):
        wait_for(lambda: receipts(tmp_path / "out"))
    noise(source / "+first.jpg", (60, 40), PHOTOS)
    summary = patchweave.build(source, tmp_path / "out", **SMALL, shard_samples=8)
    assert summary.unchanged > 0 and summary.unchanged + summary.processed == summary.samples == PHOTOS + 1
    assert patchweave.verify(tmp_path / "out").problems == []


@pytest.mark.parametrize("victim", ["raylet/raylet", "executors.ray_driver"])
def test_losing_our_ray_fails_the_build_which_resumes(victim, build, photos, unbroken, tmp_path):
    with build(photos, tmp_path, "local") as process:
        wait_for(lambda: receipts(tmp_path))
        family = descendants(process)
        descendants(process, victim)[0].kill()
        assert "Ray stopped unexpectedly" in process.communicate(timeout=90)[1] and process.returncode == 1
    wait_for(lambda: all(map(is_gone, family)), 10)
    run("build", photos, "-o", tmp_path, *FLAGS)
    assert tree(tmp_path) == unbroken


def test_a_worker_that_dies_as_ray_starts_leaves_no_process_and_costs_only_time(
    photos, unbroken, tmp_path, monkeypatch
):
    death = tmp_path / "death"
    source = f"""
import os, sys
if "default_worker" in str(sys.orig_argv) and not os.path.exists({str(death)!r}):
    open({str(death)!r}, "w"), os._exit(1)
"""
    environment = with_module(tmp_path, "sitecustomize", source)
    with started("build", photos, "-o", tmp_path / "out", *FLAGS, "--ray", "local", env=environment) as process:
        wait_for(death.exists), time.sleep(2)
        family = descendants(process)
        folder = descendants(process, "ray_driver")[0].cwd()
    wait_for(lambda: all(map(is_gone, family)) and not os.path.exists(folder), 10)

    death.unlink(), monkeypatch.syspath_prepend(tmp_path), monkeypatch.setattr(ray_executor, "_START_SECONDS", (10, 90))
    patchweave.build(photos, tmp_path / "out", **SMALL, shard_samples=8, ray="local")
    assert death.exists() and tree(tmp_path / "out") == unbroken


def test_a_ray_that_cannot_start_shows_why(photos, tmp_path):
    broken = with_module(tmp_path, "ray", "raise SystemExit('this Ray is broken')")
    result = run("build", photos, "-o", tmp_path / "out", *FLAGS, "--ray", "local", status=1, env=broken)
    assert "this Ray is broken" in result.stderr


@both_executors
def test_random_kills_change_no_byte(ray, build, photos, unbroken, tmp_path):
    draws, wanted = random.Random(0), int(os.environ.get("PATCHWEAVE_FAULT_KILLS", 5))
    kills, datasets = {"driver": 0, "worker": 0}, 0
    while sum(kills.values()) < wanted:
        output, status = tmp_path / str(datasets), None
        while status != 0:
            with build(photos, output, ray) as process:
                wait_for(lambda: workers_of(process) or process.poll() is not None)
                while sum(kills.values()) < wanted and process.poll() is None:
                    # Mostly once the build has moved on, so that kills reach its every stage however slow the machine.
                    enough = len(receipts(output)) + draws.choice([0, 1, 2, 4])
                    wait_for(lambda: len(receipts(output)) >= enough or process.poll() is not None)  # noqa: B023
                    time.sleep(draws.uniform(0, 0.3))
                    workers = workers_of(process)
                    victim = draws.choice(workers) if workers and draws.random() < 0.6 else process
                    with contextlib.suppress(psutil.NoSuchProcess):
                        if process.poll() is None:
                            victim.kill()
                            kills["driver" if victim is process else "worker"] += 1
                    if victim is process:
                        break
                errors = process.communicate(timeout=240)[1]
                status = process.wait()
                assert status in (0, -signal.SIGKILL), errors
        assert tree(output) == unbroken
        datasets += 1
    print(f"{kills} over {datasets} datasets")


def test_a_full_disk_fails_clearly_and_resumes(tmp_path):
    for index in range(12):
        noise(tmp_path / f"in/{index:02}.png", (1800, 1200) if index > 8 else (60, 40), index)
    settings = ("--model", "qwen2-vl", "--store", "patches", "--tokenizer", "openai-community/gpt2")
    arguments = ("build", tmp_path / "in", *settings, "--shard-samples", 3)

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 * 10**6,) * 2)

    assert "cannot write" in run(*arguments, "-o", tmp_path / "out", status=1, preexec_fn=small_disk).stderr
    run(*arguments, "-o", tmp_path / "out"), run(*arguments, "-o", tmp_path / "unbroken")
    assert tree(tmp_path / "out") == tree(tmp_path / "unbroken")
