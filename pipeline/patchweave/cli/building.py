"""`patchweave build`"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from patchweave import api
from patchweave.api import NothingKept
from patchweave.cli.flags import print_json
from patchweave.report.words import counted, in_time

if TYPE_CHECKING:
    from patchweave.build.summary import BuildSummary


def build_command(
    sources: Sequence[str], output: str, config: str | None, as_json: bool, watch: bool, settings: dict[str, Any]
) -> None:
    show = functools.partial(print_build, as_json=as_json)
    try:
        show(api.build(sources, output, config=config, watch=watch and show, **settings))
    except NothingKept as error:
        if as_json:
            print_json(error.summary)
        raise


def print_build(summary: "BuildSummary", as_json: bool) -> None:
    if as_json:
        print_json(summary)
        return
    from patchweave.report.summary import print_summary

    print_summary(
        summary, f"Built {counted(summary.samples, 'sample')} into {summary.output} in {in_time(summary.seconds)}"
    )
