"""A real Ray cluster and a real S3 server, started with the commands in docker-compose.yml."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import errands
import patchweave
from patchweave.config.settings import JobSettings
from patchweave.errors import PatchweaveError
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers
from services import command_of, download, free_ports, keys_under, ray_cluster, tool, upload
from support import CASES, COMMAND, ROOT, SMALL_FLAGS, flat, need, run, started, tree, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def head(store):
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(head):
    """Without workers."""
    yield head
    head.remove_workers()


@pytest.mark.ray_release
def test_a_cluster_stays_on_loopback_and_gives_the_bytes_of_one_machine(cluster, store, tmp_path):
    cluster.add("--num-cpus=2")
    for name, ray in (("cluster", cluster.address), ("processes", "off")):
        result = run("build", CASES / "awkward", "-o", tmp_path / name, *SMALL_FLAGS, "--ray", ray, "--json")
        assert json.loads(result.stdout)["executor"] == name
    assert tree(tmp_path / "cluster") == tree(tmp_path / "processes")
    assert set.union(*(service.listening_on() for service in (store, *cluster.services))) <= {"127.0.0.1", "::1"}


def test_the_compose_demo_job_and_the_manuals_commands(cluster, store, tmp_path):
    cluster.add("--num-cpus=1")
    result = subprocess.run(command_of("demo", cluster.names), cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(patchweave.open("s3://patchweave/demo/dataset")) == 5

    lines = [line for line in (ROOT / "docs/clusters.md").read_text().splitlines() if "HEAD:" in line and "s3:" in line]
    assert [line.split()[0] for line in lines] == ["patchweave", "ray"]
    for line in lines:
        source = upload(store, flat(tmp_path / "in/photos/a.png", "red").parents[1], line.split()[0])
        line = re.sub(r"HEAD:(\d+)", lambda port: f"127.0.0.1:{cluster.names[port[1]]}", line)
        program, *arguments = line.replace("s3://bucket", source).split()
        subprocess.run([Path(sys.executable).with_name(program), *arguments], cwd=ROOT, check=True, timeout=240)
        assert patchweave.verify(f"{source}/dataset").samples == 1
    script = [sys.executable, ROOT / "jobs/build.py", f"{source}/photos", "-o", f"{source}/job", *SMALL_FLAGS, "--json"]
    assert json.loads(subprocess.check_output(script, timeout=240))["executor"] == "cluster"


@pytest.mark.ray_release
def test_each_gpu_has_one_actor_which_is_replaced_if_it_dies(cluster, tmp_path):
    cluster.add("--num-cpus=1", "--num-gpus=2")
    with Workers(JobSettings(ray=cluster.address, workers=4), 60) as workers:
        workers.wants_gpu = True
        workers.start(1)

        def places():
            return set(workers.map([Task(errands.environment, "CUDA_VISIBLE_DEVICES", wants_gpu=True)] * 40))

        both = wait_for(lambda: len(found := places()) > 1 and found)
        assert sorted(gpu for _, gpu in both) == ["0", "1"] and places() == both
        names = (str(tmp_path / "killed.once"),)
        assert list(workers.map([Task(errands.decode, names, wants_gpu=True)])) == [names]
        (replacement,) = wait_for(lambda: places() - both)
        assert replacement[1] in ("0", "1")


def test_a_node_that_cannot_do_the_job_gives_one_error_whenever_it_joins(cluster, store, tmp_path):
    source = upload(store, flat(tmp_path / "in/a.png", "red").parent, "checks")
    shutil.copytree(ROOT / "pipeline/patchweave", tmp_path / "old/patchweave")
    (tmp_path / "old/patchweave/version.py").write_text('__version__ = "0.0.1"\n')
    for variables, words in (
        ({"AWS_SECRET_ACCESS_KEY": "other"}, "cannot read s3://bucket/checks"),
        ({"PYTHONPATH": str(tmp_path / "old")}, "has patchweave 0.0.1"),
    ):
        with Workers(JobSettings(ray=cluster.address), 60, paths=(source,)) as workers:
            workers.start(1)
            cluster.add("--num-cpus=1", **variables)
            with pytest.raises(PatchweaveError, match=words):
                list(workers.map([Task(errands.echo, 0)]))
        errors = run("build", source, "-o", tmp_path / "out", *SMALL_FLAGS, "--ray", cluster.address, status=1).stderr
        assert words in errors and len(errors.splitlines()) == 1 and not list(tmp_path.glob("out/media/*"))
        cluster.remove_workers()


def test_a_source_that_has_gone_is_not_held_against_a_late_node(cluster, tmp_path):
    (tmp_path / "source").mkdir()
    with Workers(JobSettings(ray=cluster.address), 60, paths=(str(tmp_path / "source"),)) as workers:
        workers.start(1), (tmp_path / "source").rmdir(), cluster.add("--num-cpus=1")
        assert list(workers.map([Task(errands.echo, 0)])) == [(None, 0)]


def test_a_cluster_that_is_out_of_reach_is_reported_at_once(head, tmp_path):
    arguments = ("build", flat(tmp_path / "a.png", "red"), "-o", tmp_path / "out", *SMALL_FLAGS, "--ray")
    elsewhere = [need(shutil.which("unshare"), "unshare"), "-rpf", "--mount-proc"]  # where no node's process shows
    result = subprocess.run(
        [*elsewhere, *COMMAND, *arguments, head.address], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1 and "ray job submit --address http://127.0.0.1:8265" in result.stderr
    began = time.monotonic()
    assert "Connection refused" in run(*arguments, f"127.0.0.1:{free_ports(1)[0]}", status=1).stderr
    assert time.monotonic() - began < 30


def test_s3_to_s3_while_nodes_come_and_go_and_the_store_restarts(cluster, store, tmp_path):
    for index in range(220):
        flat(tmp_path / f"in/{index:04}.png", (index, 50, 99))
    source, flags = upload(store, tmp_path / "in", "many"), ("--size", 64, "--shard-samples", 5)

    def finished():
        return len(keys_under(store, "many-out/samples"))

    with started("build", source, "-o", "s3://bucket/many-out", *flags, "--ray", cluster.address) as process:
        assert "waiting for the cluster to add a worker" in process.stderr.readline()
        status = [tool("ray"), "status", "--address", cluster.address]
        wait_for(lambda: re.search(r"'CPU': 1.0}: \d+\+ pending", subprocess.check_output(status, text=True)))
        assert "another build" in run("build", source, "-o", "s3://bucket/many-out", *flags, status=1).stderr
        first = cluster.add("--num-cpus=1")
        wait_for(lambda: finished() >= 2)
        first.kill()
        before = finished()
        assert process.poll() is None and before < 44
        cluster.add("--num-cpus=1")
        wait_for(lambda: finished() > before)
        store.process.terminate(), store.process.wait(), store.start()
        assert process.wait(280) == 0, process.stderr.read()
    run("verify", "s3://bucket/many-out"), run("build", tmp_path / "in", "-o", tmp_path / "local", *flags)
    assert tree(download(store, "many-out", tmp_path / "remote"), state=False) == tree(tmp_path / "local", state=False)

    local, seen, limit = patchweave.open(tmp_path / "local"), [], 800_000
    for batch in patchweave.Loader(
        "s3://bucket/many-out", 4, context=64, pack=True, cache_dir=tmp_path / "cache", cache_bytes=limit, prefetch=0
    ):
        seen += (ids := [name for row in batch["sample_ids"] for name in row])
        assert np.array_equal(batch["tokens"], np.concatenate([local[int(name[:4])].media[0].tokens for name in ids]))
        assert sum(path.stat().st_size for path in tmp_path.glob("cache/*.shard")) <= limit
    assert sorted(seen) == sorted(os.listdir(tmp_path / "in"))


def test_the_compose_file_is_valid_and_closed(tmp_path):
    command = [
        tool("docker-compose"),
        "-f",
        ROOT / "docker-compose.yml",
        "--env-file",
        os.devnull,
        "config",
        "--format",
        "json",
    ]
    bare = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    assert "make .env" in subprocess.run(command, env=bare, capture_output=True, text=True).stderr
    filled = bare | dict.fromkeys(("RAY_AUTH_TOKEN", "PATCHWEAVE_S3_KEY", "PATCHWEAVE_S3_SECRET"), "x")
    services = json.loads(subprocess.check_output(command, env=filled))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert all("healthcheck" in services[name] for name in ("store", "head", "worker"))
