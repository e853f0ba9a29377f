"""Thirty small datasets of the kinds that people bring, built and compared with what their authors meant."""

import json

import pytest

import patchweave
from support import CASES

EXPECTED = json.loads((CASES / "records.json").read_text())


def facts_of(sample):
    def decoded(mask):
        return sample.dataset.tokenizer.decode(sample.input_ids[mask].tolist(), skip_special_tokens=False)

    kinds = [item.kind for item in sample.media]
    first = sample.media[0].pixels if sample.media else None
    return {
        "images": lambda: kinds.count("image"),
        "videos": lambda: kinds.count("video"),
        "answer": lambda: decoded(sample.loss_mask).removesuffix("<|im_end|>").strip(),
        "caption": lambda: decoded(sample.token_types == 1),
        "loss_positions": lambda: sample.loss_mask.sum(),
        "frame_seconds": lambda: list(sample.media[0].frame_seconds),
        "distinct_frames": lambda: len({frame.tobytes() for frame in first()}),
        "corner": lambda: first()[0, 0, 0].tolist(),
        "brightest_at_least": lambda: first().max(),
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_a_case_means_what_its_author_meant(name, tmp_path, monkeypatch):
    case = EXPECTED[name]
    monkeypatch.chdir(CASES / "records" / name)
    settings = {flag[2:]: value for flag, value in zip(case["flags"][::2], case["flags"][1::2], strict=True)}
    if "rejected_naming" in case:
        with pytest.raises(patchweave.PatchweaveError, match=f"(?s)was kept.*{case['rejected_naming']}"):
            patchweave.build(case["source"], tmp_path, **settings)
        return
    patchweave.build(case["source"], tmp_path, **settings)
    for sample, expected in zip(patchweave.open(tmp_path), case["samples"], strict=True):
        facts = facts_of(sample)
        found = {fact: facts[fact]() for fact in expected}
        if "brightest_at_least" in found:
            found["brightest_at_least"] = min(found["brightest_at_least"], expected["brightest_at_least"])
        assert found == expected
