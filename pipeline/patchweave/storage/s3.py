"""The only user of pyarrow's S3 client. Credentials stay in each process's own environment."""

import functools
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from pyarrow import fs

from patchweave import watchdog
from patchweave.errors import StorageError

T = TypeVar("T")

_SINGLE_COPY_BYTES = 5 * 10**9
_CHUNK_BYTES = 2**23
_FINAL = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_BUCKET|Invalid path|Not a")
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


@functools.cache
def _client(bucket: str) -> Any:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not region:
        region = "us-east-1" if endpoint else fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(endpoint_override=endpoint, region=region, request_timeout=60, connect_timeout=10)


def _attempt(location: str, action: Callable[[Any, str], T]) -> T:
    """Retry for long enough to outlast a restart of the store."""
    key = location.removeprefix("s3://").rstrip("/")
    deadline = time.monotonic() + float(os.environ.get("PATCHWEAVE_S3_RETRY_SECONDS", 90))
    delay = 0.2
    with watchdog.paused():
        while True:
            try:
                return action(_client(key.partition("/")[0]), key)
            except (OSError, ValueError) as error:
                final = isinstance(error, FileNotFoundError | ValueError) or _FINAL.search(str(error))
                if final or time.monotonic() + delay > deadline:
                    raise StorageError(f"{location}: {_without_secrets(str(error))}") from None
            time.sleep(delay)
            delay = min(delay * 2, 5)


def _without_secrets(message: str) -> str:
    for secret in filter(None, map(os.environ.get, _SECRET_VARIABLES)):
        message = message.replace(secret, "***")
    return re.sub(r"//[^/@\s]+@", "//***@", message)


def stat(location: str) -> Any:
    return _attempt(location, lambda client, key: client.get_file_info(key))


def list_folder(location: str) -> list[Any]:
    return _attempt(location, lambda client, key: list(client.get_file_info(fs.FileSelector(key, True))))


def read_range(location: str, offset: int, size: int | None) -> bytes:
    def read(client: Any, key: str) -> bytes:
        with client.open_input_file(key) as file:
            return bytes(file.read() if size is None else file.read_at(size, offset))

    return _attempt(location, read)


def download(location: str, path: str) -> None:
    def copy(client: Any, key: str) -> None:
        with client.open_input_file(key) as source, open(path, "wb") as target:
            shutil.copyfileobj(source, target, _CHUNK_BYTES)

    _attempt(location, copy)


def upload(path: str, location: str) -> None:
    """A stream that fails still publishes what it holds, so the final key is only ever the target of a move."""

    def copy(client: Any, key: str) -> None:
        # Larger objects cannot be moved. Nothing refers to them until the upload has succeeded.
        first = f"{key}.{uuid.uuid4().hex}.partial" if os.path.getsize(path) < _SINGLE_COPY_BYTES else key
        with open(path, "rb") as source, client.open_output_stream(first, compression=None) as target:
            shutil.copyfileobj(source, target, _CHUNK_BYTES)
        if first != key:
            client.move(first, key)

    _attempt(location, copy)


def move(location: str, target: str) -> None:
    def rename(client: Any, key: str) -> None:
        if client.get_file_info(key).is_file:
            client.move(key, target.removeprefix("s3://"))

    _attempt(location, rename)


def remove(location: str) -> None:
    def delete(client: Any, key: str) -> None:
        if client.get_file_info(key).is_file:
            client.delete_file(key)

    _attempt(location, delete)
