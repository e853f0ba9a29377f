"""Tokenises a rendered conversation in one piece, and tells for each token whose it is and whether it bears loss."""

import itertools
import re
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from patchweave.errors import SampleError
from patchweave.plan.markers import Spelling
from patchweave.plan.overflow import TextPiece
from patchweave.plan.profile import Profile
from patchweave.samples import Sample, Text, Turn, media_of
from patchweave.sequence.messages import Renderer, Rendering
from patchweave.sequence.template import PLAIN_TEMPLATE, ChatTemplate
from patchweave.sequence.text import Speaker, TextEncoder, Tokenised, Tokens
from patchweave.sequence.vocabulary import Vocabulary

_PLAIN_NOTE = "the tokenizer has no chat template, so turns are written as `User: ...`; --tokenizer chooses another"
_TOOLS_NOTE = "the chat template does not show the list of tools"


class _Stretch(NamedTuple):
    """Some aliased text: a speaker's, the template's own, or an item with the ends of its spelling."""

    text: str
    turn: Turn | None = None
    item: int | None = None
    is_blank_ending: bool = False  # then a token that runs on into the next turn is not the speaker's


class ChatEncoder:
    def __init__(self, vocabulary: Vocabulary, encoder: TextEncoder, profile: Profile) -> None:
        def renderer(source: str) -> Renderer:
            return Renderer(ChatTemplate(source, vocabulary.named_tokens, vocabulary.date), profile.markers, encoder)

        self._encoder, self._bos = encoder, vocabulary.named_tokens.get("bos_token")
        self._note = "" if vocabulary.chat_template else _PLAIN_NOTE
        self._renderer = self._video_renderer = renderer(vocabulary.chat_template or PLAIN_TEMPLATE)
        if profile.markers.video_template and self._renderer.is_multimodal:
            self._video_renderer = renderer(profile.markers.video_template)
        # A processor lets the tokenizer add its BOS, and a lone tokenizer's `apply_chat_template` does not.
        self._adds_ends = bool(profile.checkpoint) or self._renderer.is_multimodal
        item = rf"{encoder.nonce}4\d+?"
        self._turn_end = re.compile(rf"(?:\s|{item})*(?P<control>{encoder.control.pattern})|\s*")

    def tokenise(self, sample: Sample, spellings: Sequence[Spelling], generation_prompt: bool = False) -> Tokenised:
        """`spellings` has one entry for each of the sample's items."""
        has_video = any(media.kind == "video" for media in media_of(sample))
        renderer = self._video_renderer if has_video else self._renderer
        rendering = renderer.render(sample, generation_prompt)
        stretches = list(self._stretches(rendering, renderer, sample.turns, spellings))
        shown = sorted(stretch.item for stretch in stretches if stretch.item is not None)
        if shown != list(range(len(spellings))):
            raise SampleError("template", f"the chat template shows {len(shown)} of its {len(spellings)} media items")
        first = "".join(text for text, _ in rendering.segments[:2])
        text = self._tokenise(stretches, spellings, self._adds_ends and not (self._bos and first.startswith(self._bos)))
        speakers = (Speaker[turn.role] for turn in sample.turns for _ in range(turn.num_parts))
        text.item_speakers = [
            who for who, part in zip(speakers, sample.parts, strict=True) if not isinstance(part, Text)
        ]
        hides_tools = sample.tools_json not in ("null", "[]") and not renderer.template.reads_tools
        text.note = self._note or _TOOLS_NOTE * hides_tools
        return text

    def _stretches(
        self, rendering: Rendering, renderer: Renderer, turns: Sequence[Turn], spellings: Sequence[Spelling]
    ) -> Iterator[_Stretch]:
        def split(text: str, turn: Turn | None, is_blank_ending: bool = False) -> Iterator[_Stretch]:
            for place, piece in enumerate(renderer.item_mark.split(text)):
                if place % 2:
                    spelling = spellings[int(piece)]
                    yield _Stretch(spelling.lead + self._encoder.item + spelling.trail, item=int(piece))
                elif piece:
                    yield _Stretch(self._encoder.aliased(piece), turn, None, is_blank_ending)

        last_slots = {slot.turn: number for number, slot in enumerate(rendering.slots)}
        ending: Turn | None = None
        for text, number in rendering.segments:
            if number is not None:
                slot = rendering.slots[number]
                yield from split(text, turns[slot.turn])
                ending = turns[slot.turn] if last_slots[slot.turn] == number else None
                continue
            # What ends a turn is the speaker's to learn: up to the next control token, or else the white space.
            if ending and (end := self._turn_end.match(text)):
                yield from split(end[0], ending, is_blank_ending=not end["control"])
                text = text[end.end() :]
            yield from split(text, None)

    def _tokenise(self, stretches: list[_Stretch], spellings: Sequence[Spelling], adds_ends: bool) -> Tokenised:
        edges = np.array([0, *itertools.accumulate(len(stretch.text) for stretch in stretches)], np.int32)
        tokens, is_control = self._encoder.encode("".join(stretch.text for stretch in stretches))
        if adds_ends:
            opening, closing = _at(self._encoder.opening, 0), _at(self._encoder.closing, edges[-1])
            tokens = np.concatenate([opening, tokens, closing], axis=1)
            is_control = np.pad(is_control, (opening.shape[1], closing.shape[1]), constant_values=True)
        ids, starts, stops = tokens
        # The tokens that hold any of each stretch, and those that hold nothing else.
        touching = zip(stops.searchsorted(edges[:-1], "right"), starts.searchsorted(edges[1:]), strict=True)
        within = zip(starts.searchsorted(edges[:-1]), stops.searchsorted(edges[1:], "right"), strict=True)
        loss, speakers = np.zeros(len(ids), bool), np.zeros(len(ids), np.uint8)
        text, done = Tokenised(ids=array("i", ids.tobytes())), 0
        for stretch, wide, narrow, edge in zip(stretches, touching, within, edges, strict=False):
            span = slice(*narrow if stretch.is_blank_ending else wide)
            if stretch.turn:
                speakers[span][~loss[span]] = Speaker[stretch.turn.role]
                loss[span] |= stretch.turn.bears_loss
            elif stretch.item is not None:
                first, stop = max(done, int(span.start)), int(span.stop)
                own = int(stops.searchsorted(edge + len(spellings[stretch.item].lead) + len(self._encoder.item)))
                text.order += [TextPiece(done, first)] * (done < first)
                text.order.append(stretch.item)
                text.item_edges[stretch.item] = (TextPiece(first, own), TextPiece(own + 1, stop))
                is_control[first:stop], done = True, stop
        text.order += [TextPiece(done, len(ids))] * (done < len(ids))
        text.is_text, text.loss, text.speakers = (~is_control).tobytes(), loss.tobytes(), speakers.tobytes()
        return text


def _at(ids: list[int], place: int) -> Tokens:
    """Return tokens that stand at a place in the text, and hold none of it."""
    return np.array([ids, [place] * len(ids), [place] * len(ids)], np.int32)
