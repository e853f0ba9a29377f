"""One sample's cost under one profile, in more detail than a budget row."""

from collections.abc import Sequence

from msgspec import Struct

from patchweave.plan.budget import BudgetRow
from patchweave.plan.capacity import highest_rate, longest_seconds
from patchweave.plan.facts import ImageFacts, VideoFacts
from patchweave.plan.profile import Profile, plan_video
from patchweave.report.words import counted, in_time


class Breakdown(Struct, frozen=True):
    row: BudgetRow
    media: str = ""
    steps: str = ""
    step_tokens: int = 0
    most_frames: int = 0
    highest_fps: float | None = None
    longest_seconds: float | None = None


def break_down(row: BudgetRow, profile: Profile, items: Sequence[ImageFacts | VideoFacts]) -> Breakdown:
    if len(items) != 1 or row.status == "rejected":
        return Breakdown(row)
    (facts,) = items
    size = f"{facts.width}x{facts.height}"
    if isinstance(facts, ImageFacts):
        return Breakdown(row, f"{size} image")
    seconds = float(facts.duration)
    rate = len(facts.ticks) / seconds
    media = f"{size} video, {in_time(seconds)}, {counted(len(facts.ticks), 'frame')} at {rate:.4g} fps"
    steps = -(-row.frames // profile.temporal)
    described = counted(row.frames, "frame") + (f" in {counted(steps, 'step')}" if profile.temporal > 1 else "")
    room = row.context - (row.input_tokens - plan_video(profile, facts).sequence_tokens)
    step_tokens = 0 if profile.latents or not steps else row.visual_tokens // steps
    return Breakdown(
        row, media, described, step_tokens, *highest_rate(profile, facts, room), longest_seconds(profile, facts, room)
    )
