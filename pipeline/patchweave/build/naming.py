"""Gives new inputs their ids."""

import pickle

import numpy as np
from msgspec.structs import replace

from patchweave.build.listed import Inputs
from patchweave.build.unit import Unit
from patchweave.errors import Rejection
from patchweave.samples import Sample
from patchweave.state.ids import Ids
from patchweave.state.inputs import Flag, Indices, has

_REJECTED = -1  # in place of the number of a repeated id


class Naming:
    """Gives the new inputs of a wave their ids."""

    def __init__(self, listed: Inputs, rejects_repeats: bool) -> None:
        self._listed, self._rejects_repeats = listed, rejects_repeats
        self._numbers = np.zeros(len(listed), np.int32)
        self._first_uses: dict[int, int] = {}

    def claim(self, ids: Ids, chosen: Indices) -> None:
        rows = self._listed.rows
        wanted = rows["id"][chosen]
        rows["id"][chosen], self._numbers[chosen] = ids.claim(wanted)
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
        where = "by an input that was built earlier"
        if row in self._first_uses:
            where = f"at {pickle.loads(self._listed.pickles(np.array([self._first_uses[row]]))[0]).origin}"
        message = f"{sample.origin}: duplicate id, first used {where}; --duplicate-ids rename keeps both"
        return replace(sample, problem=Rejection("duplicate", message))
