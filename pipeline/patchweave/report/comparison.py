"""Runs a sample through patchweave and through the checkpoint's own processor, and says how the two differ."""

import json
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from patchweave.build.planning import prepare
from patchweave.build.sample import CollectedItems, Tools, build_sample
from patchweave.errors import SampleError
from patchweave.loading.items import StoredItem
from patchweave.media.canvas import canvas_for
from patchweave.media.items import Probe, decode
from patchweave.models.families import FAMILIES
from patchweave.plan.facts import VideoFacts
from patchweave.plan.geometry import Placement, View
from patchweave.plan.overflow import items_of
from patchweave.plan.profile import ItemPlan
from patchweave.samples import Sample, Text, Turn, media_of

Verdict = Literal["same", "differs", "skipped"]

_ALLOWED_LEVELS = {"image": 1.0, "video": 2.5}
_MAX_FRAME_BYTES = 2**30
_AROUND = 8  # tokens shown on each side of a difference


class Comparison(Struct, frozen=True):
    id: str
    verdict: Verdict
    detail: str = ""
    tokens: int = 0
    pixel_levels: float | None = None  # the mean distance, in levels of 255


def compare(sample: Sample, tools: Tools, processor: Any) -> Comparison:
    """Compare ids, frames and pixels. The processor is given each picture as a viewer shows it, at its full size."""
    job, items, sample = tools.job, CollectedItems(), _as_conversation(sample)
    family = FAMILIES[job.profile.family or ""]
    built = build_sample(sample, tools, items)
    if not built.parts:
        return Comparison(sample.id, "skipped", f"{built.budget.status}: {built.budget.reason}")
    (columns,), kinds = built.parts.values(), {media.kind for media in media_of(sample)}
    if "video" in kinds and not family.video_processor:
        return Comparison(sample.id, "skipped", "the processor takes no video")
    prepared = prepare(sample, job.profile, job.settings, tools.tokenise, tools.probe, {})
    plans = [item.plan for item in sorted(items_of(prepared.rows[0]), key=lambda item: item.number)]
    planned = list(zip(prepared.probes, plans, strict=True))
    try:
        theirs = _through_processor(sample, planned, tools, processor)
    except SampleError as error:
        return Comparison(sample.id, "skipped", str(error))

    ids, geometry = list(columns["input_ids"]), job.description.settings["size"][0]
    shown = [
        StoredItem(record, payload, tools.store) for record, payload in map(items.__getitem__, columns["item_rows"])
    ]
    ours = family.vision_inputs(shown, job.profile.patching, geometry) if shown else {}
    levels = _levels_apart(ours, theirs, max(job.profile.std), has_both_kinds=len(kinds) > 1)
    problem = _first_difference(ids, theirs["input_ids"][0].tolist(), processor.tokenizer)
    if problem and (tag := tools.tokenise.encoder.control.search(_all_text(sample))):
        return Comparison(
            sample.id, "skipped", f"its text holds {tag[0]}, which only we keep as text", len(ids), levels
        )
    problem = problem or next(filter(None, (_other_frames(*pair, tools, processor) for pair in planned)), "")
    if not problem and levels is not None and levels > max(_ALLOWED_LEVELS[kind] for kind in kinds):
        problem = "the pixels have other shapes" if levels == np.inf else f"the pixels are {levels:.2f} levels apart"
    return Comparison(sample.id, "differs" if problem else "same", problem, len(ids), levels)


def _as_conversation(sample: Sample) -> Sample:
    """Make a caption or a document one turn that shows its items, and one that answers with its text."""
    if sample.turns:
        return sample
    media, text = media_of(sample), " ".join(part.text for part in sample.parts if isinstance(part, Text))
    turns = (Turn("user", len(media) + 1, False), Turn("assistant", 1, True))
    return replace(sample, parts=(*media, Text("Describe."), Text(text or "Done.")), turns=turns, separator=None)


def _all_text(sample: Sample) -> str:
    texts = (part.text for part in sample.parts if isinstance(part, Text))
    return "".join((*texts, *(turn.extra_json for turn in sample.turns), sample.tools_json))


def _through_processor(sample: Sample, planned: list[tuple[Probe, ItemPlan]], tools: Tools, processor: Any) -> Any:
    if sum(plan.frames * plan.width * plan.height * 3 for _, plan in planned) > _MAX_FRAME_BYTES:
        raise SampleError("limit", "its frames are too many to hold in memory at full size; try --max-frames")
    pictures = (_as_shown(probe, plan, tools) for probe, plan in planned)
    parts = [{"type": "text", "text": p.text} if isinstance(p, Text) else next(pictures) for p in sample.parts]
    messages = []
    for turn in sample.turns:
        content, parts = parts[: turn.num_parts] or "", parts[turn.num_parts :]
        messages.append(json.loads(turn.extra_json) | {"role": turn.role, "content": content})
    videos = [_metadata(probe, plan) for probe, plan in planned if plan.kind == "video"]
    arguments = {"input_data_format": "channels_last"} if planned else {}
    arguments |= {"video_metadata": videos, "do_sample_frames": False} if videos else {}  # type: ignore[dict-item]
    try:
        return processor.apply_chat_template(
            messages,
            tools=json.loads(sample.tools_json),
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=arguments,
        )
    except Exception as error:  # the processor and its template can raise anything
        raise SampleError("model", f"the processor cannot take it: {error}") from None


def _as_shown(probe: Probe, plan: ItemPlan, tools: Tools) -> dict[str, Any]:
    whole = View(plan.height, plan.width, Placement(plan.width, plan.height))
    canvas = canvas_for(replace(tools.job.profile.patching, patch=1), whole)
    frames = np.stack([views[0] for views in decode(probe, plan.frame_indices, [canvas], tools.job.settings.sources)])
    return {"type": plan.kind, plan.kind: frames if plan.kind == "video" else frames[0]}


def _metadata(probe: Probe, plan: ItemPlan) -> Any:
    from transformers.video_utils import VideoMetadata

    assert isinstance(probe.facts, VideoFacts)
    total, indices = len(probe.facts.ticks), list(plan.frame_indices)
    return VideoMetadata(total, probe.facts.frame_rate, duration=plan.seconds, frames_indices=indices)


def _other_frames(probe: Probe, plan: ItemPlan, tools: Tools, processor: Any) -> str:
    """Say how the processor's own choice of frames differs, where it makes one and was asked for the same."""
    media, settings = probe.media, tools.job.settings.dataset
    if plan.kind != "video" or media.start or media.end or media.frame_rate or settings.snap:
        return ""
    sampler = processor.video_processor
    knows_cap = not settings.max_frames or "max_frames" in sampler.to_json_string()
    if not (sampler.fps or sampler.num_frames) or not knows_cap or plan.frames == 1:
        return ""
    fps = None if settings.frames else sampler.fps
    theirs = [int(index) for index in sampler.sample_frames(_metadata(probe, plan), fps=fps)]
    ours = list(plan.frame_indices)
    return "" if ours == theirs else f"we take frames {ours} of {media.name}, and the processor takes {theirs}"


def _levels_apart(ours: dict[str, Any], theirs: Any, deviation: float, has_both_kinds: bool) -> float | None:
    distances = []
    for name in ("pixel_values", "pixel_values_videos"):
        if name in ours and ours[name].shape == tuple(theirs[name].shape):
            distances.append(float(np.abs(ours[name] - theirs[name].numpy()).mean()) * 255 * deviation)
        elif name in ours and not has_both_kinds:  # SmolVLM2's processor drops the pictures that come with a video
            distances.append(np.inf)
    return max(distances, default=None)


def _first_difference(ours: Sequence[int], theirs: Sequence[int], tokenizer: Any) -> str:
    if ours == theirs:
        return ""
    pairs = enumerate(zip(ours, theirs, strict=False))
    place = next((place for place, (one, other) in pairs if one != other), min(len(ours), len(theirs)))

    def around(ids: Sequence[int]) -> str:
        text = tokenizer.decode(ids[max(0, place - _AROUND) : place + _AROUND])
        return f"{ids[place] if place < len(ids) else 'nothing'} in {text!r}"

    return f"at position {place} we have {around(ours)}, and the processor has {around(theirs)}"
