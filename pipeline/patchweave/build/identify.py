"""Learns the content of listed media that may have been built before: by its stamp, or else by hashing its bytes."""

import functools
import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from patchweave.build.listed import Inputs
from patchweave.errors import SampleError
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers
from patchweave.samples import Blob, Media, media_of
from patchweave.sources.blobs import content_hash
from patchweave.state import migration
from patchweave.state.inputs import ABSENT, UNKNOWN, Flag, Indices, Rows, content_of, has, over_items

_TASK_INPUTS, _TASK_BYTES = 512, 2**28


def hash_item(media: Media) -> int:
    """Return an item's hash of content, or UNKNOWN if it cannot be read."""
    try:
        return content_of(
            [ABSENT if b.problem else _hash_file(b) if b.data is None else content_hash(b) for b in media.blobs]
        )
    except SampleError:
        return UNKNOWN


@functools.lru_cache(maxsize=4096)
def _hash_file(blob: Blob) -> int:
    return content_hash(blob)


def identify_samples(with_traces: bool, _job: Any, pickles: Sequence[bytes]) -> tuple[list[Any], ...]:
    """Hash each item of the samples, and add what `migration` needs. This is a worker's task."""
    samples = list(map(pickle.loads, pickles))
    contents = [hash_item(media) for sample in samples for media in media_of(sample)]
    if not with_traces:
        return (contents,)
    traces = list(map(migration.trace_of, samples))
    stamps = map(migration.item_stamps, (fingerprint for fingerprint, _ in traces), map(media_of, samples))
    return contents, list(itertools.chain.from_iterable(stamps)), traces


def identify(listed: Inputs, built: Rows, shelves: Sequence[Rows], workers: Workers) -> None:
    """Fill in the content of `listed` wherever it could match one of the stored items in `shelves`.

    Inputs and items of release 0.1 learn theirs here too.
    """
    (chosen,) = np.nonzero(~has(listed.rows, Flag.is_unsettled))
    if not len(chosen):
        return
    indices, owners = listed.items_of(chosen)
    may_match = np.zeros(len(indices), bool)
    for stored in filter(len, shelves):
        order = np.argsort(stored["stamp"])
        places = order.take(np.searchsorted(stored["stamp"][order], listed.items["stamp"][indices]), mode="clip")
        found = stored["stamp"][places] == listed.items["stamp"][indices]
        listed.items["content"][indices[found]] = stored["content"][places[found]]
        # A file of another size has other content. A dataset without its state gives no sizes.
        may_match |= np.isin(listed.items["size"][indices], stored["size"]) | (not stored["size"].any())
    is_wanted, is_unknown = np.zeros((2, len(chosen)), bool)
    is_wanted[owners[may_match]] = is_unknown[owners[listed.items["content"][indices] == UNKNOWN]] = True
    is_wanted |= np.isin(listed.rows["place"][chosen], built["place"][has(built, Flag.is_unreadable)])
    is_migrating = bool(has(built, Flag.is_unplaced).any()) or any((s["content"] == UNKNOWN).any() for s in shelves)
    chosen = chosen if is_migrating else chosen[is_wanted & is_unknown]
    if len(chosen):
        workers.start_if_chosen()
        contents, *traced = _hash_on_workers(listed, chosen, is_migrating, workers)
        listed.items["content"][listed.items_of(chosen)[0]] = contents
    listed.rows["content"] = over_items(listed.rows, listed.items["content"])
    if len(chosen) and is_migrating:
        traces, is_traced = np.zeros(len(listed), migration.TRACE), np.zeros(len(listed), bool)
        is_placed = np.isin(listed.rows["place"][chosen], built["place"][~has(built, Flag.is_unplaced)])
        traces[chosen], is_traced[chosen] = traced[1].view(migration.TRACE), ~is_placed
        for stored in shelves:
            migration.learn_contents(stored, traced[0], contents)
        migration.adopt(built, listed.rows, traces, is_traced)


def _hash_on_workers(listed: Inputs, chosen: Indices, with_traces: bool, workers: Workers) -> list[Rows]:
    indices, owners = listed.items_of(chosen)
    load = np.bincount(owners, listed.items["size"][indices], len(chosen)) / _TASK_BYTES + 1 / _TASK_INPUTS
    pieces = np.split(chosen, 1 + np.flatnonzero(np.diff(np.cumsum(load).astype(int))))
    tasks = (Task(functools.partial(identify_samples, with_traces), listed.pickles(piece)) for piece in pieces)
    answers = [[np.array(values, np.uint64).reshape(-1) for values in answer] for answer in workers.map(tasks)]
    return [np.concatenate(column) for column in zip(*answers, strict=True)]
