"""`init`, and the example files that ship in the wheel."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mapl_flow.cli import options
from mapl_flow.cli.printing import command, note, say, say_json
from mapl_flow.core.errors import InputError, suggest

_PACKAGE = Path(__file__).parents[1]
# They are inside the package in a wheel, and beside it in a checkout.
_EXAMPLES = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent / "examples"
# What `mapl-flow schema` prints with no plugins. Making it takes seconds, as it imports litellm.
_SCHEMA = _PACKAGE / "teams" / "file" / "team.schema.json"
_FIRST_LINE = f"# yaml-language-server: $schema=./{_SCHEMA.name}\n".encode()


def example_names() -> list[str]:
    return sorted(file.parent.name for file in _EXAMPLES.glob("*/team.yaml"))


def copy_example(name: str, folder: Path) -> list[Path]:
    """Nothing is written if that would replace a file of the user's."""
    if name not in (known := example_names()):
        raise InputError(f'There is no example "{name}". {suggest(name, known)}')
    files = sorted(file for file in (_EXAMPLES / name).iterdir() if file.is_file())
    copies = {folder / file.name: file.read_bytes() for file in files}
    copies[folder / "team.yaml"] = _FIRST_LINE + copies[folder / "team.yaml"]
    return _write(copies, folder)


def _write(copies: dict[Path, bytes], folder: Path) -> list[Path]:
    # One that is there may have the user's plugins.
    if not os.path.lexists(schema := folder / _SCHEMA.name):
        copies[schema] = _SCHEMA.read_bytes()
    for copy, data in copies.items():
        if _is_taken(copy, data):
            raise InputError(f"{copy} already exists. Move it, or choose another folder with --dir.")
    if folder.is_file():
        raise InputError(f"{folder} is a file. Choose a folder with --dir.")
    folder.mkdir(parents=True, exist_ok=True)
    for copy, data in copies.items():
        copy.write_bytes(data)
    return list(copies)


def _is_taken(path: Path, data: bytes) -> bool:
    return os.path.lexists(path) and (not path.is_file() or path.read_bytes() != data)


def _init_project(file: Path, folder: Path, json: bool) -> None:
    from mapl_flow.cli.projects import drafts_for, say_next_steps

    drafts, faults = drafts_for(file, folder)
    copies = {path: _FIRST_LINE + draft.text().encode() for path, draft in drafts.items()}
    # After a graph is added or mended, the others' files may have been edited.
    if len(kept := [path for path in copies if _is_taken(path, copies[path])]) < len(copies):
        for path in kept:
            note(f"{path} already exists, and stays as it is.")
            del copies[path], drafts[path]
    written = _write(copies, folder) if copies else []
    if written and not json:
        say(f"Wrote {', '.join(map(str, written))}.")
        for path, draft in drafts.items():
            tools = ", ".join(draft.tools) or "none found"
            say(f'{path} is the team "{draft.name}". Tools to declare: {tools}.')
    if faults:
        raise InputError("\n".join(faults))
    if json:
        teams = [{"file": path, "name": one.name, "tools": one.tools} for path, one in drafts.items()]
        say_json({"files": written, "teams": teams})
    else:
        say_next_steps(*next(iter(drafts.items())))


def init(
    example: Annotated[
        str | None,
        Argument(
            metavar="EXAMPLE",
            help="tldr, tools, support, a structure's name, and more. Leave it out beside a langgraph.json.",
            autocompletion=example_names,
        ),
    ] = None,
    folder: Annotated[Path, Option("--dir", metavar="FOLDER", help="Where to write the files.")] = Path(),
    json: options.Json = False,
) -> None:
    """Write your LangGraph project's team file, or an example."""
    projects = [file for place in (folder, Path()) if (file := place / "langgraph.json").is_file()]
    if example is None and projects:
        _init_project(projects[0], folder, json)
        return
    written = copy_example("tldr" if example is None else example, folder)
    if json:
        say_json({"files": written})
        return
    say(f"Wrote {', '.join(map(str, written))}.")
    tasks = next(file for file in written if file.stem == "tasks")
    note(f"Try: {command('run', folder / 'team.yaml', '--tasks', tasks, '--limit', 4)}")
