"""Tokenises text so that nothing that a user wrote can become a token that gives structure.

The tokenizer is told to skip those tokens, and is given a random alias for each. Markup that we trust is rewritten with
the aliases, so it can be tokenised in one piece with users' text, and the ids equal transformers'.
"""

import functools
import re
import secrets
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from patchweave.errors import SampleError
from patchweave.plan.overflow import TextPiece
from patchweave.samples import Part, Text
from patchweave.sequence.vocabulary import Vocabulary

ITEM_ID = -1  # what `encode` gives for `TextEncoder.item`

# The tokenizer needs over a hundred bytes a character, so a long text is given to it in overlapping windows.
_WINDOW, _OVERLAP = 2**17, 2**10

Tokens = NDArray[np.int32]  # (3, tokens): the id, and where the token starts and stops in the text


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
    ids: "array[int]" = field(default_factory=lambda: array("i"))
    is_text: bytes = b""
    loss: bytes = b""
    speakers: bytes = b""
    item_speakers: list[int] = field(default_factory=list)
    item_edges: dict[int, tuple[TextPiece, TextPiece]] = field(default_factory=dict)  # as `ItemPiece` has them
    note: str = ""


class TextEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer = _skipping_structure(vocabulary)
        self.opening, self.closing = _added_around(tokenizer)
        tokenizer.post_processor = None  # it would trim the offsets
        self._unknown = tokenizer.token_to_id(vocabulary.named_tokens.get("unk_token", "<unk>"))
        known = {
            token: number for token in vocabulary.structural if (number := tokenizer.token_to_id(token)) is not None
        }
        self._reserved = set(known.values())
        self.control = re.compile("|".join(map(re.escape, sorted(known, key=len, reverse=True))) or "(?!)")

        # Digits pass through every filter of a template unchanged. No result depends on which they are.
        self.nonce = str(10**30 + secrets.randbelow(10**30))
        self.item, self._break = f"{self.nonce}1", f"{self.nonce}2"
        self._aliases = {token: f"{self.nonce}3{number:09}" for token, number in known.items()}
        added = tokenizer.get_added_tokens_decoder()
        like = {alias: added.get(known[token], AddedToken(special=True)) for token, alias in self._aliases.items()}
        renamed = [AddedToken(a, lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized) for a, t in like.items()]
        tokenizer.add_tokens([*renamed, AddedToken(self.item, normalized=False)])
        self._real_ids = {tokenizer.token_to_id(self._aliases[token]): number for token, number in known.items()}
        self._real_ids[tokenizer.token_to_id(self.item)] = ITEM_ID
        self._first_alias = min(self._real_ids)
        self.markup_ids: Callable[[str], list[int]] = functools.lru_cache(4096)(self._markup_ids)

    def escaped(self, value: Any) -> Any:
        """Break up the structural tokens in what a user wrote, so that `aliased` leaves them as text."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.escaped, value))
        if not isinstance(value, str) or not self.control.search(value):
            return value
        return re.sub(f"(?=(?:{self.control.pattern})).", rf"\g<0>{self._break}", value, flags=re.DOTALL)

    def aliased(self, text: str) -> str:
        """Make the structural tokens of some markup count as tokens, and mend those that `escaped` broke up."""
        return self.control.sub(lambda match: self._aliases[match[0]], text).replace(self._break, "")

    def encode(self, text: str) -> tuple[Tokens, NDArray[np.bool_]]:
        """Tokenise aliased text. Also return which tokens are structural."""
        tokens = np.concatenate(list(self._windows(text)), axis=1)
        is_alias = tokens[0] >= self._first_alias
        tokens[0, is_alias] = [self._real_ids.get(number, number) for number in tokens[0, is_alias].tolist()]
        return tokens, is_alias

    def ids_of(self, text: str) -> "array[int]":
        """Tokenise a user's text. Without offsets this is a quarter faster."""
        if len(text) <= _WINDOW:
            ids = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
            if self._reserved.isdisjoint(ids):
                return array("i", ids)
        return array("i", b"".join(tokens[0].tobytes() for tokens in self._windows(text)))

    def _markup_ids(self, markup: str) -> list[int]:
        # After an item, as it will stand, since some tokenizers put a space before the start of a text.
        return list(self.encode(self.item + self.aliased(markup))[0][0, 1:].tolist())

    def _windows(self, text: str) -> Iterator[Tokens]:
        """Tokenise a stretch at a time, each with enough of its neighbours to give the ids of the whole."""
        start = context = 0
        while True:
            end = start + _WINDOW + _OVERLAP
            tokens = self._tokens(text, context, end)
            first = int(np.searchsorted(tokens[1], start))
            if context < start and (first == tokens.shape[1] or tokens[1, first] != start):
                tokens, first = self._tokens(text, start, end), 0  # the same cut was not found again
            if end >= len(text):
                yield tokens[:, first:]
                return
            # A cut must not fall inside a character that takes several tokens.
            cuts = first + 1 + np.flatnonzero(tokens[1, first + 1 :] >= tokens[2, first:-1])
            cuts = cuts[(tokens[1, cuts] > start) & (tokens[1, cuts] <= start + _WINDOW)]
            yield tokens[:, first : cuts[-1] if len(cuts) else None]
            context, start = tokens[1, [cuts[-64:][0], cuts[-1]]].tolist() if len(cuts) else (end, end)

    def _tokens(self, text: str, start: int, stop: int) -> Tokens:
        text = text[start:stop]
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        if not self._reserved.isdisjoint(ids):
            spelt = [self._spelt_out(number, text[slice(*span)]) for number, span in zip(ids, offsets, strict=True)]
            offsets = [span for pieces, span in zip(spelt, offsets, strict=True) for _ in pieces]
            ids = [number for pieces in spelt for number in pieces]
        return np.vstack([np.array(ids, np.int32), np.array(offsets, np.int32).reshape(-1, 2).T + np.int32(start)])

    def _spelt_out(self, number: int, text: str) -> list[int]:
        """Spell a structural token letter by letter, where a Unigram vocabulary still matched its text."""
        if number not in self._reserved or self._tokenizer.id_to_token(number) not in text:
            return [number]
        encodings = self._tokenizer.encode_batch(list(text), add_special_tokens=False)
        pieces = [piece for encoding in encodings for piece in encoding.ids]
        if number in pieces and number != self._unknown:
            raise SampleError("template", f"this tokenizer cannot write {text!r} as plain text")
        return pieces


def _skipping_structure(vocabulary: Vocabulary) -> Any:
    """Load the tokenizer so that it matches every added token but the structural ones."""
    parts: dict[str, Any] = msgspec.json.decode(vocabulary.tokenizer_json, type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(parts["added_tokens"])
    parts["added_tokens"] = [token | {"special": token["content"] in vocabulary.structural} for token in added]
    tokenizer = Tokenizer.from_buffer(msgspec.json.encode(parts | vocabulary.splitting))
    tokenizer.encode_special_tokens = True
    return tokenizer


def _added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer itself puts before and after a text, such as BOS."""
    encoding = tokenizer.encode("a")
    own = [place for place, is_added in enumerate(encoding.special_tokens_mask) if not is_added] or [0, -1]
    return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]


def tokenise_parts(parts: tuple[Part, ...], ids_of: Callable[[str], "array[int]"]) -> Tokenised:
    """Tokenise a caption or a document, all of whose text bears loss."""
    text = Tokenised()
    for part in parts:
        if not isinstance(part, Text):
            text.order.append(len(text.item_speakers))
            text.item_speakers.append(Speaker.none)
        elif ids := ids_of(part.text):
            text.order.append(TextPiece(len(text.ids), len(text.ids) + len(ids)))
            text.ids += ids
    text.is_text = text.loss = b"\1" * len(text.ids)
    text.speakers = bytes(len(text.ids))
    return text
