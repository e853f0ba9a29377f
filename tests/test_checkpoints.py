"""`--model CHECKPOINT` against that checkpoint's own processor and model, for every family."""

import functools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import to_builtins
from tokenizers import decoders

import patchweave
from checkpoints import MAKERS, WITH_VIDEO, checkpoint
from patchweave.cli.main import patchweave as command
from patchweave.models.families import FAMILIES
from support import by_id, flat, noise, noise_image, run, video, write_lines

SMOL, SMOL2 = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SIZES = [(1, 1), (3, 2), (17, 400), (900, 11), (64, 64), (90, 60), (61, 127), (300, 200), (1500, 1100)]
CLIPS = {"short.mp4": (35, 10, (96, 64)), "long.mp4": (215, "30000/1001", (64, 112)), "slow.mp4": (25, 2, (80, 80))}
QUESTIONS = ["What is it?", "See:", "\nAnd now?  12 ", "Frame", "日本語 é\n\n"]
ANSWERS = ["It is red.", "Still red.\n\nb  c", "345", "é 日本"]
ENDS = ("<end_of_utterance>", "<|im_end|>", "<end_of_turn>", "</s>")
PIXELS = ("pixel_values", "pixel_values_videos")

QUICK = ("smolvlm2", "llava", "onevision", "gemma3", "qwen3.5")
EVERY_FAMILY = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in MAKERS]

_FOLDER = tempfile.TemporaryDirectory(prefix="families-")


@functools.cache
def media():
    folder = Path(_FOLDER.name)
    for seed, size in enumerate(SIZES):
        noise(folder / f"{seed}.png", size, seed)
    for name, (count, rate, size) in CLIPS.items():
        scene = noise_image((4 + count // 10, 8)).resize((size[0] + count, size[1]), 3)
        video(
            folder / name,
            count,
            rate,
            size=size,
            frames=[scene.crop((i, 0, i + size[0], size[1])) for i in range(count)],
        )
    return folder


def turn(role, *parts):
    def typed(part):
        kind = {".png": "image", ".mp4": "video"}.get(part[-4:], "text")
        return {"type": kind, kind: part}

    return {"role": role, "content": list(map(typed, parts))}


def conversations(count, with_video, seed=0):
    """Each picture and clip alone, a text-only one, and then seeded mixtures of them over several turns."""
    draw, pictures = random.Random(seed), [f"{number}.png" for number in range(len(SIZES))]
    alone = [[name] for name in pictures + list(CLIPS) * with_video] + [[]]
    chats = [[turn("user", *items, "What is it?"), turn("assistant", "It is red.")] for items in alone]
    chats += [[turn("user", "See:", "short.mp4", "5.png", "\nAnd?"), turn("assistant", "345")]] * with_video
    for _ in range(count):
        chat = [turn("system", "You are kind.")] * draw.randrange(2)
        for _ in range(draw.randint(1, 3)):
            parts = [*draw.sample(pictures[:-1], draw.randrange(3)), draw.choice(QUESTIONS)]
            chat += [turn("user", *draw.sample(parts, len(parts))), turn("assistant", draw.choice(ANSWERS))]
        chats.append(chat)
    return chats


def build(model, chats, **flags):
    folder = Path(tempfile.mkdtemp(dir=media()))
    manifest = write_lines(media() / f"{folder.name}.jsonl", [{"id": i, "messages": c} for i, c in enumerate(chats)])
    patchweave.build(manifest, folder / "out", model=model, workers=1, **flags)
    return patchweave.open(folder / "out"), manifest


def chats_of(name):
    chats = conversations(8, name in WITH_VIDEO)
    if name == "smolvlm2":  # its processor keeps only the videos' pixels in a sample that has both kinds
        return [chat for chat in chats if not ("mp4" in str(chat) and "png" in str(chat))]
    return chats


@functools.cache
def built_for(name):
    return build(checkpoint(name), chats_of(name))


def own_inputs(processor, chat, **arguments):
    def located(part):
        return part if part["type"] == "text" else part | {part["type"]: str(media() / part[part["type"]])}

    messages = [message | {"content": list(map(located, message["content"]))} for message in chat]
    if "mp4" in str(chat) and not (processor.video_processor.fps or processor.video_processor.num_frames):
        arguments = {"fps": 2 if "Qwen" in type(processor).__name__ else 1} | arguments
    return processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=arguments
    )


@pytest.fixture(autouse=True)
def videos_through_pyav(monkeypatch):
    """transformers reads videos with torchcodec, which needs a system FFmpeg. Its sampler still picks the frames."""

    def fetch(self, paths, sample_indices_fn=None, **_):
        if isinstance(paths, list):
            return list(zip(*[fetch(self, path, sample_indices_fn) for path in paths], strict=True))
        with av.open(paths) as container:
            rate = float(container.streams.video[0].average_rate)
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        facts = hf.video_utils.VideoMetadata(len(frames), rate, duration=len(frames) / rate)
        facts.frames_indices = np.asarray(sample_indices_fn(facts) if sample_indices_fn else range(len(frames)))
        return torch.from_numpy(frames[facts.frames_indices]).permute(0, 3, 1, 2), facts

    monkeypatch.setattr(hf.BaseVideoProcessor, "fetch_videos", fetch)


def collated(dataset, indices, **how):
    packs = dataset.select(indices).packed(context=8192, **how)
    return packs.collate(list(packs))


def levels_apart(ours, theirs, dataset):
    assert ours.shape == theirs.shape
    return (ours - theirs).abs().mean().item() * 255 * max(dataset.manifest.patching.std)


def assert_like_processor(dataset, chats, processor, **arguments):
    rejected = {row["id"] for row in dataset.budget().to_pylist() if row["status"] == "rejected"}
    for number, chat in enumerate(chats):
        if str(number) in rejected:
            with pytest.raises((ValueError, RuntimeError, IndexError)):
                own_inputs(processor, chat, **arguments)
            continue
        sample, theirs = dataset[str(number)], own_inputs(processor, chat, **arguments)
        assert sample.input_ids.tolist() == theirs["input_ids"][0].tolist(), chat
        ours = collated(dataset, [sample.index])
        for name in set(theirs) & set(PIXELS):
            assert levels_apart(ours[name], theirs[name], dataset) < (2.5 if "mp4" in str(chat) else 1), chat
        for name in set(theirs) & {"image_grid_thw", "video_grid_thw", "mm_token_type_ids", "batch_num_images"}:
            assert torch.equal(ours[name], torch.as_tensor(theirs[name])), name


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_ids_and_pixels_are_the_processors(name):
    dataset, _ = built_for(name)
    assert dataset.manifest.store == "encoded" and dataset.manifest.context == 6000
    assert len(dataset) > 12 and patchweave.verify(dataset.root).problems == []
    assert_like_processor(dataset, chats_of(name), hf.AutoProcessor.from_pretrained(checkpoint(name)))


@functools.cache
def both_processors(name):
    return patchweave.Processor(model=checkpoint(name)), hf.AutoProcessor.from_pretrained(checkpoint(name))


sides = st.integers(1, 8) | st.integers(9, 700)
words = st.text("ab1:<\n é", min_size=1, max_size=6).filter(str.strip)


@pytest.mark.parametrize("name", EVERY_FAMILY)
@settings(max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(sides, sides), max_size=2), st.lists(words, min_size=3, max_size=3))
def test_any_sizes_and_text_give_the_processors_ids_and_pixels(name, sizes, texts):
    ours, theirs = both_processors(name)
    pictures = [{"type": "image", "image": noise_image(size)} for size in sizes]
    before, after, answer = ({"type": "text", "text": text} for text in texts)
    question = [before, *pictures, after] if pictures else [before]
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": [answer]}]
    try:
        sample = ours({"messages": chat})
    except ValueError:
        with pytest.raises((ValueError, RuntimeError, IndexError)):
            theirs.apply_chat_template(chat, tokenize=True)
        return
    expected = theirs.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    assert sample.input_ids.tolist() == expected["input_ids"][0].tolist()
    if pictures:
        profile = patchweave.profile(checkpoint(name))
        arguments = FAMILIES[profile.family].vision_inputs(
            sample.media, profile.patching, to_builtins(profile.geometry)
        )
        assert arguments["pixel_values"].shape == expected["pixel_values"].shape
        assert np.abs(arguments["pixel_values"] - expected["pixel_values"].numpy()).mean() * 255 * max(profile.std) < 1


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_loss_is_on_the_answers_and_their_ends(name):
    dataset, _ = built_for(name)
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint(name))
    for sample in dataset:
        answers = [m["content"][0]["text"] for m in chats_of(name)[int(sample.id)] if m["role"] == "assistant"]
        runs = np.split(sample.input_ids, np.flatnonzero(np.diff(sample.loss_mask)) + 1)[1::2]
        assert len(runs) == len(answers)
        for ids, answer in zip(runs, answers, strict=True):
            *text, end = tokenizer.convert_ids_to_tokens(ids.tolist())
            if name.startswith("llava"):  # its template ends a turn with a space, which the next word may take along
                text += [end] * (end != "▁")
            else:
                assert end in ENDS
            assert text_of(text).removeprefix(" ") == answer


def text_of(tokens):
    is_bytes = not any("▁" in token or token.startswith("<0x") for token in tokens)
    pieces = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return (decoders.ByteLevel() if is_bytes else pieces).decode(tokens)


def token_losses(model, inputs):
    """The loss of each label, in ascending order, so that rows can be laid out in any way."""
    output, labels = model(**inputs), inputs["labels"][:, 1:]
    losses = torch.nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels, reduction="none")
    assert output.loss.item() == pytest.approx(losses[labels != -100].mean().item(), abs=1e-3)
    return losses[labels != -100].sort().values


def losses_one_at_a_time(model, processor, dataset, chats, indices, our_pixels):
    losses = []
    for sample in (dataset[index] for index in indices):
        inputs = dict(own_inputs(processor, chats[int(sample.id)]))
        if our_pixels:
            ours = collated(dataset, [sample.index])
            inputs |= {name: ours[name] for name in PIXELS if name in inputs}
        labels = inputs["input_ids"].masked_fill(~torch.tensor(sample.loss_mask), -100)
        losses.append(token_losses(model, inputs | {"labels": labels}))
    return torch.cat(losses).sort().values


@torch.no_grad()
@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_packed_row_has_the_loss_of_its_samples_alone(name):
    dataset, _ = built_for(name)
    model = hf.AutoModelForImageTextToText.from_pretrained(checkpoint(name)).eval()
    processor = hf.AutoProcessor.from_pretrained(checkpoint(name))
    indices = list(range(len(dataset)))[7:16]
    expected = losses_one_at_a_time(model, processor, dataset, chats_of(name), indices, our_pixels=True)
    batch = collated(dataset, indices)
    torch.testing.assert_close(token_losses(model, batch), expected, atol=1e-4, rtol=0)
    if name in ("onevision", "gemma3", "qwen3.5"):  # these get a row for each sample
        assert batch["attention_mask"].shape == batch["input_ids"].shape
    else:
        assert len(batch["input_ids"]) == 1 and "attention_mask" not in batch
        assert ("cu_seq_lens_q" in batch) == (model.config.model_type != "llava")
    torch.testing.assert_close(token_losses(model, collated(dataset, indices, pack=False)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_count_equals_build(name):
    dataset, manifest = built_for(name)
    assert by_id(patchweave.count(manifest, model=checkpoint(name), workers=1)) == by_id(dataset.budget())
    assert [len(sample.input_ids) for sample in dataset] == [
        by_id(dataset.budget())[s.id]["sequence_tokens"] for s in dataset
    ]


@torch.no_grad()
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["smolvlm2", "llava", "llava-next", "onevision", "internvl", "gemma3", "mistral3", "qwen3-vl"]
)
def test_the_model_takes_stored_features_in_place_of_pixels(name):
    chats = chats_of(name)[6:15]
    model = hf.AutoModelForImageTextToText.from_pretrained(checkpoint(name)).eval()
    features, pixels = (build(checkpoint(name), chats, store=store)[0] for store in ("features", "encoded"))
    batch = collated(features, range(len(features)))
    assert "mm_encoder_outputs" in batch and not set(batch) & set(PIXELS)
    expected = token_losses(model, collated(pixels, range(len(pixels))))
    torch.testing.assert_close(token_losses(model, batch), expected, atol=1e-2, rtol=0)


FLAGS = {
    "idefics3": {"size": 100},
    "smolvlm2": {"size": 64, "fps": 2, "max_frames": 9},
    "llava-next": {"size": 80},
    "onevision": {"size": 70, "fps": 1.5},
    "internvl": {"size": 100, "frames": 5},
    "mistral3": {"size": 60},
    "qwen2-vl": {"size": 60, "frames": 7},
    "qwen2.5-vl": {"size": 60, "fps": 3, "max_frames": 10},
    "qwen3-vl": {"size": 70, "fps": 1, "max_frames": 5},
}


@torch.no_grad()
@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n == "smolvlm2" else pytest.mark.slow) for n in FLAGS])
def test_flags_spend_fewer_tokens_and_the_saved_processor_does_the_same(name):
    chats = chats_of(name)[:12]
    dataset, _ = build(checkpoint(name), chats, **FLAGS[name])
    assert len(dataset["7"].input_ids) < len(built_for(name)[0]["7"].input_ids)
    assert_like_processor(dataset, chats, hf.AutoProcessor.from_pretrained(dataset.root))
    model = hf.AutoModelForImageTextToText.from_pretrained(checkpoint(name))
    assert model(**collated(dataset, range(len(dataset)))).loss.isfinite()


@torch.no_grad()
@pytest.mark.slow
@pytest.mark.parametrize("overflow", ["fit", "split", "truncate"])
@pytest.mark.parametrize("name", ["smolvlm2", "llava-next", "onevision", "internvl", "gemma3", "mistral3", "qwen3-vl"])
def test_the_model_takes_what_an_overflow_policy_leaves(name, overflow):
    context = {"smolvlm2": 130, "llava-next": 75, "onevision": 50}.get(name, 40)
    dataset, _ = build(checkpoint(name), chats_of(name), overflow=overflow, context=context)
    budget = by_id(dataset.budget())
    assert {"fit": "fitted", "split": "split", "truncate": "truncated"}[overflow] in {
        row["status"] for row in budget.values()
    } or (name, overflow) == ("gemma3", "fit")  # it has one size, and no video
    assert max(len(sample.input_ids) for sample in dataset) <= context
    assert patchweave.verify(dataset.root).problems == []
    model = hf.AutoModelForImageTextToText.from_pretrained(checkpoint(name))
    assert model(**collated(dataset, range(len(dataset)))).loss.isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOL, SMOL2])
def test_the_published_smolvlms_give_their_processors_ids_and_pixels(model):
    chats = [chat for chat in conversations(4, model == SMOL2) if not ("mp4" in str(chat) and "png" in str(chat))]
    dataset, _ = build(model, chats)
    assert len(dataset) == len(chats) and len(dataset.manifest.commit) == 40
    assert_like_processor(dataset, chats, hf.AutoProcessor.from_pretrained(model))


@functools.cache
def real_smolvlm():
    return hf.AutoModelForImageTextToText.from_pretrained(SMOL, dtype=torch.float32).eval()


@torch.no_grad()
@pytest.mark.slow
@pytest.mark.parametrize("store", ["encoded", "patches", "features"])
def test_the_real_smolvlm_has_its_own_loss_on_a_packed_row(store):
    chats = conversations(0, False)[6:8] + conversations(0, False)[-1:]
    dataset, _ = build(SMOL, chats, store=store, size=512)
    processor = hf.AutoProcessor.from_pretrained(SMOL, size={"longest_edge": 512})
    expected = losses_one_at_a_time(real_smolvlm(), processor, dataset, chats, range(3), our_pixels=False).mean()
    assert real_smolvlm()(**collated(dataset, range(3))).loss.item() == pytest.approx(expected.item(), rel=0.02)


@pytest.mark.parametrize("model_type", ["llava_next_video", "gemma3n", "paligemma", "qwen3", "gemma3_text"])
def test_an_unknown_model_type_is_refused_by_name(model_type, tmp_path):
    shutil.copytree(checkpoint("llava"), tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(patchweave.UsageError, match=f"model_type '{model_type}'"):
        patchweave.profile(tmp_path / "model")


def test_a_size_that_the_model_cannot_take_is_refused():
    with pytest.raises(patchweave.UsageError, match="size does not apply"):
        patchweave.profile(checkpoint("gemma3"), size=28)


def test_a_caption_is_markers_text_and_eos_and_needs_neither_torch_nor_transformers(tmp_path):
    manifest = write_lines(media() / "captions.jsonl", [{"image": "4.png", "text": "It is red."}])
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None)\n"
        "import patchweave; patchweave.build(sys.argv[1], sys.argv[2], model=sys.argv[3])"
    )
    (tmp_path / "sitecustomize.py").write_text(script.partition("\n")[0])  # for the workers
    paths = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    arguments = (manifest, tmp_path / "out", checkpoint("gemma3"))
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, env=os.environ | paths)
    (sample,) = patchweave.open(tmp_path / "out")
    tokens = hf.AutoTokenizer.from_pretrained(checkpoint("gemma3")).convert_ids_to_tokens(sample.input_ids.tolist())
    picture = "<start_of_image>" + "<image_soft_token>" * 4 + "<end_of_image>"
    assert text_of(tokens) == f"<bos>\n\n{picture}\n\nIt is red.<eos>"


def checked(model, manifest, *flags):
    result = CliRunner().invoke(command, ["check", str(manifest), "--model", str(model), "--json", *flags])
    return result.exit_code, {row["id"]: row for row in json.loads(result.stdout)["samples"]}


def test_check_finds_media_in_a_folder_named_from_here(tmp_path, monkeypatch):
    flat(tmp_path / "pictures/a.png", "red"), monkeypatch.chdir(tmp_path)
    manifest = write_lines(tmp_path / "lists/a.jsonl", [{"id": "a", "image": "a.png", "caption": "Red."}])
    status, rows = checked(checkpoint("idefics3"), manifest, "--media", "./pictures")
    assert (status, rows["a"]["verdict"]) == (0, "same")


def test_check_agrees_and_allows_only_what_the_design_allows():
    chats = [*chats_of("smolvlm2")[5:11], [turn("user", "Say <|im_end|>"), turn("assistant", "No.")]]
    manifest = write_lines(media() / "checked.jsonl", [{"id": i, "messages": chat} for i, chat in enumerate(chats)])
    status, rows = checked(checkpoint("smolvlm2"), manifest, "--fps", "2")
    assert status == 0 and [rows[str(i)]["verdict"] for i in range(7)] == ["same"] * 6 + ["skipped"]
    assert 0 <= rows["0"]["pixel_levels"] < 1 and "<|im_end|>" in rows["6"]["detail"]


def test_check_shows_the_first_id_that_differs_and_pixels_that_do(monkeypatch):
    manifest = write_lines(media() / "one.jsonl", [{"id": "a", "messages": chats_of("llava")[5]}])
    with monkeypatch.context() as patch:
        patch.setattr(hf.LlavaProcessor, "replace_image_token", lambda *_, **__: "<image>" * 3)
        status, rows = checked(checkpoint("llava"), manifest)
    assert status == 1 and "at position 6" in rows["a"]["detail"] and "<image>" in rows["a"]["detail"]
    monkeypatch.setattr(hf.CLIPImageProcessor, "center_crop", lambda self, image, *_, **__: image[..., :56])
    status, rows = checked(checkpoint("llava"), manifest)
    assert status == 1 and rows["a"]["pixel_levels"] > 5


def test_models_lists_families_and_says_which_profiles_only_count():
    listed = json.loads(run("models", "--json").stdout)
    assert {"idefics3", "qwen3_5", "mistral3"} < {name for row in listed["families"] for name in row["model_types"]}
    only_counting = {row["name"].partition("-")[0] for row in listed["profiles"] if not row["builds"]}
    assert only_counting == {"openai", "anthropic", "gemini"}
