"""What a check yields."""

from typing import NamedTuple


class Row(NamedTuple):
    what: str
    result: str
    target: str = ""
    is_met: bool | None = None


def under(what, value, limit, unit="s"):
    return Row(what, f"{value:,.{2 if value < 10 else 0}f} {unit}", f"under {limit:g} {unit}", value < limit)


def versus(ours, theirs, unit="s"):
    """Write two figures and their ratio."""
    first, second = (f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}" for value in (ours, theirs))
    return f"{first} against {second} {unit}: {ours / theirs:.2f}x"


def at_most(what, ours, theirs, ratio, unit="s"):
    return Row(what, versus(ours, theirs, unit), f"{ratio:g}x or less", ours <= ratio * theirs)


def at_least(what, ours, theirs, ratio, unit="s"):
    return Row(what, versus(ours, theirs, unit), f"{ratio:g}x or more", ours >= ratio * theirs)
