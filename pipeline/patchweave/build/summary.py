"""What `build` and `show` say of a dataset."""

from typing import Any

from msgspec import Struct

from patchweave.plan.budget import Totals
from patchweave.shards.manifest import Manifest


class BuildSummary(Struct, frozen=True, kw_only=True):
    """The whole dataset, then what this run did to it."""

    output: str
    samples: int
    inputs: int
    totals: Totals
    context: int
    size_bytes: int
    shards: int
    is_finished: bool
    vanished: int  # inputs that stay in the dataset although the sources have lost some or all of them
    outdated: int  # those among them whose text an earlier release rendered under other rules
    processed: int = 0
    unchanged: int = 0
    changed: int = 0
    rewritten: int = 0  # inputs whose text was rendered again, since this release has new rules
    removed: int = 0
    decoded_items: int = 0
    repaired_shards: int = 0
    damaged: list[str] = []  # what was wrong with shards, and what became of them
    retired_bytes: int = 0  # of replaced files that wait a day for open readers
    unsettled: int = 0  # inputs that `watch` is waiting for
    other_files: dict[str, int] = {}  # not media, by extension
    unused_fields: dict[str, int] = {}  # with how many records had each
    executor: str | None = None  # `processes`, `ray` or `cluster`; None if there was no work
    seconds: float = 0


def summarise(root: str, manifest: Manifest, **this_run: Any) -> BuildSummary:
    return BuildSummary(
        output=root,
        samples=sum(shard.samples for shard in manifest.shards),
        inputs=sum(shard.inputs for shard in manifest.shards),
        totals=manifest.totals,
        context=manifest.context,
        size_bytes=manifest.size_bytes,
        shards=len(manifest.shards),
        is_finished=manifest.is_finished,
        vanished=manifest.vanished_inputs,
        outdated=manifest.outdated_inputs,
        **this_run,
    )
