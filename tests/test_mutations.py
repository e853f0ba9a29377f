"""Seeded mutations of our own fixtures. Each must end as a kept sample, a rejection or a clear error."""

import copy
import json
import random
import re
import zipfile
from collections import Counter

import datasets
import msgspec
import pyarrow as pa
import pytest
import yaml

import patchweave
from patchweave.config.parsing import gather_settings
from patchweave.models.resolve import resolve_profile
from reading import found_in, read, tar_of
from support import CASES, ROOT, SMALL, built, flat, video, write_lines
from test_conversations import MESSAGES, SHAREGPT, typed
from test_records import MEANINGS, OTHER_FORMATS, REFUSALS, write_csv
from test_sources import FORMATS, mmc4

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    1e400,
    10**30,
    "",
    " ",
    "\0",
    "\ud800",
    "../x",
    "data:,",
    "[",
    "<video>",
    [],
    [[]],
    [None],
    {},
    {"type": 1},
]


def mutated_bytes(data, draws):
    data = bytearray(data or b"\0")
    for _ in range(draws.choice((1, 1, 3, 12))):
        start = draws.randrange(len(data)) if draws.random() < 0.6 else draws.randrange(min(len(data), 200))
        span = slice(start, start + draws.choice((1, 1, 4, 40)))
        choices = (
            draws.randbytes(len(data[span])),
            b"\xff" * len(data[span]),
            bytes(len(data[span])),
            data[span] * 2,
            data[:1],
        )
        data[span] = draws.choice(choices)
    return data[: draws.randrange(len(data))] if draws.random() < 0.1 else data


def mutated_value(value, draws):
    if not (isinstance(value, dict | list) and value) or draws.random() < 0.15:
        return copy.deepcopy(draws.choice(ODD_VALUES))
    value, key = copy.copy(value), draws.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutated_value(value[key], draws)
    return value


@pytest.mark.slow
def test_mutated_media(tmp_path):
    draws, originals = random.Random(0), sorted((CASES / "awkward").iterdir())
    (tmp_path / "in").mkdir()
    for number in range(1000):
        original = originals[number % len(originals)]
        (tmp_path / f"in/{number}-{original.name}").write_bytes(mutated_bytes(original.read_bytes(), draws))
    budget = built(tmp_path / "in", tmp_path / "out", **SMALL, fps=3).budget().to_pylist()
    assert len(budget) == 1000 and all(row["parts"] or row["reason"] for row in budget)
    assert [row["reason"] for row in budget if re.search("crashed|hung", row["reason"])] == []


def test_mutated_records(tmp_path):
    flat(tmp_path / "red.png", "red"), video(tmp_path / "a.mp4", 20)
    originals = [
        {
            "parts": [
                {"text": "a"},
                {"image": "red.png"},
                {"video": "a.mp4", "start": 0.5, "end": 1},
                {"video": ["red.png"], "frame_rate": 2},
            ],
            "id": None,
        },
        {"image": "red.png", "caption": "a", "url": "https://example.org/a", "status": "success"},
        {"video": "a.mp4", "text": ["a", "b"], "start": "0.5"},
        {"videoid": "a", "page_dir": "", "name": "a"},
        {"image": "red.png", "conversations": SHAREGPT, "system": "a", "tools": [{"name": "a"}]},
        {"messages": typed({"type": "image_url", "image_url": {"url": "red.png"}})},
        {"messages": MESSAGES, "images": [{"path": "red.png"}]},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
        {"images": [None, "red.png"], "texts": ["a", None], "general_metadata": '{"url": "u"}'},
        mmc4(red={"image_base64": "AAAA"}),
    ]
    draws = random.Random(0)
    lines = [json.dumps(mutated_value(originals[number % len(originals)], draws)) for number in range(600)]
    (tmp_path / "a.jsonl").write_text("\n".join([json.dumps(originals[0]), *lines]))
    budget = built(tmp_path / "a.jsonl", tmp_path / "out", **SMALL, media=tmp_path).budget().to_pylist()
    assert len(budget) > 600 and all(row["parts"] or row["reason"] for row in budget)


def grafted(value, donors, draws):
    """With a field renamed, or one of another record added, at any depth."""
    if isinstance(value, list) and value:
        index = draws.randrange(len(value))
        return [*value[:index], grafted(value[index], donors, draws), *value[index + 1 :]]
    if not isinstance(value, dict) or not value:
        return value
    name, (other, other_value) = draws.choice(list(value)), draws.choice(donors)
    if isinstance(value[name], list | dict) and draws.random() < 0.6:
        return value | {name: grafted(value[name], donors, draws)}
    return value | {other: draws.choice((other_value, value[name]))}


def fields_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [*(value.items() if isinstance(value, dict) else ()), *(pair for one in inner for pair in fields_in(one))]


def check_mutated_records(folder, seed, count):
    """Every record gives samples that can be stored and add up, as a line, a table's row and a tar's member."""
    draws, originals = random.Random(seed), [record for record, _ in MEANINGS + REFUSALS] + OTHER_FORMATS
    records, donors = originals[:1], fields_in(originals)  # a file that starts with a list is read as an array
    for _ in range(count - 1):
        record = draws.choice(originals)
        for _ in range(draws.randint(1, 3)):
            record = mutated_value(record, draws) if draws.random() < 0.5 else grafted(record, donors, draws)
        records.append(record)
    flat(folder / "a.png", "red"), (folder / "v.mp4").touch()
    objects = [record for record in records if isinstance(record, dict) and "ud800" not in json.dumps(record)]
    rows = [{name.lower(): value for name, value in record.items()} | {"n": 1} for record in objects]
    members = [
        pair for n, record in enumerate(records) for pair in ((f"{n}.png", "x"), (f"{n}.json", json.dumps(record)))
    ]
    sources = {
        write_lines(folder / "a.jsonl", map(json.dumps, records)): count,
        tar_of(folder / "a.tar", members): count,
        write_csv(folder / "a.csv", rows): len(rows),
    }
    settings = draws.choice(({}, {}, {"keep": "label,messages.role"}, {"prompt": "Q"}, {"media_column": "image"}))
    for source, expected in sources.items():
        samples = read(source, **settings)
        assert len({sample.origin for sample in samples}) == expected
        for sample in samples:
            assert msgspec.json.encode(sample) and sample.id
            assert not sample.turns or sum(turn.num_parts for turn in sample.turns) == len(sample.parts)


def test_mutated_records_in_each_container(tmp_path):
    for seed in range(4):
        check_mutated_records(tmp_path, seed, 250)


def saved_to_disk(folder):
    datasets.Dataset.from_parquet(str(FORMATS["datasets"](folder)), cache_dir=folder).save_to_disk(folder / "saved")
    return next(folder.glob("saved/*.arrow"))


def zipped(folder):
    with zipfile.ZipFile(folder / "a.json.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(FORMATS["json array"](folder), "a.json")
    return folder / "a.json.zip"


CONTAINERS = {
    **{name: FORMATS[name] for name in ("spreadsheet", "tsv", "json array", "jsonl.gz", "coco", "datasets", "tar.gz")},
    "webdataset": lambda folder: FORMATS["webdataset"](folder).with_name("00.tar"),
    "arrow": saved_to_disk,
    "zip": zipped,
}


def outcomes_of_mutated_file(path, seed, count):
    draws, original, outcomes = random.Random(seed), path.read_bytes(), Counter()
    for _ in range(count):
        path.write_bytes(mutated_bytes(original, draws))
        try:
            samples = read(path)
            assert msgspec.json.encode(samples)
            outcomes["rejection" if any(sample.problem for sample in samples) else f"{len(samples)} read"] += 1
        except patchweave.UsageError as error:
            outcomes["error"] += path.name in str(error)
    path.write_bytes(original)
    return outcomes


@pytest.mark.parametrize("name", CONTAINERS)
def test_mutated_manifest_files(name, tmp_path):
    flat(tmp_path / "pictures/red.png", "red"), flat(tmp_path / "pictures/blue.png", "blue")
    outcomes = outcomes_of_mutated_file(CONTAINERS[name](tmp_path), 0, 50)
    assert outcomes.total() == 50 and outcomes["error"] + outcomes["rejection"] > 0


def test_an_arrow_file_that_states_endless_rows_is_refused(tmp_path):
    batch = pa.record_batch({"image": pa.Array.from_buffers(pa.null(), 10**9, [None])})
    with pa.ipc.new_stream(tmp_path / "a.arrow", batch.schema) as writer:
        writer.write_batch(batch)
    with pytest.raises(patchweave.UsageError, match="more rows than"):
        found_in(tmp_path / "a.arrow")


def test_an_arrow_stream_whose_later_batch_reads_as_its_end_is_refused(tmp_path):
    batch = pa.record_batch({"image": ["a.png"]})
    with open(tmp_path / "a.arrow", "wb") as file, pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write_batch(batch)
        second = file.tell()
        writer.write_batch(batch)
    assert len(read(tmp_path / "a.arrow")) == 2
    data = (tmp_path / "a.arrow").read_bytes()
    (tmp_path / "a.arrow").write_bytes(data[: second + 4] + bytes(4) + data[second + 8 :])
    with pytest.raises(patchweave.UsageError, match="end marker"):
        read(tmp_path / "a.arrow")


def test_mutated_configs(tmp_path):
    draws, recipes, outcomes = random.Random(0), sorted((ROOT / "configs").iterdir()), Counter()
    profile = {
        "base": "qwen2-vl",
        "geometry": {"max_pixels": 9999},
        "sampling": {"fps": 1},
        "mean": [0, 0, 0],
        "markers": {"before": ["a"]},
    }
    for number in range(200):
        original = recipes[number % len(recipes)].read_bytes()
        value = mutated_value(profile if number % 3 else yaml.safe_load(original), draws)
        (tmp_path / "a.yaml").write_bytes(
            mutated_bytes(original, draws) if number % 2 else yaml.safe_dump(value).encode()
        )
        try:
            is_profile = number % 3 and not number % 2
            options = (
                gather_settings(None, {"model": tmp_path / "a.yaml"})
                if is_profile
                else gather_settings(tmp_path / "a.yaml", {})
            )
            outcomes["tokens"] += (
                resolve_profile(options[0].dataset)
                .video(width=64, height=64, frame_count=9, frame_rate=3)
                .visual_tokens
                > 0
            )
        except patchweave.UsageError:
            outcomes["error"] += 1
    assert outcomes.total() == 200 and len(outcomes) == 2
