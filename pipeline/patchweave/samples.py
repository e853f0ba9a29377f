"""The one sample model that every reader yields."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from patchweave.errors import Rejection

Kind = Literal["image", "video"]
ContainerKind = Literal["folder", "table", "tar", "stream"]
Role = Literal["system", "developer", "user", "assistant", "tool"]


class Blob(Struct, frozen=True, array_like=True, gc=False):
    """Where the bytes of one media file are, so that only the worker that decodes them has to read them."""

    name: str  # as the user knows it
    location: str = ""  # absolute path or object's address, in the file system's own bytes if they are not UTF-8
    size: int = 0
    modified_ns: int = 0
    offset: int | None = None  # set for a member of a tar
    inner: tuple[str | int, ...] = ()  # the way to a value inside a table or a JSON member
    data: bytes | None = None
    url: str = ""  # what to look for in the user's download
    problem: Rejection | None = None
    content_hash: int = 0  # what `sources.blobs.content_hash` gives, if listing had the bytes in hand
    page: int | None = None  # of a TIFF that holds several pictures, from 0
    etag: str | None = None  # the version of an object that was listed


class Text(Struct, frozen=True, array_like=True, tag="text", gc=False):
    text: str


class Media(Struct, frozen=True, array_like=True, tag="media", gc=False):
    """An item: one picture or video, and the span of it that is meant, in seconds."""

    kind: Kind
    name: str
    blobs: tuple[Blob, ...]
    frame_rate: float | None = None  # set when each blob is one frame of a video
    start: float = 0
    end: float | None = None


Part = Text | Media


class Turn(Struct, frozen=True, array_like=True, gc=False):
    role: Role
    num_parts: int
    bears_loss: bool
    extra_json: str = "{}"  # tool calls and names, passed on to the chat template


class Sample(Struct, frozen=True, array_like=True, gc=False):
    """One input as a reader found it: its parts and where it came from, or the problem that rejects it."""

    id: str
    origin: str  # file and line, for messages
    parts: tuple[Part, ...] = ()
    turns: tuple[Turn, ...] = ()  # a conversation's division of `parts`
    tools_json: str = "null"
    separator: str | None = None  # set for a web document, which may lose an image: joins the texts around it
    id_is_given: bool = False  # a repeat of a given id is a fault; a derived id just gets a number
    url: str = ""
    note: str = ""
    problem: Rejection | None = None
    source: str = ""  # the expanded source that reached it
    container: str = ""  # the real location of its table or tar, or of the folder that its file is directly in
    container_kind: ContainerKind = "stream"
    key: str = ""  # its file name, tar key or given id, and never a position
    meta: dict[str, Any] = {}  # the fields of `--keep`, under the names that the user typed
    unused_fields: tuple[str, ...] = ()  # listed on the first sample of a record


def rejected(sample_id: str, origin: str, problem: Rejection) -> Sample:
    """Return the sample that stands for an input which cannot be kept."""
    return Sample(sample_id, origin, problem=Rejection(problem.kind, printable(f"{origin}: {problem.message}")))


def media_of(sample: Sample) -> list[Media]:
    return [part for part in sample.parts if isinstance(part, Media)]


def blobs_of(sample: Sample) -> Iterator[Blob]:
    return (blob for part in sample.parts if isinstance(part, Media) for blob in part.blobs)


def map_blobs(sample: Sample, change: Callable[[Blob], Blob]) -> Sample:
    parts = (replace(p, blobs=tuple(map(change, p.blobs))) if isinstance(p, Media) else p for p in sample.parts)
    return replace(sample, parts=tuple(parts))


def part_id(sample_id: str, number: int) -> str:
    """Return the id of one part of a split sample, counted from 1."""
    return f"{sample_id}@{number}"


def printable(name: str) -> str:
    """Escape what is not UTF-8 in a file name, since ids and reasons must be."""
    return name if name.isascii() else name.encode("utf-8", "backslashreplace").decode()
