"""Gives a conversation to a chat template in the form that the template takes."""

import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

from patchweave.errors import SampleError
from patchweave.plan.markers import Markers
from patchweave.samples import Kind, Role, Sample, Text
from patchweave.sequence.alignment import Segment, Slot, align
from patchweave.sequence.template import ChatTemplate, Message
from patchweave.sequence.text import TextEncoder

_DIGITS = 7  # of the number in a slot or an item


@dataclass(frozen=True, slots=True)
class Rendering:
    segments: list[Segment]  # with a numbered mark for each item
    slots: list[Slot]


class Renderer:
    """A template, and what trials showed of it.

    A multimodal template gets typed parts, and writes its own placeholder and spacing for an item. Any other gets
    strings with our marks in them.
    """

    def __init__(self, template: ChatTemplate, markers: Markers, encoder: TextEncoder) -> None:
        self.template, self._encoder = template, encoder
        self.item_mark = re.compile(rf"{encoder.nonce}4(\d{{{_DIGITS}}})")
        self._slot_mark = re.compile(rf"{encoder.nonce}5(\d{{{_DIGITS}}})")
        self._placeholders: dict[Kind, str] = {}
        for kind in get_args(Kind):
            shown = template.attempt(("user", [{"type": kind}, _text_part("a")]))
            if found := [text for text in (markers.in_template(kind), f"<{kind}>") if text in shown]:
                self._placeholders[kind] = found[0]
        self.is_multimodal = "image" in self._placeholders
        # Even a multimodal template may take only a string for some roles.
        self._string_roles = {role for role in get_args(Role) if self._shows(role, typed=False)}
        typed = {role for role in get_args(Role) if self._shows(role, typed=True)}
        self._typed_roles = typed if self.is_multimodal else typed - self._string_roles

    def render(self, sample: Sample, generation_prompt: bool) -> Rendering:
        tools = self._encoder.escaped(json.loads(sample.tools_json))
        messages, typed_items = self._messages(sample)
        whole = self.template.render(messages, tools, generation_prompt)

        def aligned(marks_empty_answers: bool) -> Rendering:
            outline, slots = self._outline(messages, marks_empty_answers)
            texts = self._slot_mark.split(self.template.render(outline, tools, generation_prompt))
            return Rendering(self._marked(align(whole, texts, slots, self._encoder.control), typed_items), slots)

        try:
            return aligned(marks_empty_answers=True)
        except SampleError:  # a template may skip an empty turn
            return aligned(marks_empty_answers=False)

    def _shows(self, role: str, typed: bool) -> bool:
        """Tell whether a role's text comes out as text when it is given as a typed part, or as a string."""
        text = f"{self._encoder.nonce}6"
        own = (role, [_text_part(text)] if typed else text)
        trials: list[list[tuple[str, Any]]] = []
        for other in ([_text_part("a")], "a"):
            user, assistant = ("user", other), ("assistant", "a")
            around = {"user": [own], "assistant": [user, own], "tool": [user, assistant, own]}
            trials += [around.get(role, [own, user]), [user, ("assistant", other), own]]
        shown = (self.template.attempt(*turns) for turns in trials)
        return any(text in output and not re.search(rf"""text['"]: ['"]{text}""", output) for output in shown)

    def _messages(self, sample: Sample) -> tuple[list[Message], dict[str, list[int]]]:
        """Return the messages, and the numbers of the items that each placeholder is to stand for."""
        parts, numbers = iter(sample.parts), itertools.count()
        typed_items: dict[str, list[int]] = {text: [] for text in self._placeholders.values()}
        messages = []
        for turn in sample.turns:
            takes_items = self.is_multimodal and turn.role in self._typed_roles
            content: Any = []
            for part in itertools.islice(parts, turn.num_parts):
                if isinstance(part, Text):
                    content.append(_text_part(self._encoder.escaped(part.text)))
                elif takes_items:
                    kind = part.kind if part.kind in self._placeholders else "image"
                    typed_items[self._placeholders[kind]].append(next(numbers))
                    content.append({"type": kind})
                else:
                    content.append(_text_part(self._mark(4, next(numbers))))
            if not takes_items or not content:
                joined = "".join(part["text"] for part in content)
                # Templates ask `if message.content` before a tool call, so an empty turn is a string where it can be.
                content = [_text_part(joined)] if turn.role in self._typed_roles - self._string_roles else joined
            messages.append(
                self._encoder.escaped(json.loads(turn.extra_json)) | {"role": turn.role, "content": content}
            )
        return messages, typed_items

    def _outline(self, messages: list[Message], marks_empty_answers: bool) -> tuple[list[Message], list[Slot]]:
        """Put a slot in place of each text. An answer's reasoning and tool calls fall into its slots too."""
        outline: list[Message] = []
        slots: list[Slot] = []
        for turn, message in enumerate(messages):
            role, content = message["role"], message["content"]
            parts = [_text_part(content)] if isinstance(content, str) else list(content)
            names = _call_names(message) if role == "assistant" else ()
            places = [place for place, part in enumerate(parts) if part.get("text", "").strip()]
            if role == "assistant" and not places and "text" in parts[-1] and (names or marks_empty_answers):
                places = [len(parts) - 1]
            for place in places:
                slots.append(Slot(turn, role, parts[place]["text"], names if place == places[-1] else ()))
                parts[place] = _text_part(self._mark(5, len(slots) - 1))
            kept = {"role": role} if role == "assistant" else message
            outline.append(kept | {"content": parts[0]["text"] if isinstance(content, str) else parts})
        return outline, slots

    def _marked(self, segments: list[Segment], typed_items: dict[str, list[int]]) -> list[Segment]:
        """Replace the template's placeholders with our marks, by kind, since it may put pictures before videos."""
        waiting = {text: iter(numbers) for text, numbers in typed_items.items() if numbers}
        if not waiting:
            return segments
        placeholder = re.compile("|".join(map(re.escape, waiting)))

        def mark(match: re.Match[str]) -> str:
            if (number := next(waiting[match[0]], None)) is None:
                raise SampleError("template", f"the chat template writes {match[0]} more often than there are items")
            return self._mark(4, number)

        return [(placeholder.sub(mark, text) if slot is None else text, slot) for text, slot in segments]

    def _mark(self, kind: int, number: int) -> str:
        return f"{self._encoder.nonce}{kind}{number:0{_DIGITS}}"


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _call_names(message: Message) -> tuple[str, ...]:
    calls: Iterable[Any] = message.get("tool_calls") or ()
    functions = (call.get("function") or call if isinstance(call, dict) else {} for call in calls)
    return tuple(str(function.get("name") or "") if isinstance(function, dict) else "" for function in functions)
