"""The page's charts, as SVG that takes its colours from the page's theme."""

import io
import re
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.figure import Figure

from patchweave.report.statistics import Statistics

# Stand-ins, swapped for CSS variables in the SVG.
_INK, _GRID, _MAIN, _OVER = "#010101", "#020202", "#030303", "#040404"
_VARIABLES = {_INK: "--muted", _GRID: "--line", _MAIN: "--accent", _OVER: "--warn"}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "patchweave",
    "font.size": 10,
    "text.color": _INK,
    "axes.labelcolor": _INK,
    "axes.edgecolor": _GRID,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "xtick.color": _GRID,
    "ytick.color": _GRID,
    "xtick.labelcolor": _INK,
    "ytick.labelcolor": _INK,
    "grid.color": _GRID,
}
_MOST_POINTS = 600


@matplotlib.rc_context(_STYLE)
def lengths_chart(model: Statistics) -> Markup:
    axes = _axes("positions in a sample", "inputs")
    edges, counts = model.histogram(3)
    colours = np.where(edges[1:] > model.context * 1.001, _OVER, _MAIN)
    axes.bar(edges[:-1] * 1.02, counts, np.diff(edges) * 0.84, align="edge", color=colours)
    axes.set_xlim(min(edges[0], model.context) / 1.5, max(edges[-1], model.context) * 1.5)
    _log_scale(axes.set_xscale, axes.xaxis)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(_short)
    axes.axvline(model.context, color=_OVER, linestyle="--", linewidth=1.2)
    axes.annotate("window", (model.context, 1.02), xycoords=("data", "axes fraction"), ha="center", color=_OVER)
    return _svg(axes)


@matplotlib.rc_context(_STYLE)
def duration_chart(model: Statistics) -> Markup | None:
    videos = np.flatnonzero(model.video_seconds > 0)
    if not len(videos):
        return None
    longest = videos[np.argsort(model.lengths[videos])[-20:]]
    shown = np.union1d(np.random.default_rng(0).permutation(videos)[:_MOST_POINTS], longest)
    seconds, lengths = model.video_seconds[shown], model.lengths[shown]
    axes = _axes("seconds of video", "positions")
    for colour, chosen in ((_MAIN, lengths <= model.context), (_OVER, lengths > model.context)):
        axes.plot(seconds[chosen], lengths[chosen], "o", color=colour, markersize=5, markeredgewidth=0, alpha=0.75)
    axes.set_xlim(seconds.min() / 2, seconds.max() * 2)
    axes.set_ylim(min(lengths.min(), model.context) / 2, max(lengths.max(), model.context) * 2)
    _log_scale(axes.set_xscale, axes.xaxis)
    _log_scale(axes.set_yscale, axes.yaxis)
    axes.axhline(model.context, color=_OVER, linestyle="--", linewidth=1.2)
    axes.annotate("window", (0.01, model.context * 1.12), xycoords=("axes fraction", "data"), color=_OVER)
    return _svg(axes)


def other_windows(models: Sequence[Statistics]) -> list[int]:
    """Powers of two around the lengths, and each model's own window."""
    lengths = [length for model in models for length in model.percentiles.values()] or [1]
    low, high = (int(np.ceil(np.log2(length))) for length in (min(lengths), max(lengths)))
    step = max(1, -(-(high - low) // 6))
    return sorted({2**power for power in range(high, low - 1, -step)} | {model.context for model in models})


def _axes(across: str, up: str) -> Any:
    figure = Figure((4.8, 2.9))
    figure.subplots_adjust(left=0.14, right=0.97, top=0.91, bottom=0.18)
    axes = figure.subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.grid(axis="y", linewidth=0.7)
    return axes


def _log_scale(set_scale: Any, axis: Any) -> None:
    set_scale("log")
    low, high = axis.get_view_interval()
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,), numticks=9))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(_short)


def _short(value: float, _position: object) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value >= 1e3 else f"{value:g}"


def _svg(axes: Any) -> Markup:
    """No user's text is ever drawn in a chart, so this is safe to embed as it is."""
    file = io.StringIO()
    axes.figure.savefig(
        file, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    svg = file.getvalue()
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return Markup(
        re.sub(
            "|".join(_VARIABLES),
            lambda match: f"var({_VARIABLES[match[0]]})",
            svg.replace("'DejaVu Sans'", "system-ui"),
        )
    )
