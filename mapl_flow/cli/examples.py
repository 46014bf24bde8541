"""`init`, and the example files that ship in the wheel."""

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


def example_names() -> list[str]:
    return sorted(file.parent.name for file in _EXAMPLES.glob("*/team.yaml"))


def copy_example(name: str, folder: Path) -> list[Path]:
    """Nothing is written if that would replace a file of the user's."""
    if name not in (known := example_names()):
        raise InputError(f'There is no example "{name}". {suggest(name, known)}')
    files = sorted(file for file in (_EXAMPLES / name).iterdir() if file.is_file())
    copies = {folder / file.name: file.read_bytes() for file in files}
    team, schema = folder / "team.yaml", folder / _SCHEMA.name
    copies[team] = f"# yaml-language-server: $schema=./{schema.name}\n".encode() + copies[team]
    # One that is there may have the user's plugins.
    if not schema.exists():
        copies[schema] = _SCHEMA.read_bytes()
    for copy, data in copies.items():
        if copy.exists() and (not copy.is_file() or copy.read_bytes() != data):
            raise InputError(f"{copy} already exists. Move it, or choose another folder with --dir.")
    if folder.is_file():
        raise InputError(f"{folder} is a file. Choose a folder with --dir.")
    folder.mkdir(parents=True, exist_ok=True)
    for copy, data in copies.items():
        copy.write_bytes(data)
    return list(copies)


def init(
    example: Annotated[
        str,
        Argument(
            metavar="EXAMPLE",
            help="tldr, tools, support, a structure's name, and more.",
            autocompletion=example_names,
        ),
    ] = "tldr",
    folder: Annotated[Path, Option("--dir", metavar="FOLDER", help="Where to write the files.")] = Path(),
    json: options.Json = False,
) -> None:
    """Write a working team file and sample tasks. A schema for your editor comes with them."""
    written = copy_example(example, folder)
    if json:
        say_json({"files": written})
        return
    say(f"Wrote {', '.join(map(str, written))}.")
    tasks = next(file for file in written if file.stem == "tasks")
    note(f"Try: {command('run', folder / 'team.yaml', '--tasks', tasks, '--limit', 4)}")
