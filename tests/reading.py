"""Reads sources without building them, and writes a sample as one line, for the tests of readers."""

import io
import json
import tarfile
from collections import Counter

from patchweave.config.parsing import parse_settings
from patchweave.samples import Text
from patchweave.sources.discover import read_sources
from patchweave.sources.listing import samples_of
from patchweave.sources.patterns import expand_sources


def found_in(*sources, others=None, **settings):
    expanded = expand_sources(list(map(str, sources)))
    return list(read_sources(expanded, parse_settings(settings), Counter() if others is None else others))


def read(*sources, **settings):
    return list(samples_of(found_in(*sources, **settings)))


def line_of(sample):
    """`user: [a.png]Hue? | assistant!: Red.`, where ! bears loss. A video is in braces, with its span and rate."""
    if sample.problem:
        return f"{sample.problem.kind}: {sample.problem.message}"
    pieces = list(map(_piece, sample.parts))
    turns = []
    for turn in sample.turns:
        content, pieces = "".join(pieces[: turn.num_parts]), pieces[turn.num_parts :]
        calls = json.loads(turn.extra_json).get("tool_calls", [])
        turns.append(f"{turn.role}{'!' * turn.bears_loss}: {content}" + "".join(map(json.dumps, calls)))
    return " | ".join(turns) or "".join(pieces)


def _piece(part):
    if isinstance(part, Text):
        return part.text
    names = "+".join(blob.name + "?" * bool(blob.problem) for blob in part.blobs)
    if part.kind == "image":
        return f"[{names}]"
    span = f" {part.start:g}-{part.end:g}" if part.end else f" {part.start:g}-" * bool(part.start)
    return f"{{{names}{span}{f' @{part.frame_rate:g}' if part.frame_rate else ''}}}"


def lines_in(*sources, **settings):
    return list(map(line_of, read(*sources, **settings)))


def tar_of(path, members, **options):
    """Members are pairs of a name and bytes, text, or a value to save as JSON."""
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w", **options) as archive:
        for name, value in members.items() if isinstance(members, dict) else members:
            data = (
                value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
            )
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return path
