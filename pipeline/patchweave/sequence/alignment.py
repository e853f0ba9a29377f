"""Finds each turn's text in what a chat template rendered.

The conversation is rendered a second time as an outline, with a numbered slot in place of each text. What lies between
the slots is the template's own, and whatever stands in their place in the real rendering is the speaker's.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from patchweave.errors import SampleError

_LOOK_BACK = 64


class Slot(NamedTuple):
    turn: int  # from 0
    role: str
    text: str
    call_names: tuple[str, ...] = ()  # of the tool calls that must be shown with it


Segment = tuple[str, int | None]  # a stretch of the rendering, and its slot's number unless it is the template's own


def align(whole: str, outline: Sequence[str], slots: Sequence[Slot], control: re.Pattern[str]) -> list[Segment]:
    """Cut `whole` into segments. `outline` has the template's own texts, with a slot's number between each two."""
    numbers = list(map(int, outline[1::2]))
    for number in sorted(set(range(len(slots))) - set(numbers)):
        if slots[number].text or slots[number].call_names:
            raise _left_out(slots[number], "")
    segments: list[Segment] = []
    position = 0
    for place, (before, number, after) in enumerate(zip(outline[::2], numbers, outline[2::2], strict=False), 1):
        slot = slots[number]
        start = _start_of(slot, whole, position, before)
        stop = _stop_of(slot, whole, start, after, control, is_last=place == len(numbers))
        _require_shown(slot, whole[start:stop])
        segments += [(whole[position:start], None), (whole[start:stop], number)]
        position = stop
    return [*segments, (whole[position:], None)]


def _start_of(slot: Slot, whole: str, position: int, before: str) -> int:
    if whole.startswith(before, position):
        return position + len(before)
    if slot.role != "assistant":
        raise _not_found(slot)
    # An answer can change what comes just before it, as one with reasoning fills the template's empty block for it.
    shared = os.path.commonprefix([whole[position : position + len(before)], before])  # noqa: RUF071
    opening, visible = slot.text.lstrip()[:_LOOK_BACK], shared.rstrip()
    own = next((count for count in range(len(opening), 0, -1) if visible.endswith(opening[:count].rstrip())), 0)
    return position + (len(visible) - len(opening[:own].rstrip()) if own else len(shared))


def _stop_of(slot: Slot, whole: str, start: int, after: str, control: re.Pattern[str], is_last: bool) -> int:
    text = slot.text
    forms = [form for form in (text, text.lstrip(), text.rstrip(), text.strip()) if whole.startswith(form, start)]
    earliest = start + min(map(len, forms), default=0)
    if is_last and whole.endswith(after, earliest):
        return len(whole) - len(after)
    closer = after[: match.end()] if (match := control.search(after)) else after
    stop = next((start + len(form) for form in forms if whole.startswith(closer, start + len(form))), None)
    if (stop := whole.find(closer, earliest) if stop is None else stop) < 0:
        raise _not_found(slot)
    return stop


def _require_shown(slot: Slot, shown: str) -> None:
    """Require the end of the text and each call. A template may trim or quote a text, and drop its reasoning."""
    ending = re.findall(r"\w+", slot.text[-_LOOK_BACK:])
    if slot.text.strip() not in shown and not (ending and ending[-1].casefold() in shown.casefold()):
        raise _left_out(slot, "")
    calls = shown.replace(slot.text.strip(), "", 1) if slot.call_names else ""
    if any(calls.count(name) < slot.call_names.count(name) or not calls.strip() for name in slot.call_names):
        raise _left_out(slot, "a tool call of ")


def _left_out(slot: Slot, what: str) -> SampleError:
    return SampleError("template", f"the chat template leaves out {what}turn {slot.turn + 1} ({slot.role})")


def _not_found(slot: Slot) -> SampleError:
    return SampleError("template", f"cannot find turn {slot.turn + 1} ({slot.role}) in what the chat template wrote")
