"""BFCL's possible answers as logged runs of a parallel team, for a start by sft."""

import math
from collections.abc import Sequence
from typing import Any

from mapl_flow import Call, Feedback, Run, Store, Task, Team
from mapl_flow.core.records import digest
from mapl_graphs.prompts import Briefing


def log_right_calls(team: Team, tasks: Sequence[Task], store: Store) -> None:
    """Each agent gets its share of the calls, in their order. A task that is logged already is left."""
    known = {run.id for run in store.runs(team=team.name, origin="imported", calls=False)}
    for task in (task for task in tasks if task.id not in known):
        lines = [_written(*one) for call in task.fields["ground_truth"] for one in call.items()]
        each, calls = math.ceil(len(lines) / len(team.agents)), []
        for i, agent in enumerate(team.agents.values()):
            asked = {"system": agent.system, "user": Briefing().prompt(agent, task, {})}
            messages = tuple({"role": role, "content": text} for role, text in asked.items())
            answer = "\n".join(lines[i * each : (i + 1) * each])
            calls.append(
                Call(
                    digest([task.id, i]),
                    agent.name,
                    agent.name,
                    messages=messages,
                    output=answer,
                    finish_reason="stop",
                )
            )
        outputs, right = (
            {call.agent: call.output for call in calls},
            Feedback(1, "function", "possible answers"),
        )
        run = Run(
            task.id,
            team.name,
            task,
            origin="imported",
            outputs=outputs,
            calls=tuple(calls),
            feedback=(right,),
        )
        store.writer.submit(run, None).result()


def _written(name: str, accepted: dict[str, list[Any]]) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in _first(accepted).items())})"


def _first(accepted: Any) -> Any:
    """Each argument's first accepted value. An empty text there means that it may be left out."""
    if isinstance(accepted, dict):
        firsts = {key: own[0] if isinstance(own, list) else own for key, own in accepted.items()}
        return {key: _first(one) for key, one in firsts.items() if one != ""}
    return list(map(_first, accepted)) if isinstance(accepted, list) else accepted
