"""A judge, from its section of a team file or from a file of its own."""

from pathlib import Path
from typing import Any

from mapl_flow.core.errors import InputError, SettingError
from mapl_flow.rewards.judge import Judge
from mapl_flow.teams.file.keys import JUDGE_KEYS
from mapl_flow.teams.file.parsing import Place, Section
from mapl_flow.teams.file.top import model_beside, read_top
from mapl_flow.teams.file.values import settings_in


def load_judge(path: Path) -> Judge:
    """The judge in a file that holds what a team file has under "reward"."""
    _, top = read_top(path, 'a judge\'s file. Give it "model:" and "rubric:"')
    if "agents" in top or "reward" in top:
        raise InputError(f'{path} is not a judge\'s file, which has "model:" and "rubric:" at its top level.')
    judge = judge_in(top, Place(path), path.parent)
    return judge if "name" in top else judge.named_after(path.stem)


def judge_in(written: Section, place: Place, folder: Path) -> Judge:
    section = settings_in(written, JUDGE_KEYS)
    settings: dict[str, Any] = {"model": None, "rubric": None, **section}
    if isinstance(settings["model"], str):
        settings["model"] = model_beside(settings["model"], folder)
    try:
        return Judge(**settings)
    except SettingError as error:
        raise section.places.get(error.key, place).error(str(error)) from error
