"""A stored sample as runs of text, for the terminal and the page alike."""

import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np

from patchweave.loading.dataset import StoredSample
from patchweave.loading.items import StoredItem
from patchweave.loading.snapshot import inputs_of_samples
from patchweave.loading.tiles import scales_of, tile_grid
from patchweave.report.words import counted, inert
from patchweave.sequence.assemble import TokenType

_END_RUNS = 4  # shown at each end of an item that has many


@dataclass(frozen=True, slots=True)
class Run:
    """Neighbouring positions that are alike in type, attachment and loss."""

    kind: Literal["text", "control", "visual", "gap", "window"]
    text: str
    item: int = 0
    bears_loss: bool = False


def runs_of(sample: StoredSample, max_runs: int, max_run_tokens: int) -> list[Run]:
    """Cut a sample into runs, with a mark where the window ends."""
    length, context = len(sample.input_ids), sample.dataset.manifest.context
    changes = (np.diff(sample.token_types) != 0) | (np.diff(sample.attachment) != 0) | np.diff(sample.loss_mask)
    edges = np.unique(np.concatenate([[0, length], np.flatnonzero(changes) + 1]))
    # The markers of many tiles or frames would crowd out the text, so the middle of such an item is one gap.
    inner = zip(np.searchsorted(edges, sample.item_starts), np.searchsorted(edges, sample.item_stops), strict=True)
    gaps = {int(edges[a + _END_RUNS]): int(edges[b - _END_RUNS]) for a, b in inner if b - a > 4 * _END_RUNS}
    is_hidden = np.zeros(length + 1, bool)
    for start, stop in gaps.items():
        is_hidden[start + 1 : stop] = True
    edges, runs = np.union1d(edges[~is_hidden[edges]], [min(context, length)]).tolist(), []
    for start, stop in itertools.islice(itertools.pairwise(edges), max_runs):
        if start == context:
            runs.append(Run("window", f"the window ends here, at {context:,}"))
        if start in gaps or is_hidden[start]:
            runs.append(Run("gap", f"{counted(stop - start, 'more position')} of this item"))
            continue
        kind = TokenType(sample.token_types[start])
        item, loss = int(sample.attachment[start]), bool(sample.loss_mask[start])
        if kind == TokenType.visual:
            runs.append(Run("visual", f"{_decoded(sample, start, start + 1)} x {stop - start:,}", item))
            continue
        shown = min(stop, start + max_run_tokens)
        runs.append(Run("text" if kind == TokenType.text else "control", _decoded(sample, start, shown), item, loss))
        if shown < stop:
            runs.append(Run("gap", f"{counted(stop - shown, 'more token')}"))
    if len(edges) > max_runs + 1:
        runs.append(Run("gap", f"{counted(length - edges[max_runs], 'more position')}"))
    return runs


def _decoded(sample: StoredSample, start: int, stop: int) -> str:
    ids = sample.input_ids[start:stop].tolist()
    return inert(sample.dataset.tokenizer.decode(ids, skip_special_tokens=False), keep_lines=True)


def describe_item(item: StoredItem) -> str:
    """An item's size and views, and the times of a video's frames."""
    scales = []
    for scale in scales_of(item.views):
        view, (rows, columns) = item.views[scale[0]], tile_grid(item.views, scale)
        what = f"{rows}x{columns} tiles of " if rows * columns > 1 else f"{counted(len(scale), 'whole view')} of "
        scales.append(f"{what * (len(item.views) > 1)}{view.rows}x{view.columns} patches")
    words = f"{item.width}x{item.height}, {' and '.join(scales)}"
    if item.kind == "image":
        return words
    times = item.frame_seconds
    return f"{words}, {counted(len(times), 'frame')} from {times[0]:.2f} to {times[-1]:.2f} s"


def budget_row_of(sample: StoredSample) -> dict[str, object]:
    shard, row = sample.dataset.locate(sample.index)
    budget = sample.dataset.shard_budget(shard)
    return dict(budget.slice(int(inputs_of_samples(budget)[row]), 1).to_pylist()[0])
