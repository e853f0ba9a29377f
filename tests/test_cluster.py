"""A real S3 server and a real Ray cluster, started with the commands in docker-compose.yml."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from pyarrow import fs

import patchweave
from services import Service, command_of, free_ports, tool
from support import ROOT, SMALL, SMALL_FLAGS, built, flat, noise, run, started, tree, video, wait_for, write_lines
from test_sources import write_tar

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("store"), free_ports(8)
    names = [f"{part}.port{end}" for part in ("s3", "master", "volume", "filer") for end in ("", ".grpc")]
    local = [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    local += [f"-{part}.localSocket={part}.sock" for part in ("s3", "filer")]
    with pytest.MonkeyPatch.context() as patch:
        keys = {"AWS_ACCESS_KEY_ID": secrets.token_hex(10), "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20)}
        for name, value in (
            keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}", "AWS_REGION": "us-east-1"}
        ).items():
            patch.setenv(name, value)
        service = Service([*command_of("store", {"/data": folder}), *local], dict(os.environ), folder / "log")
        service.files = fs.S3FileSystem(
            endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1", allow_bucket_creation=True
        )
        try:
            wait_for(lambda: "S3 API Server" in (folder / "log").read_text())
            service.files.create_dir("bucket")
            yield service
        finally:
            service.kill()


def upload(store, folder, prefix):
    def put(path):
        with store.files.open_output_stream(f"bucket/{prefix}/{path.relative_to(folder)}", compression=None) as target:
            target.write(path.read_bytes())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(put, (path for path in folder.rglob("*") if path.is_file())))
    return f"s3://bucket/{prefix}"


def download(store, prefix, folder):
    for info in store.files.get_file_info(fs.FileSelector(f"bucket/{prefix}", recursive=True)):
        if info.is_file:
            path = folder / info.path.removeprefix(f"bucket/{prefix}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(store.files.open_input_file(info.path).read())
    return folder


@pytest.fixture(scope="module")
def cluster(store):
    folder, (port, dashboard, client) = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp")), free_ports(3)
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # as in the Dockerfile
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token"), patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(20))
        patch.setenv("RAY_TMPDIR", str(folder))
        environment = os.environ | {
            "HOME": str(folder),
            "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
        }
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
        names = {"head:": "127.0.0.1:", "6379": port, "8265": dashboard}
        side_by_side = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        services = []

        def add(service, *more, changes=None):
            log = folder / f"{len(services)}.log"
            services.append(
                Service([*command_of(service, names), *side_by_side, *more], environment | (changes or {}), log)
            )
            wait_for(lambda: "Ray runtime started" in log.read_text())
            return services[-1]

        try:
            add("head", f"--dashboard-port={dashboard}", f"--ray-client-server-port={client}")
            yield {
                "address": f"127.0.0.1:{port}",
                "names": names,
                "add": add,
                "services": services,
                "workers": [add("worker", "--num-cpus=1") for _ in range(2)],
            }
        finally:
            for service in reversed(services):
                service.kill()
            shutil.rmtree(folder, ignore_errors=True)


def test_every_kind_of_source_reads_from_s3(store, tmp_path):
    photo = noise(tmp_path / "in/a b#c/photo.jpg", (300, 200))
    (photo.with_suffix(".txt")).write_text("a caption"), video(tmp_path / "in/clip.mkv", 30)
    write_lines(
        tmp_path / "in/list.jsonl", [{"id": "listed", "parts": [{"image": "a b#c/photo.jpg"}, {"video": "clip.mkv"}]}]
    )
    write_tar(tmp_path / "in/0.tar", [{"__key__": "packed", "jpg": photo.read_bytes(), "txt": "in a tar"}])
    source = upload(store, tmp_path / "in", "kinds")
    built([source, f"{source}/list.jsonl"], "s3://bucket/kinds-out", **SMALL)
    built([tmp_path / "in", tmp_path / "in/list.jsonl"], tmp_path / "local", **SMALL)
    remote = download(store, "kinds-out", tmp_path / "remote")
    assert tree(remote, state=False) == tree(tmp_path / "local", state=False)
    assert patchweave.count(f"{source}/**/*.jpg")["text_tokens"].to_pylist() == [2]
    assert not any(
        os.environ["AWS_SECRET_ACCESS_KEY"].encode() in p.read_bytes() for p in remote.rglob("*") if p.is_file()
    )

    upload(store, flat(tmp_path / "more/clip.mkv.png", "red").parent, "kinds")
    assert patchweave.build([source, f"{source}/list.jsonl"], "s3://bucket/kinds-out", **SMALL).processed == 1


def test_storage_errors_fail_the_run_and_show_no_secret(store, tmp_path):
    source = upload(store, flat(tmp_path / "in/a.png", "red").parent, "errors")
    wrong = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}
    errors = run("build", source, "-o", tmp_path / "out", status=1, env=wrong).stderr
    assert (
        "s3://bucket/errors" in errors
        and "wrong-secret" not in errors
        and os.environ["AWS_ACCESS_KEY_ID"] not in errors
    )
    assert "hunter2" not in run("build", "s3://me:hunter2@bucket/x", "-o", tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()


def test_the_test_services_stay_on_loopback(cluster, store):
    assert set.union(*(service.listening_on() for service in (store, *cluster["services"]))) <= {"127.0.0.1", "::1"}


def test_the_compose_demo_job(cluster):
    result = subprocess.run(command_of("demo", cluster["names"]), cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(patchweave.open("s3://patchweave/demo/dataset")) == 5


@pytest.mark.parametrize("start", ["patchweave build s3:", "ray job submit"])
def test_the_manuals_cluster_commands(start, cluster, store, tmp_path):
    (line,) = (line for line in (ROOT / "docs/clusters.md").read_text().splitlines() if line.startswith(start))
    source = upload(store, flat(tmp_path / "in/photos/a.png", "red").parents[1], start.split()[0])
    line = re.sub(r"HEAD:(\d+)", lambda port: f"127.0.0.1:{cluster['names'][port[1]]}", line)
    program, *arguments = line.replace("s3://bucket", source).split()
    subprocess.run([Path(sys.executable).with_name(program), *arguments], cwd=ROOT, check=True, timeout=240)
    assert patchweave.verify(f"{source}/dataset").samples == 1


def test_s3_to_s3_while_a_node_dies_and_the_store_restarts(cluster, store, tmp_path):
    originals = [noise(tmp_path / f"in/{index:04}.jpg", (64, 48), index) for index in range(20)]
    for index in range(20, 1100):  # past the 1,000 keys of one listing
        os.link(originals[index % 20], tmp_path / f"in/{index:04}.jpg")
    source, flags = upload(store, tmp_path / "in", "many"), ("--size", 64, "--shard-samples", 25)

    def finished():
        return len(store.files.get_file_info(fs.FileSelector("bucket/many-out/state/receipts", allow_not_found=True)))

    with started("build", source, "-o", "s3://bucket/many-out", *flags, "--ray", cluster["address"]) as process:
        wait_for(lambda: finished() >= 2)
        cluster["workers"][0].kill()
        assert "another build" in run("build", source, "-o", "s3://bucket/many-out", *flags, status=1).stderr
        assert process.poll() is None and finished() < 44
        store.process.terminate(), store.process.wait(), store.start()
        assert process.wait(280) == 0, process.stderr.read()
    run("verify", "s3://bucket/many-out"), run("build", tmp_path / "in", "-o", tmp_path / "local", *flags)
    assert tree(download(store, "many-out", tmp_path / "remote"), state=False) == tree(tmp_path / "local", state=False)

    local, seen, limit = patchweave.open(tmp_path / "local"), [], 4_000_000
    for batch in patchweave.Loader(
        "s3://bucket/many-out", 4, context=64, pack=True, cache_dir=tmp_path / "cache", cache_bytes=limit, prefetch=0
    ):
        seen += (ids := [name for row in batch["sample_ids"] for name in row])
        assert np.array_equal(batch["tokens"], np.concatenate([local[int(name[:4])].media[0].tokens for name in ids]))
        assert sum(path.stat().st_size for path in tmp_path.glob("cache/*.shard")) <= limit
    assert sorted(seen) == sorted(os.listdir(tmp_path / "in"))


def test_a_worker_that_cannot_do_the_job_gives_one_error_before_work(cluster, store, tmp_path):
    source = upload(store, flat(tmp_path / "in/a.png", "red").parent, "checks")
    shutil.copytree(ROOT / "pipeline/patchweave", tmp_path / "old/patchweave")
    (tmp_path / "old/patchweave/version.py").write_text('__version__ = "0.0.1"\n')
    for changes, words in (
        ({"AWS_SECRET_ACCESS_KEY": "other"}, "cannot read s3://bucket/checks"),
        ({"PYTHONPATH": str(tmp_path / "old")}, "has patchweave 0.0.1"),
    ):
        node = cluster["add"]("worker", "--num-cpus=1", changes=changes)
        errors = run(
            "build", source, "-o", tmp_path / "out", *SMALL_FLAGS, "--ray", cluster["address"], status=1
        ).stderr
        assert words in errors and len(errors.splitlines()) == 1 and not list(tmp_path.glob("out/media/*"))
        node.process.terminate(), node.process.wait(), node.kill()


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
