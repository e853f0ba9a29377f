"""The locks in object stores under which this process writes: its own, or in a worker those of its driver."""

from typing import NamedTuple


class Claim(NamedTuple):
    root: str
    location: str  # of the lock
    token: str


held: list[Claim] = []


def claim_over(location: str) -> Claim | None:
    return next((claim for claim in reversed(held) if location.startswith(f"{claim.root}/")), None)
