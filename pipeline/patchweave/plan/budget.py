"""The budget: one row for every input sample, kept or not."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from patchweave.errors import Rejection
from patchweave.plan.overflow import Framing, Outcome, Row, Status, TextPiece, items_of, row_length
from patchweave.plan.profile import Profile

STATUSES: tuple[Status, ...] = ("ok", "over", "fitted", "split", "truncated", "dropped", "rejected")


class BudgetRow(Struct, frozen=True, array_like=True, gc=False):
    """Counts describe what was kept, summed over the parts of a split sample."""

    id: str
    model: str
    status: Status
    reason: str
    images: int = 0
    videos: int = 0
    frames: int = 0  # sampled from videos
    text_tokens: int = 0
    control_tokens: int = 0
    visual_tokens: int = 0
    audio_tokens: int = 0
    sequence_tokens: int = 0
    context: int = 0
    input_tokens: int = 0  # positions before the overflow policy
    longest_tokens: int = 0  # positions of the longest part
    parts: int = 0  # samples in the dataset
    lost_items: int = 0  # images that a web document went without
    patches: int = 0
    image_bytes: int = 0
    video_seconds: float = 0.0
    estimate: bool = False
    reason_kind: str = ""  # a rejection's kind, `overflow` or `note`
    input_frames: int = 0  # sampled from videos before the overflow policy
    input_patches: int = 0  # that the kept frames and pictures had before it


class Totals(Struct, frozen=True):
    statuses: dict[str, int]
    sums: dict[
        str, int
    ]  # of the budget's count columns, some again over fitted inputs, and `past_window` and `noted` inputs
    examples: list[tuple[str, str, str]]  # id, status and reason of the first few that were not kept, or were noted


_SUMMED = ("images", "videos", "frames", "text_tokens", "control_tokens", "visual_tokens", "sequence_tokens", "parts")
_SUMMED_IF_FITTED = ("frames", "input_frames", "patches", "input_patches")
_EXAMPLES = 5


def totals_of(rows: Sequence[BudgetRow]) -> Totals:
    sums = {name: sum(getattr(row, name) for row in rows) for name in _SUMMED}
    sums["past_window"] = sum(row.input_tokens > row.context for row in rows)
    fitted = [row for row in rows if row.status == "fitted"]
    sums |= {f"fitted_{name}": sum(getattr(row, name) for row in fitted) for name in _SUMMED_IF_FITTED}
    sums["noted"] = sum(row.status == "ok" and bool(row.reason) for row in rows)
    examples = [
        (row.id, row.status, row.reason) for row in rows if row.reason and row.status in ("ok", "dropped", "rejected")
    ]
    return add_totals([Totals(dict(Counter(row.status for row in rows)), sums, list(examples))])


def add_totals(all_totals: Iterable[Totals]) -> Totals:
    statuses: Counter[str] = Counter()
    sums = Counter(dict.fromkeys((*_SUMMED, "past_window", "noted"), 0))
    examples: list[tuple[str, str, str]] = []
    for totals in all_totals:
        statuses.update(totals.statuses)
        sums.update(totals.sums)
        examples = sorted(examples + totals.examples, key=lambda example: example[1] == "ok")[:_EXAMPLES]
    return Totals({status: statuses[status] for status in STATUSES if statuses[status]}, dict(sums), examples)


def rejected_row(sample_id: str, profile: Profile, rejection: Rejection) -> BudgetRow:
    """Return the row of an input that is not kept. A sound record that marks its own answer as bad is `dropped`."""
    status: Status = "dropped" if rejection.kind == "preference" else "rejected"
    more: dict[str, Any] = {"context": profile.context, "estimate": profile.estimate, "reason_kind": rejection.kind}
    return BudgetRow(sample_id, profile.name, status, rejection.message, **more)


def budget_row(
    sample_id: str,
    profile: Profile,
    outcome: Outcome,
    framing: Framing,
    *,
    is_text: Sequence[int],
    whole: Row,
    lost_items: int,
    image_bytes: int,
    notes: Sequence[str],
) -> BudgetRow:
    """Count a planned sample. `whole` is its row before the overflow policy, and `is_text` marks users' tokens."""
    pieces = [piece for row in outcome.rows for piece in row]
    plans = [item.plan for item in items_of(pieces)]
    before = {item.number: item.plan for item in items_of(whole)}
    videos = [plan for plan in plans if plan.kind == "video"]
    lengths = [row_length(row, framing) for row in outcome.rows]
    text = sum(sum(is_text[piece.start : piece.stop]) for piece in pieces if isinstance(piece, TextPiece))
    return BudgetRow(
        id=sample_id,
        model=profile.name,
        status=outcome.status,
        reason="; ".join(filter(None, (outcome.reason, *notes))),
        images=len(plans) - len(videos),
        videos=len(videos),
        frames=sum(plan.frames for plan in videos),
        text_tokens=text,
        control_tokens=sum(lengths) - text - sum(plan.sequence_tokens - plan.marker_tokens for plan in plans),
        visual_tokens=sum(plan.visual_tokens for plan in plans),
        audio_tokens=sum(plan.audio_tokens for plan in plans),
        sequence_tokens=sum(lengths),
        context=profile.context,
        input_tokens=row_length(whole, framing),
        longest_tokens=max(lengths, default=0),
        parts=len(lengths),
        lost_items=lost_items,
        patches=sum(plan.steps * plan.step_patches for plan in plans),
        input_frames=sum(plan.frames for plan in before.values() if plan.kind == "video"),
        input_patches=sum(item.plan.steps * before[item.number].step_patches for item in items_of(pieces)),
        image_bytes=image_bytes,
        video_seconds=float(sum(plan.seconds for plan in videos)),
        estimate=profile.estimate,
        reason_kind="overflow" if outcome.reason else "note" * any(notes),
    )
