def right_word(task, run):
    return float(run.output.strip(' \n."').casefold() == task.fields["answer"].casefold())
