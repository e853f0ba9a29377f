"""Datasets of every released format version must open, whole. The ones in cases/ are never rebuilt."""

import numpy as np
import pytest

import patchweave
from support import CASES


@pytest.mark.parametrize("store", ["tokens", "patches", "encoded"])
def test_format_1(store):
    location = CASES / "format-1" / store
    dataset = patchweave.open(location)
    assert patchweave.verify(location).problems == []
    assert dataset.budget()["status"].to_pylist() == ["ok", "rejected"]
    (sample,) = dataset
    assert dataset.tokenizer.decode(sample.input_ids.tolist(), skip_special_tokens=False) == (
        "<BOS> dog <EOC> <image> <patch> cat <EOC> <image> <patch> <patch> <EOC> <EOS>"
    )
    assert sample.attachment.tolist() == [0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 2]
    assert sample.loss_mask.tolist() == [0, 1, 1, 0, 0, 1, 1, 0, 0, 0, 1, 1]
    image, video = sample.media
    assert (image.grid, video.grid, video.frame_seconds, video.width) == ((1, 1, 1), (2, 1, 1), (0, 1), 6)
    if store == "tokens":
        assert video.tokens.shape == (2, 4) and image.tokens[0].tolist() == pytest.approx(
            [-0.98, -0.115, -2.111, -1.239], abs=1e-3
        )
    else:
        assert np.array_equal(video.pixels()[:, 0, 0], [[255, 0, 0], [0, 0, 255]])
    assert next(iter(patchweave.Loader(dataset, 1, context=16)))["item_offsets"].tolist() == [0, 1, 3]


@pytest.mark.parametrize(
    ("store", "views", "pixel_shapes"),
    [
        ("encoded", 3, {"pixel_values": (1, 5, 3, 64, 64)}),
        ("features", 3, {}),
        ("patches", 1, {"pixel_values": (24, 1176), "pixel_values_videos": (16, 1176)}),
    ],
)
def test_format_2(store, views, pixel_shapes):
    location = CASES / "format-2" / store
    dataset = patchweave.open(location)
    assert dataset.manifest.format_version == 2 and patchweave.verify(location).problems == []
    assert dataset.budget()["status"].to_pylist() == ["ok", "rejected"]
    (sample,) = dataset
    answer = dataset.tokenizer.decode(sample.input_ids[sample.loss_mask == 1].tolist())
    assert (answer.replace("Ġ", "").replace(" ", ""), sample.meta) == ("Itisred.", {"score": 3})
    image, video = sample.media
    assert (len(image.views), video.frame_seconds) == (views, (0, 1))
    if store == "features":
        assert (image.tokens.shape, video.tokens.shape) == ((12, 32), (8, 32))
        assert image.tokens[0, :3].tolist() == pytest.approx([-3.385, -1.119, -2.744], abs=1e-3)
    else:
        assert all((view == [0, 255, 0]).all() for view in image.view_pixels())
        assert video.view_pixels()[0][:, 0, 0].tolist() == [[252, 0, 0], [0, 0, 253]]
    packs = dataset.packed(context=512)
    batch = packs.collate([packs[0]])
    assert {name: batch[name].shape for name in batch if name.startswith("pixel_values")} == pixel_shapes
