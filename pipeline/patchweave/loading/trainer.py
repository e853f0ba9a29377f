"""Tells packs which epoch transformers' `Trainer` is in. Needs the `torch` extra."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback


class EpochCallback(TrainerCallback):  # type: ignore[misc]
    """`Trainer` passes the epoch on to a dataset by itself only in one process, and not in an epoch that it resumes."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch = set_epoch

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._set_epoch(int(state.epoch or 0))
