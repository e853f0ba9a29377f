"""LLaVA-1.5 and the other `llava` checkpoints whose encoder takes one size of picture."""

from typing import ClassVar

from msgspec.structs import replace

from patchweave.errors import UsageError
from patchweave.models.checkpoint import Checkpoint, Config, fixed_size_of
from patchweave.models.family import CLIP_MEAN, CLIP_STD, FROM_FILE, Family, dividing_patch, processor_type
from patchweave.plan.geometry import Fixed, Rule, Shape, Sizes, Whole
from patchweave.plan.markers import Markers
from patchweave.plan.profile import Profile

_IMAGE_PROCESSORS = ("", "CLIPImageProcessor", "LlavaImageProcessor", "SiglipImageProcessor", "BitImageProcessor")


class OneView(Fixed, frozen=True, tag="one-view"):
    """One size for every picture, with a number of tokens that need not be that of its patches."""

    is_plain: ClassVar[bool] = False

    tokens: Whole = 1
    closing_tokens: int = 0
    squares: bool = False  # pads the picture to a square first
    resizable: bool = False

    def shape(self, sizes: Sizes) -> Shape:
        (view,) = Fixed.shape(self, sizes._replace(width=1, height=1) if self.squares else sizes).views
        view = replace(view, pad="square") if self.squares else view
        return Shape(self.tokens, (view,), closing_tokens=self.closing_tokens)

    def sized(self, size: int, cell: int) -> Rule | None:
        return self if size == self.width else None


class Llava(Family):
    title = "LLaVA-1.5"
    profile = Profile(
        name="llava-1.5",
        geometry=Fixed(width=336, height=336, fit="crop", scaled=(336,), resizable=False),
        patch=14,
        markers=Markers(bos=True),
        context=4096,
        filter="bicubic",
        mean=CLIP_MEAN,
        std=CLIP_STD,
        width=1024,
        weights="openai/clip-vit-large-patch14-336",
        feature_layer=-2,
        tokenizer="llava-hf/llava-1.5-7b-hf",
    )
    model_types = ("llava",)
    processor_class = "LlavaProcessor"
    image_processor = "LlavaImageProcessor"
    tokenizer_class = FROM_FILE
    hands_options_to_vision = True

    def claims(self, checkpoint: Checkpoint) -> bool:
        return super().claims(checkpoint) and checkpoint.vision.get("model_type") != "pixtral"

    def read(self, checkpoint: Checkpoint) -> Config:
        kind, processor = processor_type(checkpoint), checkpoint.processor
        if kind not in _IMAGE_PROCESSORS:
            raise UsageError(f"LLaVA with a {kind} is not supported")
        geometry = {"width": 336, "height": 336} | fixed_size_of(checkpoint.images, checkpoint.vision)
        sides = (geometry["width"], geometry["height"])
        patch = processor.get("patch_size") or checkpoint.vision.get("patch_size", 14)
        extra = class_tokens(checkpoint)
        squares = kind == "LlavaImageProcessor" and bool(checkpoint.images.get("do_pad"))
        if extra or squares or dividing_patch(patch, *sides) != patch:
            tokens = (sides[0] // patch) * (sides[1] // patch) + extra
            geometry |= {"rule": "one-view", "tokens": tokens, "squares": squares}
        markers = {"image": checkpoint.token("image_token", "<image>")}
        return {"patch": dividing_patch(patch, *sides), "geometry": geometry, "markers": markers}


def class_tokens(checkpoint: Checkpoint) -> int:
    """Return how many tokens a picture has besides its patches': the encoder's own, less the one that is dropped."""
    processor = checkpoint.processor
    if "vision_feature_select_strategy" not in processor:
        return 0
    dropped = processor["vision_feature_select_strategy"] == "default"
    return int(processor.get("num_additional_image_tokens", 0) - dropped)
