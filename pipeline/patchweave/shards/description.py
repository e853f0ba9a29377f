"""What all shards of a dataset have in common. It is the first part of dataset.json."""

from typing import Any

from msgspec import Struct

from patchweave.config.settings import Layout
from patchweave.plan.profile import Patching
from patchweave.stores.base import Store
from patchweave.stores.table import store_named

FORMAT_VERSION = 1


class Description(Struct, frozen=True, kw_only=True):
    format: str = "patchweave"
    format_version: int = FORMAT_VERSION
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

    def open_store(self) -> Store:
        """Return the store that reads this dataset's items."""
        return store_named(self.store)(self.patching, self.width, self.weights_sha256)
