import contextlib
import itertools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import patchweave
from patchweave.loading.cache import Cache, cached
from patchweave.loading.pytorch import TorchLoader
from patchweave.shards.manifest import read_manifest
from patchweave.storage import files, lock
from support import SMALL, SMALL_FLAGS, built, flat, noise, run, started, wait_for


def names_in(batches):
    rows = (pair for batch in batches for pair in zip(batch["sample_ids"], batch["is_repeat"], strict=True))
    return [name for row, is_repeat in rows if not is_repeat for name in row]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("following")
    for number in range(45):
        flat(folder / f"in/{number}.png", (number, 0, 0))
    built(folder / "in", folder / "out", **SMALL, shard_samples=8)
    return folder / "out"


def publish(finished, out, shards=None):
    """What a running build shows of the finished dataset."""
    shutil.copytree(finished, out, dirs_exist_ok=True, ignore=shutil.ignore_patterns("dataset.json", "state"))
    manifest = json.loads((finished / "dataset.json").read_text())
    manifest |= {"shards": manifest["shards"][:shards], "is_finished": shards is None}
    files.write_bytes(str(out), "dataset.json", json.dumps(manifest).encode())


@pytest.mark.parametrize("pack", [False, True])
def test_ranks_keep_in_step_whenever_they_look(finished, pack, tmp_path):
    def loader(rank):
        return patchweave.Loader(tmp_path / "out", 2, context=16, pack=pack, follow=True, rank=rank, world_size=2)

    early, seen = loader(0), []
    with ThreadPoolExecutor() as threads, lock.exclusive(str(tmp_path / "out")):
        epoch = threads.submit(lambda: [seen.append(batch) for batch in early])
        publish(finished, tmp_path / "out", 2)
        wait_for(lambda: seen)
        with pytest.raises(TypeError, match="following a build"):
            len(early)
        assert "unfinished" in repr(patchweave.open(tmp_path / "out")) and not epoch.done()
        publish(finished, tmp_path / "out")
    epoch.result(30)
    late = list(TorchLoader(loader(1)))
    everything = sorted(sample.id for sample in patchweave.open(finished))
    assert len(seen) == len(late) and sorted(names_in(seen + late)) == everything
    second = patchweave.Loader(finished, 2, context=16, pack=pack, rank=0, world_size=2)
    second.set_epoch(1)
    assert len(early) == len(second) and names_in(early) == names_in(second)


def test_a_dead_build_is_named_and_the_state_carries_on(finished, tmp_path, caplog):
    def loader():
        return patchweave.Loader(tmp_path / "out", 4, context=16, follow=True, follow_timeout=0.1)

    with lock.exclusive(str(tmp_path / "out")):
        publish(finished, tmp_path / "out", 3)
    stopped, before, resumed = loader(), [], loader()
    with pytest.raises(patchweave.DatasetError, match="died before it finished"):
        before.extend(stopped)
    assert before and "stopped unfinished" in caplog.text
    state = json.loads(json.dumps(stopped.state_dict()))
    publish(finished, tmp_path / "out")
    resumed.load_state_dict(state)
    rest = names_in(resumed)
    assert rest == names_in(stopped) and names_in(before) + rest == names_in(loader())
    assert sorted(names_in(before) + rest) == sorted(sample.id for sample in patchweave.open(finished))


def test_a_side_of_a_split_can_be_followed(finished, tmp_path):
    publish(finished, tmp_path / "out", 1)
    train, _ = patchweave.open(tmp_path / "out").split(0.3)
    publish(finished, tmp_path / "out")
    expected = sorted(sample.id for sample in patchweave.open(finished).split(0.3)[0])
    assert sorted(names_in(patchweave.Loader(train, context=16, follow=True))) == expected
    with pytest.raises(patchweave.UsageError, match="cannot grow"):
        patchweave.Loader(train[:2], follow=True)


@pytest.mark.slow
def test_each_sample_comes_once_though_the_build_is_killed_and_run_again(tmp_path):
    photo = noise(tmp_path / "photo.jpg", (1600, 1200)).read_bytes()
    (tmp_path / "in").mkdir()
    for number in range(1000):
        (tmp_path / f"in/{number}.jpg").write_bytes(photo + str(number).encode())
    command = ("build", tmp_path / "in", "-o", tmp_path / "out", *SMALL_FLAGS, "--workers", 1, "--ray", "off")
    loader = patchweave.Loader(tmp_path / "out", 8, context=16, follow=True)
    with started(*command):
        batches = [next(epoch := iter(loader))]
    assert not read_manifest(str(tmp_path / "out")).is_finished
    with ThreadPoolExecutor() as threads:
        again = threads.submit(run, *command)
        batches += epoch
    again.result()
    assert sorted(names_in(batches)) == sorted(f"{number}.jpg" for number in range(1000))


@pytest.mark.slow
def test_a_watched_build_is_followed_past_its_first_round(tmp_path):
    flat(tmp_path / "in/a.png", "red")
    epoch = iter(patchweave.Loader(tmp_path / "out", 1, context=16, follow=True))
    with started("build", tmp_path / "in", "-o", tmp_path / "out", *SMALL_FLAGS, "--watch", "--settle-seconds", 0):
        assert names_in(itertools.islice(epoch, 1)) == ["a.png"]
        wait_for(lambda: read_manifest(str(tmp_path / "out")).is_finished)
        flat(tmp_path / "b.png", "blue").rename(tmp_path / "in/b.png")
        assert names_in(itertools.islice(epoch, 1)) == ["b.png"]
        wait_for(lambda: read_manifest(str(tmp_path / "out")).is_finished)
    assert list(epoch) == []


def test_a_download_holds_up_only_those_who_want_its_file(finished, tmp_path, monkeypatch):
    slow, *others = (shard.files["media"] for shard in read_manifest(str(finished)).shards)
    cache, downloads, gate = Cache(tmp_path, 2 * max(file.size for file in [slow, *others])), [], threading.Event()

    def download(location, path):
        downloads.append(location)
        assert not location.endswith(slow.path) or gate.wait(30)
        shutil.copy(location, path)

    def fetch(file):
        with cached(cache, str(finished / file.path), file) as path:
            return file.matches(path)

    monkeypatch.setattr(files, "download", download)
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
        stack.callback(gate.set)
        waiting = [threads.submit(fetch, slow) for _ in range(2)]
        wait_for(lambda: downloads)
        assert all(map(fetch, others)) and not any(future.done() for future in waiting)
    assert all(future.result() for future in waiting) and len(downloads) == 1 + len(others)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= cache.max_bytes


@pytest.mark.slow
def test_a_build_into_an_object_store_is_followed(finished, store, tmp_path):
    out, cache = "s3://bucket/followed", {"cache_dir": tmp_path / "cache", "cache_bytes": 60_000}
    loader = patchweave.Loader(out, 4, context=16, follow=True, **cache)
    with started("build", finished.parent / "in", "-o", out, *SMALL_FLAGS, "--shard-samples", 8):
        names = names_in(loader)
    assert sorted(names) == sorted(names_in(loader)) == sorted(f"{number}.png" for number in range(45))
