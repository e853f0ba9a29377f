"""The loader as torch tensors. Needs the `torch` extra."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from patchweave.loading.batches import Batch
from patchweave.loading.loader import Loader


def to_torch(batch: Batch, device: str = "cpu") -> Batch:
    arrays = {name: value for name, value in batch.items() if isinstance(value, np.ndarray)}
    return batch | {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


class Steps(Dataset[Batch]):
    """The rest of a loader's epoch, one batch an index, for `DataLoader(steps, batch_size=None)`.

    Indexing by step is what makes any number of workers give the same batches in the same order.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader, self._epoch, self._steps = loader, loader.epoch, range(loader.step, len(loader))

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Batch:
        return to_torch(self._loader.batch(self._epoch, self._steps[index]))


class TorchLoader:
    """Keeps `loader`'s state at the batch last received, however far the workers have run ahead."""

    def __init__(self, loader: Loader, num_workers: int = 0, **data_loader_options: Any) -> None:
        self.loader, self._workers, self._options = loader, num_workers, data_loader_options
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict
        self.set_epoch = loader.set_epoch

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        if not self._workers and not self._options:
            return map(to_torch, self.loader)
        return self.loader.follow(
            iter(DataLoader(Steps(self.loader), None, num_workers=self._workers, **self._options))
        )


def with_inputs_embeds(batch: Batch, embed_tokens: Callable[[Any], Any], project: Callable[[Any], Any]) -> Batch:
    """Finishes a `causal-lm` batch. `project` takes the stored width to the language model's."""
    arguments = dict(batch)
    ids, visual, mask = (arguments.pop(name) for name in ("input_ids", "visual_embeds", "visual_mask"))
    text = embed_tokens(ids.masked_fill(mask, 0))
    arguments["inputs_embeds"] = text.masked_scatter(mask[..., None], project(visual.to(text.dtype)))
    return arguments
