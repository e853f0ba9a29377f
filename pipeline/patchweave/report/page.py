"""The report: one HTML file with no scripts and no outside references."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from patchweave.config.settings import Location
from patchweave.errors import UsageError
from patchweave.loading.dataset import Dataset, StoredSample
from patchweave.report import words
from patchweave.report.budget_files import read_budget
from patchweave.report.pictures import pictures_of
from patchweave.report.statistics import Statistics, gather
from patchweave.report.views import budget_row_of, describe_item, runs_of
from patchweave.storage import files

MAX_SAMPLES = 500
_MAX_ITEMS, _LARGEST_SHOWN = 12, 3


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("patchweave.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        name: getattr(words, name) for name in ("counted", "in_bytes", "in_time", "inert", "percent")
    }
    environment.filters["n"] = "{:,}".format
    environment.globals["max_items"] = _MAX_ITEMS
    return environment


def write_page(source: Location, output: Location, ids: Sequence[str], samples: int, seed: int) -> None:
    from patchweave.report import charts  # matplotlib is slow to load, and a notebook's sample needs none

    location, target = files.absolute(source), files.absolute(output)
    entry = files.stat(location)
    if entry is None or target == location:
        raise UsageError(f"{location} does not exist" if entry is None else "the report would overwrite its own source")
    if not 0 <= samples <= MAX_SAMPLES or seed < 0:
        raise UsageError(f"samples must be from 0 to {MAX_SAMPLES}, and seed from 0 up")
    dataset = Dataset(location) if entry.is_folder else None
    if dataset is None and ids:
        raise UsageError("a budget file has no samples to show by id; give the dataset")
    batches = (
        read_budget(location) if dataset is None else map(dataset.shard_budget, range(len(dataset.manifest.shards)))
    )
    models = gather(batches)
    if not models:
        raise UsageError(f"{location} has no budget rows")
    page = (
        _templates()
        .get_template("page.html")
        .render(
            title=os.path.basename(location),
            dataset=dataset,
            size_bytes=0 if dataset is None else dataset.manifest.size_bytes,
            models=models,
            charts=charts,
            samples=[]
            if dataset is None
            else [_card(s, why) for s, why in _selection(dataset, models[0], ids, samples, seed)],
        )
    )
    with files.replacing(target) as path, open(path, "w", encoding="utf-8") as file:
        file.write(page)


def sample_html(sample: StoredSample) -> str:
    return _templates().get_template("notebook.html").render(card=_card(sample, ""))


def _selection(
    dataset: Dataset, model: Statistics, ids: Sequence[str], count: int, seed: int
) -> list[tuple[StoredSample, str]]:
    try:
        asked = {dataset.index_of(name): "asked for" for name in ids}
    except KeyError as error:
        raise UsageError(
            f"the dataset has no sample {error}; `patchweave show` says why an input was not kept"
        ) from None
    largest = [dataset.index_of(row["id"]) for row in model.largest if row["parts"]][:_LARGEST_SHOWN]
    drawn = sorted(np.random.default_rng(seed).choice(len(dataset), min(count, len(dataset)), replace=False).tolist())
    chosen = dict.fromkeys([*asked, *drawn, *largest], "") | dict.fromkeys(largest, "among the largest") | asked
    return [(dataset[index], why) for index, why in chosen.items()]


def _card(sample: StoredSample, why: str) -> dict[str, Any]:
    shown = sample.media[:_MAX_ITEMS]
    starts = [*sample.item_starts.tolist(), len(sample.input_ids)]
    return {
        "sample": sample,
        "why": why,
        "budget": budget_row_of(sample),
        "context": sample.dataset.manifest.context,
        "media": [(item, describe_item(item), pictures_of(sample, number)) for number, item in enumerate(shown)],
        "runs": runs_of(sample, max_runs=80, max_run_tokens=300),
        "bands": list(zip(starts, sample.item_stops.tolist(), starts[1:], strict=False))[:_MAX_ITEMS],
    }
