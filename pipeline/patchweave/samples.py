"""The one sample model that every reader yields."""

from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from patchweave.errors import Rejection

Kind = Literal["image", "video"]
Role = Literal["system", "developer", "user", "assistant", "tool"]


class Blob(Struct, frozen=True, array_like=True, gc=False):
    """Where the bytes of one media file are, so that only the worker that decodes them has to read them."""

    name: str  # as the user knows it
    location: str = ""  # absolute path or s3:// address, in the file system's own bytes if they are not UTF-8
    size: int = 0
    modified_ns: int = 0
    offset: int | None = None  # set for a member of a tar
    inner: tuple[str | int, ...] = ()  # the way to a value inside a Parquet file or a JSON member
    data: bytes | None = None
    url: str = ""  # what to look for in the user's download
    problem: Rejection | None = None


class Text(Struct, frozen=True, array_like=True, tag="text", gc=False):
    text: str


class Media(Struct, frozen=True, array_like=True, tag="media", gc=False):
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


def media_of(sample: Sample) -> list[Media]:
    return [part for part in sample.parts if isinstance(part, Media)]


def blobs_of(sample: Sample) -> Iterator[Blob]:
    return (blob for part in sample.parts if isinstance(part, Media) for blob in part.blobs)


def map_blobs(sample: Sample, change: Callable[[Blob], Blob]) -> Sample:
    parts = (replace(p, blobs=tuple(map(change, p.blobs))) if isinstance(p, Media) else p for p in sample.parts)
    return replace(sample, parts=tuple(parts))


def part_id(sample_id: str, number: int) -> str:
    """Of a split sample's parts, counted from 1."""
    return f"{sample_id}@{number}"


def printable(name: str) -> str:
    """File names need not be UTF-8, but ids and reasons must be."""
    return name if name.isascii() else name.encode("utf-8", "backslashreplace").decode()
