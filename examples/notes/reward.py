from mapl_flow import Run, Score, Task


def short_and_complete(task: Task, run: Run) -> Score:
    """1 for a note of up to 40 words that keeps the task's key fact, less if longer, and 0 without it."""
    words = len(run.output.split())
    complete = task.fields["fact"].lower() in run.output.lower()
    return Score(complete * 40 / max(words, 40), {"words": words, "complete": complete})
