"""Fetches the small files of many samples from an object store together, since one at a time is all waiting."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from patchweave.samples import Blob, Sample, blobs_of, map_blobs
from patchweave.sources.blobs import is_plain
from patchweave.sources.cursor import IN_MEMORY_BYTES
from patchweave.storage import files

_REQUEST_BYTES = 2**24
_GAP_BYTES = 2**16  # reading past that much between two members of a tar is cheaper than another request


def prefetched(samples: Iterable[Sample], max_file_bytes: int = _REQUEST_BYTES) -> Iterator[Sample]:
    """Yield the samples, with the bytes of their remote files of up to that size."""
    waiting: list[Sample] = []
    wanted: set[Blob] = set()
    held = 0
    for sample in samples:
        waiting.append(sample)
        for blob in blobs_of(sample):
            is_small = files.is_remote(blob.location) and is_plain(blob) and 0 < blob.size <= max_file_bytes
            if is_small and held < IN_MEMORY_BYTES and blob not in wanted:
                wanted.add(blob)
                held += blob.size
        if not wanted or held >= IN_MEMORY_BYTES:
            yield from _with_bytes(waiting, wanted)
            waiting, wanted, held = [], set(), 0
    yield from _with_bytes(waiting, wanted)


def _with_bytes(samples: list[Sample], wanted: set[Blob]) -> list[Sample]:
    if not wanted:
        return samples
    with ThreadPoolExecutor(16) as threads:
        fetched = {blob: data for found in threads.map(_fetch, _requests(wanted)) for blob, data in found.items()}
    return [map_blobs(sample, lambda blob: replace(blob, data=fetched.get(blob, blob.data))) for sample in samples]


def _requests(blobs: set[Blob]) -> list[list[Blob]]:
    """Group blobs that lie close together in one object."""
    requests: list[list[Blob]] = []
    for blob in sorted(blobs, key=lambda blob: (blob.location, _start(blob))):
        if requests and _continues(requests[-1], blob):
            requests[-1].append(blob)
        else:
            requests.append([blob])
    return requests


def _continues(request: Sequence[Blob], blob: Blob) -> bool:
    first, last = request[0], request[-1]
    is_near = _start(blob) - _stop(last) <= _GAP_BYTES and _stop(blob) - _start(first) <= _REQUEST_BYTES
    return is_near and (blob.location, blob.etag) == (first.location, first.etag)


def _fetch(request: Sequence[Blob]) -> dict[Blob, bytes]:
    first, start = request[0], _start(request[0])
    data = files.read_bytes(first.location, start, max(map(_stop, request)) - start, first.etag)
    return {blob: data[_start(blob) - start : _stop(blob) - start] for blob in request}


def _start(blob: Blob) -> int:
    return blob.offset or 0


def _stop(blob: Blob) -> int:
    return _start(blob) + blob.size
