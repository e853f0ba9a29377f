"""Requests to object stores. Every write is atomic, and every failure is a `StorageError` that shows no secret."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import obstore
from botocore.exceptions import BotoCoreError, ClientError
from obstore.exceptions import AlreadyExistsError, BaseError, GenericError, PreconditionError
from obstore.store import ObjectStore

from patchweave import watchdog
from patchweave.errors import PatchweaveError, StorageError
from patchweave.storage.clients import client
from patchweave.storage.entry import AbsentError, Entry
from patchweave.storage.forks import call_in_fresh_process

P = ParamSpec("P")
T = TypeVar("T")

_PART_BYTES, _MAX_PARTS, _MAX_COPY_BYTES = 2**23, 9_000, 5 * 10**9
_FOLDER = Entry(is_folder=True, size=0, modified_ns=0, is_file=False)
_importing_process = os.getpid()


class Part(NamedTuple):
    """Bytes of an object, and the version that they came from."""

    data: bytes
    entry: Entry


def _request(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function whose first argument is a location."""

    @functools.wraps(function)
    def request(*arguments: P.args, **keywords: P.kwargs) -> T:
        with watchdog.paused():
            if os.getpid() != _importing_process:
                return cast(T, call_in_fresh_process(request, *arguments, **keywords))
            try:
                return function(*arguments, **keywords)
            except PatchweaveError:
                raise
            except PreconditionError:
                raise StorageError(f"{arguments[0]} was replaced while it was being read; run this again") from None
            except (BaseError, BotoCoreError, ClientError, OSError, ValueError) as error:
                kind = AbsentError if "404 Not Found" in str(error) else StorageError
                raise kind(f"{arguments[0]}: {_without_secrets(str(error))}") from None

    return request


def _without_secrets(message: str) -> str:
    """Keep a store's error code, but not the rest of its reply, which may quote keys, nor a URL's password or query."""
    code = re.search(r"<Code>(\w+)</Code>", message)
    summary = re.split(r"[<\n]", message)[0] + (code[1] if code else "")
    return re.sub(r"(?<=//)[^/@\s]+@|\?\S+", "", summary)


def _split(location: str) -> tuple[ObjectStore, str]:
    scheme, _, rest = location.partition("://")
    bucket, _, key = rest.partition("/")
    return client(scheme, bucket), key.rstrip("/")


def _entry(meta: Any) -> Entry:
    # Listings and HEAD requests agree only on whole seconds, and on an ETag without its quotes.
    return Entry(False, meta["size"], int(meta["last_modified"].timestamp()) * 10**9, True, meta["e_tag"].strip('"'))


def _only_if(etag: str | None) -> Any:
    return {"if_match": f'"{etag}"'} if etag else {}


@_request
def stat(location: str) -> Entry | None:
    """Describe an object or a folder. Like `list_folder`, it raises `AbsentError` if the whole bucket is missing."""
    store, key = _split(location)
    if key:
        with contextlib.suppress(FileNotFoundError):
            return _entry(obstore.head(store, key))
    return _FOLDER if next(obstore.list(store, key, chunk_size=1), None) or not key else None


@_request
def list_folder(location: str) -> dict[str, Entry]:
    store, key = _split(location)
    found = obstore.list_with_delimiter(store, key)
    entries = {meta["path"]: _entry(meta) for meta in found["objects"]} | dict.fromkeys(
        found["common_prefixes"], _FOLDER
    )
    # Consoles mark a folder with an empty object of the folder's own name.
    return {path.rpartition("/")[2]: entry for path, entry in entries.items() if path != key}


@_request
def read(location: str, offset: int = 0, size: int | None = None, etag: str | None = None) -> Part:
    """Read an object, or up to `size` bytes of it. With `etag`, fail unless it is still that version."""
    store, key = _split(location)
    span = {} if size is None else {"range": (offset, offset + max(size, 1))}
    try:
        result = obstore.get(store, key, options=_only_if(etag) | span)
    except GenericError as error:
        if re.search("416 Range Not Satisfiable|Wanted range starting", str(error)):  # at or past the end
            return Part(b"", _entry(obstore.get(store, key, options=_only_if(etag) | {"head": True}).meta))
        raise
    entry = _entry(result.meta)
    return Part(bytes(result.bytes())[:size], entry)


@_request
def download(location: str, path: str, etag: str | None = None) -> None:
    with open(path, "wb") as file:
        file.writelines(obstore.get(*_split(location), options=_only_if(etag)).stream(_PART_BYTES))


@_request
def write(location: str, content: bytes | Path) -> None:
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    obstore.put(*_split(location), content, chunk_size=max(_PART_BYTES, size // _MAX_PARTS), max_concurrency=4)


@_request
def write_if_unchanged(location: str, data: bytes, etag: str | None) -> bool:
    """Write only over that version, or with None only where nothing is. Return whether it was written."""
    try:
        obstore.put(*_split(location), data, mode={"e_tag": f'"{etag}"'} if etag else "create")
    except (AlreadyExistsError, PreconditionError):
        return False
    return True


@_request
def move(location: str, target: str) -> None:
    """Move an object within its bucket. It fails if the object is not there."""
    (store, key), (_, new_key) = _split(location), _split(target)
    if (size := obstore.head(store, key)["size"]) < _MAX_COPY_BYTES:
        obstore.copy(store, key, new_key)
    else:
        obstore.put(store, new_key, obstore.get(store, key).stream(), chunk_size=max(_PART_BYTES, size // _MAX_PARTS))
    remove(location)


@_request
def remove(location: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        obstore.delete(*_split(location))
