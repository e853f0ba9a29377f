"""Makes the features of a whole vision-language model: what follows its connector, for one item at a time."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from patchweave.config.settings import DatasetSettings
from patchweave.embed.weight_files import WeightFiles, is_of_vision_side
from patchweave.errors import UsageError
from patchweave.models import hub
from patchweave.models.families import FAMILIES
from patchweave.plan.geometry import View
from patchweave.plan.profile import Profile
from patchweave.samples import Kind
from patchweave.stores.items import ItemRecord, Payload
from patchweave.stores.patches import PatchStore

if TYPE_CHECKING:
    from patchweave.embed.encoders import ConnectorEncoder

_STEPS_AT_ONCE = 8  # of a video, whose time steps the vision side sees apart


def connector_width(profile: Profile) -> int:
    """Return the values that a checkpoint's connector gives for each visual token."""
    assert profile.checkpoint
    config = hub.read_config(profile.checkpoint, "config.json")
    stated = (config.get("text_config") or {}).get("hidden_size") or config.get("hidden_size")
    return profile.feature_levels * int(stated or 4096)  # the configs of 7B models leave out this default


@dataclass(frozen=True, eq=False)
class Connector:
    checkpoint: str  # pinned, so that a worker can fetch the same weights for itself
    family: str
    geometry: dict[str, Any]
    width: int

    @classmethod
    def of(cls, profile: Profile, settings: DatasetSettings) -> "Connector":
        assert profile.checkpoint and profile.family
        for name in ("weights", "patch", "feature_layer"):
            if getattr(settings, name) is not None:
                raise UsageError(f"{name} does not apply to the features of {profile.name}, which are its own")
        geometry = msgspec.to_builtins(profile.geometry)
        return cls(hub.pinned(profile.checkpoint), profile.family, geometry, connector_width(profile))

    def sha256(self) -> str:
        weights = WeightFiles(self.checkpoint)
        return weights.sha256(filter(is_of_vision_side, weights.names))

    def encode(self, store: PatchStore, record: ItemRecord, payload: Payload) -> NDArray[np.float16]:
        """Return (visual tokens, width) for an item that `store` holds."""
        parts = []
        for first in range(0, record.steps, _STEPS_AT_ONCE):
            steps = range(record.steps)[first : first + _STEPS_AT_ONCE]
            grid = (len(steps), *record.grid[1:])
            part = _Steps(record.kind, record.width, record.height, grid, record.views, steps, store, record, payload)
            # transformers' Mistral 3 fails on an input of one token in all, so such a picture goes in twice.
            copies = 2 if len(steps) * record.step_patches == store.patching.merge**2 else 1
            inputs = FAMILIES[self.family].vision_inputs([part] * copies, store.patching, self.geometry)
            features = np.split(self._encoder.encode(inputs), copies)[0]
            # What is left over after whole steps is a token that closes the video, and belongs only at its end.
            closing = len(features) % len(steps) if steps.stop < record.steps else 0
            parts.append(features[: len(features) - closing])
        if features.shape[1] != self.width:
            raise UsageError(f"{self.checkpoint} must state text_config.hidden_size in its config.json")
        return np.concatenate(parts)

    @functools.cached_property
    def _encoder(self) -> "ConnectorEncoder":
        from patchweave.embed.encoders import ConnectorEncoder  # only the tasks that encode load torch

        return ConnectorEncoder(self.checkpoint)


@dataclass(frozen=True)
class _Steps:
    """Some time steps of an item, in the form in which a family takes a whole one."""

    kind: Kind
    width: int
    height: int
    grid: tuple[int, int, int]
    views: tuple[View, ...]
    steps: range
    store: PatchStore
    record: ItemRecord
    payload: Payload

    @property
    def tokens(self) -> NDArray[Any]:
        size = self.record.step_patches
        return self.store.values(self.record, self.payload)[self.steps.start * size : self.steps.stop * size]

    def view_pixels(self) -> list[NDArray[np.uint8]]:
        temporal, frames = self.store.patching.temporal, range(len(self.record.frame_seconds))
        own = frames[self.steps.start * temporal : self.steps.stop * temporal]
        return [np.stack(view) for view in zip(*self.store.pixels(self.record, self.payload, own), strict=True)]
