"""Lays a sample out as rows, and applies the policy for one that is past the window or the item limit."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from patchweave.config.settings import MAX_ITEMS, Overflow
from patchweave.plan.profile import ItemPlan, Profile, clip_of

Status = Literal["ok", "over", "fitted", "split", "truncated", "dropped", "rejected"]


@dataclass(frozen=True, slots=True)
class TextPiece:
    """A range of the sample's tokenised text."""

    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class ItemPiece:
    number: int  # among the sample's media parts, from 0
    plan: ItemPlan
    # In a conversation, the ends of the item's spelling as they were tokenised with the text beside them.
    lead: TextPiece | None = None
    trail: TextPiece | None = None


Piece = TextPiece | ItemPiece
Row = tuple[Piece, ...]
Replan = Callable[[int, int | None, int | None], ItemPlan]  # item number, most frames, most tokens a step


@dataclass(frozen=True, slots=True)
class Framing:
    """The control tokens around pieces. A conversation's template brings its own start and ends."""

    bos: bool = False
    eos: bool = False
    chunk_ends: bool = False
    opens_items: bool = False  # a marker before each run of items
    item_length: Callable[[ItemPiece], int] = lambda item: item.plan.sequence_tokens
    markup_ids: Callable[[str], list[int]] | None = None  # tokenises the text among an item's markers

    @property
    def fixed_tokens(self) -> int:
        return self.bos + self.eos + self.chunk_ends


@dataclass(frozen=True, slots=True)
class Outcome:
    status: Status
    reason: str
    rows: tuple[Row, ...]


def items_of(row: Sequence[Piece]) -> list[ItemPiece]:
    return [piece for piece in row if isinstance(piece, ItemPiece)]


def ends_chunk(framing: Framing, previous: Piece | None, piece: Piece) -> bool:
    return framing.chunk_ends and isinstance(previous, TextPiece) and isinstance(piece, ItemPiece)


def opens_run(framing: Framing, previous: Piece | None, piece: Piece) -> bool:
    return framing.opens_items and not isinstance(previous, ItemPiece) and isinstance(piece, ItemPiece)


def row_length(row: Sequence[Piece], framing: Framing) -> int:
    pairs = zip((None, *row), row, strict=False)
    return framing.fixed_tokens + sum(_cost(framing, previous, piece) for previous, piece in pairs)


def apply_policy(policy: Overflow, row: Row, framing: Framing, profile: Profile, replan: Replan) -> Outcome:
    """Return the rows that a sample becomes: itself if it is within the limits, or what the policy makes of it."""
    length, items = row_length(row, framing), len(items_of(row))
    excesses = [f"{length:,} tokens in a window of {profile.context:,}"] if length > profile.context else []
    if items > _item_limit(profile):
        excesses.append(f"{items} items where the limit is {_item_limit(profile)}")
    excess = " and ".join(excesses)
    if not excess:
        return Outcome("ok", "", (row,))
    if policy == "keep" and items <= MAX_ITEMS:
        return Outcome("over", excess, (row,))
    if policy == "keep":
        return Outcome("rejected", f"{items} items, and a sample can hold {MAX_ITEMS}; use --overflow split", ())
    if policy == "drop":
        return Outcome("dropped", excess, ())
    if policy == "fit":
        outcome = _fit(row, framing, profile, replan)
    else:
        outcome = (_split if policy == "split" else _truncate)(row, framing, profile)
    return replace(outcome, reason=f"{excess}; {outcome.reason}")


def _item_limit(profile: Profile) -> int:
    return min(profile.max_items or MAX_ITEMS, MAX_ITEMS)


def _cost(framing: Framing, previous: Piece | None, piece: Piece) -> int:
    if isinstance(piece, TextPiece):
        return piece.stop - piece.start
    return framing.item_length(piece) + ends_chunk(framing, previous, piece) + opens_run(framing, previous, piece)


def _largest(limit: int, fits: Callable[[int], bool]) -> int:
    """Return the largest number up to `limit` that fits, or 0."""
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda number: not fits(number))


def _prefix(row: Row, framing: Framing, room: float, max_items: int) -> Row:
    kept: list[Piece] = []
    for piece in row:
        cost = _cost(framing, kept[-1] if kept else None, piece)
        max_items -= isinstance(piece, ItemPiece)
        if cost > room or max_items < 0:
            if isinstance(piece, TextPiece) and room > 0:
                kept.append(TextPiece(piece.start, piece.start + int(room)))
            break
        kept.append(piece)
        room -= cost
    return tuple(kept)


def _losses(row: Row, kept: Row, framing: Framing) -> str:
    tokens, items = row_length(row, framing) - row_length(kept, framing), len(items_of(row)) - len(items_of(kept))
    return f"cut {tokens:,} tokens and {items} item{'s' * (items != 1)} from the end"


def _truncate(row: Row, framing: Framing, profile: Profile) -> Outcome:
    kept = _prefix(row, framing, profile.context - framing.fixed_tokens, _item_limit(profile))
    if not kept:
        return Outcome("dropped", "nothing fits without cutting inside an item; try --overflow fit or split", ())
    return Outcome("truncated", _losses(row, kept, framing), (kept,))


def _fit(whole: Row, framing: Framing, profile: Profile, replan: Replan) -> Outcome:
    """Take the most frames at the coarsest grid that the model makes itself, then the finest grid for those frames."""
    row = _prefix(whole, framing, math.inf, _item_limit(profile))
    plans = [item.plan for item in items_of(row)]
    cell = profile.patch * profile.merge

    def shrunk(steps: int, max_tokens: int | None) -> Row:
        def again(item: ItemPiece) -> ItemPiece:
            rule = (profile.video_geometry if item.plan.kind == "video" else None) or profile.geometry
            tokens = max_tokens or rule.fewest_native_tokens(cell, min(steps, item.plan.steps))
            return replace(item, plan=replan(item.number, steps * profile.temporal, tokens))

        return tuple(again(piece) if isinstance(piece, ItemPiece) else piece for piece in row)

    def fits(steps: int, max_tokens: int | None) -> bool:
        return row_length(shrunk(steps, max_tokens), framing) <= profile.context

    steps = max(1, _largest(max((plan.steps for plan in plans), default=1), lambda count: fits(count, None)))
    tokens = _largest(max((plan.shape.tokens for plan in plans), default=1), lambda count: fits(steps, count))
    if not tokens:
        return Outcome("dropped", "it does not fit even with the fewest frames and patches; try --overflow split", ())
    fitted = shrunk(steps, tokens)
    changes = [_losses(whole, row, framing)] if row != whole else []
    after = [item.plan for item in items_of(fitted)]
    if after != plans:
        frames, visual = ([sum(getattr(p, name) for p in group) for group in (plans, after)] for name in _FITTED)
        changes.append(f"kept {frames[1]:,} of {frames[0]:,} frames and {visual[1]:,} of {visual[0]:,} visual tokens")
    return Outcome("fitted" if row == whole else "truncated", "; ".join(changes), (fitted,))


_FITTED = ("frames", "visual_tokens")


def _split(row: Row, framing: Framing, profile: Profile) -> Outcome:
    capacity = profile.context - framing.fixed_tokens
    rows: list[list[Piece]] = [[]]
    room, items = capacity, 0

    def start_row() -> None:
        nonlocal room, items
        if rows[-1]:
            rows.append([])
        room, items = capacity, 0

    def cost(piece: Piece) -> int:
        return _cost(framing, rows[-1][-1] if rows[-1] else None, piece)

    def add(piece: Piece) -> None:
        nonlocal room, items
        room, items = room - cost(piece), items + isinstance(piece, ItemPiece)
        rows[-1].append(piece)

    impossible = Outcome("dropped", "one picture alone is larger than the window; try --overflow fit", ())
    if capacity <= 0:
        return impossible
    for piece, following in zip(row, (*row[1:], None), strict=True):
        if isinstance(piece, TextPiece):
            start = piece.start
            while start < piece.stop:
                if not room:
                    start_row()
                stop = min(piece.stop, start + room)
                add(TextPiece(start, stop))
                start = stop
            continue
        # Text goes with the picture before it, so both move to a new row if they fit there together.
        text = following.stop - following.start if isinstance(following, TextPiece) else 0
        text *= piece.plan.sequence_tokens + text <= capacity
        if items == _item_limit(profile) or (cost(piece) + text > room and piece.plan.sequence_tokens <= capacity):
            start_row()
        first = 0
        while first < piece.plan.steps:

            def clip(steps: int, piece: ItemPiece = piece, first: int = first) -> ItemPiece:
                lead, trail = None if first else piece.lead, piece.trail if first + steps == piece.plan.steps else None
                return ItemPiece(piece.number, clip_of(profile, piece.plan, first, first + steps), lead, trail)

            left = piece.plan.steps - first
            whole = first == 0 and cost(piece) <= room
            steps = left if whole else _largest(min(left, room), lambda count: cost(clip(count)) <= room)
            if steps:
                add(piece if whole else clip(steps))
            elif not rows[-1]:
                return impossible
            first += steps
            if first < piece.plan.steps:
                start_row()
    return Outcome("split", f"split into {len(rows)} samples", tuple(map(tuple, rows)))
