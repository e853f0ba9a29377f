"""Finds which of many things belong together, given as arrays of their indices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.signedinteger[Any]]


def indices_by_value(values: NDArray[Any]) -> list[Indices]:
    """Return, for each distinct value from the lowest up, the indices at which it stands."""
    order = np.argsort(values, kind="stable")
    return np.split(order, 1 + np.flatnonzero(np.diff(values[order]))) if len(order) else []


def first_uses(keys: NDArray[Any]) -> Indices:
    """Return, for each key, the index of the first that equals it."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    keys = keys[order]
    starts = np.arange(len(order), dtype=np.int32)
    starts[1:] *= keys[1:] != keys[:-1]
    firsts = np.empty_like(order)
    firsts[order] = order[np.maximum.accumulate(starts, out=starts)]
    return firsts


def linked_groups(count: int, left: Indices, right: Indices) -> Indices:
    """Label each of `count` things with the first that a chain of links leads to. A link is a left and its right."""
    parents = np.arange(count, dtype=np.int32)
    join_groups(parents, left, right)
    return roots_of(parents, np.arange(count))


def join_groups(parents: Indices, left: Indices, right: Indices) -> None:
    """Add some links to `parents`, which leads from each thing towards the first of its group."""
    while (apart := left != right).any():
        left, right = np.split(roots_of(parents, np.concatenate([left[apart], right[apart]])), 2)
        np.minimum.at(parents, np.maximum(left, right), np.minimum(left, right))


def roots_of(parents: Indices, things: Indices) -> Indices:
    """Return the first of each thing's group, and shorten the way there."""
    while not np.array_equal(roots := parents[nearer := parents[things]], nearer):
        parents[things] = roots
    return roots
