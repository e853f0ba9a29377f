"""Rows and phrases for the terminal. Users' text is never taken for markup or escape codes."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from patchweave.report.words import counted, inert

SHOWN, _MOST_FIELDS = 5, 40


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


def named(sample_id: str, reason: str) -> str:
    return reason if sample_id in reason else f"{sample_id}: {reason}"
