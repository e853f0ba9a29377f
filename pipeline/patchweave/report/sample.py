"""One sample in the terminal, coloured by attachment."""

from rich.text import Text

from patchweave.loading.dataset import StoredSample
from patchweave.report.terminal import new_console, print_rows
from patchweave.report.views import budget_row_of, describe_item, runs_of

_COLOURS = ("bright_blue", "dark_orange", "green3", "medium_purple1", "deep_pink2", "turquoise2")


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
