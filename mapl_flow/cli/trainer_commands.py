"""A command for each trainer plugin, whose settings become its flags."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer
from typer import Option
from typer.core import TyperCommand, TyperGroup

from mapl_flow.cli.option_groups import with_groups
from mapl_flow.core.errors import InputError
from mapl_flow.core.process.plugins import plugin_names

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo


def for_each_trainer(action: Callable[..., None], summary: str) -> typer.Typer:
    """`action` takes the trainer's name, its settings, and then the flags that all trainers share."""

    class Trainers(TyperGroup):
        def list_commands(self, ctx: Any) -> list[str]:
            return plugin_names("trainers")

        def shell_complete(self, ctx: Any, incomplete: str) -> Any:
            """The names alone, as loading a trainer takes seconds."""
            names = TyperGroup(commands={name: TyperCommand(name) for name in self.list_commands(ctx)})
            return names.shell_complete(typer.Context(names), incomplete)

        def get_command(self, ctx: Any, cmd_name: str) -> Any:
            one = typer.Typer(add_completion=False, rich_markup_mode=None)
            try:
                run = _command_for(cmd_name, with_groups(action))
                one.command(cmd_name, short_help=(run.__doc__ or "").partition("\n")[0])(run)
            except InputError as error:
                # The list of trainers is still shown, and using this one says what is wrong with it.
                anything = {"allow_extra_args": True, "ignore_unknown_options": True}
                one.command(cmd_name, help=str(error), context_settings=anything)(_refusal(error))
            return typer.main.get_command(one)

    return typer.Typer(
        cls=Trainers, help=summary, subcommand_metavar="ALGO TEAM [FLAGS]", no_args_is_help=True
    )


def _refusal(error: InputError) -> Callable[[], None]:
    def refuse() -> None:
        raise error

    return refuse


def _command_for(algorithm: str, action: Callable[..., None]) -> Callable[..., None]:
    from mapl_flow.training.train import load_trainer

    kind = load_trainer(algorithm)

    def run(**flags: Any) -> None:
        given = {name: flags.pop(name) for name in kind.model_fields}
        settings = {name: _parse(value) for name, value in given.items() if value is not None}
        action(algorithm=algorithm, settings=settings, **flags)

    shared = list(inspect.signature(action).parameters.values())[2:]
    if taken := kind.model_fields.keys() & {parameter.name for parameter in shared}:
        raise InputError(
            f'The trainer "{algorithm}" has a setting "{taken.pop()}", which is a flag of every trainer.'
        )
    own = [_flag(name, field) for name, field in kind.model_fields.items()]
    run.__signature__ = inspect.Signature([*shared, *own])  # type: ignore[attr-defined]
    run.__doc__ = inspect.getdoc(kind)
    return run


def _flag(name: str, field: "FieldInfo") -> inspect.Parameter:
    """Values stay text, for pydantic to convert, so that the command line and Python refuse the same ones."""
    default = None if field.is_required() or field.default_factory else field.default
    shown = " ".join((field.description or "").split())
    shown += "" if default in (None, ()) else f" Default: {default}."
    kind: Any = field.annotation
    if kind in (bool, bool | None):
        annotation: Any = Annotated[bool | None, Option(help=shown)]
    elif kind in (tuple[str, ...], list[str]):
        annotation = Annotated[list[str] | None, Option(metavar="NAME", help=shown)]
    else:
        kinds = {kind, *get_args(kind)}
        metavar = "N" if int in kinds else "X" if float in kinds else "VALUE"
        choices = [choice for one in kinds if get_origin(one) is Literal for choice in get_args(one)]
        metavar = "|".join(map(str, choices)) or metavar
        annotation = Annotated[str | None, Option(metavar=metavar, help=shown)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _parse(value: Any) -> Any:
    """A list or a mapping is written as JSON."""
    if isinstance(value, list) and len(value) == 1 and isinstance(parsed := _parse(value[0]), list):
        return parsed
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(value)
    return value
