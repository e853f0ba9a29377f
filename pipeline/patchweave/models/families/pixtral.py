"""Pixtral and Mistral 3: the picture's own shape up to a long side, with a marker after each row of tokens."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from patchweave.errors import SampleError
from patchweave.models import family
from patchweave.models.checkpoint import Checkpoint, Config, given, sides_of
from patchweave.models.family import Arguments, Family
from patchweave.models.pixels import Visual, stacked
from patchweave.plan.geometry import PatchBudget, Rule, Shape, Sizes, Whole, grid_shape
from patchweave.plan.markers import Markers, Showing, Spelling
from patchweave.plan.profile import Patching, Profile
from patchweave.samples import Kind


class LongSide(Rule, frozen=True, tag="long-side"):
    """Shrunk to a long side if it is larger, then stretched to whole tokens."""

    max_side: Whole

    def shape(self, sizes: Sizes) -> Shape:
        width, height = sizes.width, sizes.height
        ratio = max(max(width, height) / self.max_side, 1)
        columns, rows = (math.ceil(math.floor(side / ratio) / sizes.cell) for side in (width, height))
        if not columns * rows:
            raise SampleError("model", f"{width}x{height} is too thin for this model: a side shrinks to nothing")
        return grid_shape(columns, rows, sizes)

    def sized(self, size: int, cell: int) -> Rule:
        return LongSide(max_side=size)

    def coarsened(self, sizes: Sizes, max_tokens: int) -> Shape:
        return PatchBudget(max_patches=max_tokens).shape(sizes)

    def processor_arguments(self, cell: int) -> dict[str, Any]:
        return {"size": {"longest_edge": self.max_side}}


class RowBreaks(Markers, frozen=True):
    """`after` holds the token that ends a row, and the one that ends the last."""

    def in_template(self, kind: Kind) -> str:
        return self.image

    def spell(self, item: Showing) -> Spelling:
        (rows, columns), (row_end, picture_end) = item.shape.arrangement, self.after
        row: list[str | int] = [columns, row_end]
        return Spelling((row * (rows - 1) + [columns, picture_end]) * len(item.step_times))


class Pixtral(Family):
    title = "Pixtral"
    profile = Profile(
        name="pixtral",
        geometry=LongSide(max_side=1024),
        markers=RowBreaks(bos=True, image="[IMG]", after=("[IMG_BREAK]", "[IMG_END]")),
        context=131_072,
        filter="bicubic",
        mean=family.CLIP_MEAN,
        std=family.CLIP_STD,
        tokenizer="mistral-community/pixtral-12b",
    )
    model_types = ("llava",)
    processor_class = "PixtralProcessor"
    image_processor = "PixtralImageProcessor"
    tokenizer_class = family.FROM_FILE
    hands_options_to_vision = True

    def claims(self, checkpoint: Checkpoint) -> bool:
        return super().claims(checkpoint) and checkpoint.vision.get("model_type", "pixtral") == "pixtral"

    def read(self, checkpoint: Checkpoint) -> Config:
        processor, token = checkpoint.processor, checkpoint.token
        ends = [token("image_break_token", "[IMG_BREAK]"), token("image_end_token", "[IMG_END]")]
        return {
            "patch": processor.get("patch_size") or sides_of(checkpoint.images.get("patch_size")).get("height"),
            "merge": processor.get("spatial_merge_size") or checkpoint.model.get("spatial_merge_size"),
            "geometry": given({"max_side": sides_of(checkpoint.images.get("size")).get("longest_edge")}),
            "markers": {"image": token("image_token", "[IMG]"), "after": ends},
        }

    def vision_inputs(
        self, items: Sequence[Visual], patching: Patching, geometry: Config, row_items: Sequence[int] = ()
    ) -> Arguments:
        grids = np.array([item.grid[1:] for item in items for _ in range(item.grid[0])])
        return {"pixel_values": stacked(items, patching), "image_sizes": grids * patching.patch}


class Mistral3(Pixtral):
    title = "Mistral 3"
    profile = replace(
        Pixtral.profile,
        name="mistral3",
        geometry=LongSide(max_side=1540),
        patch=14,
        merge=2,
        tokenizer="mistralai/Mistral-Small-3.1-24B-Instruct-2503",
    )
    model_types = ("mistral3",)
    hands_options_to_vision = False
