"""What a family of vision-language models tells us, and the parts that families have in common."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from patchweave.errors import UsageError
from patchweave.models.checkpoint import Checkpoint, Config
from patchweave.models.pixels import Visual, stacked
from patchweave.plan.frames import Sampling
from patchweave.plan.profile import Patching, Profile
from patchweave.samples import Kind

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
FROM_FILE = "TokenizersBackend"  # the tokenizer class that takes tokenizer.json as it is

Arguments = dict[str, Any]


class Family:
    """One family's processor and `forward`. A subclass overrides what differs from one picture in `pixel_values`."""

    title: ClassVar[str]
    profile: ClassVar[Profile]  # of a well-known checkpoint; `read` says how another differs
    model_types: ClassVar[tuple[str, ...]]
    processor_class: ClassVar[str]
    image_processor: ClassVar[str]
    video_processor: ClassVar[str | None] = None  # without one, a video's frames are shown as pictures
    tokenizer_class: ClassVar[str | None] = None  # where transformers overrules the checkpoint's own choice
    can_pack: ClassVar[bool] = True  # whether positions that start again keep samples apart
    hands_options_to_vision: ClassVar[bool] = False  # then the text's `cu_seq_lens_q` would reach the vision tower

    def claims(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.model_type:
            return checkpoint.model_type in self.model_types
        named = checkpoint.images.get("processor_class") or checkpoint.processor.get("processor_class")
        return bool(named == self.processor_class if named else processor_type(checkpoint) == self.image_processor)

    def read(self, checkpoint: Checkpoint) -> Config:
        """Return the profile's fields that the checkpoint's configs set, apart from those that all families read."""
        raise NotImplementedError

    def sized_video(self, profile: Profile, size: int) -> Config:
        """Return how `--size` changes the fields for video."""
        return {}

    def sampling_arguments(self, sampling: Sampling, videos: Config) -> Config:
        """Return the video processor's settings that choose the same frames."""
        rate = None if sampling.frames or sampling.fps == "all" else sampling.fps
        return {"do_sample_frames": bool(rate or sampling.frames), "fps": rate, "num_frames": sampling.frames}

    def vision_inputs(
        self, items: Sequence[Visual], patching: Patching, geometry: Config, row_items: Sequence[int] = ()
    ) -> Arguments:
        """Return the arguments of `forward` that carry pixels. `row_items` is how many of the items each row has."""
        return {"pixel_values": stacked(items, patching)}

    def feature_inputs(self, items: Sequence[Visual], levels: int) -> Arguments:
        """Return `mm_encoder_outputs`: for `image` and `video`, the fields of what the model's encoder returns."""
        return {"image": {"pooler_output": [item.tokens for item in items]}}

    def text_inputs(self, is_image: NDArray[np.bool_], is_video: NDArray[np.bool_]) -> Arguments:
        """Return the arguments that mark the visual positions."""
        return {}

    def stand_ins(self, items: Sequence[Visual], geometry: Config) -> list[int]:
        """Return, for each item, how many visual tokens `vision_inputs` puts before it only to even out an array."""
        return [0] * len(items)


def processor_type(checkpoint: Checkpoint) -> str:
    """Return the image processor's class, whichever backend saved it."""
    name = checkpoint.images.get("image_processor_type") or checkpoint.images.get("feature_extractor_type") or ""
    return str(name).replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast").removesuffix("Pil")


def sampling_of(videos: Config) -> Config:
    """Return the fields of `Sampling` that a video processor's settings give."""
    names = {"fps": "fps", "num_frames": "frames", "min_frames": "min_frames", "max_frames": "max_frames"}
    return {ours: videos[theirs] for theirs, ours in names.items() if videos.get(theirs)}


def merge_for(tile: int, patch: int, tokens: int) -> int:
    """Return the side of the block of patches that becomes one token, given the tokens of a tile."""
    merge, rest = divmod(tile // patch, math.isqrt(tokens) or 1)
    if rest or tile % patch or math.isqrt(tokens) ** 2 != tokens:
        raise UsageError(f"its processor gives {tokens} tokens to {tile} px, which patches of {patch} px cannot make")
    return merge


def dividing_patch(patch: int, *sides: int) -> int:
    """Return a patch size that leaves no pixel over. SigLIP's leaves some, but its `pixel_values` hold them."""
    common = math.gcd(*sides)
    return patch if common % patch == 0 else max(side for side in range(1, 17) if common % side == 0)


def joined_features(items: Sequence[Visual]) -> Arguments:
    """Return the encoder's output for a model that takes one array, and not one for each item."""
    return {"pooler_output": np.concatenate([item.tokens for item in items])[None]}


def of_kind(items: Sequence[Visual], kind: Kind) -> list[Visual]:
    return [item for item in items if item.kind == kind]
