"""`patchweave count`"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import asdict

from patchweave.api import counting
from patchweave.build.counting import Count, Counted, count_facts
from patchweave.cli.flags import print_json
from patchweave.config.parsing import gather_settings
from patchweave.config.settings import Settings
from patchweave.errors import PatchweaveError, UsageError
from patchweave.plan.facts import ImageFacts, steady_video
from patchweave.report.breakdown import break_down
from patchweave.report.budget_files import writing_budget
from patchweave.report.counts import print_breakdowns, print_comparison, print_notes, print_statistics
from patchweave.report.statistics import disk_bytes, gather
from patchweave.shards.schema import budget_table
from patchweave.storage import files


def count_command(
    sources: Sequence[str],
    output: str | None,
    config: str | None,
    as_json: bool,
    resolution: str | None,
    duration: str | None,
    **settings: Any,
) -> None:
    if not sources and len(settings["size"]) == 1 and "x" in settings["size"][0]:
        (resolution,), settings["size"] = settings["size"], None
    if bool(sources) == bool(resolution) or (duration and not resolution):
        raise UsageError("give sources, or else --resolution WxH, with --duration for a video")
    variants = gather_settings(config, settings)
    with contextlib.ExitStack() as stack:
        if resolution:
            frame_rate = variants[0].sources.frame_rate if settings["frame_rate"] else 30
            count = _imagined(resolution, duration, frame_rate, variants)
        else:
            count = stack.enter_context(counting(sources, variants))
        results = count.results
        if output:
            if files.absolute(output) in map(files.absolute, sources):
                raise UsageError("the budget would overwrite its own source")
            results = _written(results, stack.enter_context(writing_budget(files.absolute(output))))
        # Several values of a setting are there to be compared, and a page for each would bury the table.
        only_compares = len({settings.dataset.model for settings in variants}) < len(variants)
        if count.inputs == 1 and (as_json or not only_compares):
            any_counted = _print_one(count, results, as_json)
        else:
            any_counted = _print_many(count, results, as_json, only_compares)
    if not any_counted:
        raise PatchweaveError("no input could be counted")


def _written(results: Iterator[Counted], write: Any) -> Iterator[Counted]:
    for counted in results:
        write(counted.rows)
        yield counted


def _print_one(count: Count, results: Iterator[Counted], as_json: bool) -> bool:
    (counted,) = results
    breakdowns = list(map(break_down, counted.rows, count.profiles, itertools.repeat(counted.facts)))
    if as_json:
        fits = (
            {
                "highest_fps": b.highest_fps,
                "longest_seconds": b.longest_seconds if b.longest_seconds != float("inf") else None,
            }
            for b in breakdowns
        )
        models = [asdict(row) | fit for row, fit in zip(counted.rows, fits, strict=True)]
        print_json({"inputs": 1, "models": models, "unused_fields": count.unused_fields})
    else:
        print_breakdowns(counted.rows[0].id, breakdowns)
        print_notes(count)
    return any(row.status != "rejected" for row in counted.rows)


def _print_many(count: Count, results: Iterator[Counted], as_json: bool, only_compares: bool) -> bool:
    models = gather(budget_table(counted.rows) for counted in results)
    if as_json:
        summaries = [
            {"model": m.model, "estimate": m.estimate, "context": m.context, "statuses": m.ordered_statuses, **m.sums}
            | {"past_window": m.past_window, "percentiles": m.percentiles, "packed_rows": m.packed_rows()}
            | {"disk_bytes": disk_bytes(m, profile)}
            for m, profile in zip(models, count.profiles, strict=True)
        ]
        passed_over = {"other_files": count.other_files, "unused_fields": count.unused_fields}
        print_json({"inputs": count.inputs, "models": summaries} | passed_over)
    else:
        for model, profile in () if only_compares else zip(models, count.profiles, strict=True):
            print_statistics(model, profile)
        if len(models) > 1:
            print_comparison(models, count)
        print_notes(count, models[0].common_causes if only_compares else ())
    return any(model.statuses["rejected"] < model.inputs for model in models)


def _imagined(resolution: str, duration: str | None, frame_rate: float, variants: Sequence[Settings]) -> Count:
    size = re.fullmatch(r"([1-9]\d{0,5})[xX*]([1-9]\d{0,5})", resolution.strip())
    if not size:
        raise UsageError(f"resolution cannot be {resolution!r}: give it as 1920x1080")
    width, height = int(size[1]), int(size[2])
    if duration is None:
        return count_facts(resolution, ImageFacts(width, height), variants)
    frames = round(parse_duration(duration) * frame_rate)
    if not 0 < frames <= (limit := variants[0].sources.max_video_frames):
        raise UsageError(f"that is {frames:,} frames; it must be from 1 to max_video_frames ({limit:,})")
    return count_facts(resolution, steady_video(width, height, frames, frame_rate), variants)


def parse_duration(text: str) -> float:
    number = r"(\d{1,9}(?:\.\d+)?)"
    clock = re.fullmatch(rf"(?:{number}:)?{number}:{number}", text)
    match = clock or re.fullmatch(rf"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", text.lower().replace(" ", ""))
    if not match:
        raise UsageError(f"duration cannot be {text!r}: give it as 90, 90s, 5m, 2h or 1:30:00")
    return sum(float(value or 0) * unit for value, unit in zip(match.groups(), (3600, 60, 1), strict=True))
