"""What a file's name suggests, and how names appear in published files. Decoders go by the bytes, not the name."""

import re
from typing import Any

from patchweave.samples import Kind, printable

_IMAGES = "jpg jpeg jpe jfif mpo png apng webp gif tif tiff bmp avif heic heif hif"
_VIDEOS = "mp4 m4v mov qt 3gp 3g2 mkv webm avi ts mts m2ts m2t mpg mpeg vob flv wmv asf ogv"
_KINDS: dict[str, Kind] = {**dict.fromkeys(_IMAGES.split(), "image"), **dict.fromkeys(_VIDEOS.split(), "video")}
_JUNK = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "system volume information"})
_TABLES = ("jsonl", "ndjson", "json", "csv", "tsv", "tab", "parquet", "arrow")

_MOST_NAME_CHARACTERS = 4096
_ABSOLUTE_PATH = re.compile(r"\s*(?:file:|[A-Za-z]:)?[/\\].*[/\\](?=[^/\\])", re.DOTALL)
_ABSOLUTE_PATH_IN_TEXT = re.compile(r"""(?<![^\s'"(=])(?:file:|[A-Za-z]:)?[/\\][^\s'"]*[/\\]""")
_PASSWORD = re.compile(r"(?<=://)[^\s/]*@")
_QUERY = re.compile(r"(?:\?|#(?=[^\s#=]*=))\S*")
# A parameter that is named like a credential, or a value that is long and random like a signature.
_SECRET = re.compile(
    r"(?i)[?#&;][\w.-]{0,40}"
    r"(?:sig|token|key|secret|auth|cred|pass|pwd|expir|policy|hmac|hash|session|jwt|ticket|access)[\w.-]{0,40}="
    r"|[?#=](?=[\w%+/.~-]{16})[^&=\d]*\d"
)


def kind_of(name: str) -> Kind | None:
    """Return the kind of media that a file name's extension stands for."""
    _, dot, suffix = name.rpartition(".")
    return _KINDS.get(suffix.lower()) if dot else None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def is_tar(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def is_gzipped(name: str) -> bool:
    return name.lower().endswith((".gz", ".tgz"))


def table_suffix(name: str) -> str | None:
    """Return a table's extension, looking through compression, or None for any other file."""
    suffix = name.lower().removesuffix(".gz").removesuffix(".zip").rpartition(".")[2]
    return suffix if suffix in _TABLES else None


def public_name(name: str) -> str:
    """Return a path or URL as it may be published: without an absolute path's folders, a password or a signature."""
    name = name[:_MOST_NAME_CHARACTERS]
    if "/" in name or "\\" in name:
        folders = _ABSOLUTE_PATH.match(name)
        name = name[folders.end() :] if folders else _PASSWORD.sub("", name)
    if "=" in name or "?" in name:
        name = _QUERY.sub(lambda query: "" if _SECRET.search(query[0]) else query[0], name)
    return printable(name)


def public_id(given: str) -> str:
    """Return an id as it may be published. Knowledge Graph's, such as `/m/0bt9lr`, only look like paths."""
    return printable(given) if re.fullmatch(r"/\w/\w+", given) else public_name(given)


def quoted(value: Any) -> str:
    """Describe a record's value for a rejection's message, which is published."""
    if isinstance(value, str):
        return f"{_ABSOLUTE_PATH_IN_TEXT.sub('', public_name(value))!r:.100}"
    if isinstance(value, int | float | None):
        return f"{value!r:.40}"
    return "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else "binary data"
