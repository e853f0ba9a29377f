"""The driver's side of `count`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from patchweave.errors import UsageError
from patchweave.media.items import Probe
from patchweave.options import Options
from patchweave.plan.facts import ImageFacts, VideoFacts
from patchweave.plan.profile import Markers, Profile
from patchweave.run.count_unit import Counted, CountJob, count_unit
from patchweave.run.inventory import Inventory
from patchweave.run.profiles import resolve_profile
from patchweave.run.progress import OnProgress, Progress
from patchweave.run.units import Unit, count_seconds
from patchweave.run.workers.pool import Pool
from patchweave.run.workers.tasks import Task
from patchweave.samples import Blob, Media, Sample
from patchweave.sequence.vocabulary import Vocabulary, load_vocabulary, with_chat_template
from patchweave.sources.discover import expand_sources


@dataclass(frozen=True, slots=True)
class Count:
    profiles: tuple[Profile, ...]
    inputs: int
    other_files: dict[str, int]
    results: Iterator[Counted]  # in input order, as they are asked for


def resolve_profiles(models: Sequence[str], options: Options) -> tuple[Profile, ...]:
    profiles = tuple(resolve_profile(replace(options, model=model)) for model in dict.fromkeys(models))
    if len({profile.name for profile in profiles}) < len(profiles):
        raise UsageError("two of the models have the same name; give each YAML profile its own `name`")
    return profiles


def count_facts(name: str, facts: ImageFacts | VideoFacts, models: Sequence[str], options: Options) -> Count:
    """For a picture or video that exists only as numbers."""
    profiles = resolve_profiles(models, options)
    media = Media("video" if isinstance(facts, VideoFacts) else "image", name, (Blob(name),))
    job = CountJob(options, profiles, (None,) * len(profiles), keep_facts=True)
    counted = count_unit(job, Unit(0, (Sample(name, name, (media,)),)), lambda _: Probe(media, facts))
    return Count(profiles, 1, {}, iter([counted]))


@contextlib.contextmanager
def counting(
    sources: Sequence[str], models: Sequence[str], options: Options, pool: Pool, on_progress: OnProgress
) -> Iterator[Count]:
    expanded, profiles = expand_sources(sources), resolve_profiles(models, options)
    with Inventory(options, count_seconds) as inventory:
        inventory.read(expanded, pool, 0, lambda count: on_progress(Progress(count)))
        inventory.refuse_empty()
        cuts = inventory.pending_cuts()
        pool.expect([cut.seconds for cut in cuts])
        vocabularies = _vocabularies(profiles, inventory)
        pool.share(CountJob(options, profiles, vocabularies, keep_facts=inventory.size == 1))

        def results() -> Iterator[Counted]:
            units = (Unit(number, inventory.samples(cut)) for number, cut in enumerate(cuts))
            done, seconds = 0, 0.0
            tasks = (Task("patchweave.run.count_unit:count_unit", unit) for unit in units)
            for cut, counted in zip(cuts, pool.map(tasks), strict=True):
                done, seconds = done + cut.inputs, seconds + cut.seconds
                on_progress(Progress(done, inventory.size, seconds / inventory.seconds))
                yield counted

        yield Count(profiles, inventory.size, inventory.other_files, results())


def _vocabularies(profiles: Sequence[Profile], inventory: Inventory) -> tuple[Vocabulary | None, ...]:
    @functools.cache
    def load(reference: str, markers: Markers) -> Vocabulary:
        vocabulary = load_vocabulary(reference, markers)
        return with_chat_template(vocabulary, reference) if inventory.has_conversations else vocabulary

    return tuple(load(profile.tokenizer, profile.markers) if inventory.has_text else None for profile in profiles)
