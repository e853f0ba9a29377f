"""`count`: budget rows from headers alone, through the planner that `build` uses."""

import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from patchweave import watchdog
from patchweave.build.feed import Feed
from patchweave.build.findings import Findings
from patchweave.build.listed import Inputs, spooled
from patchweave.build.naming import Naming
from patchweave.build.planning import Tokeniser, prepare, prober
from patchweave.build.progress import OnProgress, Progress
from patchweave.build.spool import Spool
from patchweave.build.unit import Unit, blame
from patchweave.config.parsing import COMPARABLE
from patchweave.config.settings import Settings
from patchweave.errors import SampleError, UsageError
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers
from patchweave.media.items import Probe
from patchweave.models.resolve import default_store, resolve_profile
from patchweave.plan.budget import BudgetRow, rejected_row
from patchweave.plan.facts import ImageFacts, VideoFacts
from patchweave.plan.profile import Profile
from patchweave.samples import Blob, Media, Sample
from patchweave.sequence.vocabulary import Vocabulary, vocabulary_of
from patchweave.shards.schema import budget_table
from patchweave.sources.prefetch import prefetched
from patchweave.state.ids import Ids
from patchweave.state.units import cut_units
from patchweave.storage.streams import REMOTE_BUFFER_BYTES
from patchweave.stores.table import store_named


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
    stores: list[str]  # that a build would use
    inputs: int
    other_files: dict[str, int]
    results: Iterator[Counted]  # in input order, as they are asked for
    unused_fields: dict[str, int]

    def table(self) -> Any:
        return pa.concat_tables(budget_table(counted.rows) for counted in self.results)


def count_feed(feed: Feed, variants: Sequence[Settings], workers: Workers, on_progress: OnProgress) -> Count:
    """List the inputs, and have workers count them as the results are asked for."""
    settings, findings = variants[0], Findings()
    feed.sources()
    profiles = _profiles(variants)

    listed = Inputs(Spool())
    for batch in filter(None, feed.batches(settings, workers, findings, 0)):
        listed.add(spooled(batch, listed.spool, findings.inputs))
        findings.add(batch.findings)
        on_progress(Progress(findings.inputs))
    findings.refuse_empty()
    findings.refuse_absent_fields(settings.dataset.keep)
    everything, naming = np.arange(len(listed)), Naming(listed, settings.sources.duplicate_ids == "reject")
    naming.claim(Ids(listed.rows["id"][:0]), everything)
    # A header takes about as long whatever the file's size, unless a video's packets must be read.
    headers = np.where(listed.items["seconds"] > 0.02, 6e-4 + listed.items["seconds"] / 1000, 1e-4)
    seconds = listed.rows["seconds"] + np.bincount(listed.items_of(everything)[1], headers, len(listed))
    cuts = list(cut_units(seconds, everything, settings.job.shard_samples, is_last=True))
    workers.start(total := float(seconds.sum()))
    workers.share(CountJob(settings, profiles, _vocabularies(profiles, findings.has_text), len(listed) == 1))

    def results() -> Iterator[Counted]:
        done = 0.0
        tasks = (Task(count_unit, naming.unit_of(cut), blame=blame) for cut in cuts)
        for cut, counted in zip(cuts, workers.map(tasks), strict=True):
            done += seconds[cut].sum()
            on_progress(Progress(int(cut[-1]) + 1, len(listed), done / total))
            yield counted

    return Count(
        profiles, _stores(profiles, variants), len(listed), findings.other_files, results(), findings.unused_fields
    )


def count_facts(name: str, facts: ImageFacts | VideoFacts, variants: Sequence[Settings]) -> Count:
    """Count a picture or video that exists only as numbers."""
    profiles = _profiles(variants)
    media = Media("video" if isinstance(facts, VideoFacts) else "image", name, (Blob(name),))
    job = CountJob(variants[0], profiles, _vocabularies(profiles, has_text=False), keep_facts=True)
    counted = count_unit(job, Unit([pickle.dumps(Sample(name, name, (media,)))]), lambda _: Probe(media, facts))
    return Count(profiles, _stores(profiles, variants), 1, {}, iter([counted]), {})


def count_unit(job: CountJob, unit: Unit, probe: Callable[[Media], Probe] | None = None) -> Counted:
    """Plan each sample of a unit under every profile. This is a worker's task."""
    # A lone sample's breakdown tries other frame rates, so it needs whole timelines.
    probe = probe or prober(job.settings, () if job.keep_facts else job.profiles)
    rows, facts = [], []
    # Reading a header from an object store would fetch that much of its file anyway.
    for position, sample in enumerate(prefetched(unit.samples(), REMOTE_BUFFER_BYTES)):
        with watchdog.watching(position):
            probe_once = functools.cache(probe)  # the prober forgets, and a sample may have very many items
            for profile, tokenise in zip(job.profiles, _tokenisers(job), strict=True):
                try:
                    prepared = prepare(sample, profile, job.settings, tokenise, probe_once, {})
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
    """A profile for each variant, named by its model and the settings in which the variants differ."""
    values = {name: [getattr(variant.dataset, name) for variant in variants] for name in COMPARABLE if name != "model"}
    compared = [name for name, own in values.items() if len(set(own)) > 1]
    profiles = []
    for number, variant in enumerate(variants):
        profile = resolve_profile(variant.dataset)
        settings = (f" {name}={values[name][number]}".removesuffix(".0") for name in compared)
        profiles.append(replace(profile, name=profile.name + "".join(settings)))
    if len({profile.name for profile in profiles}) < len(profiles):
        raise UsageError("two of the models have the same name; give each YAML profile its own `name`")
    return tuple(profiles)


def _stores(profiles: Sequence[Profile], variants: Sequence[Settings]) -> list[str]:
    settings = (variant.dataset for variant in variants)
    return [store_named(own.store or default_store(p, own)).name for p, own in zip(profiles, settings, strict=True)]


def _vocabularies(profiles: Sequence[Profile], has_text: bool) -> tuple[Vocabulary | None, ...]:
    return tuple(vocabulary_of(p) if has_text or p.counts_with_tokenizer else None for p in profiles)
