"""`export`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mapl_flow.cli import options
from mapl_flow.cli.printing import note, say, say_json
from mapl_flow.core.errors import InputError
from mapl_flow.core.tally import counted


@dataclass(frozen=True)
class _Rows:
    """Which rows to write, as `export_logs` takes it."""

    agent: options.Agents = None
    version: options.OfVersion = None
    origin: Annotated[
        str | None, Option(metavar="KIND", help="live, imported, rollout, eval or counterfactual.")
    ] = None
    tag: options.Tag = None
    since: Annotated[str | None, Option(metavar="DATE", help="Only runs from then on, as 2026-01-31.")] = None
    split: Annotated[
        str | None, Option(metavar="train|held-out", help="One side of a split by task and thread, 9 to 1.")
    ] = None
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Take the newest N runs.")] = None
    select: Annotated[
        str | None,
        Option(metavar="thumb|reward|credit|preference|all", help="What tells good answers from bad."),
    ] = None
    threshold: Annotated[float | None, Option(metavar="X", help="An answer is good from this value up.")] = (
        None
    )
    reward_source: Annotated[
        str | None, Option(metavar="NAME", help="Whose rewards to go by: person, or a reward's name.")
    ] = None
    pairs_per_task: Annotated[
        int | None,
        Option(metavar="N", min=1, help="How many pairs a task's rewards may give. By default 16."),
    ] = None


def export(
    format: Annotated[
        str,
        Argument(
            metavar="FORMAT",
            help="sft, kto or dpo for TRL; openai or openai-dpo; parquet, of calls; csv, to label; runs.",
        ),
    ],
    usual: options.Usual,
    *,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .jsonl, .jsonl.gz, .parquet or .csv file. {agent} in its name gives each agent one.",
        ),
    ] = None,
    team: options.OfTeam = None,
    wanted: _Rows,
) -> None:
    """Write logged runs as a data set. It may be for TRL, OpenAI, a data frame or a spreadsheet."""
    from mapl_flow.data.exporters.exporting import endings, export_logs

    name = options.team_name(team)
    if not output:
        kind = {"parquet": "calls", "csv": None}.get(format, format)
        stem = re.sub(
            r"[^\w-]+", "_", "-".join(filter(None, [name, *(wanted.agent or ()), kind, wanted.split]))
        )
        output = Path((stem or "runs") + endings(format)[0])
        if output.exists():
            raise InputError(f"{output} is there already. To replace it, name it with --output.")
    result = export_logs(format, output, store=usual.store, team=name, **vars(wanted))
    if usual.json:
        say_json(result)
        return
    for file, rows in result.files.items():
        say(f"Wrote {counted(rows, 'run' if format == 'runs' else 'row')} to {file}.")
    if format == "csv":
        again = usual.command("import", *result.files)
        note(f"Fill in the columns rating or correction, and bring them back with: {again}")
