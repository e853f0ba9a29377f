"""The `features` store: a frozen encoder's output in float16. Making it needs the `torch` extra."""

import functools
import importlib.util
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from patchweave.config.settings import DatasetSettings
from patchweave.embed.weight_files import WeightFiles
from patchweave.embed.weights import SEEDED
from patchweave.errors import UsageError
from patchweave.media.canvas import Pixels
from patchweave.models import hub
from patchweave.plan.geometry import Fixed, View
from patchweave.plan.profile import Profile
from patchweave.stores.base import ArrayStore
from patchweave.stores.connector import Connector, connector_width
from patchweave.stores.items import ItemRecord, Payload
from patchweave.stores.patches import PatchStore
from patchweave.stores.scratch import Scratch

if TYPE_CHECKING:
    from patchweave.embed.encoders import PatchEncoder

_MODEL_CLASSES = {
    "vit": "ViTModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "clip": "CLIPVisionModel",
    "clip_vision_model": "CLIPVisionModel",
    "siglip": "SiglipVisionModel",
    "siglip_vision_model": "SiglipVisionModel",
}


@dataclass(frozen=True, eq=False)
class FeatureStore(ArrayStore):
    """A row for each patch from a vision encoder, or in format 2 for each visual token from a whole model."""

    name = batch_key = "features"
    dtype = np.float16
    has_encoder = True

    checkpoint: str = ""  # pinned, so that a worker can fetch the same weights for itself
    layer: int | None = None
    connector: Connector | None = None

    @classmethod
    def for_build(cls, profile: Profile, settings: DatasetSettings) -> "FeatureStore":
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise UsageError("the features store needs torch and transformers; install patchweave's `torch` extra")
        if profile.checkpoint:
            connector = Connector.of(profile, settings)
            return cls(profile.patching, connector.width, connector.sha256(), connector=connector, format_version=2)
        weights, layer = profile.weights, profile.feature_layer
        if not isinstance(profile.geometry, Fixed) or not weights or weights == SEEDED or settings.patch:
            raise UsageError(
                "the features store needs a vision-language checkpoint as --model, "
                "or a fixed-size profile and a vision encoder with its own patch size"
            )
        checkpoint = hub.pinned(weights)
        return cls(
            profile.patching, _encoder_width(weights, layer), WeightFiles(checkpoint).sha256(), checkpoint, layer
        )

    @classmethod
    def estimate_bytes(cls, profile: Profile, sums: Mapping[str, int]) -> int:
        return 2 * (
            sums["visual_tokens"] * connector_width(profile) if profile.checkpoint else sums["patches"] * profile.width
        )

    @functools.cached_property
    def first_stage(self) -> PatchStore:
        return PatchStore(self.patching, self.patching.patch_length, format_version=self.format_version)

    def make_view(self, frames: Sequence[Pixels], view: View) -> NDArray[Any]:
        return self._encoder.encode(np.stack(frames))

    def encode(self, items: Sequence[tuple[ItemRecord, Payload]], scratch: Scratch) -> Iterator[Payload]:
        features = self._encoded_views(items)
        for record, payload in items:
            if self.connector:
                data = self.connector.encode(self.first_stage, record, payload).reshape(-1).view(np.uint8)
                yield Payload(data, [len(data)])
                continue
            size, place = record.steps * record.step_patches * self.row_bytes, 0
            with scratch.holding(size):
                while place < size:
                    place = scratch.write(place, next(features))
                yield scratch.payload(0, [size])

    def has_right_size(self, record: ItemRecord, payload: Payload) -> bool:
        """A connector's tokens do not follow from the grid alone."""
        return len(payload.data) > 0 if self.format_version > 1 else super().has_right_size(record, payload)

    def _encoded_views(self, items: Sequence[tuple[ItemRecord, Payload]]) -> Iterator[Any]:
        """Yield the features of each view in turn, computed in batches that run across items."""
        views = (
            view
            for record, payload in items
            for step in range(record.steps)
            for view in self.first_stage.pixels(record, payload, [step])[0]
        )
        for _, alike in itertools.groupby(views, key=np.shape):
            while batch := list(itertools.islice(alike, self._encoder.batch_size)):
                yield from self._encoder.encode(np.stack(batch))

    @functools.cached_property
    def _encoder(self) -> "PatchEncoder":
        from patchweave.embed.encoders import PatchEncoder  # only the tasks that encode load torch

        class_name = _MODEL_CLASSES[hub.read_config(self.checkpoint, "config.json")["model_type"]]
        return PatchEncoder(self.checkpoint, class_name, self.layer, self.patching)


def _encoder_width(reference: str, layer: int | None) -> int:
    """Check that a vision encoder can be run, and return the width of its features."""
    config = hub.read_config(reference, "config.json")
    if config.get("model_type") not in _MODEL_CLASSES:
        raise UsageError(f"the features store needs a ViT, DINOv2, CLIP or SigLIP checkpoint, and {reference} is none")
    vision = config.get("vision_config") or config
    depth = vision.get("num_hidden_layers", 12)  # configs leave out transformers' defaults
    if layer is not None and not -depth - 1 <= layer <= depth:
        raise UsageError(f"feature_layer is {layer}, but {reference} has {depth} layers")
    return int(vision.get("hidden_size", 768))
