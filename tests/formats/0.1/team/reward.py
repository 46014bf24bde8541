def cases(task, run):
    return sum(map(str.islower, run.outputs["low"])) + sum(map(str.isupper, run.outputs["up"]))
