"""Expands the braces in the user's sources, and matches globs."""

import fnmatch
import re
from collections.abc import Sequence

from braceexpand import UnbalancedBracesError, braceexpand

from patchweave.errors import SourceError, UsageError
from patchweave.storage import files

WILDCARD = re.compile(r"[*?[]")


def expand_sources(sources: Sequence[str]) -> list[str]:
    """Return absolute locations and globs, with braces expanded. A name that exists is never taken for a pattern."""
    expanded: list[str] = []
    for source in map(files.absolute, sources):
        try:
            expanded += (
                [source] if "{" not in source or stat_source(source) else list(braceexpand(source, escape=False))
            )
        except UnbalancedBracesError:
            expanded.append(source)
    for name in expanded:
        if not WILDCARD.search(name) and stat_source(name) is None:
            raise SourceError(f"{name} does not exist")
    if not expanded:
        raise UsageError("give at least one source: a file, a folder, a glob or an object store's address")
    return list(dict.fromkeys(expanded))


def stat_source(location: str) -> files.Entry | None:
    try:
        return files.stat(location)
    except OSError as error:
        raise SourceError(f"cannot read {location}: {error.strerror}") from None


def split_glob(pattern: str) -> tuple[str, list[str]]:
    """Return the folder in which a glob starts, and its steps from there."""
    steps = pattern.split("/")
    fixed = next(index for index, step in enumerate(steps) if WILDCARD.search(step))
    return "/".join(steps[:fixed]) or "/", steps[fixed:]


def may_match(prefix: str, pattern: list[str]) -> bool:
    """Whether anything in the folder at `prefix` can match."""
    return "**" in pattern or all(map(fnmatch.fnmatch, prefix.lower().split("/")[:-1], map(str.lower, pattern)))


def matches(steps: list[str], pattern: list[str]) -> bool:
    """Whether a path matches, in any letter case. A pattern that matches a folder matches everything in it."""
    if not pattern or not steps:
        return not pattern
    if pattern[0] == "**":
        return matches(steps, pattern[1:]) or matches(steps[1:], pattern)
    return fnmatch.fnmatch(steps[0].lower(), pattern[0].lower()) and matches(steps[1:], pattern[1:])
