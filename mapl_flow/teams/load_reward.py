"""A reward from whatever a team file or a flag may name."""

from os import PathLike
from pathlib import Path

from mapl_flow.core.errors import InputError, accepts
from mapl_flow.core.process.plugins import load_plugin, plugin_names
from mapl_flow.core.process.user_code import load_target
from mapl_flow.rewards import Reward, reward_name
from mapl_flow.rewards.judge import Judge
from mapl_flow.rewards.learned import RewardModel
from mapl_flow.teams.file.judge import load_judge


def load_reward(reward: Reward | str, folder: Path = Path()) -> Reward:
    """From a registered name, `file.py:function`, a judge's YAML file or a reward model's folder."""
    if isinstance(reward, str) and reward.lower().endswith((".yaml", ".yml")):
        return load_judge(folder / Path(reward).expanduser())
    if isinstance(reward, PathLike) or (isinstance(reward, str) and reward not in plugin_names("rewards")):
        saved = folder / Path(reward).expanduser()
        if isinstance(reward, PathLike) or saved.is_dir():
            return RewardModel(saved)
    if isinstance(reward, dict):
        raise InputError("A reward is a function, and not a dict. For a judge, give Judge(model, rubric).")
    if isinstance(reward, str):
        found = load_target(reward, folder) if ".py" in reward else load_plugin("rewards", reward)
        reward = found.named_after(reward.rpartition(":")[2]) if isinstance(found, Judge) else found
    if not callable(reward):
        raise InputError(f"A reward is a function of (task, run), and {reward!r:.60} is not a function.")
    if not accepts(reward, 2):
        name = reward_name(reward).partition("@")[0]
        raise InputError(
            f'The reward "{name}" must take two arguments. Write it as a function of (task, run).'
        )
    return reward
