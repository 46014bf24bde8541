"""What `blame` found, as rows: one finding for a run, and with it at most one correction."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from mapl_flow.core.records import BLAME, Correction, Finding
from mapl_flow.store import tables
from mapl_flow.store.database import Database, insert_all, lock, pages
from mapl_flow.store.run_rows import from_row, narrowed, to_row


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


def team_findings(database: Database, team: str, version: str | None) -> dict[str, Finding]:
    runs, findings = tables.runs, tables.findings
    query = narrowed(select(findings).join(runs, runs.c.id == findings.c.run), team=team, version=version)
    return {row["run"]: from_row(Finding, row) for row in database.rows(query.order_by(runs.c.serial.desc()))}
