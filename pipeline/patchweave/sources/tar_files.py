"""Walks the headers of a tar.

`tarfile` takes longer for each member, reads an extended header of any size, and stops without complaint at a
damaged header, at a cut between members and at the seam of two joined tars.
"""

import os
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

_BLOCK = tarfile.BLOCKSIZE
_END = bytes(_BLOCK)
_MOST_EXTENSION_BYTES = 2**20
_PAX_RECORD = re.compile(rb"(?:\A|(?<=\n))\d+ (path|linkpath|size|GNU\.sparse\.name)=([^\n]*)")
_FILES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_LONG_NAMES = {tarfile.GNUTYPE_LONGNAME: b"path", tarfile.GNUTYPE_LONGLINK: b"linkpath"}
_WITHOUT_DATA = (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.DIRTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)


class Member(NamedTuple):
    name: str
    offset: int | None  # of its bytes; None for a symbolic link or a sparse file, whose bytes the tar does not hold
    size: int


def tar_members(stream: IO[bytes]) -> Iterator[Member]:
    """Yield the files in a tar, and raise ReadError where it is damaged. The caller may move the stream in between."""
    position = 0
    extended: dict[bytes, bytes] = {}
    by_name: dict[bytes, tuple[int | None, int]] = {}
    while header := _next_header(stream, position):
        kind, start = header[156:157], stream.tell()
        size = 0 if kind in _WITHOUT_DATA else _number(extended.get(b"size", header[124:136]), b"size" in extended)
        position = start + -(-size // _BLOCK) * _BLOCK
        if kind == tarfile.XHDTYPE or kind in _LONG_NAMES:
            if size > _MOST_EXTENSION_BYTES:
                raise tarfile.ReadError("an extended header is too long")
            data = stream.read(size)
            extended |= {_LONG_NAMES[kind]: _text(data)} if kind in _LONG_NAMES else dict(_PAX_RECORD.findall(data))
            continue
        prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
        sparse_name = extended.get(b"GNU.sparse.name")
        name = sparse_name or extended.get(b"path") or (prefix + b"/" if prefix else b"") + _text(header[:100])
        if kind == tarfile.LNKTYPE:
            place = by_name.get(extended.get(b"linkpath") or _text(header[157:257]), (None, 0))
        else:
            place = by_name[name] = (start, size) if kind in _FILES and not sparse_name else (None, 0)
        if kind in (*_FILES, tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.GNUTYPE_SPARSE) and not name.endswith(b"/"):
            yield Member(os.fsdecode(name), *place)
        extended = {}


def _next_header(stream: IO[bytes], position: int) -> bytes | None:
    """Read the header at a position, or the first after the zeros that end a tar. Return None if none follows."""
    stream.seek(position)
    header = stream.read(_BLOCK)
    while header == _END:
        header = stream.read(_BLOCK)
        if len(header) < _BLOCK and not header.strip(b"\0"):
            return None
    if len(header) < _BLOCK:
        raise tarfile.ReadError("no end marker")
    # The checksum is the sum of the bytes, with its own field as spaces. Adler's lower half is that sum, quickly.
    if zlib.adler32(header[:148] + b" " * 8 + header[156:], 0) & 0xFFFF != _number(header[148:156]) % 65521:
        raise tarfile.ReadError("bad checksum")
    return header


def _number(field: bytes, is_decimal: bool = False) -> int:
    try:
        is_binary = field.startswith(b"\x80")
        number = int.from_bytes(field[1:]) if is_binary else int(_text(field).strip() or b"0", 10 if is_decimal else 8)
    except ValueError:
        number = -1
    if not 0 <= number < 2**50:
        raise tarfile.ReadError("invalid header")
    return number


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]
