"""What `count` prints: one input's breakdown, a budget's statistics, and a table that compares several settings."""

import itertools
import math
from collections.abc import Sequence

from rich.table import Column, Table
from rich.text import Text

from patchweave.build.counting import Count
from patchweave.plan.profile import Profile
from patchweave.report.breakdown import Breakdown
from patchweave.report.statistics import Cause, Statistics, disk_range
from patchweave.report.terminal import (
    SHOWN,
    labelled,
    media_words,
    named,
    new_console,
    passed_over,
    print_rows,
    print_trimmed,
    status_words,
    token_words,
)
from patchweave.report.words import counted, in_bytes, in_time, inert, percent
from patchweave.stores.table import STORES

_BAR_CELLS = 32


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
                ("sequence", token_words(sums)),
                (
                    "window",
                    f"{percent(share)} of {row.context:,}; attention costs {percent(share**2)} of a full window's",
                ),
            ]
        if entry.highest_fps is not None and entry.longest_seconds is not None:
            longest = "any length" if math.isinf(entry.longest_seconds) else f"up to {in_time(entry.longest_seconds)}"
            rate = f"up to {entry.highest_fps:.3g} fps ({counted(entry.most_frames, 'frame')}) of this video"
            rows += labelled(
                "would fit", (rate, f"{longest} at this sampling") if entry.most_frames else ("not even one frame",)
            )
        if row.reason:
            rows.append((row.status if row.status != "ok" else "noted", row.reason))
        print_rows(f"{name} under {row.model}{' (estimate)' * row.estimate}", rows)


def print_statistics(model: Statistics, profile: Profile) -> None:
    share_past = percent(model.past_window / model.inputs)
    disk = ", ".join(f"{store} {_disk(model, profile, store)}" for store in STORES)
    rows = [
        ("inputs", status_words(model.ordered_statuses)),
        ("media", media_words(model.sums)),
        ("tokens", token_words(model.sums)),
        ("lengths", ", ".join(f"{name} {value:,}" for name, value in model.percentiles.items()) or "none"),
        *labelled("histogram", _histogram(model)),
        ("window", f"{model.past_window:,} past the window of {model.context:,} ({share_past})"),
        ("packed", counted(model.packed_rows(), "row")),
        *labelled("largest", (f"{row['input_tokens']:>9,}  {row['id']}" for row in model.largest[:SHOWN])),
        ("disk", disk if profile.builds else "this profile only counts"),
        *labelled("reasons", map(_cause, model.common_causes[:SHOWN])),
    ]
    print_rows(f"{counted(model.inputs, 'input')} under {model.model}{' (estimate)' * model.estimate}", rows)


def print_comparison(models: Sequence[Statistics], count: Count) -> None:
    """Print a row for each profile. What their names have in common, such as the model, is the title."""
    names = [model.model.split(" ") for model in models]
    columns = zip(*(words[:-1] for words in names), strict=False)
    shared = [words[0] for words in itertools.takewhile(lambda words: len(set(words)) == 1, columns)]
    print_rows(counted(count.inputs, "input") + f" under {' '.join(shared)}" * bool(shared), [])
    table = Table(Column(overflow="fold"), box=None, pad_edge=False)
    for heading in ("positions", "median", "largest", "window", "past it", "packed rows", "rejected", "disk"):
        table.add_column(heading, justify="right", overflow="fold")
    for model, profile, store in zip(models, count.profiles, count.stores, strict=True):
        sizes = (model.sums["sequence_tokens"], *(model.percentiles.get(name, 0) for name in ("p50", "max")))
        table.add_row(
            Text(inert(" ".join(model.model.split(" ")[len(shared) :])) + " (estimate)" * model.estimate),
            *(f"{number:,}" for number in (*sizes, model.context)),
            percent(model.past_window / model.inputs),
            *(f"{number:,}" for number in (model.packed_rows(), model.statuses["rejected"])),
            f"{_disk(model, profile, store)} {store}" if profile.builds else "",
        )
    print_trimmed(new_console(), table)


def print_notes(count: Count, causes: Sequence[Cause] = ()) -> None:
    """Print what the sources held that was not counted, and why inputs were not kept."""
    rows = labelled("reasons", map(_cause, causes[:SHOWN])) + passed_over(count.other_files, count.unused_fields)
    if rows:
        print_rows("in the sources", rows)


def _disk(model: Statistics, profile: Profile, store: str) -> str:
    return " to ".join(dict.fromkeys(map(in_bytes, disk_range(model, profile, store)))) if profile.builds else ""


def _cause(cause: Cause) -> str:
    kind = f" ({cause.kind})" if cause.kind else ""
    return f"{cause.count:,} {cause.status}{kind}, such as {named(cause.example_id, cause.example)}"


def _histogram(model: Statistics) -> list[str]:
    if not len(model.lengths):
        return []
    edges, counts = model.histogram(1)
    block = "█" if new_console().encoding.startswith("utf") else "#"
    lines = []
    for edge, count in zip(edges[1:].astype(int).tolist(), counts.tolist(), strict=True):
        bar = block * math.ceil(_BAR_CELLS * count / counts.max())
        lines.append(f"{f'<= {edge:,}':>12}  {bar} {count:,}{'  (over)' * (edge > model.context)}")
    return lines
