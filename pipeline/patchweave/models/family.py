"""What a family of vision-language models tells us, and the parts that families have in common."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from patchweave.errors import UsageError
from patchweave.models.checkpoint import Checkpoint, Config
from patchweave.plan.frames import Sampling
from patchweave.plan.geometry import View
from patchweave.plan.profile import Patching, Profile
from patchweave.samples import Kind

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
FROM_FILE = "TokenizersBackend"  # the tokenizer class that takes tokenizer.json as it is

Arguments = dict[str, Any]
Floats = NDArray[np.float32]


class Visual(Protocol):
    """An item of a batch."""

    @property
    def kind(self) -> Kind: ...
    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...
    @property
    def grid(self) -> tuple[int, int, int]: ...
    @property
    def views(self) -> tuple[View, ...]: ...
    @property
    def tokens(self) -> NDArray[Any]:
        """The store's rows: uint8 patches, or what follows the connector."""

    def view_pixels(self) -> Sequence[NDArray[np.uint8]]:
        """Return (frames, height, width, 3) for each view."""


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


def count_pictures(item: Visual) -> int:
    return item.grid[0] * len(item.views)


def scale_and_shift(patching: Patching, kind: Kind) -> tuple[Floats, Floats]:
    """Return, for each channel, what a byte is multiplied by and what is then added."""
    mean, std = patching.mean, patching.std
    if kind == "video":
        mean, std = patching.video_mean or mean, patching.video_std or std
    return (1 / 255 / np.array(std)).astype(np.float32), (-np.array(mean) / std).astype(np.float32)


def write_pictures(item: Visual, patching: Patching, out: Floats) -> None:
    """Normalise an item's views, frame by frame, into the top left of the first (3, height, width) arrays of `out`."""
    scale, shift = scale_and_shift(patching, item.kind)
    pictures = (picture for frame in zip(*item.view_pixels(), strict=True) for picture in frame)
    for picture, planes in zip(pictures, out, strict=False):
        for channel, plane in enumerate(planes[:, : picture.shape[0], : picture.shape[1]]):
            # A plane at a time, so that it is still in the cache for the second and third pass.
            plane[...] = picture[:, :, channel]
            plane *= scale[channel]
            plane += shift[channel]


def grouped(groups: Sequence[Sequence[Visual]], patching: Patching) -> Floats:
    """Return (groups, pictures, 3, height, width), with zeros wherever a group or a picture is smaller."""
    views = [item.views[0] for group in groups for item in group]
    size = (max(view.rows for view in views) * patching.patch, max(view.columns for view in views) * patching.patch)
    values = np.zeros((len(groups), max(sum(map(count_pictures, group)) for group in groups), 3, *size), np.float32)
    for group, room in zip(groups, values, strict=True):
        for item in group:
            write_pictures(item, patching, room)
            room = room[count_pictures(item) :]
    return values


def stacked(items: Sequence[Visual], patching: Patching) -> Floats:
    """Return (pictures, 3, height, width) for all views of all frames."""
    return np.asarray(grouped([items], patching)[0])


def joined_features(items: Sequence[Visual]) -> Arguments:
    """Return the encoder's output for a model that takes one array, and not one for each item."""
    return {"pooler_output": np.concatenate([item.tokens for item in items])[None]}


def of_kind(items: Sequence[Visual], kind: Kind) -> list[Visual]:
    return [item for item in items if item.kind == kind]
