"""Conversations: LLaVA, ShareGPT and LLaMA-Factory with placeholders; OpenAI and transformers with typed parts."""

import json
import re
from collections.abc import Callable
from typing import Any, cast

from patchweave.errors import SampleError
from patchweave.samples import Kind, Media, Part, Role, Sample, Turn
from patchweave.sources.fields import Fields, add_text, as_list, as_text, lowered, one_or_many
from patchweave.sources.locate import Locator, inline_blob

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
}
_PLACEHOLDER = re.compile(r"<(image|video)>")
_EXTRAS = ("name", "tool_calls", "tool_call_id", "reasoning_content")

Slot = str | Media | tuple[Kind]  # text, an item, or the place of the next listed item


def read_conversation(fields: Fields, locator: Locator) -> list[Sample]:
    if fields.get("audios") or fields.get("audio"):
        raise SampleError("unsupported", "it has audio files, which are not supported")
    listed: dict[Kind, list[Any]] = {
        "image": one_or_many(fields.get("images") or fields.get("image")),
        "video": one_or_many(fields.get("videos") or fields.get("video")),
    }
    messages = [lowered(message, "each turn") for message in _messages(fields)]
    contents = [message.get("content") if message.get("value") is None else message["value"] for message in messages]
    for number, (message, content) in enumerate(zip(messages, contents, strict=True), 1):
        if content is None and not message.get("tool_calls"):
            raise SampleError("record", f"turn {number} has no content or value; it has {list(message)!r:.100}")
    # Where items are typed parts, or a chat format names no media at all, `<image>` is something that a person typed.
    typed = any(isinstance(content, list) for content in contents)
    placeholders = not typed and (any(listed.values()) or any("from" in message for message in messages))
    slots = [_slots(content, placeholders, locator) for content in contents]
    take = _supply(listed, [slot[0] for turn in slots for slot in turn if isinstance(slot, tuple)], locator)

    parts: list[Part] = []
    turns = []
    for message, turn_slots in zip(messages, slots, strict=True):
        own: list[Part] = []
        for slot in turn_slots:
            if isinstance(slot, str):
                add_text(own, slot)
            else:
                own.append(take(slot[0]) if isinstance(slot, tuple) else slot)
        role = _role(message)
        extra = _as_json({name: message[name] for name in _EXTRAS if message.get(name)})
        turns.append(Turn(role, len(own), role == "assistant" and message.get("weight") != 0, extra))
        parts += own
    note = "" if any(turn.bears_loss for turn in turns) else "no assistant turn, so nothing bears loss"
    tools = _as_json(as_list(fields["tools"], "tools") if fields.get("tools") else None)
    return [Sample("", "", tuple(parts), tuple(turns), tools, note=note)]


def _messages(fields: Fields) -> list[Any]:
    name = next((name for name in ("conversations", "messages", "conversation") if fields.get(name) is not None), None)
    if name:
        messages = as_list(fields[name], name)
    elif "instruction" in fields:
        prompt = "\n".join(as_text(fields[key], key) for key in ("instruction", "input") if fields.get(key))
        pairs = [*as_list(fields.get("history") or [], "history"), [prompt, fields.get("output")]]
        if any(len(as_list(pair, "each entry of history")) != 2 for pair in pairs):
            raise SampleError("record", "each entry of history must be a prompt and an answer")
        messages = [{"from": who, "value": text} for pair in pairs for who, text in zip(("human", "gpt"), pair)]  # noqa: B905
    else:
        raise SampleError("record", f"there is no conversations or messages field among {list(fields)!r:.200}")
    if fields.get("system") and messages and _role(lowered(messages[0], "each turn")) != "system":
        return [{"role": "system", "content": fields["system"]}, *messages]
    return messages


def _role(message: Fields) -> Role:
    name = str(message.get("from") or message.get("role"))
    if name.strip().lower() not in _ROLES:
        raise SampleError("record", f"unknown role {name!r:.40}; known roles are {', '.join(_ROLES)}")
    return _ROLES[name.strip().lower()]


def _slots(content: Any, placeholders: bool, locator: Locator) -> list[Slot]:
    if isinstance(content, list):
        return [_typed_slot(entry, locator) for entry in content]
    text = "" if content is None else as_text(content, "a turn's content")
    pieces = _PLACEHOLDER.split(text) if placeholders else [text]
    return [(cast(Kind, piece),) if index % 2 else piece for index, piece in enumerate(pieces)]


def _typed_slot(entry: Any, locator: Locator) -> Slot:
    if isinstance(entry, str):
        return entry
    part = lowered(entry, "each part of a turn")
    # By type, never by which keys are present: after Parquet every part has them all.
    named = str(part.get("type")).removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if named == "text":
        return as_text(part.get("text"), "a text part")
    if named not in ("image", "video"):
        raise SampleError(
            "record", f"a part of type {part.get('type')!r:.40} is not supported; only text, image and video are"
        )
    kind = cast(Kind, named)
    value = next((part[key] for key in (kind, f"{kind}_url", "url", "path") if part.get(key)), None)
    if isinstance(value, dict) and value.get("url"):
        value = value["url"]
    if value is None and (value := part.get("base64")) and isinstance(value, str):
        value = inline_blob(value)
    span = {"start": part.get("video_start", part.get("start")), "end": part.get("video_end", part.get("end"))}
    return locator.media(kind, value, span) if value else (kind,)


def _supply(listed: dict[Kind, list[Any]], wanted: list[Kind], locator: Locator) -> Callable[[Kind], Media]:
    # LLaVA-Video writes <image> for its videos too.
    as_videos = not listed["image"] and bool(listed["video"])
    for kind, values in listed.items():
        count = (len(wanted) if kind == "video" else 0) if as_videos else wanted.count(kind)
        if count != len(values):
            raise SampleError(
                "record", f"{count} {kind} placeholder(s) in the text, but {len(values)} {kind}(s) listed"
            )
    remaining = {kind: iter(values) for kind, values in listed.items()}

    def take(kind: Kind) -> Media:
        kind = "video" if as_videos else kind
        return locator.media(kind, next(remaining[kind]))

    return take


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
