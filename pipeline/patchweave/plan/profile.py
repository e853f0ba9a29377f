"""A profile says how one model family sizes, samples, patchifies and counts an item. It plans items too."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from patchweave.config.settings import Layout
from patchweave.errors import SampleError
from patchweave.plan import frames as frame_choice
from patchweave.plan.facts import ImageFacts, VideoFacts, steady_video
from patchweave.plan.frames import Sampling
from patchweave.plan.geometry import GridRule, Rule, Shape, View, Whole, coarsened, shape_of
from patchweave.samples import Kind

Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box"]
PatchOrder = Literal["channels-first", "channels-last"]
Channel = Annotated[float, Meta(gt=0)]


class Markers(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The control tokens of a sequence, by name."""

    bos: bool = False
    eos: bool = True
    chunk_end: str | None = None  # before every item that follows text, and at the end
    around: str | None = None  # on both sides of each item; neighbouring items share one
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    image: str = "<image>"  # one for each visual token
    video: str | None = None
    # `step` wraps every time step of a video, and `timed-step` also says its time.
    wrap: Literal["item", "step", "timed-step"] = "item"


class Patching(Struct, frozen=True):
    """How pixels become patches. Datasets store this, so its fields are part of the format."""

    patch: int
    merge: int
    temporal: int
    order: PatchOrder
    filter: Filter
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @property
    def patch_length(self) -> int:
        return 3 * self.temporal * self.patch**2


@dataclass(frozen=True, slots=True)
class ItemPlan:
    """All that decoders are told, and all that the budget needs."""

    kind: Kind
    width: int
    height: int
    shape: Shape
    frame_indices: tuple[int, ...]
    frame_seconds: tuple[float, ...]
    steps: int  # frames, or pairs of them
    step_seconds: float
    seconds: float
    visual_tokens: int
    audio_tokens: int
    marker_tokens: int
    sequence_tokens: int  # positions taken under the layout

    @property
    def frames(self) -> int:
        return len(self.frame_indices)

    @property
    def views(self) -> tuple[View, ...]:
        return self.shape.views

    @property
    def grid(self) -> tuple[int, int, int]:
        """Time steps, and the rows and columns of patches in the first view."""
        return (self.steps, self.views[0].rows, self.views[0].columns) if self.views else (self.steps, 0, 0)


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    geometry: Rule
    video_geometry: Rule | None = None  # where frames are not sized as images are
    several_geometry: Rule | None = None  # where images are sized otherwise if a sample has several
    patch: Whole = 16
    merge: Whole = 1  # a token is merge x merge patches
    temporal: Annotated[int, Meta(gt=0, le=16)] = 1  # frames in a time step
    latents: Whole | None = None  # a resampler's output for each item
    audio_tokens_per_second: Annotated[float, Meta(ge=0)] = 0
    sampling: Sampling = Sampling()
    markers: Markers = Markers()
    layout: Layout = "inline"
    context: Annotated[int, Meta(gt=0)] = 8192
    max_items: Whole | None = None
    mrope: bool = False  # positions have a time, a row and a column
    mrope_ticks_per_second: float | None = None  # None counts time steps
    estimate: bool = False
    count_only: bool = False
    filter: Filter = "bilinear"
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[Channel, Channel, Channel] = (0.5, 0.5, 0.5)
    patch_order: PatchOrder = "channels-first"
    width: Whole = 768  # of the default weights; `count` estimates disk use with it
    weights: str | None = None
    feature_layer: int | None = None  # of the encoder's hidden states; None is its final output
    tokenizer: str = "openai-community/gpt2"
    checkpoint: str | None = None  # of a whole vision-language model, whose processor this profile follows

    @property
    def counts_with_tokenizer(self) -> bool:
        """Whether the text around an item must be tokenised to be counted, even in a sample without text."""
        return self.checkpoint is not None

    @property
    def builds(self) -> bool:
        rules = (self.geometry, self.video_geometry, self.several_geometry)
        return not self.count_only and all(isinstance(rule, GridRule | None) for rule in rules)

    @property
    def patching(self) -> Patching:
        return Patching(self.patch, self.merge, self.temporal, self.patch_order, self.filter, self.mean, self.std)

    def image(self, *, width: int, height: int) -> ItemPlan:
        """Raises ValueError where the model refuses the size."""
        _require_positive(width=width, height=height)
        return plan_image(self, ImageFacts(width, height))

    def video(self, *, width: int, height: int, frame_count: int, frame_rate: float, audio: bool = False) -> ItemPlan:
        """Raises ValueError where the model refuses the clip."""
        _require_positive(width=width, height=height, frame_count=frame_count, frame_rate=frame_rate)
        return plan_video(self, steady_video(width, height, frame_count, frame_rate, audio))


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise SampleError("model", f"{name} must be positive, not {value}")


@functools.lru_cache(maxsize=4096)
def plan_image(profile: Profile, facts: ImageFacts, several: bool = False, max_tokens: int | None = None) -> ItemPlan:
    rule = (profile.several_geometry if several else None) or profile.geometry
    shape = _shape(profile, rule, facts, 1, max_tokens)
    return _counted(profile, "image", facts, shape, (0,), (0.0,), 0, 0, False)


def plan_video(
    profile: Profile,
    facts: VideoFacts,
    start: float = 0,
    end: float | None = None,
    max_frames: int | None = None,
    max_tokens: int | None = None,
) -> ItemPlan:
    """`max_frames` and `max_tokens` (for each step) are the two ways in which `fit` makes room."""
    sampling = profile.sampling
    span = frame_choice.span_of(facts, start, end)
    chosen = frame_choice.choose_frames(facts, sampling, span)
    if max_frames and len(chosen) > max_frames:
        chosen = frame_choice.choose_frames(facts, replace(sampling, frames=max_frames), span)
    padded = math.ceil(len(chosen) / profile.temporal) * profile.temporal
    shape = _shape(profile, profile.video_geometry or profile.geometry, facts, padded, max_tokens)
    tick = facts.tick_seconds
    times = facts.ticks[chosen].astype(np.float64) * tick.numerator / tick.denominator
    seconds = float(span.end - span.start)
    step_seconds = profile.temporal * seconds / len(chosen)
    indices, frame_seconds = tuple(chosen.tolist()), tuple(times.tolist())
    return _counted(profile, "video", facts, shape, indices, frame_seconds, step_seconds, seconds, facts.has_audio)


def clip_of(profile: Profile, plan: ItemPlan, first_step: int, stop_step: int) -> ItemPlan:
    """Consecutive steps of a planned video, as an item of their own."""
    frames = slice(first_step * profile.temporal, stop_step * profile.temporal)
    seconds = plan.seconds * len(plan.frame_indices[frames]) / plan.frames
    return _counted(
        profile,
        plan.kind,
        plan,
        plan.shape,
        plan.frame_indices[frames],
        plan.frame_seconds[frames],
        plan.step_seconds,
        seconds,
        plan.audio_tokens > 0,
    )


def time_labels(frame_seconds: tuple[float, ...], temporal: int) -> list[str]:
    """Qwen3-VL's time for each step: the mean of its first and last frame's."""
    steps = (frame_seconds[first : first + temporal] for first in range(0, len(frame_seconds), temporal))
    return [f"{(step[0] + step[-1]) / 2:.1f}" for step in steps]


def _shape(profile: Profile, rule: Rule, facts: ImageFacts | VideoFacts, frames: int, max_tokens: int | None) -> Shape:
    sizes = (facts.width, facts.height, profile.patch, profile.merge)
    shape = shape_of(rule, *sizes, frames)
    return shape if max_tokens is None else coarsened(rule, shape, *sizes, max_tokens)


def _counted(
    profile: Profile,
    kind: Kind,
    size: ImageFacts | VideoFacts | ItemPlan,
    shape: Shape,
    frame_indices: tuple[int, ...],
    frame_seconds: tuple[float, ...],
    step_seconds: float,
    seconds: float,
    has_audio: bool,
) -> ItemPlan:
    markers = profile.markers
    steps = math.ceil(len(frame_indices) / profile.temporal)
    visual = profile.latents or steps * shape.tokens
    audio = math.ceil(round(seconds * profile.audio_tokens_per_second, 6)) if has_audio else 0
    if profile.layout == "cross":
        control = positions = 1 + bool(markers.around)
    else:
        wrapped = 1 if markers.wrap == "item" else steps
        control = (
            wrapped * (len(markers.before) + len(markers.after)) + steps * shape.marker_tokens + bool(markers.around)
        )
        if markers.wrap == "timed-step" and kind == "video":
            # One token for each character of the number, and `<`, ` seconds` and `>`.
            control += sum(len(label) + 3 for label in time_labels(frame_seconds, profile.temporal))
        positions = control + visual + audio
    return ItemPlan(
        kind, size.width, size.height, shape, frame_indices, frame_seconds, steps, step_seconds, seconds,
        visual, audio, control, positions,
    )  # fmt: skip
