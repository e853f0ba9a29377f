"""The flags that are settings. Their values go on as text, so that flags, YAML and Python share one validation."""

import json
import logging
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import click
import msgspec

from patchweave.config.parsing import FIELDS

Command = TypeVar("Command", bound=Callable[..., Any])

as_json = click.option("--json", "as_json", is_flag=True, help="Print a summary for programs.")


def _show_log(_context: click.Context, _option: click.Parameter, is_given: bool) -> None:
    if is_given:
        logging.getLogger("patchweave").setLevel(logging.INFO)


_verbose = click.option(
    "-v", "--verbose", is_flag=True, expose_value=False, callback=_show_log, help="Log what the workers are doing."
)


def settings(building: bool, repeatable: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each setting. It may take several values of those in `repeatable`."""

    def decorate(command: Command) -> Command:
        about = "YAML with these names and the rarer settings; flags win."
        command = _verbose(command)
        command = click.option("-c", "--config", metavar="FILE", help=about)(as_json(command))
        for name, field in reversed(FIELDS.items()):
            metavar, text, build_only = field.help or ("", "", False)
            if building or not build_only:
                command = click.option(
                    f"--{name.replace('_', '-')}",
                    metavar=f"[{'|'.join(field.choices)}]" if field.choices else metavar,
                    help=text + "  Repeat it to compare." * (name in repeatable),
                    hidden=not text,
                    is_flag=field.type is bool,
                    multiple=name in repeatable or name == "media",
                    default=None,
                )(command)
        return command

    return decorate


def print_json(value: Any) -> None:
    """Print a record as JSON, through the standard encoder, which escapes all that a terminal could act on."""
    click.echo(json.dumps(msgspec.to_builtins(value)))
