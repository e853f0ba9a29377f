"""Every setting, under the one name that it has as a flag, a YAML key and a keyword argument."""

import codecs
import difflib
import math
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from patchweave.errors import UsageError

Store = Literal["tokens", "patches", "features", "encoded"]
Layout = Literal["inline", "cross"]
Overflow = Literal["keep", "fit", "split", "truncate", "drop"]
Format = Literal["folder", "native", "table", "webvid", "coco", "webdataset", "mmc4", "obelics", "conversation"]
Count = Annotated[int, Meta(gt=0, lt=2**62)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Location = str | os.PathLike[str]

CHOICES: dict[str, tuple[str, ...]] = {
    "store": get_args(Store),
    "layout": get_args(Layout),
    "overflow": get_args(Overflow),
    "format": get_args(Format),
}
MAX_ITEMS = 32_767  # attachment is stored as int16


class Options(Struct, frozen=True, kw_only=True):
    """None leaves the choice to the profile. docs/configuration.md describes each field."""

    # What is written. A dataset keeps these for life.
    model: str = "vit-b16"
    weights: str | None = None
    tokenizer: str | None = None
    store: Store = "tokens"
    layout: Layout | None = None
    size: Annotated[int, Meta(gt=0, le=8192)] | None = None
    patch: Annotated[int, Meta(gt=0, le=256)] | None = None
    width: Annotated[int, Meta(gt=0, le=16_384)] | None = None
    seed: Annotated[int, Meta(ge=0)] = 0
    feature_layer: int | None = None
    fps: Annotated[float, Meta(ge=1e-6, le=1e6)] | Literal["all"] | None = None
    frames: Count | None = None
    max_frames: Count | None = None
    snap: Annotated[float, Meta(ge=0, le=3600)] = 0
    context: Count | None = None
    overflow: Overflow = "keep"
    max_items: Annotated[int, Meta(gt=0, le=MAX_ITEMS)] | None = None

    # How sources are read.
    format: Format | None = None
    media: tuple[str, ...] = ()
    media_column: str | None = None
    text_column: str | None = None
    id_column: str | None = None
    encoding: str = "utf-8-sig"
    duplicate_ids: Literal["reject", "rename"] = "reject"
    frame_rate: Annotated[float, Meta(ge=1e-3, le=1e6)] = 1.0

    # Limits.
    max_image_pixels: Count = 300_000_000
    max_video_pixels: Count = 80_000_000
    max_image_bytes: Count = 2**30
    max_video_bytes: Count = 2**40
    max_video_seconds: Positive = 24 * 3600
    max_video_frames: Count = 11_000_000
    max_record_bytes: Count = 2**27
    stall_seconds: Annotated[float, Meta(gt=0, le=1e6)] = 60

    # How the job runs.
    workers: Annotated[int, Meta(gt=0, le=100_000)] | None = None
    ray: str | None = None
    shard_samples: Count = 4096
    retry: bool = False
    prune: bool = False
    settle_seconds: Annotated[float, Meta(ge=0, le=1e6)] = 5

    def __post_init__(self) -> None:
        if self.fps is not None and self.frames is not None:
            raise UsageError("fps and frames are two ways to sample a video; give one of them")
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except (LookupError, ValueError):
            raise UsageError(f"encoding {self.encoding!r} is unknown; try utf-8, utf-16 or cp1252") from None


def parse_options(values: Mapping[str, Any]) -> Options:
    """Validate flags, YAML or keyword arguments. None stands for a value that was not given."""
    given = {str(name).replace("-", "_"): _plain(value) for name, value in values.items()}
    for name in given:
        if name not in Options.__struct_fields__:
            close = difflib.get_close_matches(name.lower(), Options.__struct_fields__, n=1)
            raise UsageError(f"unknown setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    given = {name: value for name, value in given.items() if value is not None}
    for name, choices in CHOICES.items():
        if name in given:
            given[name] = str(given[name]).strip().lower()
            if given[name] not in choices:
                raise UsageError(f"{name} cannot be {given[name]!r}: choose from {', '.join(choices)}")
    if isinstance(given.get("context"), str):
        given["context"] = parse_context(given["context"])
    if str(given.get("encoding")).lower() in ("utf-8", "utf8"):
        del given["encoding"]  # the default, which also takes a byte-order mark
    if isinstance(given.get("media"), str):
        given["media"] = [given["media"]]
    if isinstance(given.get("fps"), str):
        given["fps"] = "all" if given["fps"].strip().lower() == "all" else parse_rate(given["fps"])
    try:
        return msgspec.convert(given, Options, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, _, place = str(error).partition(" - at `$.")
        name = re.split(r"\W", place)[0]
        raise UsageError(f"{name} cannot be {given[name]!r}: {problem}" if name else problem) from None


def parse_context(text: str) -> int:
    """`128k` is 131,072, as on model cards."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+(?=[km]))?)([km]?)", text.strip().lower())
    if not match:
        raise UsageError(f"context cannot be {text!r}: give a whole number such as 8192, 128k or 1M")
    return round(float(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]])


def parse_rate(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    try:
        rate = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        rate = math.nan
    if not 0 < rate < math.inf:
        raise UsageError(f"fps cannot be {text!r}: give a positive number, a ratio such as 1/3, or all")
    return rate


def read_yaml(path: Location) -> dict[str, Any]:
    import yaml

    try:
        with open(path, "rb") as file:
            values = yaml.safe_load(file)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{path} is not valid YAML in UTF-8 or UTF-16: {error}") from None
    if not isinstance(values, dict | None):
        raise UsageError(f"{path} must hold lines of the form `name: value`")
    return {str(name).replace("-", "_"): value for name, value in (values or {}).items()}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [os.fspath(entry) if isinstance(entry, os.PathLike) else entry for entry in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def read_config(path: Location) -> dict[str, Any]:
    """A YAML file of settings. A path in it is relative to the file, if something is there."""

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return [anchored(entry) if isinstance(entry, str) else entry for entry in value]
        beside = os.path.join(os.path.dirname(path), value) if isinstance(value, str) and value else ""
        return os.path.abspath(beside) if os.path.exists(beside) else value

    values = read_yaml(path)
    return values | {
        name: anchored(values[name]) for name in ("model", "weights", "tokenizer", "media") if name in values
    }
