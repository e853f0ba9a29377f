"""Finds the places of a conversation's items: typed parts, `<img>` tags, placeholders, or else the first question."""

import re
from typing import Any, NamedTuple, cast

from patchweave.errors import SampleError
from patchweave.samples import Kind, Media
from patchweave.sources.fields import Fields
from patchweave.sources.formats.dialects import Message, wants_loss
from patchweave.sources.formats.spans import timed
from patchweave.sources.locate import Locator, inline_blob, kind_named_by
from patchweave.sources.names import quoted
from patchweave.sources.values import as_text, is_absent, one_or_many

TAG = re.compile(r"<(image|video)>")
_NAMED_IMAGE = re.compile(r"<img>([^<>\n]+)</img>")
_KINDS: tuple[Kind, ...] = ("image", "video")


class _Place(NamedTuple):
    """Where the next listed item of a kind may go."""

    kind: Kind
    part: Fields | None = None  # the typed part that asks for it. Without one it is a tag, which may be only text.


_Piece = str | Media | _Place


def place_media(messages: list[Message], listed: list[Media], locator: Locator) -> list[list[str | Media]]:
    """Return each message's texts and items in order, with every listed item in its place."""
    turns = [_pieces(message, locator) for message in messages]
    if any(isinstance(piece, _Place) and piece.part for turn in turns for piece in turn):
        turns = [[_as_text(piece) for piece in turn] for turn in turns]
    by_kind = {kind: [item for item in listed if item.kind == kind] for kind in _KINDS}
    places = [piece.kind for turn in turns for piece in turn if isinstance(piece, _Place)]
    if by_kind["video"] and not by_kind["image"] and places.count("video") < len(by_kind["video"]):
        # LLaVA-Video writes <image> for its videos too.
        turns = [[_as_video(piece, message) for piece in turn] for turn, message in zip(turns, messages, strict=True)]
    unplaced = {item.kind for kind in _KINDS for item in _fill(turns, messages, kind, by_kind[kind])}
    if unplaced:
        first = next((turn for turn, message in zip(turns, messages, strict=True) if message.role == "user"), None)
        if first is None:
            raise SampleError("record", "it lists media, but has neither a placeholder nor a user turn for it")
        first[:0] = [item for item in listed if item.kind in unplaced]
    return cast(list[list[str | Media]], [[_as_text(piece) for piece in turn] for turn in turns])


def _as_text(piece: _Piece) -> _Piece:
    return f"<{piece.kind}>" if isinstance(piece, _Place) and not piece.part else piece


def _as_video(piece: _Piece, message: Message) -> _Piece:
    return piece._replace(kind="video") if isinstance(piece, _Place) and message.role != "assistant" else piece


def _fill(turns: list[list[_Piece]], messages: list[Message], kind: Kind, items: list[Media]) -> list[Media]:
    """Put the listed items of one kind in their places, and return those that have none."""
    spots = [
        (t, i) for t, turn in enumerate(turns) for i, p in enumerate(turn) if isinstance(p, _Place) and p.kind == kind
    ]
    places = {(t, i): cast(_Place, turns[t][i]) for t, i in spots}
    if not items and not any(place.part for place in places.values()):
        return []
    # A tag in an answer is text, unless the answer is nothing else, there is no question, or the count needs it.
    has_question = any(message.role == "user" for message in messages)
    is_prose = [
        m.role == "assistant" and has_question and _has_words(turn) for m, turn in zip(messages, turns, strict=True)
    ]
    asked = [spot for spot in spots if places[spot].part or not is_prose[spot[0]]]
    spots = spots if asked and len(spots) == len(items) else asked
    if not spots:
        return _match_named(turns, kind, items)
    if len(spots) != len(items):
        raise SampleError(
            "record", f"{len(spots)} {kind} placeholder(s) in the text, but {len(items)} {kind}(s) listed"
        )
    parts = [places[spot].part for spot in spots]
    indices = [part.peek("index") if part else None for part in parts]
    if all(type(index) is int for index in indices) and set(indices) == set(range(len(items))):
        items = [items[part.take("index")] for part in parts if part]
    for (t, i), part, item in zip(spots, parts, items, strict=True):
        turns[t][i] = timed(item, part, "fps") if part and kind == "video" else item
    return []


def _has_words(turn: list[_Piece]) -> bool:
    return any(isinstance(piece, str) and piece.strip() for piece in turn)


def _match_named(turns: list[list[_Piece]], kind: Kind, items: list[Media]) -> list[Media]:
    """Return the listed items, unless the turns name their own. Then the list must be those same files again."""
    spots = [
        (t, i, p) for t, turn in enumerate(turns) for i, p in enumerate(turn) if isinstance(p, Media) and p.kind == kind
    ]
    if not spots:
        return items
    own, listed = [named.blobs[0] for _, _, named in spots], [item.blobs[0] for item in items]
    is_unknown = any(blob.problem for blob in own + listed)
    if len(own) != len(listed) or not (is_unknown or sorted(b.size for b in own) == sorted(b.size for b in listed)):
        raise SampleError(
            "record", f"the turns name {len(spots)} {kind}(s), and {len(items)} other {kind}(s) are listed"
        )
    for (t, i, named), item in zip(spots, items, strict=True):
        if named.blobs[0].problem:
            turns[t][i] = Media(kind, item.name, item.blobs, item.frame_rate, named.start, named.end)
    return []


def _pieces(message: Message, locator: Locator) -> list[_Piece]:
    content = message.content
    pieces: list[_Piece] = []
    for piece in one_or_many(content, message.name) if isinstance(content, list | dict) else [content]:
        if isinstance(piece, dict):
            part = message.fields.inside(message.name, piece)
            if message.bears_loss and not wants_loss(part):
                raise SampleError("unsupported", f"a loss flag in {part.names()} exempts only a part of a turn")
            piece = _typed(part, locator)
        if isinstance(piece, Media | _Place):
            pieces.append(piece)
        else:
            text = str(piece) if type(piece) in (int, float) else as_text(piece, message.fields.spelling(message.name))
            pieces += _split(text, locator if message.role != "assistant" else None) if "<" in text else [text]
    lists_media = message.fields.first("images", "image", "videos", "video") and message.fields.first("role", "from")
    return _with_own_media(pieces, message.fields, locator) if lists_media else pieces


def _with_own_media(pieces: list[_Piece], turn: Fields, locator: Locator) -> list[_Piece]:
    """Place the media that a turn lists itself, as Ollama's do: at its placeholders, or else first."""
    for kind in reversed(_KINDS):
        if items := [locator.media(kind, value) for value in one_or_many(turn.take(f"{kind}s", kind), kind)]:
            pieces[:0] = _fill([pieces], [Message("user", "", turn, "")], kind, items)
    return pieces


def _split(text: str, locator: Locator | None) -> list[_Piece]:
    """Split text at its tags. With a locator, `<img>path</img>` is that picture."""
    pieces: list[_Piece] = []
    for index, run in enumerate(_NAMED_IMAGE.split(text) if locator else [text]):
        if index % 2 == 0:
            pieces += [_Place(cast(Kind, word)) if n % 2 else word for n, word in enumerate(TAG.split(run))]
        elif locator and run.strip() and (kind_named_by(run) or "://" in run or not locator.blob(run).problem):
            pieces.append(locator.media("image", run.strip()))
        else:
            pieces.append(f"<img>{run}</img>")
    return pieces


def _typed(part: Fields, locator: Locator) -> _Piece:
    """Read a typed part. One without a type has that of the field which holds its value."""
    given = part.take("type") or next((n for n in ("image", "imageurl", "video", "videourl") if part.peek(n)), None)
    given = given or part.first("text") or None
    named = re.sub(r"^(?:input|output)_|_?url$", "", given.lower()) if isinstance(given, str) else None
    if named == "text":
        return as_text(part.take("text", "value", "content"), "a text part")
    if named not in _KINDS:
        what = f"of type {quoted(given)}" if given else f"with {part.names()}"
        raise SampleError("unsupported", f"a part {what} is not supported; only text, image and video are")
    kind = named
    value = _media_value(part, kind)
    if value is None:
        return _Place(kind, part)
    item = locator.media(kind, value)
    return timed(item, part, "fps") if kind == "video" else item


def _media_value(part: Fields, kind: Kind) -> Any:
    for name in (kind, f"{kind}url", f"{kind}path", "url", "path", "value", "content", "bytes", "base64"):
        if not is_absent(value := part.take(name)):
            if isinstance(value, dict) and value.get("url"):
                return part.inside(name, value).take("url")
            return inline_blob(value) if name == "base64" and isinstance(value, str) else value
    return None
