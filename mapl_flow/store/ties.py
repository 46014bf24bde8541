"""A person's word that two runs are equally good. It is a tag on each of them."""

from sqlalchemy import Connection

from mapl_flow.core.records import TIE, Run
from mapl_flow.store import tables


def read_tie(tag: str) -> tuple[str, str]:
    """The other run's id, and who called it a tie."""
    other, _, name = tag.removeprefix(TIE).partition(":")
    return other, name


def ties_of(run: Run) -> list[tuple[str, str]]:
    return [read_tie(tag) for tag in run.tags if tag.startswith(TIE)]


def _tie_rows(one: str, other: str, name: str) -> list[dict[str, str]]:
    return [{"run": one, "tag": f"{TIE}{other}:{name}"}, {"run": other, "tag": f"{TIE}{one}:{name}"}]


def add_tie(connection: Connection, one: str, other: str, name: str) -> None:
    connection.execute(tables.tags.insert().values(_tie_rows(one, other, name)))


def remove_tie(connection: Connection, one: str, other: str, name: str) -> None:
    for row in _tie_rows(one, other, name):
        connection.execute(tables.tags.delete().filter_by(**row))
