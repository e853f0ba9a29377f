"""A profile says how one model family sizes, samples, patchifies and counts an item. It plans items too."""

import functools
import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from patchweave.config.settings import Layout
from patchweave.errors import SampleError
from patchweave.plan import frames as frame_choice
from patchweave.plan.facts import ImageFacts, VideoFacts, steady_video
from patchweave.plan.frames import Sampling
from patchweave.plan.geometry import Rule, Shape, Sizes, View, Whole
from patchweave.plan.markers import Markers, Showing, Spelling
from patchweave.samples import Kind

Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box"]
PatchOrder = Literal["channels-first", "channels-last"]
Channel = Annotated[float, Meta(gt=0)]

DEFAULT_TOKENIZER = "openai-community/gpt2"


class Patching(Struct, frozen=True, omit_defaults=True):
    """How pixels become patches. Datasets store this, so its fields are part of the format."""

    patch: int
    merge: int
    temporal: int
    order: PatchOrder
    filter: Filter
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    video_mean: tuple[float, float, float] | None = None  # where a model's video processor has its own
    video_std: tuple[float, float, float] | None = None

    @property
    def patch_length(self) -> int:
        return 3 * self.temporal * self.patch**2


class ItemPlan(Struct, frozen=True):
    """The frames and views that are taken of an item, and what they cost."""

    kind: Kind
    width: int
    height: int
    shape: Shape
    frame_indices: tuple[int, ...] = (0,)
    frame_seconds: tuple[float, ...] = (0.0,)
    step_seconds: float = 0
    seconds: float = 0
    frame_rate: float | None = None  # of the source, where frames are chosen by number
    steps: int = 1  # frames, or pairs of them
    visual_tokens: int = 0
    audio_tokens: int = 0
    marker_tokens: int = 0  # text among them is counted without a tokenizer here, and with one in the budget
    sequence_tokens: int = 0  # positions taken under the layout

    @property
    def frames(self) -> int:
        return len(self.frame_indices)

    @property
    def views(self) -> tuple[View, ...]:
        return self.shape.views

    @property
    def step_patches(self) -> int:
        return sum(view.rows * view.columns for view in self.views)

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
    video_mean: tuple[float, float, float] | None = None
    video_std: tuple[Channel, Channel, Channel] | None = None
    patch_order: PatchOrder = "channels-first"
    width: Whole = 768  # of the default weights; `count` estimates disk use with it
    weights: str | None = None
    feature_layer: int | None = None  # of the encoder's hidden states; None is its final output
    tokenizer: str = DEFAULT_TOKENIZER
    tokenizer_class: str | None = None  # of transformers, where that replaces tokenizer.json's way of splitting text
    counts_with_tokenizer: bool = False  # whether `count` loads the tokenizer even for items without text
    family: str | None = None  # whose `forward` arguments a batch becomes
    checkpoint: str | None = None  # of a whole vision-language model, whose processor this profile follows
    feature_levels: Whole = 1  # arrays that the connector gives for each token

    @property
    def rules(self) -> list[Rule]:
        return [rule for rule in (self.geometry, self.video_geometry, self.several_geometry) if rule]

    @property
    def builds(self) -> bool:
        return not self.count_only and not self.audio_tokens_per_second and all(rule.builds for rule in self.rules)

    @property
    def patching(self) -> Patching:
        look = (self.filter, self.mean, self.std, self.video_mean, self.video_std)
        return Patching(self.patch, self.merge, self.temporal, self.patch_order, *look)

    def image(self, *, width: int, height: int) -> ItemPlan:
        """Plan a picture of this size. Raises ValueError where the model refuses it."""
        _require_positive(width=width, height=height)
        return plan_image(self, ImageFacts(width, height))

    def video(self, *, width: int, height: int, frame_count: int, frame_rate: float, audio: bool = False) -> ItemPlan:
        """Plan a video of this size and length. Raises ValueError where the model refuses it."""
        _require_positive(width=width, height=height, frame_count=frame_count, frame_rate=frame_rate)
        return plan_video(self, steady_video(width, height, frame_count, frame_rate, audio))


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise SampleError("model", f"{name} must be positive, not {value}")


@functools.lru_cache(maxsize=4096)
def plan_image(profile: Profile, facts: ImageFacts, several: bool = False, max_tokens: int | None = None) -> ItemPlan:
    """Plan a picture. `several` says that its sample has more than one."""
    rule = (profile.several_geometry if several else None) or profile.geometry
    shape = _shape(profile, rule, facts, 1, max_tokens)
    return _counted(profile, ItemPlan("image", facts.width, facts.height, shape), has_audio=False)


def plan_video(
    profile: Profile,
    facts: VideoFacts,
    start: float = 0,
    end: float | None = None,
    max_frames: int | None = None,
    max_tokens: int | None = None,
    is_frame_list: bool = False,
) -> ItemPlan:
    """Plan a video. `max_frames` and `max_tokens` (for each step) are the two ways in which `fit` makes room."""
    sampling = profile.sampling
    span = frame_choice.span_of(facts, start, end)
    chosen = frame_choice.choose_frames(facts, sampling, span, is_frame_list)
    if max_frames and len(chosen) > max_frames:
        chosen = frame_choice.choose_frames(facts, replace(sampling, frames=max_frames), span)
    tick, seconds = facts.tick_seconds, float(span.end - span.start)
    plan = ItemPlan(
        "video",
        facts.width,
        facts.height,
        _shape(profile, profile.video_geometry or profile.geometry, facts, len(chosen), max_tokens),
        frame_indices=tuple(chosen.tolist()),
        frame_seconds=tuple((facts.ticks[chosen].astype(np.float64) * tick.numerator / tick.denominator).tolist()),
        step_seconds=profile.temporal * seconds / len(chosen),
        seconds=seconds,
        frame_rate=None if sampling.pick == "time" else facts.frame_rate,
    )
    return _counted(profile, plan, facts.has_audio)


def clip_of(profile: Profile, plan: ItemPlan, first_step: int, stop_step: int) -> ItemPlan:
    """Return consecutive steps of a planned video as an item of their own."""
    frames = slice(first_step * profile.temporal, stop_step * profile.temporal)
    indices = plan.frame_indices[frames]
    seconds = plan.seconds * len(indices) / plan.frames
    clip = replace(plan, frame_indices=indices, frame_seconds=plan.frame_seconds[frames], seconds=seconds)
    return _counted(profile, clip, plan.audio_tokens > 0)


def spelling_of(profile: Profile, plan: ItemPlan) -> Spelling:
    """Return an item's markers and placeholders under the inline layout."""
    # Processors that choose frames by number also tell their times from their numbers.
    times = [index / plan.frame_rate for index in plan.frame_indices] if plan.frame_rate else plan.frame_seconds
    steps = (times[first : first + profile.temporal] for first in range(0, len(times), profile.temporal))
    step_times = tuple((step[0] + step[-1]) / 2 for step in steps)
    return profile.markers.spell(Showing(plan.kind, plan.shape, plan.visual_tokens, step_times, plan.seconds))


def _shape(profile: Profile, rule: Rule, facts: ImageFacts | VideoFacts, frames: int, max_tokens: int | None) -> Shape:
    sizes = Sizes(facts.width, facts.height, profile.patch, profile.merge, frames, profile.temporal)
    shape = rule.shape(sizes)
    return shape if max_tokens is None or shape.tokens <= max_tokens else rule.coarsened(sizes, max_tokens)


def _counted(profile: Profile, plan: ItemPlan, has_audio: bool) -> ItemPlan:
    """Fill in the steps and token counts of a plan that has its frames and its shape."""
    markers = profile.markers
    steps = math.ceil(plan.frames / profile.temporal)
    visual = profile.latents or steps * plan.shape.tokens + plan.shape.closing_tokens
    audio = math.ceil(round(plan.seconds * profile.audio_tokens_per_second, 6)) if has_audio else 0
    plan = replace(plan, steps=steps, visual_tokens=visual, audio_tokens=audio)
    if profile.layout == "cross":
        control = positions = 1 + bool(markers.around)
    else:
        control = spelling_of(profile, plan).marker_tokens(markers.likely_tokens) + bool(markers.around)
        positions = control + visual + audio
    return replace(plan, marker_tokens=control, sequence_tokens=positions)
