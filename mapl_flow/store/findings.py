"""What `blame` found, as rows: one finding for a run, and with it at most one correction."""

from collections.abc import Mapping

from sqlalchemy import ColumnElement, Connection, exists, select

from mapl_flow.core.records import BLAME, Correction, Finding, Run, Task
from mapl_flow.store import tables
from mapl_flow.store.database import Database, insert_all, lock, pages
from mapl_flow.store.run_rows import from_row, labels_by_run, narrowed, to_row

# A trial is one of the dozens of replays that blame makes of a bad run. Its tag starts so.
TRIAL = f"{BLAME}:"


def replace_findings(connection: Connection, by_run: Mapping[str, Finding]) -> None:
    """The corrections that came with the earlier ones go too."""
    lock(connection, "findings")
    findings, corrections = tables.findings, tables.corrections
    for runs in pages(by_run):
        connection.execute(findings.delete().where(findings.c.run.in_(runs)))
        repairs = corrections.delete().filter_by(source="model", name=BLAME)
        connection.execute(repairs.where(corrections.c.run.in_(runs)))
    insert_all(connection, findings, [to_row(findings, one, run=run) for run, one in by_run.items()])


def is_repair(correction: Correction) -> bool:
    return (correction.source, correction.name) == ("model", BLAME)


def is_trial(run: Run) -> bool:
    return run.origin == "counterfactual" and any(tag.startswith(TRIAL) for tag in run.tags)


def trial_rows() -> ColumnElement[bool]:
    """`is_trial`, for a query of runs."""
    runs, tags = tables.runs.c, tables.tags.c
    tagged = exists().where(tags.run == runs.id, tags.tag.concat("").startswith(TRIAL))
    return (runs.origin == "counterfactual") & tagged.correlate(tables.runs)


def has_run(database: Database, run_id: str) -> bool:
    return bool(database.scalars(select(tables.runs.c.id).filter_by(id=run_id)))


def newest_examined(database: Database, team: str | None, limit: int) -> list[Run]:
    """Outlines of the runs with the newest findings, for statistics. They have their feedback, and no text.

    A task's id stands for its input, so that runs of one task still have the same.
    """
    runs, own = tables.runs.c, tables.findings.c
    about = (runs.id, runs.team, runs.version, runs.thread, runs.task, runs.status)
    query = select(*about, own.gains, own.reward, own.agent, own.gain, own.expert, own.created_at)
    # The index of the team would lead through all its runs, and few of those have a finding.
    of_team = [runs.team.concat("") == team] if team else []
    rows = database.rows(query.where(runs.id == own.run, *of_team).order_by(own.serial.desc()).limit(limit))
    with database.transaction() as connection:
        ids = [row["id"] for row in rows]
        labels = {run: own for some in pages(ids) for run, own in labels_by_run(connection, some).items()}
    return [
        from_row(Run, row, task=Task(row["task"]), blame=from_row(Finding, row), **labels[row["id"]])
        for row in rows
    ]


def team_findings(database: Database, team: str, version: str | None) -> dict[str, Finding]:
    runs, findings = tables.runs, tables.findings
    query = narrowed(select(findings).join(runs, runs.c.id == findings.c.run), team=team, version=version)
    return {row["run"]: from_row(Finding, row) for row in database.rows(query.order_by(runs.c.serial.desc()))}
