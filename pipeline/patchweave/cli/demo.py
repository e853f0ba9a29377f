"""`patchweave demo`: builds a little dataset and writes its report."""

from pathlib import Path
from typing import Any

import click

from patchweave import api
from patchweave.cli.building import print_build
from patchweave.cli.demo_media import MARK, draw_media
from patchweave.errors import UsageError
from patchweave.report.sample import print_sample
from patchweave.report.words import inert


def demo_command(folder: str, output: str | None, settings: dict[str, Any]) -> None:
    media = Path(folder).expanduser() / "media"
    if not (media / f".{MARK}").exists():
        if media.exists() and any(media.iterdir()):
            raise UsageError(f"{media} holds other files; give the demo a new folder")
        draw_media(media)
    dataset, page = output or str(media.parent / "dataset"), media.parent / "report.html"
    print_build(api.build(media / "samples.jsonl", dataset, ray="local", **settings), as_json=False)
    click.echo()
    print_sample(api.open(dataset)["two-skies"])
    api.write_report(dataset, page)
    click.echo(f"\nOpen {inert(str(page))} to see what the model will see.")
