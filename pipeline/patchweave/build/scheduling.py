"""Turns the inputs that need work into units, so that each item is decoded once and earlier media is not copied."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from patchweave.build.listing import Inputs
from patchweave.build.unit import Unit
from patchweave.errors import Rejection
from patchweave.samples import Sample
from patchweave.state.earlier import NOWHERE, Earlier
from patchweave.state.ids import Ids
from patchweave.state.inputs import ABSENT, Flag, Indices, has
from patchweave.state.units import Seconds, cut_units, first_uses, sharing_groups

_BORROWING_SHARE = 0.03  # of the time that decoding an item would take
_CLAIMED_AT_ONCE = 2**18
_REJECTED = -1  # in place of the number of a repeated id


@dataclass(frozen=True, slots=True)
class Cut:
    rows: Indices  # among the listed inputs
    seconds: float
    media_file: int = NOWHERE  # the earlier one that holds all their items


def cut_segment(listed: Inputs, chosen: Indices, earlier: Earlier, max_inputs: int, is_last: bool) -> Iterator[Cut]:
    """Cut some inputs into units. Those whose items all lie in one earlier media file get units of their own."""
    seconds, homes, *links = _weigh(listed, chosen, earlier)
    groups = sharing_groups(len(chosen), *links)
    del links
    order = np.argsort(homes, kind="stable").astype(np.int32)
    for members in np.split(order, 1 + np.flatnonzero(np.diff(homes[order]))) if len(chosen) else ():
        home = int(homes[members[0]])
        for unit in cut_units(seconds[members], groups[members], max_inputs, is_last and home == NOWHERE):
            yield Cut(chosen[members[unit]], float(seconds[members[unit]].sum()), home)


def _weigh(listed: Inputs, chosen: Indices, earlier: Earlier) -> tuple[Seconds, Indices, Indices, Indices]:
    """Return each input's work and the earlier file that has all its items, then what `sharing_groups` takes."""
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


class Naming:
    """Gives the new inputs of a wave their ids."""

    def __init__(self, listed: Inputs, rejects_repeats: bool) -> None:
        self._listed, self._rejects_repeats = listed, rejects_repeats
        self._numbers = np.zeros(len(listed), np.int32)
        self._first_uses: dict[int, int] = {}

    def claim(self, ids: Ids, chosen: Indices) -> None:
        rows = self._listed.rows
        wanted = rows["id"][chosen]
        for start in range(0, len(chosen), _CLAIMED_AT_ONCE):
            piece = slice(start, start + _CLAIMED_AT_ONCE)
            rows["id"][chosen[piece]], self._numbers[chosen[piece]] = ids.claim(wanted[piece])
        if self._rejects_repeats:
            is_rejected = (self._numbers[chosen] > 0) & has(rows, Flag.has_given_id)[chosen]
            self._numbers[chosen[is_rejected]] = _REJECTED
            firsts = np.flatnonzero((self._numbers[chosen] == 0) & np.isin(wanted, wanted[is_rejected]))
            by_id = dict(zip(wanted[firsts].tolist(), chosen[firsts].tolist(), strict=True))
            repeats = zip(chosen[is_rejected].tolist(), wanted[is_rejected].tolist(), strict=True)
            self._first_uses |= {row: by_id[value] for row, value in repeats if value in by_id}

    def unit_of(self, chosen: Indices) -> Unit:
        """Return a unit of those inputs, with what it needs to name them."""
        pickles, numbers = self._listed.pickles(chosen), self._numbers[chosen]
        for place in np.flatnonzero(numbers == _REJECTED).tolist():
            pickles[place] = pickle.dumps(self._rejected(pickle.loads(pickles[place]), int(chosen[place])))
        return Unit(pickles, {place: int(numbers[place]) for place in np.flatnonzero(numbers > 0).tolist()})

    def _rejected(self, sample: Sample, row: int) -> Sample:
        where = "in an earlier build"
        if row in self._first_uses:
            where = f"at {pickle.loads(self._listed.pickles(np.array([self._first_uses[row]]))[0]).origin}"
        message = f"{sample.origin}: duplicate id, first used {where}; --duplicate-ids rename keeps both"
        return replace(sample, problem=Rejection("duplicate", message))
