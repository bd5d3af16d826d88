"""Turns the options of a command, which are data, into flags for Typer, and the flags back into keywords."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from tracer.commands.keywords import options_of
from tracer.core.errors import InputError
from tracer.core.options import Option

Command = Callable[..., None]
_OWN: dict[Command, Mapping[str, Option]] = {}


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def takes(**own: Option) -> Callable[[Command], Command]:
    """Gives a command these options, besides those that it shares with others."""

    def register(command: Command) -> Command:
        _OWN[command] = own
        return command

    return register


def with_options(command: Command) -> Command:
    """Returns the command as Typer must see it. The command itself gets only the options that were given."""
    options = {**_OWN[command], **options_of(command.__name__)}
    parameters = [
        one for one in inspect.signature(command).parameters.values() if one.kind is one.POSITIONAL_OR_KEYWORD
    ]
    for name, option in options.items():
        repeats = option.type in (list, dict)
        flag = typer.Option(
            option.flag_for(name),
            *(["-o"] if name == "output" else []),
            metavar=option.metavar or None,
            help=f"{option.help} Can be repeated." if repeats else option.help,
            show_default=False,
            rich_help_panel=option.section,
        )
        annotation = Annotated[(list[str] if repeats else option.type) | None, flag]  # type: ignore[valid-type]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(**{name: _value(options.get(name), one) for name, one in given.items() if one not in (None, [])})

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run


def _value(option: Option | None, given: Any) -> Any:
    if option is not None and option.flag.startswith("--no-"):
        return not given
    if option is None or option.type is not dict:
        return given[0] if isinstance(given, list) and len(given) == 1 else given
    entries: dict[str, str] = {}
    for key, _, value in (text.partition("=") for text in given):
        if entries.setdefault(key.strip(), value) != value:
            raise InputError(f"{key.strip()} is given twice, with different values. Keep one.")
    return entries
