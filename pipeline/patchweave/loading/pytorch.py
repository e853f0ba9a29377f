"""The loader as torch tensors. Needs the `torch` extra."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from patchweave.loading.batches import Batch
from patchweave.loading.loader import Loader


def to_torch(batch: Batch, device: str = "cpu") -> Batch:
    """A batch with tensors in place of its arrays."""

    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: convert(entry) for name, entry in value.items()}
        if isinstance(value, list):
            return list(map(convert, value))
        # The copy is of a view into a mapped shard, which torch must not write to.
        return torch.from_numpy(np.require(value, None, "W")).to(device) if isinstance(value, np.ndarray) else value

    tensors = copy.copy(batch)
    tensors.update(convert(batch))
    if outputs := tensors.get("mm_encoder_outputs"):
        from patchweave.loading.encoder_output import EncoderOutput  # other batches do without transformers

        tensors["mm_encoder_outputs"] = {kind: EncoderOutput(**output) for kind, output in outputs.items()}
    return tensors


class _Steps(Dataset[Batch]):
    """One batch an index, so that any number of workers give the same batches in the same order."""

    def __init__(self, loader: Loader, epoch: int, steps: range) -> None:
        self._loader, self._epoch, self._steps = loader.for_workers(), epoch, steps

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Batch:
        return self._loader.batch(self._epoch, self._steps[index])


class TorchLoader:
    """Iterates over `loader` as tensors. Its state stays at the batch last received, however far workers have run."""

    def __init__(self, loader: Loader, num_workers: int = 0, **data_loader_options: Any) -> None:
        self.loader, self._workers, self._options = loader, num_workers, data_loader_options
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict
        self.set_epoch = loader.set_epoch

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        if not self._workers and not self._options:
            return map(to_torch, self.loader)
        return self.loader.iterate(self._in_workers)

    def _in_workers(self, epoch: int, steps: range) -> Iterator[Batch]:
        options: dict[str, Any] = {"num_workers": self._workers, "collate_fn": to_torch} | self._options
        return iter(DataLoader(_Steps(self.loader, epoch, steps), None, **options))


def with_inputs_embeds(batch: Batch, embed_tokens: Callable[[Any], Any], project: Callable[[Any], Any]) -> Batch:
    """Finish a `causal-lm` batch. `project` takes the stored width to the language model's."""
    arguments = dict(batch)
    ids, visual, mask = (arguments.pop(name) for name in ("input_ids", "visual_embeds", "visual_mask"))
    text = embed_tokens(ids.masked_fill(mask, 0))
    arguments["inputs_embeds"] = text.masked_scatter(mask[..., None], project(visual.to(text.dtype)))
    return arguments
