"""What `build` and `show` print about a dataset."""

import os
import shlex

from patchweave.build.summary import BuildSummary
from patchweave.plan.budget import Totals
from patchweave.report.terminal import labelled, media_words, named, passed_over, print_rows, status_words, token_words
from patchweave.report.words import counted, in_bytes, percent

_EXECUTORS = {"processes": "child processes", "ray": "a local Ray instance", "cluster": "a Ray cluster"}


def vanished_notice(count: int) -> str:
    return f"{counted(count, 'input')} no longer in the sources, but still in the dataset; build --prune removes them"


def print_summary(summary: BuildSummary, title: str) -> None:
    totals = summary.totals
    window = f"{totals.sums['past_window']:,} past the window of {summary.context:,}"
    if totals.statuses.get("over"):
        window += f"; {totals.statuses['over']:,} kept whole and flagged `over` (see --overflow)"
    rows = [
        ("inputs", status_words(totals.statuses)),
        ("media", media_words(totals.sums)),
        ("tokens", token_words(totals.sums)),
        ("window", window),
        ("disk", f"{in_bytes(summary.size_bytes)} in {counted(summary.shards, 'shard')}"),
        *_fitted(totals),
        *passed_over(summary.other_files, summary.unused_fields),
        *_this_run(summary),
        *_notices(summary),
        *labelled("damaged", summary.damaged),
    ]
    for status, label in (("rejected", "rejected"), ("dropped", "dropped"), ("ok", "noted")):
        examples = [named(name, why) for name, own, why in totals.examples if own == status]
        more = (totals.sums["noted"] if status == "ok" else totals.statuses.get(status, 0)) - len(examples)
        rows += labelled(label, examples + [f"{more:,} more in the budget"] * (more > 0))
    print_rows(title, rows + labelled("next", _next_steps(summary.output)))


def _this_run(summary: BuildSummary) -> list[tuple[str, str]]:
    changes = {
        "already built": summary.unchanged,
        "processed": summary.processed * bool(summary.unchanged or summary.changed),
        "changed since the last build and replaced": summary.changed,
        "with text rendered again under this release's rules": summary.rewritten,
        "removed": summary.removed,
        "item(s) decoded": summary.decoded_items,
        "damaged shard(s) rebuilt": summary.repaired_shards,
        "still being written": summary.unsettled,
    }
    words = ", ".join(f"{count:,} {what}" for what, count in changes.items() if count)
    return [("this run", words)] if words else []


def _fitted(totals: Totals) -> list[tuple[str, str]]:
    """What `--overflow fit` gave up."""
    if not totals.sums.get("fitted_input_patches"):
        return []
    frames, had = totals.sums["fitted_frames"], totals.sums["fitted_input_frames"]
    lost_pixels = 1 - totals.sums["fitted_patches"] / totals.sums["fitted_input_patches"]
    losses = [f"{had - frames:,} of {counted(had, 'frame')} ({percent(1 - frames / had)})"] if had else []
    losses.append(f"{percent(lost_pixels)} of the pixels in a picture" if lost_pixels > 0 else "no resolution")
    return [("fitted", f"{counted(totals.statuses['fitted'], 'input')} gave up {' and '.join(losses)}")]


def _notices(summary: BuildSummary) -> list[tuple[str, str]]:
    outdated = f"{counted(summary.outdated, 'input')} with text as an earlier release rendered it, and no source"
    retired = (
        f"{in_bytes(summary.retired_bytes)} of replaced files, kept a day for open readers; a later build deletes them"
    )
    notices = {
        "ran on": summary.executor and _EXECUTORS[summary.executor],
        "unfinished": not summary.is_finished and "its build is running, or was stopped; run it again to resume",
        "vanished": summary.vanished and vanished_notice(summary.vanished),
        "outdated": summary.outdated and outdated,
        "retired": summary.retired_bytes and retired,
    }
    return [(label, str(words)) for label, words in notices.items() if words]


def _next_steps(output: str) -> list[str]:
    relative = output if "://" in output else os.path.relpath(output)
    place = output if relative.startswith(("..", "-")) else relative
    return [
        f"patchweave report {shlex.quote(place)} -o report.html",
        f"patchweave show {shlex.quote(place)} ID",
        f"patchweave.Loader({place!r})  # in Python",
    ]
