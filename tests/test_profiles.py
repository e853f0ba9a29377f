import csv
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llava_next.image_processing_pil_llava_next import select_best_resolution
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from transformers.models.siglip2.image_processing_pil_siglip2 import get_image_size_for_max_num_patches

import patchweave
from patchweave.models.catalogue import PROFILES
from patchweave.plan.facts import ImageFacts
from patchweave.plan.profile import plan_image
from support import CASES

sides = st.integers(1, 9000)


def table(name):
    with open(CASES / name) as file:
        return list(csv.DictReader(file))


def or_error(plan, **sizes):
    try:
        result = plan(**sizes)
    except ValueError:
        return "error", "error"
    return str(result.frames), str(result.visual_tokens)


def test_every_reference_image_count():
    rows = table("image_tokens.csv")
    counts = [
        or_error(patchweave.profile(r["profile"]).image, width=int(r["width"]), height=int(r["height"]))[1]
        for r in rows
    ]
    assert counts == [row["visual_tokens"] for row in rows]


def test_every_reference_video_count():
    for row in table("video_tokens.csv"):
        sizes = {"width": int(row["width"]), "height": int(row["height"]), "frame_count": int(row["total_frames"])}
        counts = or_error(patchweave.profile(row["profile"]).video, **sizes, frame_rate=float(row["fps"]))
        assert counts == (row["sampled_frames"], row["visual_tokens"]), row


@given(sides, sides)
def test_other_sizes_match_transformers(width, height):
    rows, columns = get_image_size_for_max_num_patches(height, width, 16, 256)
    assert PROFILES["siglip2-naflex"].image(width=width, height=height).grid == (1, rows // 16, columns // 16)
    if max(width, height) / min(width, height) <= 200:
        rows, columns = smart_resize(height, width, 28, 3136, 12_845_056)
        assert PROFILES["qwen2-vl"].image(width=width, height=height).grid == (1, rows // 14, columns // 14)
    rows, columns = select_best_resolution((height, width), PROFILES["llava-next"].geometry.canvases)
    assert PROFILES["llava-next"].image(width=width, height=height).visual_tokens <= 576 + rows // 14 * (
        columns // 14 + 1
    )


@given(st.integers(4, 300_000))
def test_qwen_frames_are_those_of_torch_linspace(total):
    plan = PROFILES["qwen2.5-vl"].video(width=64, height=64, frame_count=total, frame_rate=30)
    assert list(plan.frame_indices) == torch.linspace(0, total - 1, plan.frames).round().long().tolist()


def test_vit_arithmetic():
    assert patchweave.profile().image(width=640, height=480).visual_tokens == 196
    assert patchweave.profile(patch=8).image(width=640, height=480).visual_tokens == 784
    assert (
        patchweave.profile(fps="all").video(width=640, height=480, frame_count=1800, frame_rate=30).visual_tokens
        == 352_800
    )


def test_flamingo_has_64_latents_in_one_position():
    profile = patchweave.profile("flamingo")
    plan = profile.video(width=640, height=480, frame_count=1800, frame_rate=30)
    assert (plan.frames, plan.visual_tokens, plan.sequence_tokens, plan.grid) == (8, 64, 1, (8, 20, 20))
    assert (profile.context, profile.max_items) == (256, 5)


@pytest.mark.parametrize(
    ("model", "width", "height", "tokens"),
    [
        ("openai", 1024, 1024, 765), ("openai", 2048, 4096, 1105),
        ("openai-gpt-6", 1024, 1024, 1229), ("openai-gpt-6", 2048, 2048, 3000), ("openai-gpt-6", 4096, 512, 2458),
        ("anthropic", 200, 200, 64), ("anthropic", 1092, 1092, 1521), ("anthropic", 1920, 1080, 1560),
        ("anthropic", 2000, 1500, 1564), ("anthropic-high-res", 3840, 2160, 4784),
        ("anthropic-high-res", 1075, 1520, 2145), ("gemini-2.5", 960, 540, 1548), ("gemini-2.5", 384, 200, 258),
    ],
)  # fmt: skip
def test_vendors_own_examples(model, width, height, tokens):
    assert patchweave.profile(model).estimate
    assert patchweave.profile(model).image(width=width, height=height).visual_tokens == tokens


def test_markers_and_audio_are_counted_apart():
    assert PROFILES["qwen2-vl"].image(width=640, height=480).marker_tokens == 2
    assert PROFILES["pixtral"].image(width=640, height=480).marker_tokens == 30
    assert PROFILES["smolvlm"].image(width=640, height=480).marker_tokens == 2 * 12 + 3 + 3
    # Ten steps under 10 s at 7 + 1 tokens, and two past it at 7 + 2.
    assert PROFILES["qwen3-vl"].video(width=64, height=64, frame_count=120, frame_rate=10).marker_tokens == 98
    plan = PROFILES["gemini-2.5"].video(width=64, height=64, frame_count=600, frame_rate=10, audio=True)
    assert (plan.audio_tokens, plan.sequence_tokens) == (1920, 1920 + 60 * 258)


def test_a_profile_from_yaml(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: qwen2-vl\ngeometry: {max_pixels: 200704}\n")
    assert patchweave.profile(tmp_path / "mine.yaml").image(width=4000, height=4000).visual_tokens == 256
    (tmp_path / "new.yaml").write_text("patch: 8\ngeometry: {rule: patch-budget, max_patches: 100}\n")
    assert patchweave.profile(tmp_path / "new.yaml").image(width=500, height=500).grid == (1, 10, 10)
    (tmp_path / "bad.yaml").write_text("base: qwen2-vl\npatchh: 8\n")
    with pytest.raises(patchweave.UsageError, match="patchh"):
        patchweave.profile(tmp_path / "bad.yaml")


def test_a_profile_from_a_processor_config(tmp_path):
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil()
    processor.save_pretrained(tmp_path)
    grid = processor(np.zeros((3000, 4000, 3), np.uint8))["image_grid_thw"][0]
    assert patchweave.profile(tmp_path).image(width=4000, height=3000).visual_tokens == math.prod(grid) // 4


def test_an_unknown_model_lists_the_known_ones():
    with pytest.raises(ValueError, match="qwen3-vl"):
        patchweave.profile("qwen9")


def test_smolvlm2_counts_its_cap_and_the_text_around_frames():
    plan = PROFILES["smolvlm2"].video(width=640, height=480, frame_count=30_000, frame_rate=30)
    assert (plan.frames, plan.visual_tokens) == (64, 64 * 64) and plan.marker_tokens > 64 * 12


def test_fit_takes_fewer_tiles():
    for name in ("smolvlm", "internvl3", "llava-onevision"):
        profile = PROFILES[name]
        whole = profile.image(width=1600, height=1200)
        fitted = plan_image(profile, ImageFacts(1600, 1200), max_tokens=whole.visual_tokens // 2)
        assert 1 < len(fitted.views) < len(whole.views) and fitted.visual_tokens <= whole.visual_tokens // 2


def test_a_profile_that_counts_audio_is_not_built(tmp_path):
    (tmp_path / "heard.yaml").write_text("base: vit-b16\naudio_tokens_per_second: 25\n")
    with pytest.raises(patchweave.UsageError, match="audio"):
        patchweave.build(tmp_path, tmp_path / "out", model=tmp_path / "heard.yaml")
