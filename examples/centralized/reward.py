from mapl_flow import Run, Task


def every_role_names_it(task: Task, run: Run) -> float:
    """For each role, half for writing its section and half for naming the item in it."""
    item = task.fields["item"]
    return sum(bool(text) + (item in text.lower()) for text in run.outputs.values()) / (2 * len(run.outputs))
