"""Addresses, locks and object stores, against real S3 and Azure servers."""

import contextlib
import json
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import webdataset

import patchweave
from patchweave.errors import PatchweaveError, StorageError, UsageError
from patchweave.sources.prefetch import prefetched
from patchweave.storage import fence, files, lease, lock, objects
from patchweave.storage.streams import open_stream
from reading import read, tar_of
from services import azure_server, download, upload
from support import (
    SMALL,
    SMALL_FLAGS,
    built,
    descendants,
    flat,
    noise,
    run,
    started,
    tree,
    video,
    wait_for,
    write_lines,
)

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    with azure_server(tmp_path_factory.mktemp("azurite")) as service:
        assert service.listening_on() == {"127.0.0.1"}
        yield service


@pytest.fixture(params=[pytest.param("s3", marks=slow), pytest.param("az", marks=slow)])
def root(request):
    """A new prefix in each kind of store."""
    request.getfixturevalue({"s3": "store", "az": "azurite"}[request.param])
    return f"{request.param}://bucket/{request.node.originalname}"


@pytest.mark.parametrize(
    "address", ["s3a://b/x", "GS://b/x", "abfss://c@a/x", "file:///x", "s3://", Path("hdfs://b/x")]
)
def test_an_unknown_scheme_is_wrong_usage(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, output in ((flat(tmp_path / "a.png", "red"), address), (address, "out")):
        with pytest.raises(UsageError, match="address"):
            patchweave.build(source, output, **SMALL)
    assert os.listdir() == ["a.png"]


def test_azure_without_keys_is_wrong_usage(tmp_path):
    bare = {name: value for name, value in os.environ.items() if not name.startswith("AZURE_")}
    arguments = ("build", flat(tmp_path / "a.png", "red"), "-o", "az://box/x", *SMALL_FLAGS)
    assert "AZURE_STORAGE_ACCOUNT_KEY" in run(*arguments, status=2, env=bare, cwd=tmp_path).stderr
    assert os.listdir(tmp_path) == ["a.png"]


def test_addresses_have_one_spelling():
    assert {files.absolute(address) for address in ("s3://b/x/", "S3://b/x", Path("s3://b/x"))} == {"s3://b/x"}
    assert files.absolute("take:2.png") == os.path.abspath("take:2.png")


def test_asking_about_a_local_lock_never_keeps_a_build_from_starting(tmp_path):
    root, done = str(tmp_path / "out"), threading.Event()
    assert not lock.is_held(root) and not os.path.exists(root)

    def ask():
        while not done.is_set():
            lock.is_held(root)

    with ThreadPoolExecutor() as threads:
        asking = threads.submit(ask)
        try:
            for _ in range(100):
                with lock.exclusive(root):
                    assert lock.is_held(root)
        finally:
            done.set(), asking.result()
    assert not lock.is_held(root)


def test_a_build_whose_lock_file_was_deleted_cannot_publish(tmp_path):
    with lock.exclusive(str(tmp_path)) as first:
        with pytest.raises(PatchweaveError, match="another build"), lock.exclusive(str(tmp_path)):
            pass
        (tmp_path / lock.LOCK).unlink()
        with lock.exclusive(str(tmp_path)) as second:
            second.publish("dataset.json", b"second")
            with pytest.raises(StorageError, match="lost its lock"):
                first.publish("dataset.json", b"first")
    assert (tmp_path / "dataset.json").read_bytes() == b"second"


def test_objects_behave_like_files(root, tmp_path):
    name, large = "a b#c/\N{SNOWMAN}[1]%20?*.bin", os.urandom(2**23 + 5)  # two parts
    for place in (str(tmp_path), root):
        assert files.stat(f"{place}/a") is None and files.list_names(f"{place}/a") == []
        files.write_bytes(place, name, large), files.write_bytes(place, "a b#c/empty", b"")
        assert files.stat(f"{place}/a b#c").is_folder and files.stat(f"{place}/a b") is None
        assert files.list_entries(f"{place}/a b#c")[name[6:]] == (entry := files.stat(f"{place}/{name}"))
        assert files.read_bytes(f"{place}/{name}", 2**23, 99, entry.etag) == large[-5:]
        assert (
            files.read_bytes(f"{place}/{name}", len(large), 9) == files.read_bytes(f"{place}/a b#c/empty", 0, 9) == b""
        )
        files.move(f"{place}/{name}", f"{place}/moved"), files.remove(f"{place}/{name}")
        with files.local_copy(f"{place}/moved") as path:
            assert Path(path).read_bytes() == large and files.list_names(f"{place}/a b#c") == ["empty"]


@slow
def test_a_listing_goes_on_past_its_first_page(store):
    names = [f"{index:04}" for index in range(1010)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: files.write_bytes("s3://bucket/pages", name, b""), names))
    assert files.list_names("s3://bucket/pages") == names


def test_an_object_that_is_replaced_never_gives_mixed_bytes(root):
    size = 3 * 2**20
    files.write_bytes(root, "clip", b"a" * size)
    listed = files.list_entries(root)["clip"]
    with pytest.raises(StorageError, match="replaced"), open_stream(f"{root}/clip", size) as stream:
        assert stream.read(1) == b"a"
        files.write_bytes(root, "clip", b"b" * size)
        stream.read()
    with pytest.raises(StorageError, match="replaced"):
        files.read_bytes(f"{root}/clip", 0, 1, listed.etag)


def test_a_forked_process_can_read(root):
    files.write_bytes(root, "a", b"before the fork")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(files.read_bytes, [f"{root}/a"]).get(60) == b"before the fork"
        assert pool.apply_async(files.stat, [f"{root}/b"]).get(60) is None
        with pytest.raises(StorageError, match="404"):
            pool.apply_async(files.read_bytes, [f"{root}/b"]).get(60)


def test_one_of_many_gets_the_lock(root):
    def attempt(_):
        with contextlib.suppress(PatchweaveError):
            return stack.enter_context(lock.exclusive(root))

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        assert sum(map(bool, threads.map(attempt, range(4)))) == 1 and lock.is_held(root)
    assert not lock.is_held(root) and files.list_names(f"{root}/state") == []


@pytest.mark.parametrize("step", ["write", "move"])
def test_a_holder_that_is_overtaken_at_any_step_cannot_publish(step, root, monkeypatch):
    real, root = getattr(objects, step), f"{root}/{step}"

    def overtaken_first(*arguments):
        monkeypatch.setattr(objects, step, real)
        with monkeypatch.context() as later:
            later.setattr(lease, "_is_live", lambda claim: False)
            stack.enter_context(lock.exclusive(root)).publish("dataset.json", b"second")
        real(*arguments)

    with contextlib.ExitStack() as stack:
        with lock.exclusive(root) as first, pytest.raises(StorageError, match="lost its lock"):
            monkeypatch.setattr(objects, step, overtaken_first)
            first.publish("dataset.json", b"first")
        assert files.read_bytes(f"{root}/dataset.json") == b"second" and lock.is_held(root)


def test_a_holder_that_was_overtaken_deletes_what_its_killed_workers_had_staged(root, monkeypatch):
    def stage_and_die(holder):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(fence, "_check", lambda claim: sys.exit())
            holder.publish("a", b"never in place")
        return set(files.list_names(f"{root}/state"))

    with contextlib.ExitStack() as stack:
        with lock.exclusive(root) as first:
            monkeypatch.setattr(lease, "_is_live", lambda claim: False)
            of_second = stage_and_die(stack.enter_context(lock.exclusive(root)))
            assert stage_and_die(first) > of_second
        assert set(files.list_names(f"{root}/state")) == of_second
    assert files.list_names(f"{root}/state") == []


def test_a_copy_that_is_refused_while_the_lock_is_ours_is_tried_again(root, monkeypatch):
    real = objects.move

    def refused_once(location, target):
        monkeypatch.setattr(objects, "move", real)
        raise StorageError("400 Bad Request")

    with lock.exclusive(root):
        monkeypatch.setattr(objects, "move", refused_once)
        files.write_bytes(root, "a", b"written")
    assert files.read_bytes(f"{root}/a") == b"written" and files.list_names(f"{root}/state") == []


def test_two_builds_racing_for_one_output_leave_one_sound_dataset(root, tmp_path):
    for name, count in (("few", 3), ("many", 5)):
        for index in range(count):
            noise(tmp_path / f"{name}/{name}{index}.png", (40, 30), count * 10 + index)
    with contextlib.ExitStack() as stack:
        flags = ("-o", root, "--store", "patches", "--size")
        builds = {
            count: stack.enter_context(started("build", tmp_path / name, *flags, size))
            for name, count, size in (("few", 3, 32), ("many", 5, 48))
        }
        (winner,) = (count for count, build in builds.items() if build.wait(120) == 0)
    assert patchweave.verify(root).problems == [] and len(patchweave.open(root)) == winner


@slow
def test_a_paused_build_whose_lock_is_taken_over_changes_nothing(store, tmp_path, monkeypatch):
    root = "s3://bucket/paused"
    for index in range(30):
        noise(tmp_path / f"first/{index}.png", (40, 30), index)
    with started("build", tmp_path / "first", "-o", root, *SMALL_FLAGS, "--shard-samples", 1) as first:
        wait_for(lambda: files.list_names(f"{root}/samples"))
        family = [first, *descendants(first)]  # as when a machine sleeps
        for process in family:
            process.suspend()
        monkeypatch.setattr(lease, "LEASE_SECONDS", 3)
        time.sleep(4)
        patchweave.build(flat(tmp_path / "second.png", "red"), root, **SMALL)
        published = tree(download(store, "paused", tmp_path / "before"))
        for process in family[:0:-1]:
            process.resume()
        time.sleep(1)  # for the workers to finish their units
        first.resume()
        assert "lost its lock" in first.communicate(timeout=120)[1] and first.returncode == 1
    # The upload of a worker that is killed may land after its driver has tidied up. The next build deletes it.
    after = tree(download(store, "paused", tmp_path / "after"))
    assert {name: digest for name, digest in after.items() if not name.startswith(f"{lock.LOCK}.")} == published
    assert patchweave.verify(root).problems == []


@slow
def test_every_kind_of_source_reads_from_s3(store, tmp_path):
    photo = noise(tmp_path / "in/a b#c/photo.jpg", (300, 200))
    (photo.with_suffix(".txt")).write_text("a caption"), video(tmp_path / "in/clip.mkv", 30)
    write_lines(
        tmp_path / "in/list.jsonl", [{"id": "listed", "parts": [{"image": "a b#c/photo.jpg"}, {"video": "clip.mkv"}]}]
    )
    with webdataset.TarWriter(str(tmp_path / "in/0.tar")) as tar:
        tar.write({"__key__": "packed", "jpg": photo.read_bytes(), "txt": "in a tar"})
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


@slow
def test_neighbouring_members_of_a_tar_come_in_one_request(store, tmp_path, monkeypatch):
    members = {f"{number:02}.jpg": os.urandom(1000 + number) for number in range(20)}
    (tmp_path / "in").mkdir()
    tar_of(tmp_path / "in/a.tar", sorted((members | {"09.npy": bytes(2**17)}).items()))
    samples, requests, real = read(upload(store, tmp_path / "in", "neighbours")), [], files.read_bytes
    monkeypatch.setattr(files, "read_bytes", lambda *arguments: requests.append(arguments) or real(*arguments))
    assert [sample.parts[0].blobs[0].data for sample in prefetched(samples)] == list(members.values())
    assert len(requests) == 2


@slow
def test_azure_to_azure_gives_the_bytes_of_a_local_build(azurite, tmp_path):
    container = azurite.client.get_container_client("bucket")
    for path in (noise(tmp_path / "in/photo.jpg", (300, 200)), video(tmp_path / "in/clip.mkv", 30)):
        container.upload_blob(f"in/{path.name}", path.read_bytes())
    built("az://bucket/in", "az://bucket/out", **SMALL), built(tmp_path / "in", tmp_path / "local", **SMALL)
    for name in tree(tmp_path / "local", state=False):
        assert container.download_blob(f"out/{name}").readall() == (tmp_path / "local" / name).read_bytes()


@slow
def test_keys_and_endpoint_may_come_from_an_aws_profile(store, tmp_path):
    source = upload(store, flat(tmp_path / "in/a.png", "red").parent, "profile")
    settings = ("aws_access_key_id", "aws_secret_access_key")
    lines = [f"{name} = {os.environ[name.upper()]}" for name in settings]
    write_lines(tmp_path / "config", ["[profile work]", *lines, f"endpoint_url = {os.environ['AWS_ENDPOINT_URL']}"])
    bare = {name: value for name, value in os.environ.items() if not name.startswith("AWS_") or "METADATA" in name}
    environment = bare | {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_PROFILE": "work"}
    arguments = ("build", source, "-o", f"{source}-out", *SMALL_FLAGS, "--json")
    assert json.loads(run(*arguments, env=environment).stdout)["samples"] == 1
    assert (
        "(absent) could not be found" in run(*arguments, status=1, env=environment | {"AWS_PROFILE": "absent"}).stderr
    )


@slow
def test_storage_errors_fail_the_run_and_show_no_secret(store, tmp_path):
    source = upload(store, flat(tmp_path / "in/a.png", "red").parent, "errors")
    wrong = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}
    began = time.monotonic()
    errors = run("build", source, "-o", tmp_path / "out", status=1, env=wrong).stderr
    assert time.monotonic() - began < 45  # a refusal is not retried
    assert (
        "s3://bucket/errors" in errors
        and "wrong-secret" not in errors
        and os.environ["AWS_ACCESS_KEY_ID"] not in errors
    )
    assert "hunter2" not in run("build", "s3://me:hunter2@bucket/x", "-o", tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()
