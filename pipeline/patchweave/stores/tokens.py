"""The `tokens` store: each patch's embedding, as ViT's first layer makes it, in float16."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from patchweave.config.settings import DatasetSettings
from patchweave.embed.patches import patchify
from patchweave.embed.weights import SEEDED, Embedding, read_embedding, refuse_overflow, seeded_embedding
from patchweave.errors import UsageError
from patchweave.media.canvas import Pixels
from patchweave.plan.geometry import View
from patchweave.plan.profile import Profile
from patchweave.stores.base import ArrayStore

if TYPE_CHECKING:
    from patchweave.embed.projector import Projector


@dataclass(frozen=True, eq=False)
class TokenStore(ArrayStore):
    name = batch_key = "tokens"
    dtype = np.float16

    embedding: Embedding | None = None

    @classmethod
    def for_build(cls, profile: Profile, settings: DatasetSettings) -> Self:
        if profile.weights is None:
            raise UsageError(f"{profile.name} has no default weights: give --weights, or use --store patches")
        if profile.weights == SEEDED:
            embedding = seeded_embedding(profile.patching, profile.width, settings.seed)
        else:
            embedding = read_embedding(profile.weights, profile.patching)
        refuse_overflow(embedding, profile.patching)
        return cls(profile.patching, len(embedding.bias), embedding.sha256, embedding)

    @classmethod
    def estimate_bytes(cls, profile: Profile, sums: Mapping[str, int]) -> int:
        return 2 * sums["patches"] * profile.width

    def make_view(self, frames: Sequence[Pixels], view: View) -> NDArray[Any]:
        return self._projector.project(patchify(frames, self.patching, "channels-last"), view.rows, view.columns)

    @functools.cached_property
    def _projector(self) -> "Projector":
        from patchweave.embed.projector import Projector  # the loader does without ONNX Runtime

        assert self.embedding
        return Projector(self.embedding, self.patching)
