"""What a file's name suggests. Names only choose the files to read; decoders go by the bytes."""

from patchweave.samples import Kind

_IMAGES = "jpg jpeg jpe jfif mpo png apng webp gif tif tiff bmp avif heic heif hif"
_VIDEOS = "mp4 m4v mov qt 3gp 3g2 mkv webm avi ts mts m2ts m2t mpg mpeg vob flv wmv asf ogv"
_KINDS: dict[str, Kind] = {**dict.fromkeys(_IMAGES.split(), "image"), **dict.fromkeys(_VIDEOS.split(), "video")}
_JUNK = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "system volume information"})

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


def kind_of(name: str) -> Kind | None:
    _, dot, suffix = name.rpartition(".")
    return _KINDS.get(suffix.lower()) if dot else None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES)


def table_suffix(name: str) -> str | None:
    """The kind of manifest, looking through compression."""
    suffix = name.lower().removesuffix(".gz").removesuffix(".zip").rpartition(".")[2]
    return suffix if suffix in ("jsonl", "ndjson", "json", "csv", "tsv", "tab", "parquet") else None
