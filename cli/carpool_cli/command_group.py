"""The Typer application class of every command group."""

from collections.abc import Callable
from typing import Any, override

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption


class _Command(TyperCommand):
    @override
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_flag_types(super().get_params(ctx))


class _Group(TyperGroup):
    @override
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_flag_types(super().get_params(ctx))


def _hide_flag_types(parameters: list[Any]) -> list[Any]:
    """Give each flag, including those that Typer adds, an empty metavar; the default is `<bool>`."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    return parameters


class CommandGroup(typer.Typer):
    """A Typer application whose help shows flags without a value type, and is printed if there are no arguments."""

    def __init__(self, description: str | None = None, example: str | None = None, **settings: Any) -> None:
        epilog = example and f"Example: {example}"
        super().__init__(cls=_Group, description=description, epilog=epilog, no_args_is_help=True, **settings)

    def add_command[F: Callable[..., None]](self, name: str, example: str) -> Callable[[F], F]:
        """Return a decorator that registers the command `name`, whose help ends with `example`."""
        return self.command(name, cls=_Command, epilog=f"Example: {example}")
