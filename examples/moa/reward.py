from mapl_flow import Run, Task


def covers_the_points(task: Task, run: Run) -> float:
    """The share of the task's key words that the explanation holds. A bare list of them would score 1."""
    points = task.fields["points"]
    return sum(point in run.output.lower() for point in points) / len(points)
