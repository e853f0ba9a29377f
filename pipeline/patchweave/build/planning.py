"""From a sample to its planned rows and its budget row. `count` and `build` both come through here."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from patchweave.config.settings import Settings
from patchweave.errors import SampleError
from patchweave.media.items import Probe, probe
from patchweave.models.families import FAMILIES
from patchweave.plan.budget import BudgetRow, budget_row
from patchweave.plan.facts import VideoFacts
from patchweave.plan.markers import Spelling
from patchweave.plan.overflow import Framing, ItemPiece, Outcome, Row, apply_policy, items_of
from patchweave.plan.profile import ItemPlan, Profile, plan_image, plan_video, spelling_of
from patchweave.samples import Media, Part, Sample, Text
from patchweave.sequence.assemble import framing_of
from patchweave.sequence.chat import ChatEncoder
from patchweave.sequence.text import TextEncoder, Tokenised, tokenise_parts
from patchweave.sequence.vocabulary import Vocabulary
from patchweave.sources.values import joined

_LOSSES_NAMED = 3


@dataclass(frozen=True, slots=True)
class Prepared:
    budget: BudgetRow
    rows: tuple[Row, ...]
    text: Tokenised
    framing: Framing
    probes: list[Probe]  # by item number


class Tokeniser:
    """Tokenises samples for one profile, and loads each part of the tokenizer when it is first needed.

    With `generation_prompt`, a conversation ends on the opening of an answer.
    """

    def __init__(self, vocabulary: Vocabulary | None, generation_prompt: bool = False) -> None:
        self._vocabulary, self._generation_prompt = vocabulary, generation_prompt
        self._chat: ChatEncoder | None = None

    def __call__(self, sample: Sample, parts: tuple[Part, ...], profile: Profile, plans: list[ItemPlan]) -> Tokenised:
        if not sample.turns:
            return tokenise_parts(parts, lambda text: self.encoder.ids_of(text))
        assert self._vocabulary
        self._chat = self._chat or ChatEncoder(self._vocabulary, self.encoder, profile)
        spellings = [spelling_of(profile, plan) if profile.layout == "inline" else Spelling([]) for plan in plans]
        return self._chat.tokenise(sample, spellings, self._generation_prompt)

    def framing(self, profile: Profile, is_conversation: bool) -> Framing:
        is_exact = self._vocabulary is not None and profile.markers.has_text
        return framing_of(profile, is_conversation, self.encoder.markup_ids if is_exact else None)

    @functools.cached_property
    def encoder(self) -> TextEncoder:
        assert self._vocabulary
        return TextEncoder(self._vocabulary)


def prober(settings: Settings, profiles: Sequence[Profile]) -> Callable[[Media], Probe]:
    """Return a probe that remembers the latest items, which neighbouring samples and several profiles share."""
    # `fit` may ask for other frames than the sampling's, so it needs whole timelines.
    samplings = () if settings.dataset.overflow == "fit" else tuple(profile.sampling for profile in profiles)
    return functools.lru_cache(maxsize=64)(lambda media: probe(media, settings.sources, samplings))


def prepare(
    sample: Sample,
    profile: Profile,
    settings: Settings,
    tokenise: Tokeniser,
    probe_item: Callable[[Media], Probe],
    already_lost: Mapping[Media, str],
) -> Prepared:
    """Probe, plan and tokenise a sample, and apply the overflow policy. Raises SampleError to reject it."""
    if sample.problem:
        raise SampleError(*sample.problem)
    lost = dict(already_lost)
    several = sum(isinstance(part, Media) and part.kind == "image" for part in sample.parts) > 1
    parts: list[Part] = []
    probes: list[Probe] = []
    plans: list[ItemPlan] = []
    for part in sample.parts:
        if isinstance(part, Text):
            parts.append(part)
        elif part not in lost:
            try:
                item = probe_item(part)
                plans.append(_plan(profile, item, several))
            except SampleError as error:
                lost[part] = lose(sample, error)
            else:
                parts.append(part)
                probes.append(item)
    parts = parts if sample.separator is None else list(joined(parts, sample.separator))
    notes = [sample.note, _lost_note(lost)]
    if not parts:
        raise SampleError("missing", f"{sample.origin}: nothing is left of it: {notes[1]}")
    try:
        text = tokenise(sample, tuple(parts), profile, plans)
    except SampleError as error:
        raise SampleError(*error.rejection.at(sample.origin)) from None

    framing = tokenise.framing(profile, bool(sample.turns))
    row = tuple(ItemPiece(p, plans[p], *text.item_edges.get(p, ())) if isinstance(p, int) else p for p in text.order)
    outcome = apply_policy(
        settings.dataset.overflow,
        row,
        framing,
        profile,
        lambda number, *caps: _plan(profile, probes[number], several, *caps),
    )
    if outcome.status == "truncated" and any(text.loss) and not _bears_loss(outcome.rows[0], text, framing):
        outcome = Outcome("dropped", f"{outcome.reason}, which left nothing that bears loss", ())
    if several and profile.several_geometry and any(map(_has_one_image, outcome.rows)):
        outcome = Outcome(
            "dropped", f"{outcome.reason}, which left alone a picture that was sized as one of several", ()
        )
    if (
        profile.checkpoint
        and not FAMILIES[profile.family or ""].video_processor
        and any(p.kind == "video" for p in plans)
    ):
        notes.append("this model takes no video, so each frame is shown as a picture")
    budget = budget_row(
        sample.id,
        profile,
        outcome,
        framing,
        is_text=text.is_text,
        whole=row,
        lost_items=len(lost),
        image_bytes=sum(item.media.blobs[0].size for item in probes if item.media.kind == "image"),
        notes=[*notes, text.note],
    )
    return Prepared(budget, outcome.rows, text, framing, probes)


def lose(sample: Sample, error: SampleError) -> str:
    """Return why a web document goes without an item. Reject any other sample, which would describe an absent one."""
    if sample.separator is None:
        where = "" if str(error).startswith(sample.origin) else f"{sample.origin}: "
        raise SampleError(error.rejection.kind, f"{where}{error}") from None
    return str(error)


def _plan(
    profile: Profile, item: Probe, several: bool, max_frames: int | None = None, max_tokens: int | None = None
) -> ItemPlan:
    try:
        if isinstance(item.facts, VideoFacts):
            media, is_list = item.media, item.media.frame_rate is not None
            return plan_video(profile, item.facts, media.start, media.end, max_frames, max_tokens, is_list)
        return plan_image(profile, item.facts, several, max_tokens)
    except SampleError as error:
        raise SampleError(*error.rejection.at(item.media.name)) from None


def _lost_note(lost: Mapping[Media, str]) -> str:
    if not lost:
        return ""
    causes = list(lost.values())
    return f"lost {len(causes)} image(s), each with its tag ({'; '.join(causes[:_LOSSES_NAMED])})"


def _has_one_image(row: Row) -> bool:
    return sum(item.plan.kind == "image" for item in items_of(row)) == 1


def _bears_loss(row: Row, text: Tokenised, framing: Framing) -> bool:
    return framing.eos or any(any(text.loss[p.start : p.stop]) for p in row if not isinstance(p, ItemPiece))
