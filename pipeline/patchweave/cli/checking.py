"""`patchweave check`"""

import random
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from patchweave.build.job import BuildJob, build_job
from patchweave.build.paths import with_absolute_paths
from patchweave.build.sample import Tools
from patchweave.cli.flags import print_json
from patchweave.config.parsing import gather_one
from patchweave.config.settings import Settings
from patchweave.errors import PatchweaveError, UsageError
from patchweave.models import hub
from patchweave.models.resolve import resolve_profile
from patchweave.report.comparison import Comparison, compare
from patchweave.report.words import counted, inert
from patchweave.samples import Sample
from patchweave.sources.discover import read_sources
from patchweave.sources.listing import samples_of
from patchweave.sources.patterns import expand_sources


def check_command(
    sources: Sequence[str], samples: int, config: str | None, as_json: bool, flags: dict[str, Any]
) -> None:
    settings = with_absolute_paths(gather_one(config, flags))
    if not resolve_profile(settings.dataset).checkpoint:
        raise UsageError("check needs --model CHECKPOINT: the folder or hub name of a whole vision-language model")
    # What the processor has no word for is left out: overflow, another layout, and features.
    dataset = replace(settings.dataset, overflow="keep", layout=None, store="encoded")
    with tempfile.TemporaryDirectory(prefix="patchweave-check-") as folder:
        job = build_job(folder, replace(settings, dataset=dataset))
        drawn = _draw(sources, settings, samples)
        tools, processor = Tools(job), _load_processor(job)
        results = [compare(sample, tools, processor) for sample in drawn]
    verdicts = Counter(result.verdict for result in results)
    if as_json:
        print_json({"model": job.profile.name, "processor": type(processor).__name__, "samples": results})
    else:
        click.echo("\n".join(map(_line, results)))
        counts = f"{verdicts['same']} the same, {verdicts['differs']} different, {verdicts['skipped']} skipped"
        click.echo(f"{counted(len(results), 'sample')} against {type(processor).__name__}: {counts}")
    sys.exit(1 if verdicts["differs"] or not verdicts["same"] else 0)


def _draw(sources: Sequence[str], settings: Settings, count: int) -> list[Sample]:
    """Draw samples at random, reading no more of a large source than that many of its stretches."""
    draw = random.Random(settings.dataset.seed)
    entries = list(read_sources(expand_sources(sources), settings, Counter()))
    pool = list(samples_of(draw.sample(entries, min(count, len(entries)))))
    if not pool:
        raise UsageError("the sources have no samples")
    return draw.sample(pool, min(count, len(pool)))


def _load_processor(job: BuildJob) -> Any:
    """Load the checkpoint's own processor. Flags that change it are applied as the dataset would save them."""
    settings = job.settings.dataset
    name, revision = hub.repository_of(hub.pinned(job.profile.checkpoint or ""))
    try:
        from transformers import AutoProcessor

        if not any((settings.size, settings.fps, settings.frames, settings.max_frames, settings.tokenizer)):
            return AutoProcessor.from_pretrained(name, revision=revision)
        for file_name, content in job.files.items():
            Path(job.root, file_name).write_bytes(content)
        return AutoProcessor.from_pretrained(job.root)
    except ImportError as error:
        advice = "check runs the checkpoint's processor, so install patchweave[torch] and what that asks for"
        raise PatchweaveError(f"{advice}: {str(error).strip()}") from None
    except (OSError, ValueError) as error:
        raise PatchweaveError(f"transformers cannot load the processor of {settings.model}: {error}") from None


def _line(result: Comparison) -> str:
    pixels = "" if result.pixel_levels is None else f", pixels {result.pixel_levels:.2f} levels apart"
    measured = f"{counted(result.tokens, 'id')}{pixels}" if result.tokens else ""
    return inert(f"{result.verdict:<8} {result.id}: {'; '.join(filter(None, (result.detail, measured)))}")
