"""Trains a small Flamingo on datasets built with `--layout cross` and the `tokens` or `features` store.

    python jobs/train_flamingo.py pages/ pairs/ --loss-weights 1.0 0.2 --checkpoint flamingo.pt

It runs under `torchrun` too, and resumes from the checkpoint on any number of ranks.
"""

import argparse
import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM

import patchweave
from patchweave.loading.batches import NO_LOSS, Batch
from patchweave.loading.presets import causal_mask
from patchweave.loading.pytorch import to_torch

LATENTS, WIDTH, HEADS, MAX_FRAMES = 64, 128, 4, 64


def feed_forward(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key_value = nn.Linear(width, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(WIDTH, width)

    def forward(self, states: Tensor, sources: Tensor, allowed: Tensor) -> Tensor:
        """`allowed` is (batch, queries, sources), or broadcasts to that."""
        parts = (self.query(self.norm(states)), *self.key_value(sources).chunk(2, -1))
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, allowed[:, None])
        return torch.as_tensor(self.out(mixed.transpose(1, 2).flatten(2)))


class Resampler(nn.Module):
    """Any number of an item's tokens in, 64 latents out."""

    def __init__(self, visual_width: int, depth: int = 2) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(visual_width), nn.Linear(visual_width, WIDTH))
        self.latents = nn.Parameter(0.02 * torch.randn(LATENTS, WIDTH))
        self.times = nn.Parameter(0.02 * torch.randn(MAX_FRAMES, WIDTH))
        self.attentions = nn.ModuleList(Attention(WIDTH) for _ in range(depth))
        self.feed_forwards = nn.ModuleList(feed_forward(WIDTH, 2 * WIDTH) for _ in range(depth))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens: Tensor, grids: Tensor) -> Tensor:
        sizes = grids.prod(1)
        inputs = nn.utils.rnn.pad_sequence(list(self.project(tokens).split(sizes.tolist())), batch_first=True)
        places = torch.arange(inputs.shape[1], device=inputs.device)
        inputs = inputs + self.times[(places // grids[:, 1:].prod(1, keepdim=True)).clamp(max=MAX_FRAMES - 1)]
        allowed = functional.pad(places < sizes[:, None], (0, LATENTS), value=True)[:, None]
        latents = self.latents.expand(len(grids), -1, -1)
        for attend, forward in zip(self.attentions, self.feed_forwards, strict=True):
            # Keys and values come from the inputs and the latents both.
            latents = latents + attend(latents, torch.cat([inputs, latents], 1), allowed)
            latents = latents + forward(latents)
        return torch.as_tensor(self.norm(latents))


class GatedCrossAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend, self.feed_forward = Attention(width), feed_forward(width, 2 * WIDTH)
        self.gates = nn.Parameter(torch.zeros(2))

    def forward(self, states: Tensor, latents: Tensor, attachment: Tensor) -> Tensor:
        """`latents` is (rows, slots, 64, width)."""
        slots = torch.arange(latents.shape[1], device=states.device).repeat_interleave(LATENTS) + 1
        # A softmax over nothing is undefined, so unattached positions look at slot 1 and have the result zeroed.
        seen = self.attend(states, latents.flatten(1, 2), attachment.clamp(min=1)[..., None] == slots)
        states = states + self.gates[0].tanh() * seen * (attachment > 0)[..., None]
        return torch.as_tensor(states + self.gates[1].tanh() * self.feed_forward(states))


class Flamingo(nn.Module):
    def __init__(self, language_model: str, visual_width: int, vocab_size: int, every: int = 2) -> None:
        super().__init__()
        self.language: Any = AutoModelForCausalLM.from_pretrained(language_model).requires_grad_(False)
        words = self.language.get_input_embeddings().weight
        # Our control tokens lie past the frozen vocabulary, and get rows that can learn.
        self.added_words = nn.Parameter(words.mean(0).repeat(max(0, vocab_size - len(words)), 1))
        self.resampler = Resampler(visual_width)
        body = self.language.base_model
        self.blocks = list(body.h if hasattr(body, "h") else body.layers)[::every]
        self.crossings = nn.ModuleList(GatedCrossAttention(words.shape[1]) for _ in self.blocks)

    def embed(self, ids: Tensor) -> Tensor:
        words = self.language.get_input_embeddings().weight
        embeds = words[ids.clamp(max=len(words) - 1)]
        embeds[ids >= len(words)] = self.added_words[ids[ids >= len(words)] - len(words)]
        return torch.as_tensor(embeds)

    def forward(self, batch: Batch, wanted: Tensor) -> Tensor:
        """Logits at the positions that `wanted` marks."""
        ids, numbers = batch["input_ids"], batch["item_numbers"]
        latents = self.added_words.new_zeros(len(ids), max(numbers.tolist(), default=1), LATENTS, WIDTH)
        if len(numbers):
            visual = batch["features" if "features" in batch else "tokens"].float()
            latents[batch["item_rows"], numbers - 1] = self.resampler(visual, batch["item_grids"])

        def cross(crossing: nn.Module, _block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return crossing(arguments[0], latents, batch["attachment"]), *arguments[1:]

        pairs = zip(self.blocks, self.crossings, strict=True)
        hooks = [block.register_forward_pre_hook(functools.partial(cross, crossing)) for block, crossing in pairs]
        mask = torch.from_numpy(causal_mask(batch["segment_ids"].cpu().numpy())).to(ids.device)
        body = self.language.base_model
        output = body(inputs_embeds=self.embed(ids), position_ids=batch["position_ids"], attention_mask=mask)
        for hook in hooks:
            hook.remove()
        states = output.last_hidden_state[wanted]
        return torch.cat([self.language.lm_head(states), states @ self.added_words.T], -1)


def summed_over_ranks(tensor: Tensor) -> Tensor:
    if distributed.is_initialized():
        distributed.all_reduce(tensor)
    return tensor


def share_of_loss(model: Flamingo, batch: Batch) -> Tensor:
    """Divided by the labels of all ranks, so that the step is the same however the batch is split."""
    targets = functional.pad(batch["labels"][:, 1:], (0, 1), value=NO_LOSS)
    wanted = (targets != NO_LOSS) & ~batch["is_repeat"][:, None]
    total = functional.cross_entropy(model(batch, wanted), targets[wanted], reduction="sum")
    return total / summed_over_ranks(wanted.sum()).clamp(min=1)


def train(settings: argparse.Namespace) -> Flamingo:
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    if world_size > 1:
        distributed.init_process_group()
    if settings.batch_size % world_size:
        raise patchweave.UsageError(f"--batch-size {settings.batch_size} cannot be split over {world_size} ranks")
    recipe = {"context": settings.context, "pack": True, "window": True, "max_items": settings.max_items}
    recipe |= {"next_image_probability": settings.next_image_probability}
    loaders = [patchweave.Loader(path, settings.batch_size // world_size, **recipe) for path in settings.datasets]
    mixture = patchweave.Mixture(loaders, settings.loss_weights or [1.0] * len(loaders))
    manifest = loaders[0].manifest
    if any(loader.manifest.layout != "cross" or loader.datasets[0].store.has_pixels for loader in loaders):
        raise patchweave.UsageError("build the datasets with --layout cross, and --store tokens or features")

    torch.manual_seed(0)  # every rank starts from the same weights
    model = Flamingo(settings.language_model, manifest.width, manifest.vocab_size).to(device)
    learnt = {name: value for name, value in model.named_parameters() if value.requires_grad}
    gates, others = (
        [v for name, v in learnt.items() if name.endswith("gates") == is_gate] for is_gate in (True, False)
    )
    # Nothing behind a gate learns until the gate has opened.
    groups: list[dict[str, Any]] = [{"params": others}, {"params": gates, "lr": 10 * settings.learning_rate}]
    optimiser = torch.optim.AdamW(groups, settings.learning_rate)
    first_step = 0
    if settings.checkpoint.exists():
        saved = torch.load(settings.checkpoint, device, weights_only=True)
        model.load_state_dict(saved["model"], strict=False)
        optimiser.load_state_dict(saved["optimiser"])
        mixture.load_state_dict(saved["data"])
        first_step = saved["step"]

    for step, batches in zip(range(first_step + 1, settings.steps + 1), mixture, strict=False):
        optimiser.zero_grad()
        loss = torch.zeros((), device=device)
        for weight, batch in batches:
            part = weight * share_of_loss(model, to_torch(batch, device))
            torch.autograd.backward(part)
            loss += part.detach()
        for value in learnt.values():
            value.grad = summed_over_ranks(torch.zeros_like(value) if value.grad is None else value.grad)
        nn.utils.clip_grad_norm_(learnt.values(), 1.0)
        optimiser.step()
        summed_over_ranks(loss)
        if rank == 0:
            print(f"step {step} loss {loss:.4f}", flush=True)
        if rank == 0 and (step % settings.save_every == 0 or step == settings.steps):
            # One file, replaced whole, so that the model and the loader's place never part.
            state = {"model": learnt, "optimiser": optimiser.state_dict(), "data": mixture.state_dict(), "step": step}
            torch.save(state, partial := settings.checkpoint.with_suffix(".partial"))
            partial.replace(settings.checkpoint)
    if world_size > 1:
        distributed.destroy_process_group()
    return model


def parse_settings(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--loss-weights", nargs="+", type=float)
    parser.add_argument("--language-model", default="distilbert/distilgpt2")
    parser.add_argument("--checkpoint", type=Path, default=Path("flamingo.pt"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=4, help="rows from each dataset, over all ranks")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--max-items", type=int, default=5)
    parser.add_argument("--next-image-probability", type=float, default=0)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    try:
        train(parse_settings())
    except patchweave.PatchweaveError as error:
        raise SystemExit(f"error: {error}") from None
