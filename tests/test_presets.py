"""Presets in the `forward` of tiny random models: against the models' own processors, and packed against alone."""

import copy

import pytest
import torch
import transformers as hf

import patchweave
from patchweave.loading.pytorch import to_torch, with_inputs_embeds
from support import GPT2, built, noise, video, write_lines

LANGUAGE = {
    "vocab_size": 50_270,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
DOCUMENTS = [
    [{"text": "One"}, {"image": "0.png"}, {"text": "and"}, {"image": "1.png"}, {"image": "2.png"}, {"text": "end"}],
    [{"text": "No picture here"}],
    [{"text": "Then"}, {"image": "2.png"}, {"text": "too"}],
]
END = "<|endoftext|>"


def tokenizer_of(dataset, **named):
    return hf.PreTrainedTokenizerFast(
        tokenizer_file=f"{dataset.root}/tokenizer.json", bos_token=END, eos_token=END, pad_token=END, **named
    )


def prompt(parts, image, video=""):
    return "".join(part.get("text") or (image if "image" in part else video) for part in parts)


def pictures(sample, kind="image"):
    return [
        item.pixels()[0] if kind == "image" else item.pixels() for item in sample.media if item.kind == kind
    ] or None


def idefics(dataset):
    vision = {name: value for name, value in VISION.items() if name != "hidden_size"} | {"embed_dim": 32}
    config = hf.IdeficsConfig(**LANGUAGE, vision_config=vision, alpha_initializer="ones", alpha_type="float")
    patching = dataset.manifest.patching
    images = hf.IdeficsImageProcessorPil(image_size=28, image_mean=list(patching.mean), image_std=list(patching.std))
    processor = hf.IdeficsProcessor(images, tokenizer_of(dataset), image_size=28)

    def own(parts, sample):
        from PIL import Image

        supply = iter(pictures(sample) or ())
        return processor(
            text=[[part.get("text") or Image.fromarray(next(supply)) for part in parts]], add_eos_token=True
        )

    return hf.IdeficsForVisionText2Text, config, own


def llava(dataset):
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**LANGUAGE),
        image_token_index=dataset.manifest.control_ids["image"],
    )
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    processor = hf.LlavaProcessor(
        images,
        tokenizer_of(dataset),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    return (
        hf.LlavaForConditionalGeneration,
        config,
        lambda parts, sample: processor(pictures(sample), END + prompt(parts, "<image>") + END, return_tensors="pt"),
    )


def qwen(dataset):
    ids = dataset.manifest.control_ids
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    config = hf.Qwen2VLConfig(
        text_config=LANGUAGE | {"num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
        image_token_id=ids["image"], video_token_id=ids["video"], vision_start_token_id=ids["tag"],
    )  # fmt: skip

    class ImagesOnly(hf.Qwen2VLProcessor):  # its video processor needs torchvision
        def check_argument_for_proper_class(self, name, argument):
            return type(argument)

    processor = ImagesOnly(hf.Qwen2VLImageProcessorPil(), tokenizer_of(dataset))
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    return (
        hf.Qwen2VLForConditionalGeneration,
        config,
        lambda parts, sample: processor(pictures(sample), prompt(parts, image) + END, return_tensors="pt"),
    )


PRESETS = {
    "idefics": (idefics, {"model": "idefics", "size": 28}),
    "llava": (llava, {"model": "llava-1.5", "size": 28}),
    "qwen2-vl": (qwen, {"model": "qwen2-vl"}),
    "causal-lm": (
        lambda _: (hf.LlamaForCausalLM, hf.LlamaConfig(**LANGUAGE), None),
        {"weights": "seeded", "width": 32, "size": 32, "store": "tokens"},
    ),
}


def build(folder, records, **settings):
    for index, size in enumerate([(90, 60), (60, 120), (56, 56)]):
        noise(folder / f"{index}.png", size, index)
    manifest = write_lines(folder / "a.jsonl", [{"id": index, "parts": parts} for index, parts in enumerate(records)])
    return built(manifest, folder / "out", **{"store": "patches", "tokenizer": GPT2} | settings)


@torch.no_grad()
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("preset", PRESETS)
def test_logits_are_the_processors_and_the_same_packed(preset, attention, tmp_path):
    describe, settings = PRESETS[preset]
    dataset = build(tmp_path, DOCUMENTS, **settings)
    model_class, config, own_inputs = describe(dataset)
    torch.manual_seed(0)
    model = model_class._from_config(copy.deepcopy(config), attn_implementation=attention).eval()

    def logits(**recipe):
        (batch,) = map(to_torch, patchweave.Loader(dataset, context=64, shuffle=False, preset=preset, **recipe))
        if preset == "causal-lm":
            batch = with_inputs_embeds(batch, model.get_input_embeddings(), torch.nn.Identity())
        output = model(**batch)
        assert output.loss.isfinite()
        return output.logits

    alone, packed = logits(batch_size=4), logits(batch_size=1, pack=True)
    (plain,) = patchweave.Loader(dataset, 1, context=64, shuffle=False, pack=True)
    assert len(plain["sample_ids"][0]) == 3
    for segment, name in enumerate(plain["sample_ids"][0], 1):
        sample = dataset[name]
        expected = alone[int(name), : len(sample.input_ids)]
        torch.testing.assert_close(packed[0, plain["segment_ids"][0] == segment], expected, atol=1e-4, rtol=1e-4)
        if own_inputs:
            inputs = own_inputs(DOCUMENTS[int(name)], sample)
            assert inputs["input_ids"][0].tolist() == sample.input_ids.tolist()
            torch.testing.assert_close(model(**inputs).logits[0], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl"])
def test_mrope_positions_of_videos_are_the_models_own(model, tmp_path):
    video(tmp_path / "a.mp4", 100)
    parts = [{"text": "See"}, {"video": "a.mp4"}, {"text": "and"}, {"image": "0.png"}, {"text": "end"}]
    dataset = build(tmp_path, [parts], model=model, size=112)
    (batch,) = map(to_torch, patchweave.Loader(dataset, 1, context=len(dataset[0].input_ids), preset="qwen2-vl"))
    family = {"qwen2-vl": "Qwen2VL", "qwen2.5-vl": "Qwen2_5_VL", "qwen3-vl": "Qwen3VL"}[model]
    with torch.device("meta"):
        reference = getattr(hf, f"{family}Model")(getattr(hf, f"{family}Config")(text_config={"num_hidden_layers": 1}))
    reference.config.vision_config.tokens_per_second = 2
    inputs = {name: batch[name] for name in ("input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw")}
    expected, _ = reference.get_rope_index(
        **inputs, **{"second_per_grid_ts": torch.tensor([1.0])} if model == "qwen2.5-vl" else {}
    )
    assert torch.equal(batch["position_ids"][1:], expected)


def test_open_flamingo_gets_its_shapes_and_no_packing(tmp_path):
    dataset = build(tmp_path, DOCUMENTS, model="flamingo", size=32)
    (batch,) = patchweave.Loader(dataset, 3, shuffle=False, preset="open-flamingo")
    assert (batch["vision_x"].shape, batch["lang_x"].shape) == ((3, 3, 1, 3, 32, 32), (3, 256))
    assert batch["vision_x"].any(axis=(2, 3, 4, 5)).tolist() == [[1, 1, 1], [0, 0, 0], [1, 0, 0]]
    with pytest.raises(ValueError, match="pack=False"):
        patchweave.Loader(dataset, pack=True, preset="open-flamingo")


def test_causal_lm_refuses_tokens_that_are_not_one_to_a_position(tmp_path):
    (tmp_path / "tiles.yaml").write_text("patch: 14\ngeometry: {rule: anyres, tile: 28, canvases: [[28, 56]]}\n")
    dataset = build(tmp_path, DOCUMENTS, model=tmp_path / "tiles.yaml", store="tokens", weights="seeded", width=8)
    with pytest.raises(ValueError, match="a position for each stored token"):
        list(patchweave.Loader(dataset, 3, context=64, preset="causal-lm"))
