"""The worker's side of `count`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from patchweave import watchdog
from patchweave.errors import SampleError
from patchweave.media.items import Probe
from patchweave.options import Options
from patchweave.plan.budget import BudgetRow, rejected_row
from patchweave.plan.facts import ImageFacts, VideoFacts
from patchweave.plan.profile import Profile
from patchweave.run.prepare import Tokeniser, prepare, prober
from patchweave.run.units import Unit
from patchweave.samples import Media
from patchweave.sequence.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True, eq=False)
class CountJob:
    options: Options
    profiles: tuple[Profile, ...]
    vocabularies: tuple[Vocabulary | None, ...]  # None where there is no text
    keep_facts: bool


@dataclass(frozen=True, slots=True)
class Counted:
    rows: list[BudgetRow]  # for each sample, one for each profile
    facts: list[ImageFacts | VideoFacts]  # of a lone sample's items


@functools.lru_cache(maxsize=1)
def _tokenisers(job: CountJob) -> list[Tokeniser]:
    return list(map(Tokeniser, job.vocabularies))


def count_unit(job: CountJob, unit: Unit, probe: Callable[[Media], Probe] | None = None) -> Counted:
    # A lone sample's breakdown tries other frame rates, so it needs whole timelines.
    probe = probe or prober(job.options, () if job.keep_facts else job.profiles)
    rows, facts = [], []
    for position, sample in enumerate(unit.samples):
        with watchdog.watching(position):
            for profile, tokenise in zip(job.profiles, _tokenisers(job), strict=True):
                try:
                    prepared = prepare(sample, profile, job.options, tokenise, probe, {})
                except SampleError as error:
                    rows.append(rejected_row(sample.id, profile, str(error)))
                else:
                    rows.append(prepared.budget)
                    facts = [item.facts for item in prepared.probes if job.keep_facts]
    return Counted(rows, facts)
