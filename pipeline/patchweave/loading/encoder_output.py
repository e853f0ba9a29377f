"""Stored features in the form that a model reads from `mm_encoder_outputs`. Needs the `torch` extra."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPooling


@dataclass
class EncoderOutput(BaseModelOutputWithPooling):  # type: ignore[misc]
    deepstack_features: Any = None

    def update(self, entries: Mapping[str, Any]) -> None:
        """Replace entries. The base class refuses, which would stop a `DataLoader` that pins memory."""
        for name, value in entries.items():
            self[name] = value
