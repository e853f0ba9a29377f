"""Turns the inputs that need work into units, so that each item is decoded once and earlier media is not copied."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from patchweave.build.listed import Inputs
from patchweave.build.naming import Naming
from patchweave.build.unit import Edit, Unit
from patchweave.config.settings import Settings
from patchweave.plan.groups import first_uses, indices_by_value, linked_groups
from patchweave.state.decide import NO_PARTNER, Action, Decision
from patchweave.state.earlier import NOWHERE, Earlier, Shelf, shelf_of
from patchweave.state.inputs import ABSENT, UNKNOWN, Flag, Indices, Mask, has
from patchweave.state.ledger import Ledger
from patchweave.state.units import Seconds, cut_units

_BORROWING_SHARE = 0.03  # of the time that decoding an item would take


@dataclass(frozen=True, slots=True)
class Cut:
    rows: Indices  # among the listed inputs
    seconds: float
    media_file: int = NOWHERE  # the earlier one that holds all their items


class Schedule:
    """The units of one wave, by the number that each one's shard will have."""

    def __init__(
        self,
        listed: Inputs,
        decision: Decision,
        ledger: Ledger,
        reused: Sequence[Shelf],
        settings: Settings,
        is_last: bool,
    ) -> None:
        self._listed, self._decision, self._built = listed, decision, ledger.built
        self._earlier = _earlier(listed, decision, ledger, reused)
        has_work, is_known = decision.has_work, decision.partners != NO_PARTNER
        # Cutting as a stopped build did, and leaving out what it finished, gives the bytes of an unbroken build.
        is_cut = has_work.copy()
        is_cut[is_known] |= has(self._built.inputs, Flag.is_recent)[decision.partners[is_known]]
        segments = list(itertools.pairwise([0, *listed.segment_stops]))
        self.cuts: dict[int, Cut] = {}
        for start, stop in segments:
            chosen, ends_all = _indices(is_cut, start, stop), is_last and stop == len(listed)
            for cut in _cut_segment(listed, chosen, self._earlier, settings.job.shard_samples, ends_all):
                if len(rows := cut.rows[has_work[cut.rows]]):
                    self.cuts[ledger.take_number()] = Cut(rows, cut.seconds, cut.media_file)
        self._naming = Naming(listed, settings.sources.duplicate_ids == "reject")
        for start, stop in segments:
            self._naming.claim(ledger.ids, _indices(has_work & ~is_known, start, stop))

    def unit(self, number: int) -> tuple[Unit, Indices]:
        """Return a unit, and for each of its inputs the built one that it would replace."""
        listed, built, cut = self._listed, self._built, self.cuts[number]
        partners, positions = self._decision.partners[cut.rows], listed.rows["position"][cut.rows]
        is_edit = partners != NO_PARTNER
        positions[is_edit] = built.inputs["position"][partners[is_edit]]  # an edit keeps its place and its id
        order = np.argsort(positions, kind="stable")
        chosen, partners = cut.rows[order], partners[order]
        inputs, edits = listed.rows.take(chosen), {}
        inputs["position"] = positions[order]
        for place in np.flatnonzero(partners != NO_PARTNER).tolist():
            before = built.inputs[partners[place]]
            edits[place] = Edit(*built.locate(int(partners[place])), int(before["lost"]))
            inputs["id"][place] = before["id"]
        contents = listed.items["content"][listed.items_of(chosen)[0]]
        earlier = self._earlier.holdings(contents[contents != UNKNOWN], cut.media_file)
        named = self._naming.unit_of(chosen)
        return replace(named, number=number, inputs=inputs.tobytes(), edits=edits, earlier=earlier), partners


def _indices(mask: Mask, start: int, stop: int) -> Indices:
    return np.arange(start, stop, dtype=np.int32)[mask[start:stop]]


def _earlier(listed: Inputs, decision: Decision, ledger: Ledger, reused: Sequence[Shelf]) -> Earlier:
    """Index the stored items that these inputs could use.

    An unbroken build would not have had those of a stopped one, so they count only if its inputs have changed since.
    """
    own, is_touched = shelf_of(ledger.built), ~np.isin(decision.built, (Action.undecided, Action.keep))
    with_recent = bool((has(ledger.built.inputs, Flag.is_recent) & is_touched).any())
    is_sound = np.array([media.file.path not in ledger.damaged_media for media in own.media], bool)
    shelves = [(own, is_sound & (with_recent | ~ledger.is_recent))]
    return Earlier(shelves + [(shelf, np.ones(len(shelf.media), bool)) for shelf in reused], listed.items["content"])


def _cut_segment(listed: Inputs, chosen: Indices, earlier: Earlier, max_inputs: int, is_last: bool) -> Iterator[Cut]:
    """Cut some inputs into units. Those whose items all lie in one earlier media file get units of their own."""
    seconds, homes, *links = _weigh(listed, chosen, earlier)
    groups = linked_groups(len(chosen), *links)
    for members in indices_by_value(homes):
        home = int(homes[members[0]])
        for unit in cut_units(seconds[members], groups[members], max_inputs, is_last and home == NOWHERE):
            yield Cut(chosen[members[unit]], float(seconds[members[unit]].sum()), home)


def _weigh(listed: Inputs, chosen: Indices, earlier: Earlier) -> tuple[Seconds, Indices, Indices, Indices]:
    """Return each input's work and the earlier file that has all its items, then the inputs that share an item."""
    indices, owners = listed.items_of(chosen)
    is_found = listed.items["content"][indices] != ABSENT
    indices, owners = indices[is_found], owners[is_found]
    firsts, files = first_uses(listed.items["stamp"][indices]), earlier.file_of(listed.items, indices)
    decoding = listed.items["seconds"][indices]
    decoding[firsts != np.arange(len(firsts), dtype=np.int32)] = 0
    decoding[files != NOWHERE] *= _BORROWING_SHARE
    seconds, homes = listed.rows["seconds"][chosen], np.full(len(chosen), NOWHERE, np.int32)
    np.add.at(seconds, owners, decoding)
    homes[owners] = files
    homes[owners[homes[owners] != files]] = NOWHERE
    return seconds, homes, owners, owners[firsts]
