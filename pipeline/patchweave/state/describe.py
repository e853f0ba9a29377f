"""Turns listed samples into rows of inputs and items. Receipts store them, so a change to a hash needs a migration."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from patchweave.config.settings import SourceSettings
from patchweave.plan.groups import Indices as Indices
from patchweave.samples import Blob, Media, Sample, Text, blobs_of, media_of
from patchweave.state.inputs import (
    ABSENT,
    INPUT,
    ITEM,
    Flag,
    Rows,
    content_of,
    hash_of,
    id_hash,
    over_items,
    size_of,
    source_hash,
    stamp_of,
)


def describe(samples: Sequence[Sample], limits: SourceSettings, settle_seconds: float = 0) -> tuple[Rows, Rows]:
    """Return an INPUT row for each sample, and an ITEM row for each of their items."""
    rows = np.array([_input_row(sample, settle_seconds) for sample in samples], INPUT)
    items = np.array([_item_row(media, limits) for sample in samples for media in media_of(sample)], ITEM)
    rows["stamp"], rows["content"] = over_items(rows, items["stamp"]), over_items(rows, items["content"])
    return rows, items


def _input_row(sample: Sample, settle_seconds: float) -> tuple[Any, ...]:
    media = media_of(sample)
    parts = [p.text if isinstance(p, Text) else (p.kind, p.frame_rate, p.start, p.end) for p in sample.parts]
    turns = [(turn.role, turn.num_parts, turn.bears_loss, turn.extra_json) for turn in sample.turns]
    problem = sample.problem and (sample.problem.kind if sample.key or media else sample.problem.message)
    text = hash_of(parts, turns, sample.tools_json, sample.separator, problem, sample.meta)
    # Without a key, a record keeps its place while it names the same media, so that new text there is an edit.
    # Nothing ever leaves a stream, so there new text is a new record.
    names = [blob.content_hash or blob.name for item in media for blob in item.blobs]
    key = sample.key or (names, None if names and sample.container_kind != "stream" else text)
    label = hash_of(sample.key) & 0xFFFFFFFF if sample.key and sample.container_kind != "folder" else 0
    missing = sum({1 << n % 32 for n, item in enumerate(media) if any(blob.problem for blob in item.blobs)})
    seconds = 1e-4 + 5e-7 * sum(len(part) for part in parts if isinstance(part, str))
    identity = (hash_of(sample.container, key), label, source_hash(sample.source), id_hash(sample.id))
    return *identity, text, 0, 0, 0, len(media), missing, 0, seconds, 0, _flags(sample, settle_seconds)


def _flags(sample: Sample, settle_seconds: float) -> int:
    kind = sample.container_kind
    if sample.turns:
        has_text = any(turn.role == "assistant" for turn in sample.turns)
    else:
        has_text = any(isinstance(part, Text) for part in sample.parts)
    flags = has_text * _HAS_TEXT | sample.id_is_given * _HAS_GIVEN_ID | _CONTAINER_FLAGS.get(kind, 0)
    if sample.problem and sample.problem.kind != "preference":
        flags |= Flag.is_faulty | Flag.hides_inputs * (not sample.key and kind in ("folder", "tar"))
    problems = (sample.problem, *(blob.problem for blob in blobs_of(sample)))
    if any(problem and problem.kind == "unreadable" for problem in problems):
        flags |= Flag.is_unreadable
    if settle_seconds and any(abs(time.time() - b.modified_ns / 1e9) < settle_seconds for b in blobs_of(sample)):
        flags |= Flag.is_unsettled
    return flags


# As plain integers, since arithmetic on flags would take longer than the rest of a row.
_HAS_TEXT, _HAS_GIVEN_ID = int(Flag.has_text), int(Flag.has_given_id)
_CONTAINER_FLAGS = {"tar": int(Flag.in_tar), "stream": int(Flag.in_stream)}


def _item_row(media: Media, limits: SourceSettings) -> tuple[int, int, int, float]:
    content = content_of([ABSENT if b.problem else b.content_hash * (b.page is None) for b in media.blobs])
    is_video_file = media.kind == "video" and media.frame_rate is None
    return stamp_of(media), content, size_of(media), sum(_seconds(blob, is_video_file, limits) for blob in media.blobs)


def _seconds(blob: Blob, is_video_file: bool, limits: SourceSettings) -> float:
    """Guess the processor time of decoding a file: good enough to size units and draw a progress bar."""
    if blob.problem or blob.size > (limits.max_video_bytes if is_video_file else limits.max_image_bytes):
        return 0
    return 0.02 + blob.size * 2e-7 if is_video_file else 2e-3 + blob.size * 8e-9
