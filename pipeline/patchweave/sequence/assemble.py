"""Turns a planned row into ids and masks. Control tokens go in by id, never through the tokenizer."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from patchweave.plan.overflow import Framing, ItemPiece, Row, ends_chunk, opens_run
from patchweave.plan.profile import ItemPlan, Profile, time_labels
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


def framing_of(profile: Profile, is_conversation: bool) -> Framing:
    markers = profile.markers
    ends = (False,) * 3 if is_conversation else (markers.bos, markers.eos, markers.chunk_end is not None)
    return Framing(*ends, markers.around is not None)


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
            _add_item(sequence, piece.plan, profile, ids, text.item_speakers[piece.number])
            sequence.add(around, TokenType.control, False, Speaker.none)
            sequence.item_spans.append((start, len(sequence.input_ids)))
        else:
            span = slice(piece.start, piece.stop)
            sequence.input_ids.extend(text.ids[span])
            sequence.token_types += text.is_text[span]
            sequence.loss_mask += text.loss[span]
            sequence.roles += text.speakers[span]
    sequence.add(chunk_end + [ids["eos"]] * framing.eos, TokenType.control, True, Speaker.none)
    return sequence


def _add_item(sequence: Assembled, plan: ItemPlan, profile: Profile, ids: Mapping[str, int], role: int) -> None:
    def add_markers(*tokens: str) -> None:
        sequence.add([ids[token] for token in tokens], TokenType.control, False, role)

    markers = profile.markers
    placeholder = (markers.video if plan.kind == "video" else None) or markers.image
    if profile.layout == "cross":
        add_markers("tag")
        return
    runs = 1 if markers.wrap == "item" else plan.steps
    is_timed = markers.wrap == "timed-step" and plan.kind == "video"
    labels = time_labels(plan.frame_seconds, profile.temporal) if is_timed else []
    for run in range(runs):
        add_markers(*(("<", *labels[run], " seconds", ">") if labels else ()), *markers.before)
        sequence.add([ids[placeholder]], TokenType.visual, False, role, plan.visual_tokens // runs)
        add_markers(*markers.after)
