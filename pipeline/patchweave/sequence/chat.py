"""Renders a conversation with the tokenizer's chat template, and finds the turns in the result.

Control tokens that the template wrote are renamed to random aliases before tokenising, and only those become control
ids. The whole text is still tokenised in one piece, so the ids equal those of transformers' `apply_chat_template`.
"""

import bisect
import itertools
import json
import re
import secrets
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken

from patchweave.errors import SampleError, UsageError
from patchweave.plan.overflow import TextPiece
from patchweave.samples import Sample, Text, Turn
from patchweave.sequence.text import Speaker, TextEncoder, Tokenised
from patchweave.sequence.vocabulary import PLAIN_TEMPLATE, Vocabulary

_PLAIN_NOTE = "the tokenizer has no chat template, so turns are written as `User: ...`; --tokenizer chooses another"

Segment = tuple[str, Turn | None]  # a turn's content, or the template's own text


class ChatEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._encoder = TextEncoder(vocabulary)
        tokenizer = self._encoder.tokenizer
        self._variables = {
            "eos_token": tokenizer.id_to_token(vocabulary.control_ids["eos"])
        } | vocabulary.special_tokens
        self._note = _PLAIN_NOTE if vocabulary.chat_template == PLAIN_TEMPLATE else ""
        assert vocabulary.chat_template
        self._template = _compile(vocabulary.chat_template)

        # Digits pass through every filter unchanged. No result depends on which they are.
        nonce = str(10**30 + secrets.randbelow(10**30))
        self._item, self._break, self._content = (f"{nonce}{kind}" for kind in (1, 2, 3))
        added = tokenizer.get_added_tokens_decoder()
        controls = {number: added[number] for number in sorted(self._encoder.reserved) if number in added}
        self._aliases = {token.content: f"{nonce}4{number:09}" for number, token in controls.items()}
        self._control = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)")
        renamed = [
            AddedToken(
                self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for token in controls.values()
        ]
        tokenizer.add_tokens([*renamed, AddedToken(self._item, normalized=False)])
        self._real_ids = {tokenizer.token_to_id(self._aliases[t.content]): number for number, t in controls.items()}
        self._item_id = tokenizer.token_to_id(self._item)
        self._typed_content = False
        self._typed_content = not self._keeps_plain_content()

    def tokenise(self, sample: Sample) -> Tokenised:
        parts = iter(sample.parts)
        contents = [
            "".join(p.text if isinstance(p, Text) else self._item for p in itertools.islice(parts, turn.num_parts))
            for turn in sample.turns
        ]
        segments = [
            (self._aliased(text), turn) for text, turn in self._segments(sample, list(map(self._escaped, contents)))
        ]
        text = self._tokenise(segments)
        expected = sum(not isinstance(part, Text) for part in sample.parts)
        if len(text.item_speakers) != expected:
            raise SampleError(
                "template", f"the chat template shows {len(text.item_speakers)} of its {expected} media items"
            )
        return text

    def _escaped(self, value: Any) -> Any:
        """Breaks up control tokens in what users wrote, until the template's own have been renamed."""
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        if not isinstance(value, str):
            return value
        return re.sub(f"(?=(?:{self._control.pattern})).", rf"\g<0>{self._break}", value, flags=re.DOTALL)

    def _aliased(self, text: str) -> str:
        return self._control.sub(lambda match: self._aliases[match[0]], text).replace(self._break, "")

    def _render(self, turns: list[dict[str, Any]], tools: Any = None) -> str:
        if self._typed_content:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        try:
            return str(self._template.render(self._variables, messages=turns, tools=tools, add_generation_prompt=False))
        except Exception as error:  # a template is a program, and can raise anything
            raise SampleError("template", f"the chat template refused it: {error}") from None

    def _keeps_plain_content(self) -> bool:
        """Multimodal templates loop over a list of typed parts, and would drop a string."""
        try:
            return self._content in self._render([{"role": "user", "content": self._content}])
        except SampleError:
            return False

    def _segments(self, sample: Sample, contents: list[str]) -> list[Segment]:
        """A second rendering, with a token for each content, shows the template's own text between the turns."""
        tools = self._escaped(json.loads(sample.tools_json))
        extras = [self._escaped(json.loads(turn.extra_json)) for turn in sample.turns]
        turns = list(zip(sample.turns, contents, extras, strict=True))
        whole = self._render([{"role": turn.role, "content": content} | extra for turn, content, extra in turns], tools)
        outline = [
            {"role": turn.role, "content": self._content} | (extra if turn.role != "assistant" else {})
            for turn, _, extra in turns
        ]
        before, *betweens = self._render(outline, tools).split(self._content)
        if len(betweens) != len(turns) or not whole.startswith(before):
            raise SampleError("template", f"the chat template shows {len(betweens)} of its {len(turns)} turns")
        segments: list[Segment] = [(before, None)]
        start = len(before)
        for (turn, content, _), between in zip(turns, betweens, strict=True):
            shown = next((form for form in (content, content.strip()) if whole.startswith(form, start)), "")
            is_last = len(segments) == 2 * len(turns) - 1
            stop = len(whole) - len(between) if is_last else whole.find(between, start + len(shown))
            if stop < start or not whole.startswith(between, stop):
                raise SampleError("template", "the chat template's turns cannot be told apart")
            segments += [(whole[start:stop], turn), (between, None)]
            start = stop + len(between)
        return segments

    def _tokenise(self, segments: list[Segment]) -> Tokenised:
        whole = "".join(text for text, _ in segments)
        stops = list(itertools.accumulate(len(text) for text, _ in segments))
        text = Tokenised(note=self._note)
        piece_start = 0

        def close_piece() -> None:
            nonlocal piece_start
            if piece_start < len(text.ids):
                text.order.append(TextPiece(piece_start, len(text.ids)))
            piece_start = len(text.ids)

        for number, (start, stop) in zip(*self._encoder.encode(whole), strict=True):
            # By its last visible character: a word often takes the template's space along, and the other way round.
            last = start + max(1, len(whole[start:stop].rstrip())) - 1
            index = min(bisect.bisect_right(stops, last), len(segments) - 1)
            turn = segments[index][1]
            is_control = number in self._real_ids
            if turn is None and is_control and index and not whole[stops[index - 1] : start].strip():
                turn = segments[index - 1][1]  # the token that ends a turn is the speaker's to learn
            speaker = Speaker[turn.role] if turn else Speaker.none
            if number == self._item_id:
                close_piece()
                text.order.append(len(text.item_speakers))
                text.item_speakers.append(speaker)
                continue
            text.ids.append(self._real_ids.get(number, number))
            text.is_text.append(not is_control)
            text.loss.append(bool(turn and turn.bears_loss))
            text.speakers.append(speaker)
        close_piece()
        return text


def _compile(source: str) -> Any:
    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **more: json.dumps(
        value, ensure_ascii=ensure_ascii, **more
    )
    sandbox.globals["raise_exception"] = refuse
    # transformers' {% generation %} only marks assistant text, which we find ourselves.
    source = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), source)
    try:
        return sandbox.from_string(source)
    except TemplateError as error:
        raise UsageError(f"the tokenizer's chat template is not valid: {error}") from None
