"""What all shards of a dataset have in common. It is the first part of dataset.json."""

from typing import Any

from msgspec import Struct

from patchweave.config.settings import Layout
from patchweave.plan.profile import Patching
from patchweave.stores.base import Store
from patchweave.stores.table import store_named

FORMAT_VERSION = 2  # the newest. A dataset has 1 unless a reader of that would misread it.


class Description(Struct, frozen=True, kw_only=True):
    format: str = "patchweave"
    format_version: int = 1
    model: str
    store: str
    layout: Layout
    context: int
    width: int  # values in a row of the stored array
    patching: Patching
    latents: int | None
    mrope: bool
    mrope_ticks_per_second: float | None
    control_ids: dict[str, int]
    vocab_size: int
    weights_sha256: str | None
    tokenizer_sha256: str
    settings: dict[str, Any]  # for people, and for refusing a build with other settings
    text_rules: int = 1  # the `sequence.TEXT_RULES` that rendered its text
    family: str | None = None  # whose `forward` arguments its batches become
    commit: str | None = None  # of the model on the hub, at the first build
    template_date: str | None = None  # what the chat template takes for today, if it asks
    feature_levels: int = 0  # arrays side by side in a row, if the store holds what follows a model's connector

    def open_store(self) -> Store:
        """Return the store that reads this dataset's items."""
        return store_named(self.store)(
            self.patching, self.width, self.weights_sha256, format_version=self.format_version
        )
