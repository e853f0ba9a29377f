"""Conversations, in every dialect and container: from a record's messages and media to a sample."""

import itertools

from msgspec.structs import replace

from patchweave.errors import Rejection, SampleError
from patchweave.samples import Media, Sample, Text, Turn, media_of
from patchweave.sources.fields import Fields
from patchweave.sources.formats.columns import listed_media, refuse_unused_media
from patchweave.sources.formats.dialects import as_json, read_messages
from patchweave.sources.formats.placement import TAG, place_media
from patchweave.sources.locate import Locator
from patchweave.sources.values import as_flag, as_list, joined, one_or_many

_NO_LOSS = "no assistant turn, so nothing bears loss"
_WORSE_ANSWERS = ("rejected", "rejectedresponse", "rejectedmessages")


def read_conversation(fields: Fields, locator: Locator) -> list[Sample]:
    if one_or_many(fields.take("audios", "audio"), "audios"):
        raise SampleError("unsupported", "it has audio files, which are not supported")
    problem = _marked_bad(fields, locator)
    messages = read_messages(fields, locator.keep)
    listed = listed_media(fields, locator)
    contents = [joined(pieces) for pieces in place_media(messages, listed, locator)]
    turns = tuple(
        Turn(message.role, len(parts), message.bears_loss, as_json(message.extras) if message.extras else "{}")
        for message, parts in zip(messages, contents, strict=True)
    )
    sample = Sample("", "", tuple(itertools.chain(*contents)), turns, as_json(_tools(fields)))
    texts = [
        (m.role, p.text) for m, parts in zip(messages, contents, strict=True) for p in parts if isinstance(p, Text)
    ]
    if fields.first("objects") and any("<bbox>" in text or "<ref-object>" in text for _, text in texts):
        raise SampleError("unsupported", "<bbox> and <ref-object> are not filled from objects; write them in the text")
    tags = {match[0] for role, text in texts if role != "assistant" for match in TAG.finditer(text)}
    refuse_unused_media(fields, locator, lacks_media=bool(tags) or not media_of(sample))
    answers = [turn.bears_loss for turn in turns if turn.role == "assistant"]
    notes = (
        "" if answers else _NO_LOSS,
        "every answer is exempt from loss" if answers and not any(answers) else "",
        "of a preference pair, only the chosen answer is kept" if fields.first("chosen", *_WORSE_ANSWERS) else "",
        *(f"{tag} is kept as text, since the record lists no {tag[1:-1]} for it" for tag in sorted(tags)),
    )
    return [replace(sample, note="; ".join(filter(None, notes)), problem=problem)]


def with_prompt(sample: Sample, prompt: str) -> Sample:
    """Make a conversation of a caption pair or a bare picture: the user shows it and asks, and the caption answers."""
    media = media_of(sample)
    answer = sample.parts[len(media) :]
    if sample.turns or sample.separator is not None or not media or any(isinstance(part, Media) for part in answer):
        return sample
    texts = TAG.split(prompt)[::2]
    if len(texts) != len(media) + 1:
        texts = [""] * len(media) + [prompt]
    question = joined([texts[0], *itertools.chain(*zip(media, texts[1:], strict=True))])
    turns = (Turn("user", len(question), False), *(Turn("assistant", 1, True) for _ in answer))
    return replace(sample, parts=question + answer, turns=turns, note=sample.note or ("" if answer else _NO_LOSS))


def _marked_bad(fields: Fields, locator: Locator) -> Rejection | None:
    """Read KTO's label. A `label` of 0 may also be a class, which is what it is taken for if the user keeps it."""
    name = fields.first("ktotag", "label")
    value = fields.peek(name)
    is_word = str(value).strip().lower() in ("true", "false")
    if (
        name == "ktotag"
        or is_word
        or (as_flag(value) is False and fields.spelling(name) in fields.unused(locator.keep))
    ):
        flag = as_flag(fields.take(name))
        if flag is None:
            raise SampleError("record", f"{fields.spelling(name)} must be true or false")
        if not flag:
            hint = "" if is_word or name == "ktotag" else "; if it is a class, keep it with --keep"
            return Rejection("preference", f"{fields.spelling(name)} is {value}, which marks its answer as bad{hint}")
    return None


def _tools(fields: Fields) -> list[object] | None:
    if tools := fields.take("tools"):
        return as_list(tools, "tools") or None
    functions = as_list(fields.take("functions") or [], "functions")  # OpenAI's older name
    return [{"type": "function", "function": function} for function in functions] or None
