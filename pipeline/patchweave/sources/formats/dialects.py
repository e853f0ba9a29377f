"""Turns each way of writing a conversation down into one list of messages."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from patchweave.errors import SampleError
from patchweave.samples import Role
from patchweave.sources.fields import Fields, plain
from patchweave.sources.names import quoted
from patchweave.sources.values import as_flag, as_list, as_text, one_or_many, parse_json

# Each in order of preference.
MESSAGES = ("conversations", "messages", "conversation")
PROMPTS = ("instruction", "prompt", "query", "question", "problem", "user", "human", "input")
ANSWERS = ("chosen", "completion", "response", "output", "answer", "answers", "solution", "assistant", "gpt")

_CALL_ROLES = ("tool_call", "function_call")
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function"), "tool"),
}
_WEIGHTS = ("loss", "lossweight", "weight")
_LOSS_FLAGS = (*_WEIGHTS, "lossscale", "lossmask", "train", "traindetail", "training", "trainable", "masked")
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_MESSAGES_AS_TEXT = re.compile(
    r"""(?sx)\s*(?:\[\s*)?\{ (?=.*["'](?:role|from|assistant)["']\s*:)
        \s*["'](?:role|content|from|value|user|assistant)["']
    | \s*\[\s*\{ \s*["']type["']\s*:\s*["'](?:text|image|video)"""
)


@dataclass(slots=True)
class Message:
    role: Role
    content: Any  # text, or typed parts
    fields: Fields  # of the object that holds the content
    name: str  # of the content's field there
    bears_loss: bool = False
    extras: dict[str, Any] = field(default_factory=dict)  # passed on to the chat template


def is_conversation(fields: Fields) -> bool:
    if fields.first(*MESSAGES, "chosen") or _has_pairs_as_texts(fields):
        return True
    if not fields.first(*PROMPTS):
        return False
    lacks_its_answer = fields.declares(*ANSWERS) and not fields.first("caption", "captions")
    return bool(fields.first(*ANSWERS)) or lacks_its_answer or _holds_messages(fields, "prompt")


def read_messages(fields: Fields, kept: Sequence[str]) -> list[Message]:
    """Return a record's messages: its system prompt, history, prompt and answer, in whichever fields it has them."""
    if name := fields.first(*MESSAGES) or ("texts" if _has_pairs_as_texts(fields) else ""):
        messages = _listed(fields, name)
        is_open = bool(messages) and messages[-1].role != "assistant"
        messages = _answered(messages, fields) if is_open or fields.first("chosen") else messages
    elif fields.first(*PROMPTS, "chosen"):
        messages = _pair(fields)
    else:
        raise SampleError("record", f"there is no conversations, messages or prompt field among {fields.names()}")
    messages = _with_system(_history(fields) + messages, fields)
    # Beside the turns these names also hold scores, so only a zero that the user does not keep is a flag.
    for name in _WEIGHTS:
        if as_flag(fields.peek(name)) is False and name not in map(plain, kept):
            fields.take(name)
            messages = [replace(message, bears_loss=False) for message in messages]
    return messages


def _has_pairs_as_texts(fields: Fields) -> bool:
    """Whether `texts` holds objects, as in The Cauldron, and not a document's paragraphs."""
    texts = fields.peek("texts")
    return isinstance(texts[0] if isinstance(texts, list) and texts else texts, dict) or (
        fields.is_csv and bool(texts) and bool(_MESSAGES_AS_TEXT.match(texts))
    )


def _holds_messages(fields: Fields, name: str) -> bool:
    """Whether a prompt or an answer is given as messages, and not as the content of one."""
    value = _content(fields, name, fields.peek(name))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and not {"role", "from"}.isdisjoint(map(str.lower, first))


def _content(fields: Fields, name: str, value: Any) -> Any:
    """Parse a CSV cell that holds messages or typed parts. Any other JSON there is the text itself."""
    holds_objects = fields.is_csv and isinstance(value, str) and _MESSAGES_AS_TEXT.match(value)
    return parse_json(value, fields.spelling(name)) if holds_objects else value


def _listed(fields: Fields, name: str) -> list[Message]:
    """Read a list whose entries are messages, or pairs of a prompt and its answer."""
    value = _content(fields, name, fields.take(name))
    is_single = isinstance(value, dict) and any(isinstance(inner, str) for inner in value.values())
    messages: list[Message] = []
    for number, entry in enumerate([value] if is_single else as_list(value, fields.spelling(name)), 1):
        if isinstance(entry, list) and len(entry) == 2:
            messages += [Message("user", entry[0], fields, name), Message("assistant", entry[1], fields, name, True)]
            continue
        turn = fields.inside(name, entry)
        if turn.first("role", "from") or not turn.first(*PROMPTS):
            _append(
                messages, _message(turn, number), follows_text=str(turn.take("from", "role")).lower() in _CALL_ROLES
            )
        else:
            messages += _with_system(_pair(turn), turn)
            messages[-1].bears_loss &= wants_loss(turn)
    return messages


def _append(messages: list[Message], message: Message, follows_text: bool) -> None:
    """Add a message. A call under a role of its own belongs to the assistant's turn before it, if there is one."""
    last = messages[-1] if messages else None
    if follows_text and last and last.role == "assistant" and last.bears_loss == message.bears_loss:
        last.extras.setdefault("tool_calls", []).extend(message.extras.get("tool_calls", []))
    else:
        messages.append(message)


def _message(turn: Fields, number: int) -> Message:
    given = turn.take("from", "role")
    word = given.strip().lower() if isinstance(given, str) else ""
    if word not in _ROLES:
        raise SampleError("record", f"unknown role {quoted(given)}; known roles are {', '.join(_ROLES)}")
    name = turn.first("value", "content", "text")
    role, content = _ROLES[word], turn.take(name)
    extras = {key: value for key in _PASSED_ON if (value := turn.take(key.replace("_", "")))}
    calls = _objects(turn.take("toolcalls") or None, "tool_calls")
    bare_calls = _objects(turn.take("functioncall") or None, "function_call")
    if word in _CALL_ROLES and not calls:
        content, bare_calls = None, _objects(content, f"the {word} turn")
    calls += [call if "function" in call else {"type": "function", "function": call} for call in bare_calls]
    if calls:
        extras["tool_calls"] = list(map(_with_parsed_arguments, calls))
    elif content is None:
        raise SampleError("record", f"turn {number} has no content or value; it has {turn.names()}")
    if role == "tool" and isinstance(content, dict):
        content = as_json(content)
    return Message(
        role, "" if content is None else content, turn, name, role == "assistant" and wants_loss(turn), extras
    )


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Read one object or a list of them, also from JSON text."""
    objects = one_or_many(parse_json(value, what) if isinstance(value, str) else value, what)
    if not all(isinstance(one, dict) for one in objects):
        raise SampleError("record", f"{what} must hold objects with a name and arguments")
    return objects


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Parse arguments that are JSON text, as OpenAI's are, since a template writes them as JSON itself."""
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_parsed_arguments(call["function"])}
    if isinstance(call.get("arguments"), str):
        return call | {"arguments": parse_json(call["arguments"].strip() or "{}", "a tool call's arguments")}
    return call


def wants_loss(turn: Fields) -> bool:
    """Whether the loss flags of a turn or a part leave it its loss."""
    wanted = True
    for name in filter(turn.first, _LOSS_FLAGS):
        flag = as_flag(turn.take(name))
        if flag is None:
            cause = f"{turn.spelling(name)} is {quoted(turn.peek(name))}"
            raise SampleError("unsupported", f"{cause}, but a turn bears all of its loss or none: give 1 or 0")
        wanted &= flag != (name == "masked")
    return wanted


def _pair(fields: Fields) -> list[Message]:
    name = fields.first(*PROMPTS)
    if not fields.first(*ANSWERS) and (fields.declares(*ANSWERS) or not _holds_messages(fields, name)):
        raise SampleError("record", f"its answer has no value; it has {fields.names()}")
    if _holds_messages(fields, name):
        return _answered(_listed(fields, name), fields)
    prompt = _content(fields, name, fields.take(name))
    if isinstance(prompt, str):
        more = (
            as_text(fields.take(key), fields.spelling(key))
            for key in ("input", "context")
            if fields.first(key) not in ("", name)
        )
        prompt = "\n".join(filter(None, (prompt, *more)))
        _refuse_unshown_choices(fields, prompt)
    messages = _answered([Message("user", prompt, fields, name)] if name else [], fields)
    if len(messages) < 2:
        raise SampleError("record", f"chosen is an answer, but there is no prompt among {fields.names()}")
    return messages


def _refuse_unshown_choices(fields: Fields, prompt: str) -> None:
    name = fields.first("choices", "options")
    if not all(str(choice) in prompt for choice in one_or_many(fields.peek(name), fields.spelling(name))):
        raise SampleError("unsupported", f"{fields.spelling(name)} are not put into the question; write them there")


def _answered(messages: list[Message], fields: Fields) -> list[Message]:
    """End the messages with the record's answer, if it has one."""
    name = fields.first(*ANSWERS)
    if not name:
        return messages
    if _holds_messages(fields, name):
        answer = _listed(fields, name)
    else:
        answer = [Message("assistant", _one_answer(fields, name), fields, name, True)]
    if answer[0].role in ("system", "developer"):  # the answer repeats its prompt
        return answer
    if answer[0].role == "user":
        return [message for message in messages[:1] if message.role in ("system", "developer")] + answer
    is_replaced = name == "chosen" and messages and messages[-1].role == "assistant"
    return (messages[:-1] if is_replaced else messages) + answer


def _one_answer(fields: Fields, name: str) -> Any:
    value = _content(fields, name, fields.take(name))
    value = one_or_many(value, fields.spelling(name)) if name == "answers" else value
    if isinstance(value, list) and value and all(isinstance(one, str) for one in value):
        if len(set(value)) > 1:
            raise SampleError("record", f"{fields.spelling(name)} holds {len(set(value))} different answers; give one")
        return value[0]
    return value


def _history(fields: Fields) -> list[Message]:
    return _listed(fields, "history") if fields.take("history") else []


def _with_system(messages: list[Message], fields: Fields) -> list[Message]:
    """Put the record's system prompt first, unless the messages have one of their own."""
    name = fields.first("system", "systemprompt", "systemmessage")
    if not name or not messages or messages[0].role == "system" or not fields.take(name):
        return messages
    return [Message("system", fields.take(name), fields, name), *messages]


def as_json(value: Any) -> str:
    return _ENCODER.encode(value)
