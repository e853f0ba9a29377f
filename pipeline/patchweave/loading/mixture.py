"""Flamingo's way of mixing: every step has a batch from each dataset, and their losses are weighted."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from patchweave.errors import UsageError
from patchweave.loading.batches import Batch
from patchweave.loading.loader import Loader


class Mixture:
    """Endless: each loader runs through its own epochs. The loaders may differ in context, batch size and store."""

    def __init__(self, loaders: Sequence[Loader], loss_weights: Sequence[float]) -> None:
        if not loaders or len(loaders) != len(loss_weights):
            raise UsageError(
                f"there are {len(loaders)} loaders and {len(loss_weights)} loss weights; give one for each"
            )
        self.loaders, self.loss_weights = tuple(loaders), tuple(loss_weights)

    def __iter__(self) -> Iterator[list[tuple[float, Batch]]]:
        for batches in zip(*map(_endless, self.loaders), strict=True):
            yield list(zip(self.loss_weights, batches, strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {"loaders": [loader.state_dict() for loader in self.loaders]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["loaders"]) != len(self.loaders):
            raise UsageError(
                f"the state was saved with {len(state['loaders'])} loaders, and there are {len(self.loaders)}"
            )
        for loader, own in zip(self.loaders, state["loaders"], strict=True):
            loader.load_state_dict(own)


def _endless(loader: Loader) -> Iterator[Batch]:
    while True:
        yield from loader
