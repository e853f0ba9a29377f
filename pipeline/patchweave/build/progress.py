"""How a run tells whoever is watching where it stands."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Progress:
    done: int  # inputs
    total: int | None = None  # None while the sources are being listed
    fraction: float = 0  # of the estimated work, since one video outweighs many photos
    built: int = 0  # inputs, while the sources are still being listed


OnProgress = Callable[[Progress], None]
