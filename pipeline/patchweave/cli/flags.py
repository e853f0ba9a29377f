"""The flags that are settings. Their values go on as text, so that flags, YAML and Python share one validation."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import click
import msgspec

from patchweave.options import CHOICES, Options

Command = TypeVar("Command", bound=Callable[..., Any])


def _all_of(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def _flag(name: str, metavar: str, text: str, **more: Any) -> Callable[[Any], Any]:
    return click.option(f"--{name}", metavar=metavar, help=text, **more)


def _choice(name: str, text: str) -> Callable[[Any], Any]:
    return _flag(name, f"[{'|'.join(CHOICES[name])}]", text)


as_json = click.option("--json", "as_json", is_flag=True, help="Print a summary for programs.")

building = _all_of(
    click.option("--watch", is_flag=True, help="Keep building as files land, until stopped."),
    click.option("--retry", is_flag=True, default=None, help="Try rejected inputs again."),
    click.option("--prune", is_flag=True, default=None, help="Remove inputs that the sources no longer have."),
)

common = _all_of(
    _flag("weights", "NAME", "Hub name, folder, .safetensors file, or seeded."),
    _flag("tokenizer", "NAME", "Hub name, folder or tokenizer.json."),
    _choice("store", "What a build keeps of each item.  [tokens]"),
    _choice("layout", "Whether visual tokens take positions in the sequence."),
    _flag("size", "PX", "Side of a picture."),
    _flag("patch", "PX", "Side of a patch."),
    _flag("width", "N", "Token width, for seeded weights.  [768]"),
    _flag("fps", "RATE", "Frames a second, or all."),
    _flag("frames", "N", "A number of frames, evenly spread, in place of --fps."),
    _flag("max-frames", "N", "Spread this many evenly where --fps would give more."),
    _flag("snap", "SECONDS", "Take the cheapest frame within this long of each planned one."),
    _flag("context", "N", "Context window, such as 8192, 128k or 1M."),
    _choice("overflow", "For a sample past the window or the item limit.  [keep]"),
    _flag("max-items", "N", "Images and videos in a sample."),
    _flag("format", "NAME", f"Overrides recognition: {', '.join(CHOICES['format'])}."),
    _flag("media", "DIR", "A further folder that a manifest's paths and URLs may lead to; repeatable.", multiple=True),
    _flag("media-column", "NAME", "The table's column of paths or bytes."),
    _flag("text-column", "NAME", "The table's column of captions, or none."),
    _flag("id-column", "NAME", "The table's column of ids."),
    _flag("encoding", "NAME", "Of manifests and captions.  [utf-8]"),
    _flag("workers", "N", "[every core]"),
    _flag("ray", "ADDRESS", "Join a Ray cluster."),
    click.option("-c", "--config", metavar="FILE", help="YAML with these names and the rarer settings; flags win."),
    as_json,
    # The rarer settings are flags too, but stay out of the help.
    *(
        click.option(f"--{name.replace('_', '-')}", hidden=True)
        for name in Options.__struct_fields__
        if name.startswith(("max_image", "max_video", "max_record"))
        or name
        in ("seed", "feature_layer", "duplicate_ids", "frame_rate", "stall_seconds", "shard_samples", "settle_seconds")
    ),
)


def print_json(value: Any) -> None:
    import json

    # The standard encoder, because it escapes everything that a terminal could act on.
    click.echo(json.dumps(msgspec.to_builtins(value)))
