import re


def names_the_answer(task, run):
    return float(bool(re.search(rf"\b{re.escape(task.fields['answer'])}\b", run.output, re.IGNORECASE)))
