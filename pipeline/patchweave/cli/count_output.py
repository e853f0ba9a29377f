"""Prints and saves what `patchweave count` found."""

import contextlib
import itertools
from collections.abc import Iterator

from msgspec.structs import asdict

from patchweave.build.counting import Count, Counted
from patchweave.cli.flags import print_json
from patchweave.report.breakdown import break_down
from patchweave.report.budget_files import writing_budget
from patchweave.report.counts import print_breakdowns, print_comparison, print_notes, print_statistics
from patchweave.report.statistics import disk_bytes, gather
from patchweave.shards.schema import budget_table


def show_count(count: Count, output: str | None, as_json: bool, only_compares: bool) -> bool:
    """Print a count, and save its budget at `output`. Return whether any input could be counted."""
    with writing_budget(output) if output else contextlib.nullcontext(lambda rows: None) as write:

        def results() -> Iterator[Counted]:
            for counted in count.results:
                write(counted.rows)
                yield counted

        if count.inputs == 1 and (as_json or not only_compares):
            return _print_one(count, results(), as_json)
        return _print_many(count, results(), as_json, only_compares)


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
