import json

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from patchweave.sequence.attachment import attach_next, attach_previous
from support import CASES, GPT2, SMALL, built, flat, text_of, video, write_lines

ATTACHMENT_CASES = json.loads((CASES / "attachment_cases.json").read_text())["cases"]
WALK = [{"text": "My dog:"}, {"image": "dog.png"}, {"text": "and the cat"}, {"video": "cat.mp4"}]


def one_sample(tmp_path, parts, **settings):
    flat(tmp_path / "dog.png", "brown")
    video(tmp_path / "cat.mp4", 20)
    return built(
        write_lines(tmp_path / "in.jsonl", [{"id": "walk", "parts": parts}]), tmp_path / "out", **SMALL | settings
    )[0]


def test_the_cross_layout(tmp_path):
    sample = one_sample(tmp_path, WALK, layout="cross")
    assert text_of(sample) == "<|endoftext|>My dog:<EOC><image>and the cat<EOC><image><EOC><|endoftext|>"
    assert sample.attachment.tolist() == [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 2]
    assert sample.loss_mask.tolist() == [0, 1, 1, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1]
    assert sample.attachment_mask().tolist() == [[k == 1, k == 2] for k in sample.attachment]


def test_the_inline_layout(tmp_path):
    sample = one_sample(tmp_path, WALK)
    assert text_of(sample) == "<|endoftext|>My dog:<EOC><image><patch>and the cat<EOC><image><patch><EOC><|endoftext|>"
    assert np.bincount(sample.attachment).tolist() == [5, 5 + 4, 3 + 8]
    assert not sample.loss_mask[sample.token_types == 2].any()
    assert [item.frame_seconds for item in sample.media] == [(0,), (0, 1)]


def test_qwen3_says_the_time_of_each_step(tmp_path):
    sample = one_sample(tmp_path, WALK[3:], model="qwen3-vl", tokenizer=GPT2, size=None)
    step = "<|vision_start|><|video_pad|><|vision_end|>"
    assert text_of(sample) == f"<0.3 seconds>{step}<1.6 seconds>{step}<|endoftext|>"


def test_control_tokens_in_text_stay_text(tmp_path):
    caption = "a <image> <patch><EOC> <|endoftext|> b"
    sample = one_sample(tmp_path, [WALK[1], {"text": caption}])
    typed = sample.input_ids[sample.token_types == 1]
    assert typed.max() < 50256 and sample.dataset.tokenizer.decode(typed.tolist()) == caption
    assert sample.attachment.max() == 1


@pytest.mark.parametrize("kind", ["not special", "unigram"])
def test_tokenizers_that_would_still_match_a_control_token(kind, tmp_path):
    pieces = ["<unk>", *"<>abegim ", *["<image>"] * (kind == "unigram")]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_tokens([AddedToken("<image>", special=kind == "unigram")])
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    sample = one_sample(tmp_path, [WALK[1], {"text": "a <image> b"}], tokenizer=tmp_path / "tokenizer.json")
    assert "".join(pieces[number] for number in sample.input_ids[sample.token_types == 1]) == "a<image>b"
    assert (sample.input_ids == tokenizer.token_to_id("<image>")).sum() == 1


@pytest.mark.parametrize(
    "case", [c for c in ATTACHMENT_CASES if c["tokens"].count("IMG") <= c["image_slots"]], ids=lambda c: c["name"]
)
def test_attachment_follows_the_references(case):
    tokens = np.array(case["tokens"])
    real = np.flatnonzero(tokens != "PAD")

    def attached(documents, attach, shift):
        values, before = [], 0
        for document in documents:
            tags = np.flatnonzero(document == "IMG")
            own = attach((tags + shift).tolist(), len(document))
            values += (own + (own > 0) * before).tolist()
            before += len(tags)
        return values

    whole, documents = [tokens[real]], np.split(tokens[real], np.flatnonzero(tokens[real] == "EOS") + 1)
    assert attached(whole, attach_previous, 0) == [case["openflamingo"][i] for i in real]
    assert attached(whole, attach_next, 1) == [case["openflamingo_v1_next"][i] for i in real]
    assert attached(documents, attach_previous, 0) == [case["idefics"][i] for i in real]
    assert attached(documents, attach_next, 1) == [case["idefics_next"][i] for i in real]
