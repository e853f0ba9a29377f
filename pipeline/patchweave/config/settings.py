"""Every setting, under the one name that it has as a flag, a YAML key and a keyword argument."""

import os
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

Layout = Literal["inline", "cross"]
Overflow = Literal["keep", "fit", "split", "truncate", "drop"]
Count = Annotated[int, Meta(gt=0, lt=2**62)]
Location = str | os.PathLike[str]

MAX_ITEMS = 32_767  # attachment is stored as int16


class Help(NamedTuple):
    """What `--help` says of a setting. Those without one are flags too, but are listed only in the manual."""

    metavar: str
    text: str
    build_only: bool = False


class DatasetSettings(Struct, frozen=True, kw_only=True):
    """What is written. A dataset keeps these for life, and None leaves the choice to the profile."""

    model: Annotated[str, Help("NAME", "Profile, YAML file or checkpoint.  [vit-b16]")] = "vit-b16"
    weights: Annotated[str | None, Help("NAME", "Hub name, folder, .safetensors file, or seeded.")] = None
    tokenizer: Annotated[str | None, Help("NAME", "Hub name, folder or tokenizer.json.")] = None
    store: Annotated[str | None, Help("NAME", "What is kept of an item: tokens, patches, features or encoded.")] = None
    layout: Annotated[Layout | None, Help("", "Whether visual tokens take positions in the sequence.")] = None
    size: Annotated[Annotated[int, Meta(gt=0, le=8192)] | None, Help("PX", "Side of a picture.")] = None
    patch: Annotated[Annotated[int, Meta(gt=0, le=256)] | None, Help("PX", "Side of a patch.")] = None
    width: Annotated[Annotated[int, Meta(gt=0, le=16_384)] | None, Help("N", "Token width, for seeded weights.")] = None
    seed: Annotated[int, Meta(ge=0)] = 0
    feature_layer: int | None = None
    fps: Annotated[
        Annotated[float, Meta(ge=1e-6, le=1e6)] | Literal["all"] | None, Help("RATE", "Frames a second, or all.")
    ] = None
    frames: Annotated[Count | None, Help("N", "A number of frames, evenly spread, in place of --fps.")] = None
    max_frames: Annotated[Count | None, Help("N", "Spread this many evenly where --fps would give more.")] = None
    snap: Annotated[float, Meta(ge=0, le=3600), Help("SECONDS", "Take the cheapest frame this near each one.")] = 0
    context: Annotated[Count | None, Help("N", "Context window, such as 8192, 128k or 1M.")] = None
    overflow: Annotated[Overflow, Help("", "For a sample past the window or the item limit.  [keep]")] = "keep"
    max_items: Annotated[Annotated[int, Meta(gt=0, le=MAX_ITEMS)] | None, Help("N", "Items in a sample.")] = None
    prompt: Annotated[str | None, Help("TEXT", "Ask this about each picture, with its caption as the answer.")] = None
    keep: Annotated[tuple[str, ...], Help("COLUMNS", "Fields to keep with each sample, separated by commas.")] = ()


class SourceSettings(Struct, frozen=True, kw_only=True):
    """How sources are read, and the limits past which an input is rejected."""

    format: Annotated[str | None, Help("NAME", "Read the sources as this format, such as table or coco.")] = None
    media: Annotated[tuple[str, ...], Help("DIR", "A further folder that paths and URLs may lead to; repeatable.")] = ()
    media_column: Annotated[str | None, Help("NAME", "The table's column of paths or bytes.")] = None
    text_column: Annotated[str | None, Help("NAME", "The table's column of captions, or none.")] = None
    id_column: Annotated[str | None, Help("NAME", "The table's column of ids.")] = None
    encoding: Annotated[str, Help("NAME", "Of manifests and captions.  [utf-8]")] = "utf-8-sig"
    duplicate_ids: Literal["rename", "reject"] = "rename"
    frame_rate: Annotated[float, Meta(ge=1e-3, le=1e6)] = 1.0
    max_image_pixels: Count = 300_000_000
    max_video_pixels: Count = 80_000_000
    max_image_bytes: Count = 2**30
    max_video_bytes: Count = 2**40
    max_video_seconds: Annotated[float, Meta(gt=0, le=1e12)] = 24 * 3600
    max_video_frames: Count = 11_000_000
    max_record_bytes: Count = 2**27


_RAY_HELP = (
    "local: our own Ray. off: child processes. auto, or an address: join a cluster.  "
    "[local, or off for a job under a minute]"
)


class JobSettings(Struct, frozen=True, kw_only=True):
    """How the job runs."""

    workers: Annotated[Annotated[int, Meta(gt=0, le=100_000)] | None, Help("N", "[every core]")] = None
    ray: Annotated[str | None, Help("WHERE", _RAY_HELP)] = None
    shard_samples: Count = 4096
    retry: Annotated[bool, Help("", "Try rejected inputs again.", build_only=True)] = False
    prune: Annotated[bool, Help("", "Remove inputs that the sources no longer have.", build_only=True)] = False
    force_prune: Annotated[bool, Help("", "Prune even most of a source, or one that cannot be read.", True)] = False
    reuse: Annotated[str | None, Help("OLD", "Take unchanged items from that dataset, without decoding.", True)] = None
    stall_seconds: Annotated[float, Meta(gt=0, le=1e6)] = 60
    settle_seconds: Annotated[float, Meta(ge=0, le=1e6)] = 5


class Settings(Struct, frozen=True):
    dataset: DatasetSettings = DatasetSettings()
    sources: SourceSettings = SourceSettings()
    job: JobSettings = JobSettings()
