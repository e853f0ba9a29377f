"""The pure function behind every build: what is listed now and what was built go in, and what to do comes out.

docs/rebuilding.md states the rules.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from patchweave.config.settings import JobSettings
from patchweave.errors import SourceError
from patchweave.state.inputs import INPUT, UNKNOWN, Flag, Hashes, Indices, Mask, Rows, has, mixed, version_of

NO_PARTNER = -1


class Action(IntEnum):
    undecided = 0  # a built input that later records of a stream may still match
    keep = 1
    build = 2  # for a built input: it goes once its new version is built
    rewrite_text = 3  # the same, but its media has not changed
    vanished = 4  # it stays, although the sources have lost some or all of it
    remove = 5
    wait = 6  # for a file that is still being written


@dataclass(frozen=True, slots=True)
class Decision:
    listed: NDArray[np.uint8]  # an Action for each listed input
    built: NDArray[np.uint8]  # and for each built one
    partners: Indices  # for each listed input, the built one that it is or replaces

    @property
    def has_work(self) -> Mask:
        return np.asarray((self.listed == Action.build) | (self.listed == Action.rewrite_text))


def decide(
    listed: Rows, built: Rows, settings: JobSettings, sources: Indices | None, is_open: Mask | None = None
) -> Decision:
    """Say what a build does with each input.

    `sources` are the hashes of this run's sources, or None while more inputs may follow. Only the built inputs in
    `is_open` are considered. Raises SourceError for a `prune` that looks like an accident.
    """
    is_open = np.ones(len(built), bool) if is_open is None else is_open
    partners = _partners(listed, built, is_open)
    (paired,) = np.nonzero(partners != NO_PARTNER)
    on_listed = np.where(has(listed, Flag.is_unsettled), np.uint8(Action.wait), np.uint8(Action.build))
    on_built = np.zeros(len(built), np.uint8)
    for start in range(0, len(paired), 2**16):  # in pieces, since whole rows are copied
        rows = paired[start : start + 2**16]
        on_built[partners[rows]] = on_listed[rows] = _action_on_pairs(listed[rows], built[partners[rows]], settings)
    # A rejection holds nothing worth keeping, so whatever follows it is simply a new input.
    (renewed,) = np.nonzero(on_listed == Action.remove)
    on_listed[renewed], partners[renewed] = Action.build, NO_PARTNER
    if sources is not None:
        is_gone = is_open & (on_built == Action.undecided)
        is_stale_rejection = ~has(built, Flag.has_sample) & np.isin(built["source"], sources)
        on_built[is_gone] = Action.vanished
        on_built[is_gone & (is_stale_rejection | settings.prune)] = Action.remove
        on_built[is_gone & has(built, Flag.in_stream)] = Action.keep
    decision = Decision(on_listed, on_built, partners)
    if settings.prune and not settings.force_prune:
        _refuse_rash_prune(listed, built, decision)
    return decision


def pair(left: Hashes, right: Hashes) -> tuple[Indices, Indices]:
    """Match the k-th occurrence of each value on the left with its k-th on the right, and return their indices."""
    left_order, right_order = np.argsort(left, kind="stable"), np.argsort(right, kind="stable")
    left, right = left[left_order], right[right_order]
    places = np.searchsorted(right, left) + np.arange(len(left)) - np.searchsorted(left, left)
    found = places < np.searchsorted(right, left, side="right")
    return left_order[found], right_order[places[found]]


def _partners(listed: Rows, built: Rows, is_open: Mask) -> Indices:
    """Find the built input that each listed one is. Surer matches come first, and take their inputs out of the rest."""
    partners, is_free = np.full(len(listed), NO_PARTNER, np.int32), is_open.copy()
    if not (len(listed) and is_free.any()):
        return partners
    is_hashed, is_sealed = listed["content"] != UNKNOWN, has(listed, Flag.in_tar | Flag.in_stream)
    can_move, could_move = ~has(listed, Flag.in_stream), ~has(built, Flag.in_stream)
    was_rejected = ~has(built, Flag.has_sample)
    rules: list[tuple[tuple[str, ...], Mask | bool, Mask | bool]] = [
        (("place", "stamp", "text", "position"), True, has(built, Flag.is_recent)),  # tells exact repeats apart
        (("place", "stamp", "text"), True, True),  # unchanged
        (("place", "content", "text"), is_hashed, True),  # touched
        (("place", "stamp"), True, True),  # new text
        (("place", "content"), is_hashed, True),
        # New media. Tars and streams start their keys again, so there it makes a new input.
        (("place", "text"), ~is_sealed, True),
        (("place",), ~is_sealed, True),
        (("place",), True, was_rejected),
        (("label", "content", "text"), is_hashed & can_move, could_move),  # moved
        (("label", "version"), can_move, could_move & (built["declined"] != 0)),  # moved, after it had lost something
        (("id",), can_move, was_rejected & could_move),
        (("source", "label", "text"), listed["missing"] != 0, could_move),  # a file of it is gone
        # A bare picture that a table now gives text to
        (("source", "content"), is_hashed & can_move & (listed["items"] > 0), could_move & ~has(built, Flag.has_text)),
    ]
    now = {name: listed[name] for name in INPUT.names or ()} | {"version": version_of(listed)}
    before = {name: built[name] for name in INPUT.names or ()} | {"version": built["declined"]}
    for columns, listed_may, built_may in rules:
        rights = np.flatnonzero(is_free & built_may)
        lefts = np.flatnonzero((partners == NO_PARTNER) & listed_may) if len(rights) else rights
        if len(lefts):
            keys = [
                mixed(*(side[name][chosen] for name in columns)) for side, chosen in ((now, lefts), (before, rights))
            ]
            left, right = pair(*keys)
            partners[lefts[left]], is_free[rights[right]] = rights[right], False
    return partners


def _action_on_pairs(now: Rows, before: Rows, settings: JobSettings) -> NDArray[np.uint8]:
    is_hashed = now["content"] != UNKNOWN
    same_media = (now["stamp"] == before["stamp"]) | (is_hashed & (now["content"] == before["content"]))
    has_sample = has(before, Flag.has_sample)
    became_readable = has(before, Flag.is_unreadable) & ~has(now, Flag.is_unreadable) & is_hashed
    is_retried = became_readable | (settings.retry & (~has_sample | (before["lost"] > 0)))
    is_stale = is_retried | has(before, Flag.is_outdated | Flag.is_damaged)
    is_poorer = (
        has(now, Flag.is_faulty)
        | (now["missing"] & ~before["missing"] != 0)
        | (has(before, Flag.has_text) & ~has(now, Flag.has_text))
        | ((version_of(now) == before["declined"]) & (not settings.retry) & ~became_readable)
    )
    cases = [
        (has(now, Flag.is_unsettled), Action.wait),
        (same_media & (now["text"] == before["text"]) & ~is_stale, Action.keep),
        (~has_sample, Action.remove),
        (is_poorer & (has(now, Flag.is_unreadable) | (not settings.prune)), Action.vanished),
        (same_media & ~is_retried & ~has(before, Flag.is_damaged), Action.rewrite_text),
    ]
    return np.select([holds for holds, _ in cases], [action for _, action in cases], Action.build).astype(np.uint8)


def _refuse_rash_prune(listed: Rows, built: Rows, decision: Decision) -> None:
    """An empty mount and a folder that cannot be listed look just like deleted files."""
    has_sample, is_lost = has(built, Flag.has_sample), decision.built == Action.remove
    (edits,) = np.nonzero(decision.has_work & (decision.partners != NO_PARTNER))
    replaced = decision.partners[edits]
    is_bare = np.bitwise_count(listed["missing"][edits]) >= listed["items"][edits].clip(1, 32)
    is_lost[replaced] = has(listed, Flag.is_faulty)[edits] | is_bare
    sources, losses = np.unique(built["source"][is_lost & has_sample], return_counts=True)
    if np.isin(listed["source"][has(listed, Flag.hides_inputs)], sources).any():
        raise SourceError(
            "a folder or tar cannot be read to its end, so --prune cannot tell what is gone; `patchweave count` names "
            "it. Nothing was removed. Make it readable, or add --force-prune."
        )
    held = np.sort(built["source"][has_sample])
    sizes = np.searchsorted(held, sources, side="right") - np.searchsorted(held, sources)
    for lost, size in zip(losses.tolist(), sizes.tolist(), strict=True):
        if 2 * lost > size:
            raise SourceError(
                f"--prune would remove {lost:,} of the {size:,} inputs that were built from one source, so nothing was "
                "removed. If that source is meant to be gone, and is not just unmounted, add --force-prune."
            )


def spare_damaged_shards(decision: Decision, built: Rows, shard_of: Indices) -> None:
    """Leave a damaged shard as it is unless all of it can be built again, so that its intact files are not lost."""
    would_stay = np.isin(decision.built, (Action.vanished, Action.wait, Action.keep))
    is_spared = np.isin(shard_of, shard_of[would_stay & has(built, Flag.is_damaged) & has(built, Flag.has_sample)])
    if is_spared.any():
        decision.built[is_spared & (decision.built != Action.vanished)] = Action.keep
        is_paired = decision.partners != NO_PARTNER
        decision.listed[is_paired & is_spared[decision.partners] & decision.has_work] = Action.wait
    decision.built[has(built, Flag.is_damaged) & ~is_spared & would_stay] = Action.remove


def note_whereabouts(decision: Decision, listed: Rows, built: Rows) -> Indices:
    """Write into `built` where the inputs that stay are now, and return those that this changed.

    The next build then need not hash a touched file again, and can follow a source that moves again.
    """
    changed = []
    for action, names in ((Action.keep, ("stamp", "declined")), (Action.vanished, ("declined",))):
        (rows,) = np.nonzero(decision.listed == action)
        partners = decision.partners[rows]
        for name in ("place", "label", "source", *names):
            is_version = name == "declined" and action == Action.vanished
            values = version_of(listed[rows]) if is_version else listed[name][rows]
            differs = values != built[name][partners]
            built[name][partners[differs]] = values[differs]
            changed.append(partners[differs])
    return np.concatenate(changed)
