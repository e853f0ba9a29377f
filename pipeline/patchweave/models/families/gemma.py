"""Gemma 3: one square view, in a paragraph of its own. Its tokens attend to each other in both directions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchweave.models.checkpoint import Checkpoint, Config, sides_of
from patchweave.models.family import Arguments, Family, joined_features, merge_for
from patchweave.models.pixels import Visual
from patchweave.plan.geometry import Fixed
from patchweave.plan.markers import Markers, Showing, Spelling
from patchweave.plan.profile import Profile
from patchweave.samples import Kind


class Paragraphs(Markers, frozen=True):
    def in_template(self, kind: Kind) -> str:
        return self.before[0]

    def spell(self, item: Showing) -> Spelling:
        picture: list[str | int] = [*self.before, item.shape.tokens, *self.after]
        return Spelling(picture + ["\n\n\n\n", *picture] * (len(item.step_times) - 1), lead="\n\n", trail="\n\n")


class Gemma3(Family):
    title = "Gemma 3"
    profile = Profile(
        name="gemma3",
        geometry=Fixed(width=896, height=896, resizable=False),
        patch=14,
        merge=4,
        markers=Paragraphs(
            bos=True, before=("<start_of_image>",), after=("<end_of_image>",), image="<image_soft_token>"
        ),
        context=131_072,
        tokenizer="google/gemma-3-4b-it",
    )
    model_types = ("gemma3",)
    processor_class = "Gemma3Processor"
    image_processor = "Gemma3ImageProcessor"
    # In a packed row, transformers gives every sample's sliding layers the two-way block of the first sample's picture.
    can_pack = False

    def read(self, checkpoint: Checkpoint) -> Config:
        # The processor turns pan-and-scan off, whatever the image processor's config says.
        side, token = sides_of(checkpoint.images.get("size")).get("height", 896), checkpoint.token
        patch = checkpoint.vision.get("patch_size", 14)
        return {
            "patch": patch,
            "merge": merge_for(side, patch, checkpoint.processor.get("image_seq_length", 256)),
            "geometry": {"width": side, "height": side},
            "markers": {
                "before": [token("boi_token", "<start_of_image>")],
                "after": [token("eoi_token", "<end_of_image>")],
                "image": token("image_token", "<image_soft_token>"),
            },
        }

    def feature_inputs(self, items: Sequence[Visual], levels: int) -> Arguments:
        return {"image": joined_features(items)}

    def text_inputs(self, is_image: NDArray[np.bool_], is_video: NDArray[np.bool_]) -> Arguments:
        return {"token_type_ids": is_image.astype(np.int64)}
