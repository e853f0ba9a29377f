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
