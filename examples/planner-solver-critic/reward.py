import re

from mapl_flow import Run, Score, Task


def right_number(task: Task, run: Run) -> Score:
    """1 if the last number in the solution is the answer."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", run.output)
    right = bool(numbers) and float(numbers[-1]) == float(task.fields["answer"])
    return Score(float(right), {"revisions": sum(call.agent == "solver" for call in run.calls) - 1})
