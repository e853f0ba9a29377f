"""`--model CHECKPOINT` against that checkpoint's own processor and model, for every family."""

import functools
import random
import tempfile
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers as hf

import patchweave
from checkpoints import MAKERS, WITH_VIDEO, checkpoint
from support import by_id, noise, noise_image, video, write_lines

SMOL, SMOL2 = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SIZES = [(1, 1), (3, 2), (17, 400), (900, 11), (64, 64), (90, 60), (61, 127), (300, 200), (1500, 1100)]
CLIPS = {"short.mp4": (35, 10, (96, 64)), "long.mp4": (215, "30000/1001", (64, 112)), "slow.mp4": (25, 2, (80, 80))}
QUESTIONS = ["What is it?", "See:", "\nAnd now?  12 ", "Frame", "日本語 é\n\n"]
ANSWERS = ["It is red.", "Still red.\n\nb  c", "345", "é 日本"]
ENDS = ("<end_of_utterance>", "<|im_end|>", "<end_of_turn>", "</s>")
PIXELS = ("pixel_values", "pixel_values_videos")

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


def build(model, chats, **settings):
    folder = Path(tempfile.mkdtemp(dir=media()))
    manifest = write_lines(media() / f"{folder.name}.jsonl", [{"id": i, "messages": c} for i, c in enumerate(chats)])
    patchweave.build(manifest, folder / "out", model=model, workers=1, **settings)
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
    if "mp4" in str(chat) and not getattr(processor.video_processor, "fps", None):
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


@pytest.mark.parametrize("name", MAKERS)
def test_ids_and_pixels_are_the_processors(name):
    dataset, _ = built_for(name)
    assert dataset.manifest.store == "encoded" and dataset.manifest.context == 6000
    assert len(dataset) > 12 and patchweave.verify(dataset.root).problems == []
    assert_like_processor(dataset, chats_of(name), hf.AutoProcessor.from_pretrained(checkpoint(name)))


@pytest.mark.parametrize("name", MAKERS)
def test_loss_is_on_the_answers_and_their_ends(name):
    dataset, _ = built_for(name)
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint(name))
    for sample in dataset:
        answers = [m["content"][0]["text"] for m in chats_of(name)[int(sample.id)] if m["role"] == "assistant"]
        runs = np.split(sample.input_ids, np.flatnonzero(np.diff(sample.loss_mask)) + 1)[1::2]
        assert len(runs) == len(answers)
        for run, answer in zip(runs, answers, strict=True):
            *text, end = tokenizer.convert_ids_to_tokens(run.tolist())
            if name.startswith("llava"):  # its template ends a turn with a space, which the next word may take along
                text += [end] * (end != "▁")
            else:
                assert end in ENDS
            assert text_of(text).removeprefix(" ") == answer


def text_of(tokens):
    from tokenizers import decoders

    is_bytes = not any("▁" in token or token.startswith("<0x") for token in tokens)
    pieces = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return (decoders.ByteLevel() if is_bytes else pieces).decode(tokens)


def token_losses(model, inputs):
    """The loss of each label, in ascending order, so that rows can be laid out in any way."""
    output, labels = model(**inputs), inputs["labels"][:, 1:]
    losses = torch.nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels, reduction="none")
    assert output.loss.item() == pytest.approx(losses[labels != -100].mean().item(), abs=1e-5)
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
@pytest.mark.parametrize("name", MAKERS)
def test_a_packed_row_has_the_loss_of_its_samples_alone(name):
    dataset, _ = built_for(name)
    model = hf.AutoModelForImageTextToText.from_pretrained(checkpoint(name)).eval()
    processor = hf.AutoProcessor.from_pretrained(checkpoint(name))
    indices = list(range(len(dataset)))[7:16]
    expected = losses_one_at_a_time(model, processor, dataset, chats_of(name), indices, our_pixels=True)
    batch = collated(dataset, indices)
    torch.testing.assert_close(token_losses(model, batch), expected, atol=1e-4, rtol=0)
    if name not in ("onevision", "gemma3", "qwen3.5"):
        assert len(batch["input_ids"]) == 1 and "attention_mask" not in batch
    torch.testing.assert_close(token_losses(model, collated(dataset, indices, pack=False)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["smolvlm2", "llava-next", "internvl", "gemma3", "qwen3-vl"])
def test_count_equals_build(name):
    dataset, manifest = built_for(name)
    assert by_id(patchweave.count(manifest, model=checkpoint(name), workers=1)) == by_id(dataset.budget())
    assert [len(sample.input_ids) for sample in dataset] == [
        by_id(dataset.budget())[s.id]["sequence_tokens"] for s in dataset
    ]
