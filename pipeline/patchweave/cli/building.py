"""`patchweave build`"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from patchweave import api
from patchweave.cli.flags import print_json
from patchweave.report.progress import progress_bar
from patchweave.report.words import counted, in_time
from patchweave.run.entry import NothingKept, run_watch

if TYPE_CHECKING:
    from patchweave.run.builder import BuildSummary


def build_command(
    sources: Sequence[str], output: str, config: str | None, as_json: bool, watch: bool, settings: dict[str, Any]
) -> None:
    if watch:
        with progress_bar() as on_progress:
            for summary in run_watch(sources, output, api.gather_options(config, settings)[0], on_progress):
                print_build(summary, as_json)
    try:
        print_build(api.build(sources, output, config=config, **settings), as_json)
    except NothingKept as error:
        if as_json:
            print_json(error.summary)
        raise


def print_build(summary: "BuildSummary", as_json: bool) -> None:
    if as_json:
        print_json(summary)
        return
    from patchweave.report.terminal import print_summary

    print_summary(
        summary, f"Built {counted(summary.samples, 'sample')} into {summary.output} in {in_time(summary.seconds)}"
    )
