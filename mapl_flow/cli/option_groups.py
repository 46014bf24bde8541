"""A command's parameter whose type is a dataclass stands for that class's fields, each one a flag."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from inspect import Parameter, Signature, signature
from typing import Any

from typer import Typer


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer takes it, with a parameter for each flag."""
    own = list(signature(command).parameters.values())
    groups: dict[str, Any] = {one.name: one.annotation for one in own if is_dataclass(one.annotation)}

    def run(**flags: Any) -> None:
        given = {
            name: group(**{field.name: flags.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**flags, **given)

    flat = [
        flag.replace(kind=Parameter.KEYWORD_ONLY)
        # The help lists a command's own flags before those of every job, and ends with those of all commands.
        for one in sorted(own, key=lambda one: one.name in ("job", "usual"))
        for flag in (signature(one.annotation).parameters.values() if one.name in groups else [one])
    ]
    flat.sort(key=lambda flag: flag.name in ("store", "json"))
    run.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    run.__doc__ = command.__doc__
    return run


def subcommands(summary: str, **commands: Callable[..., None]) -> Typer:
    app = Typer(help=summary, no_args_is_help=True)
    for name, command in commands.items():
        app.command(name)(with_groups(command))
    return app
