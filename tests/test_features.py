"""The features of whole vision-language models, against each real class with all its weights."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

import patchweave
from checkpoints import MAKERS, WITH_VIDEO, checkpoint
from encoding import features_of
from patchweave.models.families import FAMILIES
from support import built, noise, noise_image, relative_error, video, write_lines

QUICK = ("onevision", "qwen3-vl")


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    noise(folder / "wide.png", (150, 70))
    noise(folder / "tall.png", (41, 97), 1)
    video(folder / "clip.mp4", 19, rate=1, size=(96, 64), frames=[noise_image((96, 64), seed) for seed in range(19)])
    return folder


def records_for(name):
    parts = [[{"image": "wide.png"}], [{"image": "tall.png"}, {"text": "and"}, {"image": "wide.png"}]]
    return [{"parts": some} for some in parts + [[{"video": "clip.mp4"}]] * (name in WITH_VIDEO)]


@torch.no_grad()
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in MAKERS])
def test_features_are_what_the_whole_model_makes_of_the_pixels(name, media, tmp_path):
    source, settings = write_lines(media / f"{name}.jsonl", records_for(name)), {"model": checkpoint(name)}
    settings |= {"frames": 18} if name in WITH_VIDEO else {}
    pixels = built(source, tmp_path, store="patches", **settings)
    model, manifest = transformers.AutoModel.from_pretrained(checkpoint(name)), pixels.manifest
    assert len(pixels) == len(records_for(name))
    for plain, actual in zip(pixels, features_of(pixels, **settings), strict=True):
        arguments = FAMILIES[manifest.family].vision_inputs(
            plain.media, manifest.patching, manifest.settings["size"][0]
        )
        encode = model.get_video_features if "pixel_values_videos" in arguments else model.get_image_features
        output = encode(**{key: torch.from_numpy(value) for key, value in arguments.items()}, return_dict=True)
        levels = [output.pooler_output, *output.get("deepstack_features", ())]
        expected = torch.cat([torch.cat([part.flatten(0, -2) for part in level]) for level in levels], 1)
        assert len(actual) == (plain.token_types == 2).sum() and relative_error(actual, expected) < 1e-3


@pytest.mark.slow
def test_only_the_vision_sides_weights_are_read(media, tmp_path):
    folder = shutil.copytree(checkpoint("llava"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    transformers.AutoModelForImageTextToText.from_pretrained(checkpoint("llava")).save_pretrained(
        folder, max_shard_size="5KB"
    )
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    language = set(files.values()) - {file for name, file in files.items() if "vision" in name or "projector" in name}
    for file in language:
        (folder / file).unlink()
    settings = {"model": folder, "store": "features", "workers": 1, "ray": "off"}
    assert language and built(media / "wide.png", tmp_path / "out", **settings)[0].media[0].tokens.shape == (16, 32)
    with pytest.raises(patchweave.UsageError, match="feature_layer"):
        patchweave.build(media / "wide.png", tmp_path / "other", feature_layer=-1, **settings)


@torch.no_grad()
@pytest.mark.slow
def test_smolvlms_features_from_a_worker_with_an_empty_cache(media, tmp_path, monkeypatch):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model, processor = (
        transformers.AutoModel.from_pretrained(name, dtype=torch.float32),
        transformers.AutoImageProcessor.from_pretrained(name),
    )
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))  # this process has read the variable already
    (item,) = built(media / "wide.png", tmp_path / "out", model=name, store="features", size=512, ray="off")[0].media
    values = processor(Image.open(media / "wide.png"), size={"longest_edge": 512}, return_tensors="pt")["pixel_values"]
    assert relative_error(item.tokens, model.get_image_features(values).pooler_output[0]) < 0.05
    assert list((tmp_path / "cache").glob("*/snapshots/*/model.safetensors"))
