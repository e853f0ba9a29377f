"""Sets unchanged inputs aside as they are listed, so that building again takes memory only for what is new."""

import numpy as np

from patchweave.state.inputs import Flag, Hashes, Mask, Rows, has, mixed

_NEEDS_A_DECISION = Flag.is_outdated | Flag.is_damaged | Flag.is_recent | Flag.is_unreadable | Flag.hides_inputs


class Unchanged:
    """Knows the built inputs that `decide` would keep if they were listed just as they were."""

    def __init__(self, built: Rows, is_open: Mask, retry: bool) -> None:
        is_plain = is_open & ~has(built, _NEEDS_A_DECISION | Flag.is_unplaced) & (built["declined"] == 0)
        if retry:
            is_plain &= has(built, Flag.has_sample) & (built["lost"] == 0)
        self._signatures = _signatures(built)
        self._rows = np.argsort(self._signatures).astype(np.int32)
        self._signatures.sort()
        self._is_free = is_plain[self._rows]

    def take(self, listed: Rows) -> tuple[Mask, np.typing.NDArray[np.int32]]:
        """Return which of the listed inputs are unchanged, and the built ones that they are. Each is taken once."""
        is_unchanged = np.zeros(len(listed), bool)
        if not len(self._rows):
            return is_unchanged, self._rows
        signatures, firsts = np.unique(_signatures(listed), return_index=True)
        places = np.searchsorted(self._signatures, signatures).clip(max=len(self._rows) - 1)
        is_alone = np.searchsorted(self._signatures, signatures, "right") == places + 1  # repeats must keep their order
        found = is_alone & self._is_free[places] & (self._signatures[places] == signatures)
        found &= ~has(listed, Flag.is_unsettled)[firsts]
        self._is_free[places[found]], is_unchanged[firsts[found]] = False, True
        return is_unchanged, self._rows[places[found]]


def _signatures(rows: Rows) -> Hashes:
    return mixed(*(rows[name] for name in ("place", "label", "source", "stamp", "text")))
