"""`train ALGO`: a command for each trainer plugin, whose settings become its flags."""

import inspect
import json as json_text
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer
from typer import Option
from typer.core import TyperGroup

from mapl_flow.cli import options
from mapl_flow.cli.printing import command, note, say, say_json, table
from mapl_flow.errors import InputError
from mapl_flow.plugins import load_hook, plugin_names

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo


class _Trainers(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return plugin_names("trainers")

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        one = typer.Typer(add_completion=False, rich_markup_mode=None)
        try:
            one.command(cmd_name)(_command_for(cmd_name))
        except InputError as error:
            # The list of trainers is still shown, and using this one says what is wrong with it.
            anything = {"allow_extra_args": True, "ignore_unknown_options": True}
            one.command(cmd_name, help=str(error), context_settings=anything)(_refusal(error))
        return typer.main.get_command(one)


app = typer.Typer(
    cls=_Trainers,
    help="Train a team into a new version. For a trainer's flags: mapl-flow train ALGO --help",
    subcommand_metavar="ALGO TEAM [FLAGS]",
    no_args_is_help=True,
)


def _refusal(error: InputError) -> Callable[[], None]:
    def refuse() -> None:
        raise error

    return refuse


def _command_for(algorithm: str) -> Callable[..., None]:
    from mapl_flow.training import load_trainer

    kind = load_trainer(algorithm)

    def run(**flags: Any) -> None:
        given = {name: flags.pop(name) for name in kind.model_fields}
        _train(
            algorithm, {name: _parse(value) for name, value in given.items() if value is not None}, **flags
        )

    shared = list(inspect.signature(_train).parameters.values())[2:]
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
    shown += "" if default is None else f" Default: {default}."
    kind: Any = field.annotation
    if kind is bool:
        annotation: Any = Annotated[bool | None, Option(help=shown)]
    else:
        kinds = {kind, *get_args(kind)}
        metavar = "N" if int in kinds else "X" if float in kinds else "VALUE"
        metavar = "|".join(map(str, get_args(kind))) if get_origin(kind) is Literal else metavar
        annotation = Annotated[str | None, Option(metavar=metavar, help=shown)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _parse(value: Any) -> Any:
    """A list or a mapping is written as JSON."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError):
            return json_text.loads(value)
    return value


def _train(
    algorithm: str,
    settings: dict[str, Any],
    team_file: options.TeamFile,
    tasks: options.TaskFile = None,
    input_field: options.InputField = None,
    skip: options.Skip = 0,
    limit: options.Limit = None,
    start: Annotated[
        str | None, Option("--from", metavar="V", help="The version to start from. Default: base.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last training's checkpoint.")] = False,
    reward: options.RewardName = None,
    hook: Annotated[
        list[str] | None, Option(metavar="FILE.py:CLASS", help="Hooks to call. Can be repeated.")
    ] = None,
    store: options.StoreUrl = None,
    json: options.Json = False,
) -> None:
    from mapl_flow import Store, load_team, train

    version = train(
        algorithm,
        load_team(team_file),
        tasks=options.chosen_tasks(tasks, input_field, skip, limit),
        store=Store(store),
        reward=reward,
        start=start,
        hooks=[load_hook(target) for target in hook or ()],
        resume=resume,
        **settings,
    )
    folders = {name: str(artifact.path) for name, artifact in version.artifacts.items()}
    if json:
        say_json(
            {
                "version": version.name,
                "team": version.team,
                "parent": version.parent,
                "steps": version.steps,
                "artifacts": folders,
            }
        )
        return
    work = f"{version.steps} step{'s' * (version.steps != 1)} on {len(version.runs)} runs"
    say(f"Trained {version.team} {version} from {version.parent}: {work}.")
    table([(f"  {name}", folder) for name, folder in folders.items()])
    compare = command("eval", team_file, "--tasks", "FILE", "--against", version.parent, store=store)
    note(f"Check it on tasks that it has not seen: {compare}")
