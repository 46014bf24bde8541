from mapl_flow import Run, Score, Task


def names_the_answer(task: Task, run: Run) -> Score:
    """1 if the team's answer holds the expected one. The metric is the share of agents whose answer does."""
    expected = task.fields["answer"].lower()
    right = [expected in text.lower() for text in run.outputs.values()]
    return Score(float(expected in run.output.lower()), {"agents_right": sum(right) / len(right)})
