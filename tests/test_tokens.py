"""Patches and tokens against transformers' own processors and embedding modules."""

import json

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms import v2

import patchweave
from encoding import features_of
from patchweave.embed import projector
from patchweave.embed.patches import patchify
from patchweave.embed.weights import read_embedding
from support import GPT2, VIT, built, flat, noise, noise_image, relative_error, run, video


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    noise(folder / "wide.png", (333, 250))
    noise(folder / "tall.png", (201, 640), 1)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)).save(folder / "static.png")
    flat(folder / "white.png", "white")  # the largest products, which saturate 16-bit sums on CPUs without VNNI
    return folder


def tiny_clip(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.CLIPConfig(vision_config=sizes | {"image_size": 56, "patch_size": 14}, text_config=sizes)
    transformers.CLIPModel(config).save_pretrained(folder, max_shard_size="100KB")
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 56}, crop_size=56).save_pretrained(folder)
    return str(folder)


CHECKPOINTS = {
    "vit": (VIT, "ViTModel", "ViTImageProcessorPil"),
    "dinov2": ("facebook/dinov2-small", "Dinov2Model", "BitImageProcessorPil"),
    "siglip": ("google/siglip-base-patch16-224", "SiglipVisionModel", "SiglipImageProcessorPil"),
    "clip": (None, "CLIPVisionModel", "CLIPImageProcessorPil"),
}


def reference(family, tmp_path):
    name, model, processor = CHECKPOINTS[family]
    name = name or tiny_clip(tmp_path / "clip")
    return (
        name,
        getattr(transformers, model).from_pretrained(name),
        getattr(transformers, processor).from_pretrained(name),
    )


@torch.no_grad()
def embedded(model, pixel_values, patches):
    arguments = {} if isinstance(model, transformers.Dinov2Model) else {"interpolate_pos_encoding": True}
    return getattr(model, "vision_model", model).embeddings(pixel_values, **arguments)[0, -patches:].numpy()


@pytest.mark.parametrize("size", [None, slow(336)])
@pytest.mark.parametrize("family", ["vit", "clip", slow("dinov2"), slow("siglip")])
def test_tokens_match_the_embedding_module(family, size, photos, tmp_path):
    name, model, processor = reference(family, tmp_path)
    tokens = built(photos, tmp_path / "tokens", weights=name, size=size)
    patches = built(photos, tmp_path / "patches", weights=name, size=size, store="patches")
    for with_tokens, with_pixels in zip(tokens, patches, strict=True):
        actual, pixels = with_tokens.media[0].tokens, with_pixels.media[0].pixels()[0]
        values = processor(pixels, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
        assert actual.dtype == np.float16 and relative_error(actual, embedded(model, values, len(actual))) < 1e-3
        if size is None and with_pixels.id != "static.png":
            own = processor(Image.open(photos / with_pixels.id), do_rescale=False, do_normalize=False)["pixel_values"][
                0
            ]
            assert np.abs(np.moveaxis(np.asarray(own, int), 0, 2) - pixels).max() <= 2


@pytest.mark.parametrize("family", ["vit", slow("dinov2"), slow("siglip")])
def test_every_token_is_accurate_whatever_its_patch_shows(family, tmp_path):
    """ViT skips a product for most patches. Fine, saturated patterns need it, and also give the largest sums."""
    name, model, processor = reference(family, tmp_path)
    random, (y, x) = np.random.default_rng(0), np.indices((224, 224, 1))[:2]
    smooth, static = np.asarray(noise_image((224, 224))), random.integers(0, 256, (224, 224, 3))
    pictures = [
        smooth,
        np.where((x + y) % 2, (255, 0, 255), (0, 255, 0)),
        np.where(x % 2, (255, 0, 0), (0, 255, 255)),
        255 * (static > 127),
        np.where((x // 16 + y // 16) % 3, smooth, static),
        128 + (static - 128) * x // 223,  # every strength of grain, so that some patches lie at the threshold
    ]
    (tmp_path / "in").mkdir()
    for index, picture in enumerate(pictures):
        Image.fromarray(np.uint8(picture)).save(tmp_path / f"in/{index}.png")
    tokens = built(tmp_path / "in", tmp_path / "tokens", weights=name)
    for sample, plain in zip(
        tokens, built(tmp_path / "in", tmp_path / "p", weights=name, store="patches"), strict=True
    ):
        values = processor(plain.media[0].pixels()[0], do_resize=False, do_center_crop=False, return_tensors="pt")
        expected = embedded(model, values["pixel_values"], len(sample.media[0].tokens))
        assert max(map(relative_error, sample.media[0].tokens, expected)) < 1e-3


@pytest.mark.parametrize("name", ["static.png", "smooth.png"])
@pytest.mark.parametrize(("rank", "grain"), [(0, 0), (1, 0), (20, 0), (192, 0), (20, 0.003), (20, 0.025)])
def test_weights_of_any_rank_are_accurate(rank, grain, name, photos, tmp_path):
    picture = photos / name if name == "static.png" else noise(tmp_path / name, (224, 224))
    torch.manual_seed(rank)
    kernel, bias = (torch.randn(200, rank) @ torch.randn(rank, 192) / 50).reshape(200, 3, 8, 8), torch.randn(200)
    kernel += grain * torch.randn_like(kernel)
    weights = {"patch_embed.proj.weight": kernel, "patch_embed.proj.bias": bias, "pos_embed": torch.zeros(1, 784, 200)}
    save_file(weights, tmp_path / "w.safetensors")
    patching = replace(patchweave.profile("vit-b16").patching, patch=8)
    project = projector.Projector(read_embedding(str(tmp_path / "w.safetensors"), patching), patching).project
    tokens = project(patchify([np.asarray(Image.open(picture))], patching, "channels-last"), 28, 28)
    values = torch.tensor(np.asarray(Image.open(picture)) / 127.5 - 1).float().permute(2, 0, 1)
    expected = torch.conv2d(values, kernel, bias, stride=8).flatten(1).T
    assert max(map(relative_error, tokens, expected)) < 1e-3


@pytest.mark.parametrize("has_dot_product", [True, False])
def test_tokens_are_accurate_on_either_kind_of_cpu(has_dot_product, photos, tmp_path, monkeypatch):
    name, model, processor = reference("dinov2", tmp_path)
    monkeypatch.setattr(projector, "cpu_has_8_bit_dot_product", lambda: has_dot_product)
    patching, pixels = patchweave.profile(name).patching, np.asarray(Image.open(photos / "static.png"))
    project = projector.Projector(read_embedding(name, patching), patching).project
    tokens = project(patchify([pixels], patching, "channels-last"), 16, 16)
    values = processor(pixels, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
    assert max(map(relative_error, tokens, embedded(model, values, 256))) < 1e-3


@pytest.mark.parametrize("size", [56, slow(168)])
def test_dinov2_with_registers_antialiases_its_positions(size, photos, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 126, "patch_size": 14}
    model = transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**sizes))
    torch.nn.init.normal_(model.embeddings.position_embeddings)
    model.save_pretrained(tmp_path / "model")
    (item,) = built(photos / "white.png", tmp_path / "out", weights=tmp_path / "model", size=size)[0].media
    with torch.no_grad():
        assert relative_error(item.tokens, model.embeddings(torch.ones(1, 3, size, size))[0, 5:]) < 1e-3


@pytest.mark.parametrize(("mode", "scaled"), [("center", 80), slow("squash", (80, 80))])
def test_a_timm_checkpoint_follows_its_pretrained_cfg(mode, scaled, photos, tmp_path):
    torch.manual_seed(0)
    kernel, table = torch.randn(8, 3, 16, 16) / 30, torch.randn(1, 17, 8)
    (tmp_path / "timm").mkdir()
    save_file({"patch_embed.proj.weight": kernel, "pos_embed": table}, tmp_path / "timm/model.safetensors")
    look = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    given = look | {"input_size": [3, 64, 64], "interpolation": "bicubic", "crop_pct": 0.8, "crop_mode": mode}
    (tmp_path / "timm/config.json").write_text(
        json.dumps({"architecture": "vit_tiny_patch16_64", "pretrained_cfg": given})
    )
    steps = [v2.Resize(scaled, Image.BICUBIC), v2.CenterCrop(64), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    values = v2.Compose([*steps, v2.Normalize(**look)])(Image.open(photos / "wide.png"))
    (item,) = built(photos / "wide.png", tmp_path / "out", weights=tmp_path / "timm")[0].media
    assert relative_error(item.tokens, torch.conv2d(values, kernel, stride=16).flatten(1).T + table[0, 1:]) < 0.01


def test_jpegs_through_the_whole_path(tmp_path):
    _, model, processor = reference("vit", tmp_path)
    for index, size in enumerate([(500, 375), (1001, 1403), (2000, 1800)]):
        noise(tmp_path / f"in/{index}.jpg", size, index)
    for sample in built(tmp_path / "in", tmp_path / "out"):
        values = processor(Image.open(tmp_path / "in" / sample.id), return_tensors="pt")["pixel_values"]
        assert relative_error(sample.media[0].tokens, embedded(model, values, 196)) < 0.02


@pytest.mark.parametrize(
    ("family", "layer"), [("clip", -2), slow("dinov2", None), slow("vit", None), slow("siglip", None)]
)
def test_features_are_the_encoders_output(family, layer, tmp_path):
    name, model, processor = reference(family, tmp_path)
    noise(tmp_path / "in/photo.png", (300, 200))
    video(tmp_path / "in/clip.mp4", 20)
    patches = built(tmp_path / "in", tmp_path / "patches", weights=name, store="patches")
    for plain, features in zip(patches, features_of(patches, weights=name, feature_layer=layer), strict=True):
        values = processor(list(plain.media[0].pixels()), do_resize=False, do_center_crop=False, return_tensors="pt")
        with torch.no_grad():
            output = model(**values, output_hidden_states=True)
        _, rows, columns = plain.media[0].grid
        states = (output.hidden_states[layer] if layer else output.last_hidden_state)[:, -rows * columns :]
        assert relative_error(features, states.flatten(0, 1)) < 2e-3


@pytest.mark.slow
def test_features_on_ray_equal_those_made_without_it(tmp_path):
    name = tiny_clip(tmp_path / "clip")
    for index in range(20):
        noise(tmp_path / f"in/{index:03}.png", (20, 20), index % 5)
    settings = {"weights": name, "store": "features", "workers": 1}
    assert patchweave.build(tmp_path / "in", tmp_path / "many", ray="local", **settings).executor == "ray"
    assert patchweave.build(tmp_path / "in/019.png", tmp_path / "one", ray="off", **settings).executor == "processes"
    many, one = (patchweave.open(tmp_path / output)["019.png"].media[0].tokens for output in ("many", "one"))
    assert relative_error(many, one) < 1e-3 and patchweave.verify(tmp_path / "many").problems == []
    assert not list(tmp_path.glob("*/state/staging/*"))


def test_patches_run_left_to_right_and_top_to_bottom(tmp_path):
    Image.fromarray(np.uint8(10 * np.arange(4)[:, None] + np.arange(4))).save(tmp_path / "grid.png")
    (item,) = built(tmp_path / "grid.png", tmp_path / "out", store="patches", size=4, patch=2)[0].media
    assert item.tokens[0].tolist() == [0, 1, 10, 11] * 3 and item.tokens[-1].tolist() == [22, 23, 32, 33] * 3
    assert item.coordinates().tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1]]


def test_equal_patches_differ_by_position(photos, tmp_path):
    tokens = built(photos / "white.png", tmp_path / "out")[0].media[0].tokens
    assert len(np.unique(tokens, axis=0)) == 196


def test_seeded_follows_its_formula(tmp_path):
    a, c, seed, width = 6364136223846793005, 1442695040888963407, 7, 5
    state, weights = (seed * a + c) % 2**64, []
    for _ in range(3 * 3 * 3 * width):
        state = (state * a + c) % 2**64
        weights.append((state >> 40) / 2**24 - 0.5)
    positions = [
        [((((i + 1) * 911 + (j + 1) * 2749 + seed) * a % 2**64) >> 40) / 2**24 * 0.2 - 0.1 for j in range(width)]
        for i in range(4)
    ]
    pixels = np.asarray(Image.open(noise(tmp_path / "a.png", (6, 6))))
    patches = [pixels[y : y + 3, x : x + 3].transpose(2, 0, 1).ravel() / 127.5 - 1 for y in (0, 3) for x in (0, 3)]
    dataset = built(tmp_path / "a.png", tmp_path / "out", weights="seeded", seed=seed, width=width, size=6, patch=3)
    assert relative_error(dataset[0].media[0].tokens, patches @ np.reshape(weights, (-1, width)) + positions) < 1e-3


def test_a_lone_bfloat16_file_gives_its_own_sizes(photos, tmp_path):
    kernel, positions = torch.randn(8, 3, 4, 4).bfloat16(), torch.randn(1, 10, 8).bfloat16()
    save_file({"patch_embed.proj.weight": kernel, "pos_embed": positions}, tmp_path / "w.safetensors")
    (item,) = built(photos / "white.png", tmp_path / "out", weights=tmp_path / "w.safetensors")[0].media
    assert relative_error(item.tokens, kernel.float().sum((1, 2, 3)) + positions[0, 1:].float()) < 1e-3


def test_a_patch_size_that_the_weights_lack_is_a_usage_error(photos, tmp_path):
    assert "seeded" in run("build", photos, "-o", tmp_path / "out", "--patch", 8, status=2).stderr
    assert "Use `count`" in run("build", photos, "-o", tmp_path / "out", "--model", "openai", status=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("model", ["qwen2-vl", "siglip2-naflex"])
def test_variable_resolution_patches_match_the_processor(model, photos, tmp_path):
    processor = (
        transformers.Qwen2VLImageProcessorPil() if model == "qwen2-vl" else transformers.Siglip2ImageProcessorPil()
    )
    for sample in built(
        [photos / "wide.png", photos / "tall.png"], tmp_path / "out", model=model, store="patches", tokenizer=GPT2
    ):
        output = processor(Image.open(photos / sample.id), do_rescale=False, do_normalize=False, return_tensors="np")
        (item,) = sample.media
        assert item.grid == (
            tuple(output["image_grid_thw"][0]) if model == "qwen2-vl" else (1, *output["spatial_shapes"][0])
        )
        expected = output["pixel_values"].reshape(-1, item.tokens.shape[1])[: len(item.tokens)]
        assert np.abs(item.tokens - expected.astype(int)).max() <= 2


@torch.no_grad()
def test_naflex_tokens_match_its_embedding_module(photos, tmp_path):
    config = transformers.Siglip2VisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.Siglip2VisionModel(config)
    model.save_pretrained(tmp_path / "model")
    settings = {"model": "siglip2-naflex", "weights": tmp_path / "model"}
    for sample, plain in zip(
        built(photos, tmp_path / "a", **settings),
        built(photos, tmp_path / "b", **settings, store="patches"),
        strict=True,
    ):
        values = torch.tensor(plain.media[0].tokens / 127.5 - 1).float()[None]
        expected = getattr(model, "vision_model", model).embeddings(values, torch.tensor([plain.media[0].grid[1:]]))[0]
        assert relative_error(sample.media[0].tokens, expected) < 1e-3


@torch.no_grad()
@pytest.mark.parametrize("model", ["qwen2-vl", "qwen3-vl"])
def test_qwen_tokens_match_its_vision_tower(model, tmp_path):
    if model == "qwen2-vl":
        from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen

        tower = qwen.Qwen2VisionTransformerPretrainedModel(
            qwen.Qwen2VLVisionConfig(depth=1, embed_dim=32, hidden_size=32, num_heads=2)
        )
    else:
        from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

        sizes = {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32, "num_heads": 2}
        tower = qwen.Qwen3VLVisionModel(qwen.Qwen3VLVisionConfig(depth=1, deepstack_visual_indexes=[], **sizes))
    tower.save_pretrained(tmp_path / "model")
    video(tmp_path / "in/clip.mp4", 5, frames=[noise_image((160, 96), seed) for seed in range(5)])
    noise(tmp_path / "in/photo.png", (333, 250))
    settings = {"model": model, "weights": tmp_path / "model", "tokenizer": GPT2, "fps": "all"}
    seen = []
    tower.blocks[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    tokens, patches = (
        built(tmp_path / "in", tmp_path / store, **settings, store=store) for store in ("tokens", "patches")
    )
    profile = patchweave.profile(model)
    for sample, plain in zip(tokens, patches, strict=True):
        (item,) = plain.media
        values = (item.tokens.reshape(len(item.tokens), 3, -1) / 255 - np.c_[list(profile.mean)]) / np.c_[
            list(profile.std)
        ]
        tower(torch.tensor(values).float().flatten(1), torch.tensor([item.grid]))
        assert relative_error(sample.media[0].tokens, seen[-1]) < 1e-3

    # Frames pair up in order, and an odd last one is repeated.
    (clip,) = patches["clip.mp4"].media
    frames = clip.pixels()
    blocks = clip.tokens.reshape(3, -1, 3, 2, profile.patch, profile.patch)[:, 0].transpose(0, 2, 3, 4, 1)
    assert np.array_equal(
        blocks.reshape(6, profile.patch, profile.patch, 3), frames[[0, 1, 2, 3, 4, 4], : profile.patch, : profile.patch]
    )
    assert relative_error(frames[3], noise_image((160, 96), 3).resize(frames.shape[2:0:-1], 3)) < 0.1


def test_flamingo_pads_with_the_mean(tmp_path):
    pixels = (
        built(flat(tmp_path / "a.png", "red", (200, 100)), tmp_path / "out", model="flamingo", store="patches")[0]
        .media[0]
        .pixels()[0]
    )
    assert pixels.shape == (320, 320, 3) and (pixels[80:240] == (255, 0, 0)).all() and (pixels[:80] == 128).all()


def test_encoded_gives_the_same_patches_from_the_source_bytes(tmp_path):
    photo = noise(tmp_path / "in/photo.jpg", (500, 400))
    video(tmp_path / "in/clip.mp4", 30)
    settings = {"model": "qwen2-vl", "tokenizer": GPT2}
    encoded, patches = (
        built(tmp_path / "in", tmp_path / store, store=store, **settings) for store in ("encoded", "patches")
    )
    for small, large in zip(encoded, patches, strict=True):
        assert np.array_equal(small.media[0].tokens, large.media[0].tokens)
        assert np.array_equal(small.media[0].pixels(), large.media[0].pixels())
    assert encoded["photo.jpg"].media[0].payload.data.tobytes() == photo.read_bytes()  # it has no metadata
