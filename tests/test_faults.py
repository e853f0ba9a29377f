"""Crashes, hangs, kills and full disks. PATCHWEAVE_FAULT_KILLS sets the length of the random run."""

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
from patchweave.run.units import surely_outlasts

import patchweave
from support import SMALL_FLAGS, by_id, descendants, is_gone, noise, run, started, tree, wait_for

# The real decoder, except that it meets its end in native code on a file that says so.
SABOTAGE = """
import ctypes, simplejpeg
decode = simplejpeg.decode_jpeg
def sabotaged(data, **settings):
    if b"CRASH" in data[-9:]:
        ctypes.string_at(0)
    if b"HANG" in data[-9:]:
        ctypes.PyDLL(None).sleep(1000)
    return decode(data, **settings)
simplejpeg.decode_jpeg = sabotaged
"""


@pytest.fixture(scope="module")
def unbroken(ray_sized_photos, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    summary = json.loads(run("build", ray_sized_photos, "-o", output, *SMALL_FLAGS, "--workers", 2, "--json").stdout)
    assert summary["used_ray"]
    return tree(output)


def build(source, output):
    return started("build", source, "-o", output, *SMALL_FLAGS, "--workers", 2, "--json")


def receipts(output):
    return set((output / "state/receipts").glob("*.json"))


def test_one_worker_gives_the_bytes_of_two(ray_sized_photos, unbroken, tmp_path):
    run("build", ray_sized_photos, "-o", tmp_path, *SMALL_FLAGS, "--workers", 1)
    assert tree(tmp_path) == unbroken


@pytest.mark.parametrize("on_ray", [False, True])
def test_a_crashing_or_hanging_file_costs_only_itself(on_ray, ray_sized_photos, tmp_path):
    source = tmp_path / "in"
    if on_ray:
        shutil.copytree(ray_sized_photos, source, copy_function=os.link)
    for name in ("x1", "x2-CRASH", "x3", "x4-HANG", "x5"):
        with open(noise(source / f"{name}.jpg", (60, 40)), "ab") as file:
            file.write(name.encode())
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    arguments = ("build", source, "-o", tmp_path / "out", *SMALL_FLAGS, "--workers", 2, "--json")
    summary = json.loads(run(*arguments, "--stall-seconds", 3, env=os.environ | {"PYTHONPATH": str(tmp_path)}).stdout)
    budget = by_id(patchweave.open(tmp_path / "out").budget())
    assert "crashed" in budget["x2-CRASH.jpg"]["reason"] and "hung" in budget["x4-HANG.jpg"]["reason"]
    assert (summary["samples"], summary["used_ray"]) == (len(budget) - 2, on_ray)
    retried = json.loads(run(*arguments, "--retry").stdout)
    assert (retried["processed"], retried["samples"]) == (2, len(budget))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_build_leaves_no_process_and_resumes(stop, ray_sized_photos, unbroken, tmp_path):
    with build(ray_sized_photos, tmp_path) as process:
        wait_for(lambda: descendants(process, "ray::") and len(receipts(tmp_path)) > 2)
        family = descendants(process)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    wait_for(lambda: all(map(is_gone, family)), 10)
    assert "unfinished" in run("verify", tmp_path, status=1).stderr
    finished = {path: path.stat().st_mtime_ns for path in receipts(tmp_path)}
    run("build", ray_sized_photos, "-o", tmp_path, *SMALL_FLAGS)
    assert tree(tmp_path) == unbroken and all(path.stat().st_mtime_ns == then for path, then in finished.items())


def test_inputs_added_during_an_interruption_do_not_undo_finished_units(ray_sized_photos, tmp_path):
    source = shutil.copytree(ray_sized_photos, tmp_path / "in", copy_function=os.link)
    with build(source, tmp_path / "out"):
        wait_for(lambda: receipts(tmp_path / "out"))
    noise(source / "+first.jpg", (60, 40))
    summary = patchweave.build(source, tmp_path / "out", store="patches", size=32)
    assert summary.unchanged > 0 and summary.unchanged + summary.processed == summary.samples == 6501
    assert patchweave.verify(tmp_path / "out").problems == []


@pytest.mark.parametrize("victim", ["raylet/raylet", "ray_host"])
def test_losing_the_embedded_ray_costs_only_time(victim, ray_sized_photos, unbroken, tmp_path):
    with build(ray_sized_photos, tmp_path) as process:
        wait_for(lambda: descendants(process, "ray::_run"))
        family = descendants(process)
        descendants(process, victim)[0].kill()
        assert process.wait(240) == 0, process.stderr.read()
    wait_for(lambda: all(map(is_gone, family)), 10)
    assert tree(tmp_path) == unbroken


def test_only_enough_media_names_make_a_job_plainly_long(tmp_path):
    for index in range(2000):
        (tmp_path / f"class{index % 4}").mkdir(exist_ok=True)
        for suffix in ("JPG", "txt", "json"):
            (tmp_path / f"class{index % 4}/{index}.{suffix}").touch()
    sources = [str(tmp_path), str(tmp_path / "absent")]
    assert surely_outlasts(sources, 1, workers=1)
    assert not surely_outlasts(sources, 1.1, workers=1) and not surely_outlasts(sources, 1, workers=2)


def test_a_ray_that_never_comes_up_costs_only_time(ray_sized_photos, unbroken, tmp_path):
    (tmp_path / "ray.py").write_text("import time; time.sleep(1000)")
    arguments = ("build", ray_sized_photos, "-o", tmp_path / "out", *SMALL_FLAGS, "--workers", 2, "--json")
    assert not json.loads(run(*arguments, env=os.environ | {"PYTHONPATH": str(tmp_path)}).stdout)["used_ray"]
    assert tree(tmp_path / "out") == unbroken


def test_a_job_whose_length_shows_only_when_listed_moves_from_children_to_ray(ray_sized_photos, unbroken, tmp_path):
    with build(ray_sized_photos / "*.jpg", tmp_path) as process:
        wait_for(lambda: descendants(process, "run.workers.guard"))
        assert json.loads(process.communicate(timeout=240)[0])["used_ray"]
    shards = {name: data for name, data in unbroken.items() if str(name).endswith(".arrow")}
    assert shards and shards.items() <= tree(tmp_path).items()


def test_random_kills_change_no_byte(ray_sized_photos, unbroken, tmp_path):
    draws, wanted = random.Random(0), int(os.environ.get("PATCHWEAVE_FAULT_KILLS", 6))
    kills, datasets = {"driver": 0, "worker": 0}, 0
    while sum(kills.values()) < wanted:
        output, status = tmp_path / str(datasets), None
        while status != 0:
            with build(ray_sized_photos, output) as process:
                while sum(kills.values()) < wanted and process.poll() is None:
                    time.sleep(draws.uniform(0.05, 3.5))
                    workers = descendants(process, "ray::") + descendants(process, "run.workers.guard")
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
        noise(tmp_path / f"in/{index:02}.png", (1200, 900) if index > 8 else (60, 40), index)
    arguments = (
        "build",
        tmp_path / "in",
        "--model",
        "qwen2-vl",
        "--store",
        "patches",
        "--tokenizer",
        "openai-community/gpt2",
        "--shard-samples",
        3,
    )

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 * 10**6,) * 2)

    assert "cannot write" in run(*arguments, "-o", tmp_path / "out", status=1, preexec_fn=small_disk).stderr
    run(*arguments, "-o", tmp_path / "out"), run(*arguments, "-o", tmp_path / "unbroken")
    assert tree(tmp_path / "out") == tree(tmp_path / "unbroken")
