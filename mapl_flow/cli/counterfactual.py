"""`replay` and `credit`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mapl_flow.cli import options
from mapl_flow.cli.logged import NEWEST, go_on, newest
from mapl_flow.cli.printing import (
    clip,
    command,
    interval,
    labelled,
    note,
    number,
    say,
    say_json,
    table,
    terminal_width,
    whole_run,
)
from mapl_flow.errors import MaplFlowError
from mapl_flow.records import BASE, CONCURRENCY, Call, Run

if TYPE_CHECKING:
    from mapl_flow import Credit

_Seed = Annotated[int | None, Option(metavar="N", help="Makes local agents' fresh samples repeatable.")]


def replay(
    team_file: options.TeamFile,
    run_id: Annotated[str, Argument(metavar="RUN", help="A run's id, or its first characters.")],
    replace: Annotated[
        list[str] | None,
        Option(metavar="NAME=TEXT", help="An agent or a call's id, and its answer. Can be repeated."),
    ] = None,
    resample: Annotated[
        list[str] | None, Option(metavar="NAME", help="An agent or a call's id to draw afresh.")
    ] = None,
    reward: options.RewardName = None,
    redact: options.Redact = None,
    normalize: options.Normalize = None,
    seed: _Seed = None,
    store: options.StoreUrl = None,
    json: options.Json = False,
) -> None:
    """Run a logged run again with some answers changed. Only what depends on them is called."""
    import mapl_flow
    from mapl_flow.tally import why_unfinished

    answers = options.pairs("--replace", replace or [], "NAME=TEXT")
    logged = mapl_flow.Store(store).run(run_id)
    team = mapl_flow.load_team(team_file, version=BASE)
    functions = options.functions(redact=redact, normalize=normalize)
    new = mapl_flow.replay(
        team, logged, replace=answers, resample=resample or (), reward=reward, seed=seed, **functions
    )
    if json:
        say_json(whole_run(new))
    else:
        _show_replay(logged, new)
        note(f"See its calls: {command('runs', 'show', new.id[:8], store=store)}")
    if new.status not in ("ok", logged.status):
        raise MaplFlowError(f"The replay did not end. {why_unfinished(new)}")


def _show_replay(logged: Run, new: Run) -> None:
    def how(call: Call) -> str:
        if call.status != "ok":
            return call.status
        return {"log": "from the log", "replacement": "replaced", None: "called"}.get(
            call.answered_by, "stand-in"
        )

    def said(call: Call) -> str:
        asked = [f"[calls {made['function']['name']}]" for made in call.tool_calls if call.kind == "model"]
        return " ".join([call.output, *asked])

    names = {feedback.name for feedback in new.feedback}
    before = [f.value for f in logged.feedback if f.name in names and f.agent is None]
    was = f" (was {number(before[-1])})" if before else ""
    say(f"{new.id[:8]}  replay of {logged.id[:8]}  {new.status}  reward {number(new.reward)}{was}")
    rows = [("", call.id[:8], call.agent, call.tool or call.kind, how(call)) for call in new.calls]
    room = terminal_width() - sum(max(map(len, column)) + 2 for column in zip(*rows, strict=True))
    table([(*row, clip(said(call), max(room, 20))) for row, call in zip(rows, new.calls, strict=True)])
    if new.status == "ok":
        if new.output != logged.output:
            labelled("output was", logged.output)
        labelled("output, unchanged" if new.output == logged.output else "output is", new.output)


def credit(
    team_file: options.TeamFile,
    run_ids: Annotated[
        list[str] | None, Argument(metavar="[RUN]...", help="By default the team's newest live runs.")
    ] = None,
    baseline: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]TEXT",
            help="What an agent that is left out says: empty (the default), resample, or this text. "
            "NAME= gives it to one agent. Can be repeated.",
        ),
    ] = None,
    rule: Annotated[
        str, Option(metavar="NAME", help="leave-one-out, shapley, or file.py:function.")
    ] = "leave-one-out",
    agent: options.Agents = None,
    samples: Annotated[int, Option(metavar="G", min=1, help="Replays to average for each change.")] = 1,
    limit: Annotated[int, Option(metavar="N", min=1, help="Take the newest N runs.")] = NEWEST,
    team_name: Annotated[
        str | None, Option("--team", metavar="NAME", help="The name that the runs were recorded under.")
    ] = None,
    version: Annotated[str | None, Option(metavar="V", help="Only this version's runs.")] = None,
    origin: Annotated[str, Option(metavar="KIND", help="live, or eval.")] = "live",
    tag: Annotated[str | None, Option(metavar="TEXT", help="Only runs with this tag.")] = None,
    reward: options.RewardName = None,
    redact: options.Redact = None,
    normalize: options.Normalize = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Call API models without asking first.")] = False,
    seed: _Seed = None,
    concurrency: options.Concurrency = CONCURRENCY,
    max_calls: options.MaxCalls = None,
    max_cost: options.MaxCost = None,
    ray: options.Ray = None,
    store: options.StoreUrl = None,
    json: options.Json = False,
) -> None:
    """Find what each agent adds to the reward, by replaying runs without it."""
    import mapl_flow

    opened, team = mapl_flow.Store(store), mapl_flow.load_team(team_file, version=BASE)
    filters: dict[str, Any] = {
        "team": team_name or team.name,
        "version": version,
        "origin": origin,
        "tag": tag,
    }
    runs = [opened.run(one) for one in run_ids] if run_ids else newest(opened, filters, limit)
    speakers = {call.agent for run in runs for call in run.calls if call.kind == "model"}
    texts = [options.typed(text) for text in baseline or ()]
    own = {
        name: text for name, is_own, text in (t.partition("=") for t in texts) if is_own and name in speakers
    }
    common = next((text for text in reversed(texts) if text.partition("=")[0] not in own), "empty")
    way_on = "No credit was stored. Repeat the command with a higher cap, or with fewer runs by --limit."
    with options.capped(max_calls, max_cost, way_on):
        result = mapl_flow.credit(
            team,
            runs,
            reward=reward,
            baseline=dict.fromkeys(speakers, common) | own,
            rule=rule,
            agents=agent,
            samples=samples,
            confirm=lambda plan: yes or not plan.uses_api or go_on(),
            seed=seed,
            concurrency=concurrency,
            **options.functions(redact=redact, normalize=normalize),
        )
    if json:
        say_json({"rule": rule, "baseline": common, **vars(result)})
    else:
        _show_credit(result, rule, common)
    if not result:
        raise MaplFlowError("No agent's credit could be measured.")


def _show_credit(result: "Credit", rule: str, baseline: str) -> None:
    from mapl_flow.costs import dollars

    against = {"empty": "the empty message", "resample": "a fresh sample"}.get(
        baseline, f'"{clip(baseline, 40)}"'
    )
    say(f"Credit by {rule}, against {against}. Tokens and cost are for one run.\n")
    rows = [("agent", "runs", "credit", "95% interval", "failures", "tokens", "cost", "")]
    for name, own in result.agents.items():
        spent = (
            "-" if own.tokens is None else f"{own.tokens:,.0f}",
            "-" if own.cost is None else dollars(own.cost),
        )
        mean = "-" if own.mean is None else f"{own.mean:+.3f}"
        rows.append(
            (
                name,
                str(own.n),
                mean,
                interval(own.ci95, "+"),
                f"{own.failure_rate:.0%}",
                *spent,
                own.verdict or "",
            )
        )
    table(rows)

    idle = [name for name, own in result.agents.items() if own.verdict == "adds nothing"]
    remarks = [
        f"{name} does harm: the team scores higher without it."
        for name, own in result.agents.items()
        if own.verdict == "harms"
    ]
    for name in idle:
        # The most often that something could happen and be missed in n runs, at 95%.
        n = result.agents[name].n
        rarely = f"{1 - 0.05 ** (1 / n):.0%}"
        remarks.append(f"{name} adds nothing in these {n} runs. It could matter in up to {rarely} of others.")
    if len(idle) > 1 and rule == "leave-one-out":
        remarks.append(
            f"But {', '.join(idle[:-1])} and {idle[-1]} may back each other up. To tell, use --rule shapley."
        )
    for name, own in result.agents.items():
        if own.missing:
            total = own.n + own.missing
            remarks.append(f"{name} has no credit in {own.missing} of {total} runs: replays got no reward.")
    if baseline == "resample":
        remarks.append(
            "This says how lucky an answer was. Over many runs it is 0 for any agent, good or bad."
        )
    if remarks:
        say("\n" + "\n".join(remarks))
    if harmed := {name: own.worst for name, own in result.agents.items() if own.worst}:
        say("\nThe runs in which each did most harm:")
        table(
            [
                ("", name, ", ".join(f"{run[:8]} ({value:+.3f})" for run, value in worst))
                for name, worst in harmed.items()
            ]
        )
