"""Summaries and samples for the terminal. Users' text is never taken for markup or escape codes."""

import os
import shlex
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from patchweave.build.summary import BuildSummary
from patchweave.loading.dataset import StoredSample
from patchweave.plan.budget import Totals
from patchweave.report.views import budget_row_of, describe_item, runs_of
from patchweave.report.words import counted, in_bytes, inert, percent

_COLOURS = ("bright_blue", "dark_orange", "green3", "medium_purple1", "deep_pink2", "turquoise2")
SHOWN, _MOST_FIELDS = 5, 40
_EXECUTORS = {"processes": "child processes", "ray": "a local Ray instance", "cluster": "a Ray cluster"}


def new_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    return console if console.is_terminal else Console(markup=False, highlight=False, emoji=False, width=10_000)


def print_rows(title: str, rows: Iterable[Sequence[str]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(f"  {label}", Text(inert(value)))
    console = new_console()
    console.print(Text(inert(title), "bold"))
    print_trimmed(console, table)


def print_trimmed(console: Console, table: Table) -> None:
    with console.capture() as capture:
        console.print(table)
    console.file.write("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))


def labelled(label: str, values: Iterable[str]) -> list[tuple[str, str]]:
    return [("" if index else label, value) for index, value in enumerate(values)]


def status_words(statuses: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in statuses.items()) or "none"


def token_words(sums: dict[str, int]) -> str:
    shares = (
        f"{sums[name]:,} {name[:-7]}"
        for name in ("visual_tokens", "text_tokens", "control_tokens", "audio_tokens")
        if sums.get(name)
    )
    return f"{sums['sequence_tokens']:,} positions: {', '.join(shares) or 'none'}"


def media_words(sums: dict[str, int]) -> str:
    frames = f" ({counted(sums['frames'], 'frame')})" if sums["videos"] else ""
    return f"{counted(sums['images'], 'image')}, {counted(sums['videos'], 'video')}{frames}"


def passed_over(other_files: dict[str, int], unused_fields: dict[str, int]) -> list[tuple[str, str]]:
    """Rows for the files and the fields of the sources that no sample uses."""
    rows = []
    if other_files:
        kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in list(other_files.items())[:SHOWN])
        rows.append(("skipped", f"{counted(sum(other_files.values()), 'other file')} ({kinds})"))
    if unused_fields:
        common = sorted(unused_fields.items(), key=lambda entry: -entry[1])
        fields = ", ".join(f"{name} ({counted(count, 'record')})" for name, count in common[:_MOST_FIELDS])
        more = f", and {len(common) - _MOST_FIELDS:,} more in --json" * (len(common) > _MOST_FIELDS)
        rows.append(("unused fields", f"{fields}{more}; --keep stores fields with each sample"))
    return rows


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


def named(sample_id: str, reason: str) -> str:
    return reason if sample_id in reason else f"{sample_id}: {reason}"


def print_sample(sample: StoredSample) -> None:
    row = budget_row_of(sample)
    rows = [("length", f"{len(sample.input_ids):,} positions, {int(sample.loss_mask.sum()):,} with loss")]
    rows += [(str(row["status"]), str(row["reason"]))] * bool(row["reason"])
    rows += [(f"item {k}", f"{item.source}: {describe_item(item)}") for k, item in enumerate(sample.media, 1)]
    print_rows(sample.id, rows)
    text, item = Text(), None
    for run in runs_of(sample, max_runs=400, max_run_tokens=2000):
        if run.kind in ("gap", "window"):
            text.append(f" [{run.text}] ", "reverse")
            continue
        colour = _COLOURS[(run.item - 1) % len(_COLOURS)] if run.item else "default"
        if run.item != item:
            item = run.item
            text.append(f"\n  attached to {f'item {item}' if item else 'nothing'}: ", f"bold {colour}")
        style = f"{colour}{' underline' * run.bears_loss}{' dim' * (run.kind != 'text')}"
        text.append(run.text.replace("\n", "\\n"), style).append(" " * (run.kind == "visual"))
    console = new_console()
    console.print(text)
    if console.is_terminal:
        console.print("\n  underlined positions bear loss", style="dim")
