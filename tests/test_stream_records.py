"""Records from iterables, `datasets` and standard input are the samples that the same files give."""

import io
import itertools
import json
import os
import sys

import datasets
import numpy as np
import pytest
from PIL import Image, ImageOps

import patchweave
from patchweave.config.parsing import parse_settings
from patchweave.errors import UsageError
from patchweave.sources.streams import read_record, read_stdin, read_stream
from reading import line_of
from support import CASES, flat

DEFAULTS = parse_settings({})


def data_of(record):
    (sample,) = read_record(record, DEFAULTS)
    return sample.parts[0].blobs[0].data


def test_an_endless_iterable_is_read_only_as_far_as_it_is_needed():
    numbers = itertools.count()
    records = ({"parts": ({"text": "T"},), "n": np.int64(n), "v": np.ones(2)} for n in numbers)
    first = next(read_stream(records, parse_settings({"keep": "n,v"})))
    assert (repr(first.meta), first.container_kind, next(numbers)) == ("{'n': 0, 'v': [1.0, 1.0]}", "stream", 1)


def test_paths_are_confined_to_the_current_folder_and_media(tmp_path, monkeypatch):
    inside, outside = flat(tmp_path / "here/a.png", "red"), flat(tmp_path / "b.png", "red")
    monkeypatch.chdir(inside.parent)
    records = [{"image": inside}, {"image": outside}, {"image": "../b.png"}]
    assert list(map(line_of, read_stream(records, DEFAULTS))) == ["[a.png]", "[b.png?]", "[../b.png?]"]
    assert line_of(read_record(records[1], parse_settings({"media": str(tmp_path)}))[0]) == "[b.png]"


def test_an_unread_picture_gives_its_file_and_a_changed_one_its_pixels():
    path = CASES / "awkward/exif6.jpg"
    with Image.open(path) as image:
        assert data_of({"image": image}) == data_of({"image": bytearray(path.read_bytes())}) == path.read_bytes()
        image.paste("white", (0, 0, 9, 9))
        saved = Image.open(io.BytesIO(data_of({"image": image})))
        assert np.array_equal(ImageOps.exif_transpose(saved), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGBA", "CMYK", "F", "I;16"])
def test_pictures_of_every_mode_are_taken_losslessly(mode):
    image = Image.linear_gradient("L").resize((9, 9)).convert(mode)
    saved = Image.open(io.BytesIO(data_of({"image": image})))
    assert saved.mode == mode and np.array_equal(saved, image)


def test_a_list_of_pictures_under_video_is_one_video():
    frames = [Image.new("RGB", (9, 9), colour) for colour in ("red", "blue")]
    assert line_of(read_record({"video": frames, "sample_fps": 2}, DEFAULTS)[0]) == "{embedded data+embedded data @2}"


@pytest.mark.parametrize("form", ["table", "shuffled", "iterable", "generator"])
def test_a_dataset_gives_its_images_bytes_without_decoding_them(form, monkeypatch):
    data = (CASES / "awkward/plain.jpg").read_bytes()
    calls = [{"name": "zoom", "arguments": {"by": 2}}, {"name": "turn", "arguments": {"angle": 90}}]
    records = [
        {"image": image, "messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [call]}]}
        for image, call in zip(({"bytes": data, "path": "/private/a.jpg"}, None), calls, strict=True)
    ]
    table = datasets.Dataset.from_list(records).cast_column("image", datasets.Image())
    forms = {
        "table": lambda: table,
        "shuffled": lambda: table.select([1, 0]).select([1, 0]),
        "iterable": table.to_iterable_dataset,
        "generator": lambda: datasets.IterableDataset.from_generator(lambda: iter(records), table.features),
    }
    monkeypatch.setattr(Image, "open", None)
    samples = list(read_stream(forms[form](), DEFAULTS))
    assert samples == list(read_stream(records, DEFAULTS)) and samples[0].parts[0].blobs[0].data == data


def test_a_datasets_own_functions_are_applied():
    table = datasets.Dataset.from_list([{"prompt": "Q", "completion": "a"}])
    mapped = table.to_iterable_dataset().map(lambda row: {"completion": "A"})
    for records in (mapped, table.with_transform(lambda rows: rows | {"completion": ["A"]})):
        assert list(map(line_of, read_stream(records, DEFAULTS))) == ["user: Q | assistant!: A"]
    with pytest.raises(UsageError, match="one split"):
        patchweave.count(datasets.DatasetDict(train=table))


def test_a_bad_record_costs_only_itself():
    endless = {}
    endless["parts"] = [endless]
    closed = Image.open(CASES / "awkward/plain.jpg")
    closed.close()
    records = [
        endless,
        "a.png",
        {"image": closed},
        {"image": np.zeros((2, 2, 3), np.uint8)},
        {"parts": [{"text": "T"}]},
    ]
    causes = ["limit: record 1", "record: record 2", "damaged: record 3", "unsupported: record 4", "T"]
    assert all(map(str.startswith, map(line_of, samples := list(read_stream(records, DEFAULTS))), causes))
    assert len(samples) == len(causes)


def test_standard_input_is_read_as_its_lines_come(monkeypatch):
    reader, writer = os.pipe()
    with open(reader) as source, open(writer, "w") as sink:
        monkeypatch.setattr(sys, "stdin", source)
        samples = read_stdin(DEFAULTS)
        print(json.dumps({"prompt": "Q", "completion": "A"}), file=sink, flush=True)
        assert line_of(next(samples)) == "user: Q | assistant!: A"
        sink.write("\n{"), sink.close()
        assert [line_of(sample)[:31] for sample in samples] == ["record: stdin:3: malformed JSON"]
