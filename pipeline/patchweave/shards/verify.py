"""Checks a dataset from its bytes up."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from msgspec import Struct

from patchweave.errors import StorageError
from patchweave.executors.workers import available_cores
from patchweave.plan.groups import Indices
from patchweave.samples import part_id
from patchweave.sequence.assemble import TokenType
from patchweave.shards import manifest as layout
from patchweave.shards.description import Description
from patchweave.shards.integrity import DamagedFile, checked_copy, report_damage
from patchweave.shards.manifest import Manifest, Shard
from patchweave.shards.reader import MediaTable, SampleTable
from patchweave.shards.schema import read_budget_table
from patchweave.storage import files


class Verification(Struct, frozen=True):
    shards: int
    samples: int
    problems: list[str]
    damaged_shards: list[int]
    vanished: int


class Problem(NamedTuple):
    message: str
    spoils_media: bool


def verify_dataset(root: str) -> Verification:
    """Check every shard, and leave the numbers of damaged ones in the dataset's state for the next build."""
    manifest = layout.read_manifest(root)
    sharing: defaultdict[str, list[Shard]] = defaultdict(list)
    for shard in manifest.shards:
        sharing[shard.files["media"].path].append(shard)
    # More threads than cores only take turns at the GIL, unless they wait for downloads.
    with ThreadPoolExecutor(available_cores() * (4 if files.is_remote(root) else 1)) as threads:
        findings = threads.map(lambda shards: problems_with_shards(root, manifest, shards), sharing.values())
        damaged = dict(sorted(entry for found in findings for entry in found.items()))
    if damaged and files.stat(f"{root}/{layout.SETTINGS}"):
        with contextlib.suppress(StorageError):  # a read-only copy cannot be built again either
            report_damage(root, list(damaged))
    problems = [*dict.fromkeys(problem.message for problem in damaged.values()), *_dataset_problems(root, manifest)]
    samples = sum(shard.samples for shard in manifest.shards)
    return Verification(len(manifest.shards), samples, problems, list(damaged), manifest.vanished_inputs)


def _dataset_problems(root: str, manifest: Manifest) -> Iterator[str]:
    inputs, counted = sum(shard.inputs for shard in manifest.shards), sum(manifest.totals.statuses.values())
    if inputs != counted:
        yield f"{layout.MANIFEST}: its shards hold {inputs:,} inputs, but its totals count {counted:,}"
    hashes: dict[str, tuple[Any, str]] = {name: (xxhash.xxh3_128, h) for name, h in manifest.file_hashes.items()}
    for name, (hasher, digest) in (hashes | {layout.TOKENIZER: (hashlib.sha256, manifest.tokenizer_sha256)}).items():
        if not files.stat(f"{root}/{name}"):
            yield f"{name} is missing"
        elif hasher(files.read_bytes(f"{root}/{name}")).hexdigest() != digest:
            yield f"{name} is not the file that the dataset was built with"
    if not manifest.is_finished or files.stat(f"{root}/{layout.FIRST_UNFINISHED}"):
        yield "the dataset is unfinished: a build is running or was stopped; run it again to finish"
        return
    listed = {file.path for shard in manifest.shards for file in shard.files.values()}
    for table in layout.TABLES:
        for name in files.list_names(f"{root}/{table}"):
            if name.endswith((".arrow", ".parquet")) and not name.startswith(".") and f"{table}/{name}" not in listed:
                yield f"{table}/{name} is not part of the dataset"


def problems_with_shards(root: str, description: Description, sharing: Sequence[Shard]) -> dict[int, Problem]:
    """Return the first problem of each of the shards that name one media file, by number."""
    store, file, problems = description.open_store(), sharing[0].files["media"], {}
    try:
        with _naming(file.path), checked_copy(root, file) as path:
            media = MediaTable(path, store)
            for row in range(len(media)):
                if problem := store.problem_with(record := media.record(row), media.payload(row)):
                    raise _Unsound(f"{file.path}: {record.source!r} {problem}")
    except _Unsound as error:
        return {shard.number: Problem(str(error), spoils_media=True) for shard in sharing}
    for shard in sharing:
        try:
            with _naming(f"shard {shard.name}"):
                _check_tables(root, description, shard, media)
        except _Unsound as error:
            problems[shard.number] = Problem(str(error), spoils_media=False)
    return problems


class _Unsound(Exception):
    pass


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except DamagedFile as error:
        raise _Unsound(error.finding) from None
    except (pa.ArrowException, OSError, ValueError, LookupError) as error:  # a file with a right hash and wrong content
        raise _Unsound(f"{what}: it cannot be read ({error})") from None


def _check_tables(root: str, description: Description, shard: Shard, media: MediaTable) -> None:
    with checked_copy(root, shard.files["samples"]) as path, checked_copy(root, shard.files["budget"]) as budget_path:
        samples = SampleTable(path)
        budget = read_budget_table(
            budget_path, ("id", "status", "parts", "sequence_tokens", "visual_tokens")
        ).to_pydict()
    if (len(budget["id"]), len(samples), len(media)) != (shard.inputs, shard.samples, shard.items):
        raise _Unsound(f"shard {shard.name}: its tables do not have the recorded numbers of rows")
    expected_ids = [
        part_id(name, part + 1) if status == "split" else name
        for name, status, parts in zip(budget["id"], budget["status"], budget["parts"], strict=True)
        for part in range(parts)
    ]
    if expected_ids != samples.ids.to_pylist() or sum(budget["sequence_tokens"]) != samples.position_offsets[-1]:
        raise _Unsound(f"shard {shard.name}: its budget does not account for its samples")
    visual = np.count_nonzero(samples.values["token_types"] == TokenType.visual)
    if visual != sum(budget["visual_tokens"]) * (description.layout == "inline"):
        raise _Unsound(f"shard {shard.name}: its budget does not account for its visual tokens")
    if len(rows := _inconsistent_rows(description, samples, media)):
        raise _Unsound(f"shard {shard.name}: the tags, items and attachment of {expected_ids[rows.min()]!r} disagree")


def _inconsistent_rows(description: Description, samples: SampleTable, media: MediaTable) -> Indices:
    """Return samples whose markers, items and attachment do not tell the same story. It may not be all of them."""
    values, offsets, control_ids = samples.values, samples.position_offsets, description.control_ids
    ids, is_visual = values["input_ids"], values["token_types"] == TokenType.visual
    holders = np.repeat(np.arange(len(samples)), np.diff(samples.item_offsets))
    starts, stops = (values[name] + offsets[holders] for name in ("item_starts", "item_stops"))
    earliest = np.maximum(offsets[holders], np.append(0, stops)[:-1])
    if (is_misplaced := (starts < earliest) | (stops <= starts) | (stops > offsets[holders + 1])).any():
        return np.compress(is_misplaced, holders)

    # For each position: its sample, the number of items begun so far, and whether it lies in the last of those.
    rows = np.repeat(np.arange(len(samples)), np.diff(offsets))
    begun = np.repeat(np.arange(len(starts) + 1), np.diff(starts, prepend=0, append=len(ids)))
    is_inside = np.arange(len(ids)) < np.append(0, stops)[begun]
    placeholders = np.where(media.is_video[values["item_rows"]], control_ids["video"], control_ids["image"])
    is_marker = np.isin(ids, [control_ids[name] for name in ("tag", "image", "video")])
    is_wrong = np.where(is_inside, is_visual & (ids != np.append(0, placeholders)[begun]), is_visual | is_marker)
    is_wrong |= values["attachment"] != begun - samples.item_offsets[rows]

    def count_in_items(is_counted: Any) -> Any:
        return np.bincount(begun[is_inside & is_counted] - 1, minlength=len(starts))

    visual = count_in_items(is_visual)
    is_wrong_item = visual + count_in_items(ids == control_ids["tag"]) == 0
    if description.format_version == 1:  # with tiles the count is the family's own, and only the budget confirms it
        patches = media.grids[values["item_rows"]].prod(axis=1, dtype=np.int64)
        planned = description.latents or patches // description.patching.merge**2
        is_wrong_item |= visual != planned * (description.layout == "inline")
    return np.append(rows[is_wrong], holders[is_wrong_item])
