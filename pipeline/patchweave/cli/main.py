"""The commands. Results go to stdout and everything else to stderr; 1 means failed and 2 wrong usage."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import click

from patchweave.cli import flags
from patchweave.config.parsing import COMPARABLE
from patchweave.errors import PatchweaveError, UsageError
from patchweave.report.words import inert
from patchweave.version import __version__


def _examples(*commands: str) -> str:
    return "\n  patchweave ".join(("\b\nExamples:", *commands))


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=_examples("demo", "count clips/ --model qwen3-vl", "build photos/ -o dataset/"),
)
@click.version_option(__version__, prog_name="patchweave")
def patchweave() -> None:
    """Images, videos and text to training data for vision-language models."""


def _command(*examples: str) -> Callable[[Callable[..., Any]], click.Command]:
    return patchweave.command(epilog=_examples(*examples))


@_command(
    "build photos/ clips/ -o dataset/",
    "build chats.jsonl -o dataset/ --model HuggingFaceTB/SmolVLM-256M-Instruct",
    "build - -o dataset/ --media photos/ < captions.jsonl",
)
@click.argument("sources", nargs=-1, required=True)
@click.option("-o", "--output", required=True, metavar="OUT", help="Dataset folder, or address in an object store.")
@click.option("--watch", is_flag=True, help="Keep building as files land, until stopped.")
@flags.settings(building=True)
def build(
    sources: tuple[str, ...], output: str, config: str | None, as_json: bool, watch: bool, **settings: Any
) -> None:
    """Build a dataset. Run it again to resume, or to add new inputs.

    A source is a file, folder, glob, manifest, tar or object store's address, or - for JSON Lines on stdin.
    """
    from patchweave.cli.building import build_command

    build_command(sources, output, config, as_json, watch, settings)


@_command(
    "count clips/ --model qwen3-vl --context 128k",
    "count clips/ --model qwen2.5-vl --fps 0.5 --fps 2 --size 448 --size 768",
    "count --resolution 1920x1080 --duration 2h --model gemini",
)
@click.argument("sources", nargs=-1)
@click.option("-o", "--output", metavar="FILE", help="Write the budget as .parquet, .csv or .jsonl.")
@click.option("--resolution", metavar="WxH", help="Count an imagined picture of this size, in place of sources.")
@click.option("--duration", metavar="TIME", help="Make it a video: 90, 90s, 5m, 2h or 1:30:00, at --frame-rate or 30.")
@flags.settings(building=False, repeatable=COMPARABLE)
def count(sources: tuple[str, ...], **arguments: Any) -> None:
    """Count tokens from headers, without decoding."""
    from patchweave.cli.counting import count_command

    count_command(sources, **arguments)


@_command(
    "check chats.jsonl --model HuggingFaceTB/SmolVLM-256M-Instruct",
    "check chats.jsonl --model my-checkpoint/ --size 1024 --samples 32",
)
@click.argument("sources", nargs=-1, required=True)
@click.option("--samples", default=8, show_default=True, type=click.IntRange(1), help="How many to draw at random.")
@flags.settings(building=False)
def check(sources: tuple[str, ...], samples: int, config: str | None, as_json: bool, **settings: Any) -> None:
    """Compare some samples with the checkpoint's own processor."""
    from patchweave.cli.checking import check_command

    check_command(sources, samples, config, as_json, settings)


@_command("models", "models --json")
@flags.as_json
def models(as_json: bool) -> None:
    """List the checkpoint families and the profiles."""
    from patchweave.cli.models import models_command

    models_command(as_json)


@_command("show dataset/", "show dataset/ photos/dog.jpg")
@click.argument("dataset")
@click.argument("sample_id", metavar="[ID]", required=False)
@flags.as_json
def show(dataset: str, sample_id: str | None, as_json: bool) -> None:
    """Show a dataset's summary, or one sample with its attachments."""
    from patchweave.cli.inspecting import show_command

    show_command(dataset, sample_id, as_json)


@_command("verify dataset/", "verify s3://bucket/dataset --json")
@click.argument("dataset")
@flags.as_json
def verify(dataset: str, as_json: bool) -> None:
    """Exit 0 only if a dataset is complete and consistent."""
    from patchweave.cli.verifying import verify_command

    verify_command(dataset, as_json)


@_command("report dataset/ -o report.html", "report budget.parquet -o budget.html")
@click.argument("source", metavar="OUT_OR_BUDGET")
@click.option("-o", "--output", default="report.html", metavar="FILE", show_default=True)
@click.option("--id", "ids", multiple=True, metavar="ID", help="Also show this sample; repeatable.")
@click.option("--samples", default=12, show_default=True, help="How many samples to draw at random.")
@click.option("--seed", default=0, show_default=True, help="For that draw.")
def report(source: str, output: str, **selection: Any) -> None:
    """Write one self-contained HTML page about a dataset or a budget file."""
    from patchweave.api import write_report

    write_report(source, output, **selection)
    click.echo(f"Wrote {inert(output)}")


@_command("demo", "demo my-demo/ --weights seeded")
@click.argument("folder", metavar="[DIR]", default="patchweave-demo")
@click.option("-o", "--output", metavar="OUT", help="Where the dataset goes.  [DIR/dataset]")
@click.option("--weights", metavar="NAME", help="Hub name, folder, or seeded.")
@click.option("--tokenizer", metavar="NAME", help="Hub name, folder or tokenizer.json.")
def demo(folder: str, output: str | None, **settings: Any) -> None:
    """Draw sample images and a clip, build them, and show the result."""
    from patchweave.cli.demo import demo_command

    demo_command(folder, output, settings)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(inert(record.getMessage(), keep_lines=True), err=True)


def main() -> None:
    # This process does no heavy arithmetic, and thread pools and arenas only slow its start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    atexit.register(gc.freeze)  # the collection at exit takes a tenth of a short command's time
    logging.getLogger("patchweave").addHandler(_LogLines())
    try:
        patchweave(standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (PatchweaveError, OSError) as error:
        click.echo(f"error: {inert(str(error), keep_lines=True)}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except click.Abort:
        click.echo("Stopped. A build resumes when you run it again.", err=True)
        sys.exit(130)
