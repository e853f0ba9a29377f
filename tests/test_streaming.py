"""Records from standard input, iterables and `Processor` give what the same files give, while the build runs."""

import contextlib
import io
import itertools
import json
import pickle
import random
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest
from PIL import Image

import patchweave
from patchweave import api
from patchweave.build import backlog, listing, waves
from patchweave.executors import workers
from patchweave.sources import discover
from reading import tar_of
from support import SMALL, SMALL_FLAGS, flat, noise, run, started, tree, video, wait_for, write_lines

SETTINGS = SMALL | {"ray": "off", "workers": 1}
ARRAYS = ("input_ids", "attachment", "loss_mask", "token_types", "roles", "item_starts", "item_stops")
TURNS = [{"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": "Noise."}]
RECORDS = [
    {"id": "pair", "image": "a.png", "caption": "Some noise.", "quality": 7},
    {"id": "chat", "images": ["b.png"], "messages": TURNS, "quality": 9},
    {"id": "walk", "parts": [{"text": "First"}, {"video": "c.mp4"}, {"image": "a.png"}]},
]


def arrays_of(sample):
    own = [getattr(sample, name).tolist() for name in ARRAYS]
    return sample.id, own, [(item.grid, item.tokens.tobytes()) for item in sample.media]


def contents(location):
    assert patchweave.verify(location).problems == []
    return list(map(arrays_of, patchweave.open(location)))


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    noise(folder / "a.png", (60, 40)), noise(folder / "b.png", (40, 60), 1), video(folder / "c.mp4", 25)
    return folder


@pytest.fixture(scope="module")
def expected(media, tmp_path_factory):
    output = tmp_path_factory.mktemp("expected")
    patchweave.build(write_lines(media / "records.jsonl", RECORDS), output, **SETTINGS)
    return contents(output)


def test_standard_input_gives_the_arrays_of_the_files_and_adds_nothing_twice(media, expected, tmp_path):
    lines = (media / "records.jsonl").read_text()
    arguments = ("build", "-", "-o", tmp_path, *SMALL_FLAGS, "--json")
    assert json.loads(run(*arguments, input=lines, cwd=media).stdout)["unused_fields"] == {"quality": 2}
    assert contents(tmp_path) == expected
    more = json.dumps({"id": "pair", "image": "b.png", "caption": "Another."})
    summary = json.loads(run(*arguments, "--media", media, "--prune", input=f"{more}\n{lines.splitlines()[0]}").stdout)
    assert (summary["processed"], summary["vanished"], summary["decoded_items"]) == (1, 0, 0)
    assert contents(tmp_path)[:3] == expected and patchweave.open(tmp_path)[3].id == "pair#2"


def test_a_generator_of_bytes_and_pictures_gives_them_too(media, expected, tmp_path):
    def records():
        yield RECORDS[0] | {"image": (media / "a.png").read_bytes()}
        yield RECORDS[1] | {"images": [Image.open(media / "b.png")]}
        yield RECORDS[2]

    patchweave.build(records(), tmp_path, media=media, **SETTINGS)
    assert contents(tmp_path) == expected
    assert patchweave.build(records(), tmp_path, media=media, **SETTINGS).processed == 0
    lengths = patchweave.count(records(), media=media, **SETTINGS)["sequence_tokens"].to_pylist()
    assert lengths == [len(arrays[0]) for _, arrays, _ in expected]


def test_a_datasets_dataset_gives_them_too(media, expected, tmp_path):
    import datasets

    table = datasets.Dataset.from_list(
        [RECORDS[0] | {"image": {"bytes": (media / "a.png").read_bytes(), "path": None}}]
    )
    table = table.cast_column("image", datasets.Image())
    for name, records in (("whole", table), ("iterable", table.to_iterable_dataset())):
        patchweave.build(records, tmp_path / name, keep="quality", **SETTINGS)
        assert contents(tmp_path / name) == expected[:1] and patchweave.open(tmp_path / name)[0].meta == {"quality": 7}


def test_the_processor_gives_them_too_and_pickles(media, expected):
    processor = patchweave.Processor(media=media, keep="quality", **SMALL)
    assert [arrays_of(processor(record)) for record in RECORDS] == expected
    sample = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(processor))(RECORDS[0])))
    assert arrays_of(sample) == expected[0] and sample.meta == {"quality": 7} and dict(sample)["quality"] == 7
    with pytest.raises(patchweave.SampleError, match="outside"):
        processor({"image": "/etc/hostname"})
    assert len(processor.samples({"image": "a.png", "caption": ["one", "two"]})) == 2


@pytest.mark.parametrize("family", ["idefics3", "qwen2.5-vl"])
def test_the_processor_prompts_a_model_as_its_own_processor_does(family, media):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from checkpoints import checkpoint

    folder, questions = checkpoint(family), ("What is it?", "And what, in a few more words, is this?")
    picture, ours = Image.open(media / "a.png"), patchweave.Processor(model=folder, generation_prompt=True)
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": q}]}]
        for q in questions
    ]
    inputs = ours.collate([ours({"messages": chat}) for chat in chats])
    flags = {"tokenize": True, "add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    processor = AutoProcessor.from_pretrained(folder, padding_side="left")
    theirs = processor.apply_chat_template(chats, **flags, processor_kwargs={"padding": True})
    assert inputs["input_ids"].equal(theirs["input_ids"]) and inputs["attention_mask"].equal(theirs["attention_mask"])
    model = AutoModelForImageTextToText.from_pretrained(folder)
    theirs["pixel_values"] = inputs["pixel_values"]
    answers = [model.generate(**batch, max_new_tokens=4, do_sample=False) for batch in (inputs, theirs)]
    assert answers[0].equal(answers[1])


@pytest.mark.slow
def test_the_processor_serves_in_a_data_loader_and_in_ray_data(media, expected, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # stops Ray from asking who the host is
    program = f"""
import os, patchweave
from torch.utils.data import DataLoader
processor, records = patchweave.Processor(media={str(media)!r}, **{SMALL!r}), {RECORDS[:1] * 3!r}
loader = DataLoader(records, None, collate_fn=processor, num_workers=1, multiprocessing_context="spawn")
print([sample.input_ids.tolist() for sample in loader])
os.environ["HOME"] = {str(tmp_path)!r}
import ray
ray.init("local", num_cpus=1, include_dashboard=False, resources={{"TPU": 0}}, log_to_driver=False)
print([list(map(int, row["input_ids"])) for row in ray.data.from_items(records).map(processor).take_all()])"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=240).splitlines()
    assert [json.loads(line) for line in lines if line.startswith("[[")] == [[expected[0][1][0]] * 3] * 2


def test_a_pause_flushes_what_has_come(media, tmp_path):
    flags = (*SMALL_FLAGS, "--media", media, "--ray", "off")
    with started("build", "-", "-o", tmp_path, *flags, stdin=subprocess.PIPE) as process:
        for count, record in enumerate(RECORDS[:2], 1):
            print(json.dumps(record), file=process.stdin, flush=True)
            wait_for(lambda n=count: (tmp_path / "dataset.json").exists() and len(patchweave.open(tmp_path)) == n)
        assert "unfinished" in run("verify", tmp_path, status=1).stdout and "unfinished" in run("show", tmp_path).stdout
        assert "Built 2 samples" in process.communicate()[0]


@pytest.mark.slow
def test_a_stream_is_read_only_a_little_ahead_and_resumes_after_its_own_error(tmp_path):
    ahead = []

    def records(count):
        for number in range(count):
            if number % 5000 == 0 and number:
                ahead.append(number - sum(1 for _ in built_ids()))
            yield {"id": number, "parts": [{"text": f"record {number}"}]}
        if count < 45_000:
            raise ConnectionError("the stream broke")

    def built_ids():
        return (name for path in tmp_path.glob("state/receipts/*") for name in json.loads(path.read_bytes())["ids"])

    with pytest.raises(ConnectionError, match="broke"):
        patchweave.build(records(40_001), tmp_path, **SETTINGS)
    assert max(ahead) < 25_000
    summary = patchweave.build(records(45_000), tmp_path, **SETTINGS)
    assert summary.unchanged > 15_000 and summary.samples == 45_000
    assert patchweave.open(tmp_path).budget()["id"].to_pylist() == list(map(str, range(45_000)))
    wait_for(lambda: not any(thread.daemon and "read" in thread.name for thread in threading.enumerate()), 5)


@pytest.mark.slow
def test_tars_are_built_while_they_are_listed_with_the_bytes_of_a_resumed_build(tmp_path):
    picture = flat(tmp_path / "a.png", "red", (8, 8)).read_bytes()
    for number in range(16):
        with tarfile.open(tmp_path / f"{number:02}.tar", "w") as archive:
            for key in range(500):  # named as videos, so that they look like much work
                member = tarfile.TarInfo(f"{key}.mp4")
                member.size = len(picture)
                archive.addfile(member, io.BytesIO(picture))
    arguments = ("build", *sorted(tmp_path.glob("*.tar")), "--store", "patches", "--size", 16, "--ray", "off")
    with started(*arguments, "-o", tmp_path / "resumed", "--workers", 1):
        wait_for(lambda: len(list(tmp_path.glob("resumed/state/receipts/*"))) > 5)
    for name in ("resumed", "unbroken"):
        assert 0 < json.loads(run(*arguments, "-o", tmp_path / name, "--json").stdout)["processed"] <= 8000
    assert tree(tmp_path / "resumed") == tree(tmp_path / "unbroken")
    ids = [sample.id for sample in itertools.islice(patchweave.open(tmp_path / "resumed")[::500], 3)]
    assert ids == ["0", "0#2", "0#3"] and np.all(np.diff(patchweave.open(tmp_path / "resumed").places) == 1)


def test_a_large_folder_is_built_while_it_is_listed_unless_a_table_names_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(waves, "_SEGMENT_SECONDS", 0.01)
    monkeypatch.setattr(listing, "_BATCH_SAMPLES", 8)
    monkeypatch.setattr(api, "progress_bar", lambda: contextlib.nullcontext(reports.append))
    paths = [noise(tmp_path / f"in/{number:03}.png", (16, 16), number) for number in range(80)]
    table = write_lines(tmp_path / "a.jsonl", [{"image": f"in/{paths[0].name}", "caption": "the first"}])
    for sources, is_early in (([tmp_path / "in"], True), ([tmp_path / "in", table], False)):
        reports = []
        assert patchweave.build(sources, tmp_path / str(is_early), **SETTINGS).decoded_items == 80
        assert any(report.built for report in reports) == is_early


@pytest.mark.parametrize("seed", range(3))
def test_a_table_too_large_for_memory_keeps_its_order_and_stores_each_file_once(seed, tmp_path, monkeypatch):
    draws = random.Random(seed)
    names = [noise(tmp_path / f"{number}.png", (16, 16), number).name for number in range(60)]
    shown = [draws.sample(names, draws.choice([0, *[1] * 8, 2])) for _ in range(150)]
    ids = [str(draws.randrange(number + 1) if draws.random() < 0.03 else number) for number in range(150)]
    parts = ([*({"image": name} for name in own), {"text": f"row {n}"}] for n, own in enumerate(shown))
    source = write_lines(tmp_path / "a.jsonl", [{"id": i, "parts": p} for i, p in zip(ids, parts, strict=True)])
    settings = SETTINGS | {"duplicate_ids": ("rename", "reject")[seed % 2]}
    whole = patchweave.build(source, tmp_path / "whole", **settings)
    monkeypatch.setattr(backlog, "SEGMENT_INPUTS", 40)
    monkeypatch.setattr(listing, "_BATCH_SAMPLES", 8)
    parted = patchweave.build(source, tmp_path / "parted", **settings)
    assert parted.shards > whole.shards and parted.decoded_items == whole.decoded_items
    assert [s[1:] for s in contents(tmp_path / "parted")] == [s[1:] for s in contents(tmp_path / "whole")]
    assert sorted(s[0] for s in contents(tmp_path / "parted")) == sorted(s[0] for s in contents(tmp_path / "whole"))

    # A build that is stopped after its first units, and then sees all its inputs at once
    def stop_early(progress):
        if progress.total and progress.done > 40:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(api, "progress_bar", lambda: contextlib.nullcontext(stop_early))
        patchweave.build(source, tmp_path / "resumed", **settings)
    assert 0 < patchweave.build(source, tmp_path / "resumed", **settings).processed < 150
    assert tree(tmp_path / "resumed") == tree(tmp_path / "parted")


@pytest.mark.slow
def test_a_job_that_proves_long_while_it_is_listed_moves_to_ray_before_any_unit(tmp_path, monkeypatch):
    monkeypatch.setattr(waves, "_SEGMENT_SECONDS", 0.05)
    monkeypatch.setattr(workers, "_RAY_WORTH_SECONDS", 0.1)
    monkeypatch.setattr(discover, "_DRIVER_BYTES", 0)
    picture = flat(tmp_path / "a.png", "red", (8, 8)).read_bytes()
    tars = [tar_of(tmp_path / f"{n}.tar", {f"{key}.png": picture for key in range(30)}) for n in range(12)]
    assert patchweave.build(tars, tmp_path / "chosen", **SMALL, workers=2).executor == "ray"
    patchweave.build(tars, tmp_path / "off", **SETTINGS)
    assert tree(tmp_path / "chosen") == tree(tmp_path / "off")


def test_keep_refuses_a_field_that_no_record_has(media, tmp_path):
    with pytest.raises(patchweave.UsageError, match=r"'qualty'.*quality"):
        patchweave.build(RECORDS, tmp_path / "out", media=media, keep="qualty", **SETTINGS)
    assert not (tmp_path / "out").exists()
