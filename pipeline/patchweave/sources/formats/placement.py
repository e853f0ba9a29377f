"""Finds the places of a conversation's items: typed parts, `<img>` tags, placeholders, or else the first question."""

import posixpath
import re
from typing import Any, NamedTuple, TypeVar, cast

from patchweave.errors import SampleError
from patchweave.samples import Blob, Kind, Media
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
_Kinded = TypeVar("_Kinded", Media, _Place)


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
    places = _of_kind(turns, _Place, kind)
    if not items and not any(place.part for place in places.values()):
        return []
    # A tag in an answer is text, unless the answer is nothing else, there is no question, or the count needs it.
    has_question = any(message.role == "user" for message in messages)
    prose = {t for t, message in enumerate(messages) if message.role == "assistant" and _has_words(turns[t])}
    asked = {spot: place for spot, place in places.items() if place.part or not (has_question and spot[0] in prose)}
    places = places if asked and len(places) == len(items) else asked
    if not places:
        return _match_named(turns, kind, items)
    if len(places) != len(items):
        cause = f"{len(places)} {kind} placeholder(s) in the text, but {len(items)} {kind}(s) listed"
        raise SampleError("record", cause)
    parts = [place.part for place in places.values()]
    indices = [part.peek("index") if part else None for part in parts]
    if all(type(index) is int for index in indices) and set(indices) == set(range(len(items))):
        items = [items[part.take("index")] for part in parts if part]
    for (t, i), part, item in zip(places, parts, items, strict=True):
        turns[t][i] = timed(item, part, "fps") if part and kind == "video" else item
    return []


def _of_kind(turns: list[list[_Piece]], form: type[_Kinded], kind: Kind) -> dict[tuple[int, int], _Kinded]:
    """Return the places or the items of one kind, by their turn and their position in it."""
    pieces = (((t, i), piece) for t, turn in enumerate(turns) for i, piece in enumerate(turn))
    return {spot: piece for spot, piece in pieces if isinstance(piece, form) and piece.kind == kind}


def _has_words(turn: list[_Piece]) -> bool:
    return any(isinstance(piece, str) and piece.strip() for piece in turn)


def _match_named(turns: list[list[_Piece]], kind: Kind, items: list[Media]) -> list[Media]:
    """Return the listed items, unless the turns name their own. Then the list must be those same files again."""
    named = _of_kind(turns, Media, kind)
    if not named:
        return items
    own, listed = [item.blobs[0] for item in named.values()], [item.blobs[0] for item in items]
    is_unknown = any(blob.problem for blob in own + listed)
    if len(own) != len(listed) or not (is_unknown or sorted(b.size for b in own) == sorted(b.size for b in listed)):
        cause = f"the turns name {len(own)} {kind}(s), and {len(listed)} other {kind}(s) are listed"
        raise SampleError("record", cause)
    for ((t, i), stale), item in zip(named.items(), items, strict=True):
        if stale.blobs[0].problem and _is_packed_or_named_alike(item.blobs[0], stale.name):
            turns[t][i] = Media(kind, item.name, item.blobs, item.frame_rate, stale.start, stale.end)
    return []


def _is_packed_or_named_alike(blob: Blob, name: str) -> bool:
    """Whether a listed file can stand in for a path that is left from before the dataset was packed or moved."""
    is_packed = blob.data is not None or blob.offset is not None or bool(blob.inner)
    return is_packed or posixpath.basename(blob.name) == posixpath.basename(name)


def _pieces(message: Message, locator: Locator) -> list[_Piece]:
    content = message.content
    pieces: list[_Piece] = []
    for entry in one_or_many(content, message.name) if isinstance(content, list | dict) else [content]:
        for piece in _typed(entry, message, locator) if isinstance(entry, dict) else [entry]:
            if isinstance(piece, Media | _Place):
                pieces.append(piece)
                continue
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


def _typed(entry: dict[str, Any], message: Message, locator: Locator) -> list[_Piece]:
    """Read a typed part. One without a type is whatever its fields hold, in their order."""
    part = message.fields.inside(message.name, entry)
    if message.bears_loss and not wants_loss(part):
        raise SampleError("unsupported", f"a loss flag in {part.names()} exempts only a part of a turn")
    held = [name for name in part if name in ("text", "image", "imageurl", "video", "videourl") and part.peek(name)]
    held = list(dict.fromkeys(name.removesuffix("url") for name in held))
    types = [part.take("type")] if part.first("type") else held or [part.first("text")]
    return [_of_type(given, part, locator) for given in types]


def _of_type(given: Any, part: Fields, locator: Locator) -> _Piece:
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
