"""Tokenises users' text so that nothing in it can become a control token."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from tokenizers import Tokenizer

from patchweave.errors import SampleError
from patchweave.plan.overflow import TextPiece
from patchweave.samples import Part, Text
from patchweave.sequence.vocabulary import Vocabulary, is_ordinary

Offsets = list[tuple[int, int]]


class Speaker(IntEnum):
    """Stored for each position."""

    none = 0
    system = 1
    developer = 1
    user = 2
    assistant = 3
    tool = 4


@dataclass(slots=True)
class Tokenised:
    """All of a sample's text, and the order of its text pieces and its items, which are given by number."""

    order: list[TextPiece | int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    is_text: bytearray = field(default_factory=bytearray)
    loss: bytearray = field(default_factory=bytearray)
    speakers: bytearray = field(default_factory=bytearray)
    item_speakers: list[int] = field(default_factory=list)
    note: str = ""


class TextEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokenizer: Any = Tokenizer.from_str(vocabulary.tokenizer_json)
        self.tokenizer.encode_special_tokens = True
        added = self.tokenizer.get_added_tokens_decoder()
        ids = vocabulary.control_ids
        markers = set(ids.values()) - {number for token, number in ids.items() if is_ordinary(token)}
        self.reserved = markers | {number for number, token in added.items() if token.special}
        self._unknown = self.tokenizer.token_to_id(vocabulary.special_tokens.get("unk_token", "<unk>"))

    def encode(self, text: str) -> tuple[list[int], Offsets]:
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        return (ids, offsets) if self.reserved.isdisjoint(ids) else self._spelt_out(text, ids, offsets)

    def ids_of(self, text: str) -> list[int]:
        """As `encode` gives them, a quarter sooner for want of offsets."""
        ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids if self.reserved.isdisjoint(ids) else self.encode(text)[0]

    def _spelt_out(self, text: str, ids: list[int], offsets: Offsets) -> tuple[list[int], Offsets]:
        """Added tokens that are not marked special, and Unigram vocabularies, still match a control token's text."""
        safe_ids: list[int] = []
        safe_offsets: Offsets = []
        for number, (start, stop) in zip(ids, offsets, strict=True):
            pieces = [number]
            if number in self.reserved and self.tokenizer.id_to_token(number) in text[start:stop]:
                encodings = self.tokenizer.encode_batch(list(text[start:stop]), add_special_tokens=False)
                pieces = [piece for encoding in encodings for piece in encoding.ids]
                if number in pieces and number != self._unknown:
                    raise SampleError("template", f"this tokenizer cannot write {text[start:stop]!r} as plain text")
            safe_ids += pieces
            safe_offsets += [(start, stop)] * len(pieces)
        return safe_ids, safe_offsets


def tokenise_parts(parts: tuple[Part, ...], encoder: "TextEncoder | None") -> Tokenised:
    """`encoder` may be None where there is no text."""
    text = Tokenised()
    for part in parts:
        if not isinstance(part, Text):
            text.order.append(len(text.item_speakers))
            text.item_speakers.append(Speaker.none)
        elif encoder and (ids := encoder.ids_of(part.text)):
            text.order.append(TextPiece(len(text.ids), len(text.ids) + len(ids)))
            text.ids += ids
    text.is_text = text.loss = bytearray(b"\1" * len(text.ids))
    text.speakers = bytearray(len(text.ids))
    return text
