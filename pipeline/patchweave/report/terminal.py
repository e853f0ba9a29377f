"""Summaries, breakdowns and samples for the terminal. Users' text is never taken for markup or escape codes."""

import math
import os
import shlex
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from patchweave.build.summary import BuildSummary
from patchweave.loading.dataset import StoredSample
from patchweave.plan.profile import Profile
from patchweave.report.breakdown import Breakdown
from patchweave.report.statistics import Cause, Statistics, disk_bytes
from patchweave.report.views import budget_row_of, describe_item, runs_of
from patchweave.report.words import counted, in_bytes, in_time, inert, percent

_COLOURS = ("bright_blue", "dark_orange", "green3", "medium_purple1", "deep_pink2", "turquoise2")
_BAR_CELLS = 32
_SHOWN = 5
_EXECUTORS = {"processes": "child processes", "ray": "a local Ray instance", "cluster": "a Ray cluster"}


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    return console if console.is_terminal else Console(markup=False, highlight=False, emoji=False, width=10_000)


def _print_rows(title: str, rows: Iterable[Sequence[str]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(f"  {label}", Text(inert(value)))
    console = _console()
    console.print(Text(inert(title), "bold"))
    _print_trimmed(console, table)


def _print_trimmed(console: Console, table: Table) -> None:
    with console.capture() as capture:
        console.print(table)
    console.file.write("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))


def _labelled(label: str, values: Iterable[str]) -> list[tuple[str, str]]:
    return [("" if index else label, value) for index, value in enumerate(values)]


def _statuses(statuses: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in statuses.items()) or "none"


def _tokens(sums: dict[str, int]) -> str:
    shares = (
        f"{sums[name]:,} {name[:-7]}"
        for name in ("visual_tokens", "text_tokens", "control_tokens", "audio_tokens")
        if sums.get(name)
    )
    return f"{sums['sequence_tokens']:,} positions: {', '.join(shares) or 'none'}"


def _media(sums: dict[str, int]) -> str:
    frames = f" ({counted(sums['frames'], 'frame')})" if sums["videos"] else ""
    return f"{counted(sums['images'], 'image')}, {counted(sums['videos'], 'video')}{frames}"


def _other_files(others: dict[str, int]) -> list[tuple[str, str]]:
    kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in list(others.items())[:_SHOWN])
    return [("skipped", f"{counted(sum(others.values()), 'other file')} ({kinds})")] if others else []


def vanished_notice(count: int) -> str:
    return f"{counted(count, 'input')} no longer in the sources, but still in the dataset; build --prune removes them"


def print_summary(summary: BuildSummary, title: str) -> None:
    totals = summary.totals
    window = f"{totals.sums['past_window']:,} past the window of {summary.context:,}"
    if totals.statuses.get("over"):
        window += f"; {totals.statuses['over']:,} kept whole and flagged `over` (see --overflow)"
    rows = [
        ("inputs", _statuses(totals.statuses)),
        ("media", _media(totals.sums)),
        ("tokens", _tokens(totals.sums)),
        ("window", window),
        ("disk", f"{in_bytes(summary.size_bytes)} in {counted(summary.shards, 'shard')}"),
        *_other_files(summary.other_files),
        *_this_run(summary),
        *([("ran on", _EXECUTORS[summary.executor])] if summary.executor else []),
        *([("vanished", vanished_notice(summary.vanished))] if summary.vanished else []),
    ]
    for status, label in (("rejected", "rejected"), ("dropped", "dropped"), ("ok", "noted")):
        examples = [_named(name, why) for name, own, why in totals.examples if own == status]
        more = (totals.sums["noted"] if status == "ok" else totals.statuses.get(status, 0)) - len(examples)
        rows += _labelled(label, examples + [f"{more:,} more in the budget"] * (more > 0))
    _print_rows(title, rows + _labelled("next", _next_steps(summary.output)))


def _this_run(summary: BuildSummary) -> list[tuple[str, str]]:
    changes = {
        "already built": summary.unchanged,
        "processed": summary.processed * bool(summary.unchanged or summary.changed),
        "changed since the last build and replaced": summary.changed,
        "removed": summary.removed,
        "damaged shard(s) rebuilt": summary.repaired_shards,
        "still being written": summary.unsettled,
    }
    words = ", ".join(f"{count:,} {what}" for what, count in changes.items() if count)
    return [("this run", words)] if words else []


def _next_steps(output: str) -> list[str]:
    relative = output if "://" in output else os.path.relpath(output)
    place = output if relative.startswith(("..", "-")) else relative
    return [
        f"patchweave report {shlex.quote(place)} -o report.html",
        f"patchweave show {shlex.quote(place)} ID",
        f"patchweave.Loader({place!r})  # in Python",
    ]


def print_breakdowns(name: str, breakdowns: Sequence[Breakdown]) -> None:
    for entry in breakdowns:
        row, rows = entry.row, []
        if entry.media:
            rows.append(("media", entry.media))
        if row.status != "rejected":
            per_step = f"{entry.steps} x {entry.step_tokens:,} tokens each = " if entry.step_tokens else ""
            sums = {field: getattr(row, field) for field in row.__struct_fields__}
            share = row.input_tokens / row.context
            rows += [
                ("visual", f"{per_step}{row.visual_tokens:,} tokens"),
                ("sequence", _tokens(sums)),
                (
                    "window",
                    f"{percent(share)} of {row.context:,}; attention costs {percent(share**2)} of a full window's",
                ),
            ]
        if entry.highest_fps is not None and entry.longest_seconds is not None:
            longest = "any length" if math.isinf(entry.longest_seconds) else f"up to {in_time(entry.longest_seconds)}"
            rate = f"up to {entry.highest_fps:.3g} fps ({counted(entry.most_frames, 'frame')}) of this video"
            rows += _labelled(
                "would fit", (rate, f"{longest} at this sampling") if entry.most_frames else ("not even one frame",)
            )
        if row.reason:
            rows.append((row.status if row.status != "ok" else "noted", row.reason))
        _print_rows(f"{name} under {row.model}{' (estimate)' * row.estimate}", rows)


def print_statistics(models: Sequence[Statistics], profiles: Sequence[Profile], others: dict[str, int]) -> None:
    for model, profile in zip(models, profiles, strict=True):
        share_past = percent(model.past_window / model.inputs)
        disk = ", ".join(f"{store} {in_bytes(size)}" for store, size in disk_bytes(model, profile).items())
        rows = [
            ("inputs", _statuses(model.ordered_statuses)),
            ("media", _media(model.sums)),
            ("tokens", _tokens(model.sums)),
            ("lengths", ", ".join(f"{name} {value:,}" for name, value in model.percentiles.items()) or "none"),
            *_labelled("histogram", _histogram(model)),
            ("window", f"{model.past_window:,} past the window of {model.context:,} ({share_past})"),
            *_labelled("largest", (f"{row['input_tokens']:>9,}  {row['id']}" for row in model.largest[:_SHOWN])),
            ("disk", disk or "this profile only counts"),
            *_labelled("reasons", map(_cause, model.common_causes[:_SHOWN])),
            *_other_files(others),
        ]
        _print_rows(f"{counted(model.inputs, 'input')} under {model.model}{' (estimate)' * model.estimate}", rows)
    if len(models) > 1:
        _print_comparison(models)


def _cause(cause: Cause) -> str:
    kind = f" ({cause.kind})" if cause.kind else ""
    return f"{cause.count:,} {cause.status}{kind}, such as {_named(cause.example_id, cause.example)}"


def _named(sample_id: str, reason: str) -> str:
    return reason if sample_id in reason else f"{sample_id}: {reason}"


def _histogram(model: Statistics) -> list[str]:
    if not len(model.lengths):
        return []
    edges, counts = model.histogram(1)
    block = "█" if _console().encoding.startswith("utf") else "#"
    lines = []
    for edge, count in zip(edges[1:].astype(int).tolist(), counts.tolist(), strict=True):
        bar = block * math.ceil(_BAR_CELLS * count / counts.max())
        lines.append(f"{f'<= {edge:,}':>12}  {bar} {count:,}{'  (over)' * (edge > model.context)}")
    return lines


def _print_comparison(models: Sequence[Statistics]) -> None:
    table = Table("model", box=None, pad_edge=False)
    for heading in ("positions", "visual", "median", "largest", "window", "past it", "rejected"):
        table.add_column(heading, justify="right")
    for model in models:
        middle, top = (model.percentiles.get(name, 0) for name in ("p50", "max"))
        numbers = (
            model.sums["sequence_tokens"],
            model.sums["visual_tokens"],
            middle,
            top,
            model.context,
            model.past_window,
            model.statuses["rejected"],
        )
        table.add_row(Text(inert(model.model)), *(f"{number:,}" for number in numbers))
    console = _console()
    console.print()
    _print_trimmed(console, table)


def print_sample(sample: StoredSample) -> None:
    row = budget_row_of(sample)
    rows = [("length", f"{len(sample.input_ids):,} positions, {int(sample.loss_mask.sum()):,} with loss")]
    rows += [(str(row["status"]), str(row["reason"]))] * bool(row["reason"])
    rows += [(f"item {k}", f"{item.source}: {describe_item(item)}") for k, item in enumerate(sample.media, 1)]
    _print_rows(sample.id, rows)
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
    console = _console()
    console.print(text)
    if console.is_terminal:
        console.print("\n  underlined positions bear loss", style="dim")
