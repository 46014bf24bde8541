from mapl_flow import Run, Task


def right_specialist(task: Task, run: Run) -> float:
    """1 if the task went to its specialist. An agent that was not chosen is not in `outputs`."""
    return float(task.fields["specialist"] in run.outputs)
