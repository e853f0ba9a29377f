"""Turns a planned row into ids and masks."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from patchweave.plan.markers import Spelling
from patchweave.plan.overflow import Framing, ItemPiece, Row, TextPiece, ends_chunk, opens_run
from patchweave.plan.profile import Profile, spelling_of
from patchweave.sequence.text import Speaker, Tokenised


class TokenType(IntEnum):
    """Stored for each position."""

    control = 0
    text = 1
    visual = 2


@dataclass(slots=True)
class Assembled:
    input_ids: "array[int]" = field(default_factory=lambda: array("i"))
    token_types: bytearray = field(default_factory=bytearray)
    loss_mask: bytearray = field(default_factory=bytearray)
    roles: bytearray = field(default_factory=bytearray)
    item_spans: list[tuple[int, int]] = field(default_factory=list)  # markers included

    def add(self, ids: Sequence[int], token_type: TokenType, loss: bool, role: int, repeats: int = 1) -> None:
        self.input_ids += array("i", ids) * repeats
        for column, value in ((self.token_types, token_type), (self.loss_mask, loss), (self.roles, role)):
            column += bytes([value]) * (len(ids) * repeats)

    def add_text(self, text: Tokenised, piece: TextPiece, role: int | None = None) -> None:
        span = slice(piece.start, piece.stop)
        self.input_ids += text.ids[span]
        self.token_types += text.is_text[span]
        self.loss_mask += text.loss[span]
        self.roles += text.speakers[span] if role is None else bytes([role]) * (piece.stop - piece.start)


def framing_of(
    profile: Profile, is_conversation: bool, markup_ids: Callable[[str], list[int]] | None = None
) -> Framing:
    """Return what goes around a sample's pieces. Without `markup_ids`, items have the length that their plans say."""
    markers = profile.markers
    ends = (False,) * 3 if is_conversation else (markers.bos, markers.eos, markers.chunk_end is not None)
    if markup_ids is None or profile.layout == "cross" or not markers.has_text:
        return Framing(*ends, markers.around is not None)

    def item_length(item: ItemPiece) -> int:
        own = _own_spelling(profile, item).marker_tokens(lambda piece: len(markup_ids(piece)))
        shared = sum(edge.stop - edge.start for edge in (item.lead, item.trail) if edge)
        return item.plan.sequence_tokens - item.plan.marker_tokens + own + shared + bool(markers.around)

    return Framing(*ends, markers.around is not None, item_length, markup_ids)


def assemble(row: Row, text: Tokenised, framing: Framing, profile: Profile, ids: Mapping[str, int]) -> Assembled:
    sequence = Assembled()
    chunk_end = [ids[profile.markers.chunk_end or ""]] if framing.chunk_ends else []
    around = [ids[profile.markers.around]] if profile.markers.around else []
    if framing.bos:
        sequence.add([ids["bos"]], TokenType.control, False, Speaker.none)
    for previous, piece in zip((None, *row), row, strict=False):
        if ends_chunk(framing, previous, piece):
            sequence.add(chunk_end, TokenType.control, True, Speaker.none)
        if opens_run(framing, previous, piece):
            sequence.add(around, TokenType.control, False, Speaker.none)
        if isinstance(piece, ItemPiece):
            start = len(sequence.input_ids)
            _add_item(sequence, piece, text, framing, profile, ids)
            sequence.add(around, TokenType.control, False, Speaker.none)
            sequence.item_spans.append((start, len(sequence.input_ids)))
        else:
            sequence.add_text(text, piece)
    sequence.add(chunk_end + [ids["eos"]] * framing.eos, TokenType.control, True, Speaker.none)
    return sequence


def _own_spelling(profile: Profile, item: ItemPiece) -> Spelling:
    """Return an item's spelling without the ends that were tokenised with the conversation."""
    body, lead, trail = spelling_of(profile, item.plan)
    return Spelling(body, "" if item.lead else lead, "" if item.trail else trail)


def _add_item(
    sequence: Assembled, item: ItemPiece, text: Tokenised, framing: Framing, profile: Profile, ids: Mapping[str, int]
) -> None:
    role = text.item_speakers[item.number]
    if profile.layout == "cross":
        sequence.add([ids["tag"]], TokenType.control, False, role)
        return
    body, lead, trail = _own_spelling(profile, item)
    for piece in filter(None, (item.lead, lead, *body, trail, item.trail)):
        if isinstance(piece, TextPiece):
            sequence.add_text(text, piece, role)
        elif isinstance(piece, int):
            sequence.add([ids[item.plan.kind]], TokenType.visual, False, role, piece)
        else:
            sequence.add(
                framing.markup_ids(piece) if framing.markup_ids else [ids[piece]], TokenType.control, False, role
            )
