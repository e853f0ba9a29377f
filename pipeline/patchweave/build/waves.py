"""Gathers listed inputs into the waves in which they are compared with what was built, and cut into units."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from patchweave.build.backlog import Backlog
from patchweave.build.findings import Findings
from patchweave.build.listed import Inputs, spooled
from patchweave.build.listing import Batch
from patchweave.build.spool import Spool
from patchweave.state.inputs import Mask, Rows

_SEGMENT_SECONDS = 72  # of work that can be built while listing goes on


class Wave(NamedTuple):
    inputs: Inputs
    inputs_to_come: int | None  # in later waves; None while listing goes on


def waves(
    batches: Iterable[Batch | None],
    findings: Findings,
    first_position: int,
    is_wanted: Callable[[Rows], Mask],
    may_start: Callable[[float], bool],
    is_stream: bool,
    links_ids: bool,
) -> Iterator[Wave | None]:
    """Yield waves of the wanted inputs, or None while a stream has nothing new.

    Records that name files wait for the end of the listing, since any later one may name the same file. Other inputs
    are closed into segments on the way. Segments leave as a wave as soon as `may_start` allows it, which is told their
    seconds of work. They are the same segments whenever they leave, so a resumed build cuts the same units.
    """
    spool = Spool()
    closed, unshared, held = Inputs(spool), Inputs(spool), Backlog(spool, links_ids)
    for batch in batches:
        if len(unshared) and ((is_stream and may_start(0)) or unshared.seconds >= _SEGMENT_SECONDS):
            closed.add(unshared.columns)
            closed.end_segment()
            if may_start(closed.seconds):
                yield Wave(closed, None)
                if not len(held):  # a stream may never end, so its samples must not pile up on the disk
                    spool = Spool()
                    held = Backlog(spool, links_ids)
                closed = Inputs(spool)
            unshared = Inputs(spool)
        if batch is None:
            yield None
        else:
            columns = spooled(batch, spool, first_position + findings.inputs, is_wanted(batch.rows))
            (unshared if batch.is_unshared or is_stream else held).add(columns)
            findings.add(batch.findings)
    held.add(unshared.columns)
    to_come = len(held)
    for parts in held.segments():
        while parts:
            to_come -= len(parts[0].rows)
            closed.add(parts.pop(0))
        closed.end_segment()
        if not to_come or may_start(math.inf):
            yield Wave(closed, to_come)
            closed = Inputs(spool)
