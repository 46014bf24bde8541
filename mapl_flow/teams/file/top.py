"""What a team's file and a judge's file share: the top level, and models that are named beside it."""

from pathlib import Path

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import LOCAL
from mapl_flow.core.text.files import read_text
from mapl_flow.teams.file.keys import JUDGE_KEYS, TEAM_KEYS
from mapl_flow.teams.file.parsing import LONGEST_FILE, Section, parse
from mapl_flow.teams.file.values import respelt


def read_top(path: Path, expected: str) -> tuple[str, Section]:
    """The file's text, and its top level."""
    if ".py:" in path.name or path.suffix == ".py":
        raise InputError(f'{path} is not a team file. Write a YAML file with "graph: file.py:function".')
    text = read_text(path, longest=LONGEST_FILE)
    if not isinstance(top := parse(text, path), Section):
        raise InputError(f"{path} is not {expected}")
    return text, respelt(top, {*TEAM_KEYS, *JUDGE_KEYS})


def model_beside(model: str, folder: Path) -> str:
    """A local model's folder is relative to the file."""
    own = folder / Path(model.removeprefix(LOCAL)).expanduser()
    return f"{LOCAL}{own.resolve()}" if model.startswith(LOCAL) and own.is_dir() else model
