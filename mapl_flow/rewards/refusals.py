"""The message for a task that a reward cannot score."""

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Task


def unsuitable(task: Task, field: str, reward: str, fix: str) -> InputError:
    problem = "no" if task.fields.get(field) in (None, "") else "a malformed"
    shown = " ".join(task.input.split())
    return InputError(
        f'The task "{shown[:60]}{"..." * (len(shown) > 60)}" has {problem} "{field}", '
        f"which the {reward} reward needs. {fix}"
    )
