"""`count`: budget rows from headers alone, through the planner that `build` uses."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from patchweave import watchdog
from patchweave.build.planning import Tokeniser, prepare, prober
from patchweave.build.progress import OnProgress, Progress
from patchweave.build.unit import blame
from patchweave.config.settings import Settings
from patchweave.errors import SampleError, UsageError
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers
from patchweave.media.items import Probe
from patchweave.models.resolve import resolve_profile
from patchweave.plan.budget import BudgetRow, rejected_row
from patchweave.plan.facts import ImageFacts, VideoFacts
from patchweave.plan.profile import Markers, Profile
from patchweave.samples import Blob, Media, Sample
from patchweave.sequence.vocabulary import Vocabulary, load_vocabulary, with_chat_template
from patchweave.shards.schema import budget_table
from patchweave.sources.discover import expand_sources
from patchweave.state.inventory import Inventory
from patchweave.state.units import Unit, count_seconds


@dataclass(frozen=True, slots=True, eq=False)
class CountJob:
    settings: Settings
    profiles: tuple[Profile, ...]
    vocabularies: tuple[Vocabulary | None, ...]  # None where there is no text
    keep_facts: bool


@dataclass(frozen=True, slots=True)
class Counted:
    rows: list[BudgetRow]  # for each sample, one for each profile
    facts: list[ImageFacts | VideoFacts]  # of a lone sample's items


@dataclass(frozen=True, slots=True)
class Count:
    profiles: tuple[Profile, ...]
    inputs: int
    other_files: dict[str, int]
    results: Iterator[Counted]  # in input order, as they are asked for

    def table(self) -> Any:
        return pa.concat_tables(budget_table(counted.rows) for counted in self.results)


@contextlib.contextmanager
def count_sources(
    sources: Sequence[str], variants: Sequence[Settings], workers: Workers, on_progress: OnProgress
) -> Iterator[Count]:
    """List the sources, and have workers count them as the results are asked for."""
    expanded, profiles = expand_sources(sources), _profiles(variants)
    with Inventory(variants[0], count_seconds) as inventory:
        inventory.read(expanded, workers, 0, lambda count: on_progress(Progress(count)))
        inventory.refuse_empty()
        cuts = inventory.pending_cuts()
        workers.start(inventory.seconds)
        workers.share(CountJob(variants[0], profiles, _vocabularies(profiles, inventory), inventory.size == 1))

        def results() -> Iterator[Counted]:
            done, seconds = 0, 0.0
            tasks = (Task(count_unit, Unit(0, inventory.samples(cut)), blame=blame) for cut in cuts)
            for cut, counted in zip(cuts, workers.map(tasks), strict=True):
                done, seconds = done + cut.inputs, seconds + cut.seconds
                on_progress(Progress(done, inventory.size, seconds / inventory.seconds))
                yield counted

        yield Count(profiles, inventory.size, inventory.other_files, results())


def count_facts(name: str, facts: ImageFacts | VideoFacts, variants: Sequence[Settings]) -> Count:
    """Count a picture or video that exists only as numbers."""
    profiles = _profiles(variants)
    media = Media("video" if isinstance(facts, VideoFacts) else "image", name, (Blob(name),))
    job = CountJob(variants[0], profiles, (None,) * len(profiles), keep_facts=True)
    counted = count_unit(job, Unit(0, (Sample(name, name, (media,)),)), lambda _: Probe(media, facts))
    return Count(profiles, 1, {}, iter([counted]))


def count_unit(job: CountJob, unit: Unit, probe: Callable[[Media], Probe] | None = None) -> Counted:
    """Plan each sample of a unit under every profile. This is a worker's task."""
    # A lone sample's breakdown tries other frame rates, so it needs whole timelines.
    probe = probe or prober(job.settings, () if job.keep_facts else job.profiles)
    rows, facts = [], []
    for position, sample in enumerate(unit.samples):
        with watchdog.watching(position):
            for profile, tokenise in zip(job.profiles, _tokenisers(job), strict=True):
                try:
                    prepared = prepare(sample, profile, job.settings, tokenise, probe, {})
                except SampleError as error:
                    rows.append(rejected_row(sample.id, profile, error.rejection))
                else:
                    rows.append(prepared.budget)
                    facts = [item.facts for item in prepared.probes if job.keep_facts]
    return Counted(rows, facts)


@functools.lru_cache(maxsize=1)
def _tokenisers(job: CountJob) -> list[Tokeniser]:
    return list(map(Tokeniser, job.vocabularies))


def _profiles(variants: Sequence[Settings]) -> tuple[Profile, ...]:
    profiles = tuple(resolve_profile(settings.dataset) for settings in variants)
    if len({profile.name for profile in profiles}) < len(profiles):
        raise UsageError("two of the models have the same name; give each YAML profile its own `name`")
    return profiles


def _vocabularies(profiles: Sequence[Profile], inventory: Inventory) -> tuple[Vocabulary | None, ...]:
    @functools.cache
    def load(reference: str, markers: Markers) -> Vocabulary:
        vocabulary = load_vocabulary(reference, markers)
        return with_chat_template(vocabulary, reference) if inventory.has_conversations else vocabulary

    return tuple(load(profile.tokenizer, profile.markers) if inventory.has_text else None for profile in profiles)
