"""Checks a dataset from its bytes up."""

import contextlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from patchweave.errors import StorageError
from patchweave.samples import part_id
from patchweave.sequence.assemble import TokenType
from patchweave.sequence.attachment import attach_previous
from patchweave.shards import manifest as layout
from patchweave.shards.manifest import Manifest, Shard
from patchweave.shards.reader import MediaTable, SampleTable
from patchweave.storage import files


class Verification(Struct, frozen=True):
    shards: int
    samples: int
    problems: list[str]
    damaged_shards: list[int]
    vanished: int


def verify_dataset(root: str) -> Verification:
    """Leaves the numbers of damaged shards in the dataset's state, for the next build to redo."""
    manifest = layout.read_manifest(root)
    with ThreadPoolExecutor() as threads:
        findings = list(threads.map(lambda shard: _first_problem(root, manifest, shard), manifest.shards))
    damaged = [shard.number for shard, finding in zip(manifest.shards, findings, strict=True) if finding]
    if damaged and files.stat(f"{root}/{layout.SETTINGS}"):
        with contextlib.suppress(StorageError):  # a read-only copy cannot be rebuilt either
            files.write_bytes(root, layout.DAMAGED, json.dumps(damaged).encode())
    problems = [*filter(None, findings), *_dataset_problems(root, manifest)]
    samples = sum(shard.samples for shard in manifest.shards)
    return Verification(len(manifest.shards), samples, problems, damaged, manifest.vanished_inputs)


def _dataset_problems(root: str, manifest: Manifest) -> Iterator[str]:
    inputs, counted = sum(shard.inputs for shard in manifest.shards), sum(manifest.totals.statuses.values())
    if inputs != counted:
        yield f"{layout.MANIFEST}: its shards hold {inputs:,} inputs, but its totals count {counted:,}"
    if not files.stat(f"{root}/{layout.TOKENIZER}"):
        yield f"{layout.TOKENIZER} is missing"
    if files.stat(f"{root}/{layout.UNFINISHED}"):
        yield "a later build is running or was stopped; run it again to finish"
        return
    listed = {file.path for shard in manifest.shards for file in shard.files.values()}
    for table in layout.TABLES:
        for name in files.list_names(f"{root}/{table}"):
            if name.endswith((".arrow", ".parquet")) and not name.startswith(".") and f"{table}/{name}" not in listed:
                yield f"{table}/{name} is not part of the dataset"


def _first_problem(root: str, manifest: Manifest, shard: Shard) -> str | None:
    with contextlib.ExitStack() as copies:
        paths = {}
        for table, file in shard.files.items():
            if files.stat(f"{root}/{file.path}") is None:
                return f"{file.path} is missing"
            paths[table] = copies.enter_context(files.local_copy(f"{root}/{file.path}"))
            if not file.matches(paths[table]):
                return f"{file.path} is damaged: its size or hash is not the recorded one"
        try:
            problem = next(_content_problems(manifest, shard, paths), None)
        except (pa.ArrowException, OSError, ValueError, LookupError) as error:
            problem = f"it cannot be read ({error})"
    return problem and f"shard {shard.name}: {problem}"


def _content_problems(manifest: Manifest, shard: Shard, paths: dict[str, str]) -> Iterator[str]:
    store = manifest.open_store()
    samples, media = SampleTable(paths["samples"]), MediaTable(paths["media"], store)
    budget = pq.ParquetFile(paths["budget"]).read().to_pydict()
    if (len(budget["id"]), len(samples), len(media)) != (shard.inputs, shard.samples, shard.items):
        yield "its tables do not have the recorded numbers of rows"
    expected_ids = [
        part_id(name, part + 1) if status == "split" else name
        for name, status, parts in zip(budget["id"], budget["status"], budget["parts"], strict=True)
        for part in range(parts)
    ]
    if expected_ids != samples.ids.to_pylist() or sum(budget["sequence_tokens"]) != samples.position_offsets[-1]:
        yield "its budget does not account for its samples"
    if np.unique(samples.values["item_rows"]).tolist() != list(range(len(media))):
        yield "its samples do not use exactly its media rows"
    for row in range(len(media)):
        if problem := store.problem_with(media.record(row), media.payload(row)):
            yield f"{media.record(row).source!r} {problem}"
    for row, name in enumerate(expected_ids):
        if not _is_consistent(manifest, samples.columns(row), media):
            yield f"the tags, items and attachment of {name!r} disagree"


def _is_consistent(manifest: Manifest, columns: dict[str, Any], media: MediaTable) -> bool:
    ids, starts = columns["input_ids"], columns["item_starts"].tolist()
    if not np.array_equal(columns["attachment"], attach_previous(starts, len(ids))):
        return False
    is_visual = columns["token_types"] == TokenType.visual
    outside = np.ones(len(ids), bool)
    for row, start, stop in zip(columns["item_rows"].tolist(), starts, columns["item_stops"].tolist(), strict=True):
        planned = manifest.latents or np.prod(media.grids[row], dtype=np.int64) // manifest.patching.merge**2
        placeholders = ids[start:stop][is_visual[start:stop]]
        if len(placeholders) != planned * (manifest.layout == "inline"):
            return False
        if (
            manifest.control_ids["tag"] not in ids[start:stop]
            or (placeholders != manifest.control_ids["video" if media.is_video[row] else "image"]).any()
        ):
            return False
        outside[start:stop] = False
    markers = [manifest.control_ids[name] for name in ("tag", "image", "video")]
    return not (is_visual[outside].any() or any((ids[outside] == marker).any() for marker in markers))
