"""`patchweave verify`"""

import sys

import click

from patchweave import api
from patchweave.cli.flags import print_json
from patchweave.report.summary import vanished_notice
from patchweave.report.words import counted, inert


def verify_command(location: str, as_json: bool) -> None:
    result = api.verify(location)
    lines = list(result.problems)
    if result.damaged_shards:
        lines.append(f"Run the same build again to redo {counted(len(result.damaged_shards), 'damaged shard')}.")
    if not result.problems:
        size = f"{counted(result.samples, 'sample')} in {counted(result.shards, 'shard')}"
        lines.append(f"{location} is complete and consistent: {size}")
    if result.vanished:
        lines.append(vanished_notice(result.vanished))
    print_json(result) if as_json else click.echo("\n".join(map(inert, lines)))
    sys.exit(1 if result.problems else 0)
