"""The `features` store: a frozen encoder's output for each patch, in float16."""

import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from patchweave.config.settings import DatasetSettings
from patchweave.embed.checkpoint import Checkpoint
from patchweave.embed.features import Encoder, feature_width
from patchweave.embed.weights import SEEDED
from patchweave.errors import UsageError
from patchweave.media.canvas import Pixels
from patchweave.plan.geometry import Fixed, View
from patchweave.plan.profile import Profile
from patchweave.stores.base import ArrayStore
from patchweave.stores.items import ItemRecord, Payload
from patchweave.stores.patches import PatchStore
from patchweave.stores.scratch import Scratch


@dataclass(frozen=True, eq=False)
class FeatureStore(ArrayStore):
    name = batch_key = "features"
    dtype = np.float16
    has_encoder = True

    checkpoint: str = ""
    layer: int | None = None

    @classmethod
    def for_build(cls, profile: Profile, settings: DatasetSettings) -> Self:
        weights, layer = profile.weights, profile.feature_layer
        if not isinstance(profile.geometry, Fixed) or not weights or weights == SEEDED or settings.patch:
            raise UsageError("the features store needs a fixed-size profile and a checkpoint with its own patch size")
        local = os.path.expanduser(weights)
        checkpoint = os.path.abspath(local) if os.path.exists(local) else weights
        return cls(
            profile.patching, feature_width(checkpoint, layer), Checkpoint(checkpoint).sha256(), checkpoint, layer
        )

    @classmethod
    def estimate_bytes(cls, profile: Profile, sums: Mapping[str, int]) -> int:
        return 2 * sums["patches"] * profile.width

    @property
    def first_stage(self) -> PatchStore:
        return PatchStore(self.patching, self.patching.patch_length)

    def make_view(self, frames: Sequence[Pixels], view: View) -> NDArray[Any]:
        return self._encoder.encode(np.stack(frames))

    def encode(self, items: Sequence[tuple[ItemRecord, Payload]], scratch: Scratch) -> Iterator[Payload]:
        features = self._encoded_views(items)
        for record, _ in items:
            size, place = record.steps * record.step_patches * self.row_bytes, 0
            with scratch.holding(size):
                while place < size:
                    place = scratch.write(place, next(features))
                yield scratch.payload(0, [size])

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
    def _encoder(self) -> Encoder:
        return Encoder(self.checkpoint, self.layer, self.patching)
