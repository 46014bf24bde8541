"""`runs list` and `runs show`."""

from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from typing import Annotated, Any

from typer import Option

from mapl_flow.cli import deleting, options
from mapl_flow.cli.option_groups import subcommands
from mapl_flow.cli.printing import clip, fitted_table, labelled, minute, note, number, say, say_json
from mapl_flow.core.answers import answer_text
from mapl_flow.core.holding import State, giver_of, rating_words
from mapl_flow.core.records import BLAME, Call, Correction, Feedback, Finding, Label, Preference, Run

_SHOWN = 20


def list_runs(
    usual: options.Usual,
    team: options.OfTeam = None,
    version: options.OfVersion = None,
    origin: Annotated[
        str | None,
        Option(
            metavar="KIND",
            help="live, imported, rollout, eval, counterfactual for replays, or blame for blame's replays.",
        ),
    ] = None,
    status: Annotated[
        str | None, Option(metavar="KIND", help="ok, failed, cancelled, interrupted, blocked or abandoned.")
    ] = None,
    thread: Annotated[str | None, Option(metavar="ID", help="Only this conversation's.")] = None,
    tag: options.Tag = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=1, help=f"By default {_SHOWN}, and all with --json.")
    ] = None,
) -> None:
    """List runs, newest first."""
    from mapl_flow.store.findings import TRIAL, is_trial

    filters: dict[str, Any] = {"team": options.team_name(team), "version": version, "origin": origin}
    filters |= {"status": status, "thread": thread, "tag": tag}
    by_blames_tag = (tag or "").startswith(TRIAL)
    # One `credit` makes hundreds of replays, which would hide every other run.
    origins: dict[str, Any] = (
        {} if origin or usual.json or by_blames_tag else {"origin": ("live", "rollout", "eval", "imported")}
    )
    if origin == BLAME:
        origins = {"origin": "counterfactual"}
    wanted = usual.opened.runs(**filters | origins, newest_first=True, calls=False)
    if not by_blames_tag:
        wanted = (run for run in wanted if is_trial(run) == (origin == BLAME))
    found = islice(wanted, limit or (None if usual.json else _SHOWN))
    if usual.json:
        for run in found:
            say_json(run_summary(run))
        return
    rows = [("run", "started", "team", "version", "origin", "status", "reward", "input")]
    for run in found:
        facts = (clip(run.team, 24), run.version, run.origin, run.status, number(run.reward))
        rows.append((run.id[:8], minute(run.started_at), *facts, run.input))
    if len(rows) == 1:
        first = usual.command("run", "TEAM", "--input", "TEXT")
        place = usual.opened.database.name
        note(f"No run in {place} matches." if any(filters.values()) else f"{place} has no runs. Try: {first}")
        return
    fitted_table(rows)
    if not limit and len(rows) > _SHOWN:
        note(f"These are the newest {_SHOWN}. See more with --limit.")


def show(run_id: options.RunId, usual: options.Usual) -> None:
    """Show one run with its calls and feedback."""
    from mapl_flow.data.feedback.corrections import has_stale_finding, label_states
    from mapl_flow.store.labels import preferences_of, scales_of
    from mapl_flow.store.ties import ties_of

    run = usual.opened.run(run_id)
    run = scales_of(usual.opened, run.team).apply(run) if run.ratings else run
    preferences = preferences_of(usual.opened, run.id)
    labels, is_stale = label_states(run, preferences), has_stale_finding(run)
    if usual.json:
        kinds = {"feedback": Feedback, "preferences": Preference, "corrections": Correction}
        listed = {
            name: [vars(one) | {"state": state} for one, state in labels if isinstance(one, kind)]
            for name, kind in kinds.items()
        }
        say_json(whole_run(run) | listed | {"blame": run.blame and vars(run.blame) | {"stale": is_stale}})
        return
    say(f"Run {run.id}  {run.status}  reward {number(run.reward)}")
    started = f"{run.started_at.astimezone():%Y-%m-%d %H:%M:%S}"
    say(f"  {run.team} {run.version}, {run.origin}, {started}, {run.latency:.1f} s")
    for label, text in (("replay of", run.source), ("thread", run.thread), ("tags", ", ".join(run.tags))):
        if text:
            labelled(label, text)
    labelled("input", run.input)
    for name, value in run.task.fields.items():
        labelled(name, clip(str(value), 200))
    labelled(*(("error", run.error) if run.error else ("output", run.output)))
    for difference in run.drift:
        labelled("drift", difference)
    for call in run.calls:
        _show_call(
            call, run.calls, is_at_fault=bool(run.blame and not is_stale and run.blame.call == call.id)
        )
    for (rule, baseline), own in groupby(run.credits, key=lambda credit: (credit.rule, credit.baseline)):
        say(f'\nCredit by {rule}, against "{clip(baseline, 40)}"')
        say(f"  {', '.join(f'{credit.agent} {credit.value:+.3f}' for credit in own)}")
    if is_stale:
        say("\nBlame: stale, as its reward was edited or the run's ratings have changed. Run blame again.")
    elif run.blame:
        _show_finding(run.blame)
    for one, state in labels:
        _show_label(run, one, state)
    for other, name in ties_of(run):
        say(f"\nAs good as {other[:8]}, says the person {name} [holds]")


def _show_label(run: Run, label: Label, state: State) -> None:
    if isinstance(label, Correction):
        kind = "Correction" if label.source == "person" else "Model-labelled correction"
        say(f"\n{kind} for {label.agent}, from {giver_of(label)} [{state}]")
        labelled(f"in place of {label.call[:8]}", answer_text(label))
        return
    if isinstance(label, Preference):
        side, other = ("Better", label.loser) if label.winner == run.id else ("Worse", label.winner)
        say(f"\n{side} than {other[:8]}, says {_giver(label)} [{state}]")
    else:
        value = "missing" if label.value is None else number(label.value)
        means = f": {words}" if (words := rating_words(label)) else ""
        whom = f" for {label.agent}" if label.agent else ""
        say(f"\nReward {value}{whom}, from {_giver(label)}{means} [{state}]")
        metrics = ", ".join(f"{name} {value:.3g}" for name, value in label.metrics.items())
        if details := label.error or metrics:
            say(f"  {details}")
    if label.comment:
        labelled("comment", label.comment)


def _show_finding(found: Finding) -> None:
    if found.call:
        say(f"\nBlame: {found.agent} is at fault, in call {found.call[:8]}")
    else:
        say("\nBlame: unexplained, as no change surely mends this run")
    facts = {
        "gains": ", ".join(f"{agent} {gain:+.3f}" for agent, gain in found.gains.items()),
        "by the reward": found.reward,
        "other answers from": found.expert or "the agents themselves",
        "model-labelled repair": found.repair,
        "shown by run": found.replay and found.replay[:8],
    }
    for label, text in facts.items():
        if text:
            labelled(label, text)


def _giver(given: Feedback | Preference) -> str:
    return f"the {given.source} {giver_of(given)}" if given.name else giver_of(given)


def run_summary(run: Run) -> dict[str, Any]:
    answer = ("input", "output", "outputs", "reward", "metrics", "error")
    names = ("id", "team", "version", "origin", "status", *answer, "thread", "tags", "started_at")
    return {name: getattr(run, name) for name in names}


def whole_run(run: Run) -> dict[str, Any]:
    return {name: value for name, value in vars(run).items() if name[0] != "_"} | run_summary(run)


def with_tool_calls(text: str, tool_calls: Sequence[Mapping[str, Any]]) -> str:
    return " ".join(filter(None, [text, *(f"[calls {made['function']['name']}]" for made in tool_calls)]))


def _show_call(call: Call, calls: Sequence[Call], *, is_at_fault: bool) -> None:
    facts = [
        call.model or call.kind,
        f"from the {call.answered_by}" if call.answered_by else f"{call.latency:.1f} s",
    ]
    if call.output_tokens is not None:
        facts.append(f"{call.input_tokens} + {call.output_tokens} tokens")
    if call.cost is not None:
        facts.append(f"${call.cost:.4f}")
    if call.finish_reason == "length":
        facts.append("cut off at max_tokens")
    if is_at_fault:
        facts.append("at fault")
    say(f"\nCall by {call.agent}: {', '.join(facts)}")
    after = ", ".join(other.id[:8] for other in calls if other.id in call.parents)
    say(f"  {call.id[:8]} at {call.address}{f', after {after}' if after else ''}")
    for message in call.messages:
        text = str(message.get("content") or "")
        labelled(message["role"], with_tool_calls(text, message.get("tool_calls", ())))
    if call.kind == "choice":
        odds = zip(call.settings["options"], call.settings["probabilities"], strict=True)
        labelled("options", ", ".join(f"{option} {p:.2f}" for option, p in odds))
        if values := call.settings.get("values"):
            predicted = zip(call.settings["options"], values, strict=True)
            labelled("predicted rewards", ", ".join(f"{option} {value:.2f}" for option, value in predicted))
    if call.reasoning:
        labelled("reasoning", call.reasoning)
    for made in call.tool_calls:
        labelled("tool call", f"{made['function']['name']} {made['function']['arguments']}")
    if call.output != call.error and (call.output or (call.status == "ok" and not call.tool_calls)):
        labelled("result" if call.kind == "tool" else "answer", call.output)
    if call.status != "ok":
        labelled(call.status, call.error or "it did not count towards the run's answer")


app = subcommands("Browse and delete the stored runs.", list=list_runs, show=show, delete=deleting.delete)
