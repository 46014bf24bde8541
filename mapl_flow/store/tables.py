"""The store's tables. A change here needs a migration."""

import json
import re
import struct
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
    false,
    func,
    select,
)

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_ESCAPED = "\x01json:"


class AnyText(TypeDecorator[str]):
    """Text as it is, or escaped if it holds NUL or a lone surrogate, which databases refuse."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        if value is not None and (_UNSTORABLE.search(value) or value.startswith(_ESCAPED)):
            return _ESCAPED + json.dumps(value)
        return value

    def process_result_value(self, value: str | None, dialect: Any) -> str | None:
        return json.loads(value.removeprefix(_ESCAPED)) if value and value.startswith(_ESCAPED) else value


class Json(TypeDecorator[Any]):
    """JSON as text, which keeps the order of keys and, unlike PostgreSQL's own type, takes any string."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Any) -> str:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
        return text.encode(errors="backslashreplace").decode()

    def process_result_value(self, value: str | None, dialect: Any) -> Any:
        return None if value is None else json.loads(value)


class Ends(TypeDecorator[tuple[float, float]]):
    """A scale's lowest and highest value."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: tuple[float, float] | None, dialect: Any) -> str | None:
        return json.dumps(value) if value else None

    def process_result_value(self, value: str | None, dialect: Any) -> Any:
        return tuple(json.loads(value)) if value else None


class Numbers(TypeDecorator[tuple[Any, ...]]):
    """A tuple as little-endian bytes: `I` for token ids and `f` for float32."""

    impl = LargeBinary
    cache_ok = True

    def __init__(self, code: str) -> None:
        super().__init__()
        self.code = code

    def process_bind_param(self, value: tuple[Any, ...] | None, dialect: Any) -> bytes | None:
        return None if value is None else struct.pack(f"<{len(value)}{self.code}", *value)

    def process_result_value(self, value: bytes | None, dialect: Any) -> tuple[Any, ...] | None:
        return None if value is None else struct.unpack(f"<{len(value) // 4}{self.code}", value)


class Moment(TypeDecorator[datetime]):
    """A time in UTC. SQLite keeps no zone."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Any) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Any) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def _required(name: str, *kind: Any, **options: Any) -> Column[Any]:
    return Column(name, *kind, nullable=False, **options)


def _keyed(name: str, *columns: Column[Any] | Index) -> Table:
    """A table whose rows come with their ids."""
    return Table(name, metadata, Column("id", String(32), primary_key=True), *columns)


def _numbered(name: str, *columns: Column[Any] | Index) -> Table:
    """A table whose rows are numbered as they are added."""
    # SQLite numbers rows only for a key that is declared INTEGER.
    serial = Column("serial", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    return Table(name, metadata, serial, *columns)


def _log(name: str, *columns: Column[Any] | Index) -> Table:
    return _numbered(name, *columns, _required("created_at", Moment))


def _labels(name: str, *columns: Column[Any]) -> Table:
    """Rows are only added. One that is `withdrawn` takes back its giver's earlier ones."""
    withdrawn = _required("withdrawn", Boolean, server_default=false())
    return _log(name, *columns, Column("giver", AnyText), withdrawn)


metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)

# A message, a tool's schema or a stretch of prompt tokens, under the hash of its value.
contents = _keyed("contents", _required("value", Json))

# A list is the id of its last link, so lists that start alike share their links.
links = _keyed(
    "links",
    Column("previous", String(32)),
    _required("content", String(32)),
)

tasks = _keyed(
    "tasks",
    _required("input", AnyText),
    _required("fields", Json),
    Column("messages", String(32)),
)

# Keys of what was deleted, as deleted.py has them, and the marks of deleting_text.py.
deletions = _numbered("deletions", _required("id", String(32), index=True), _required("before", Moment))
generation = select(func.max(deletions.c.serial)).scalar_subquery()

# Feedback that waits for `run`, as sealing.py has it. A preference also has an `other` hidden id.
early_labels = _keyed(
    "early_labels",
    _required("run", String(32), index=True),
    Column("other", String(32), index=True),
    _required("id_start", Text),
    _required("entry", LargeBinary),
    _required("created_at", Moment, index=True),
)

# How a joined run began, under its hidden id, for the servers that get its requests before it is stored.
claims = _keyed(
    "claims",
    _required("team", AnyText),
    _required("version", Text),
    _required("created_at", Moment, index=True),
)

runs = _numbered(
    "runs",
    _required("id", String(32), unique=True),
    _required("team", AnyText),
    _required("task", String(32), ForeignKey("tasks.id"), index=True),
    _required("version", Text),
    _required("origin", Text),
    _required("status", Text),
    Column("error", AnyText),
    _required("output", AnyText),
    _required("outputs", Json),
    Column("seed", BigInteger),
    Column("thread", AnyText),
    Column("training", String(32), index=True),
    _required("started_at", Moment),
    _required("latency", Double),
    Column("source", String(32), index=True),
    Column("drift", Json),
    Column("start", Json),
    # It tells a deletion which runs were written while it looked for text that no run has.
    Column("generation", BigInteger, default=generation, onupdate=generation, index=True),
    Index("ix_runs_team", "team", "serial"),
    Index("ix_runs_thread", "thread", "serial"),
    # SQLite has no statistics, and would take one of these where another narrows far more.
    *(
        Index(f"ix_runs_{column}", column, "serial").ddl_if(dialect="postgresql")
        for column in ("status", "origin", "version")
    ),
)

tags = _numbered(
    "tags",
    _required("run", String(32), ForeignKey("runs.id", ondelete="CASCADE"), index=True),
    _required("tag", AnyText, index=True),
)

app_run_ids = _numbered(
    "app_run_ids",
    _required("run", String(32), ForeignKey("runs.id", ondelete="CASCADE"), index=True),
    _required("id", String(32), index=True),
)

calls = _numbered(
    "calls",
    _required("id", String(32), unique=True),
    _required("run", String(32), ForeignKey("runs.id", ondelete="CASCADE"), index=True),
    _required("agent", AnyText),
    _required("address", AnyText),
    _required("kind", Text),
    _required("parents", Json),
    _required("status", Text),
    Column("error", AnyText),
    Column("messages", String(32)),
    Column("tools", String(32)),
    _required("settings", Json),
    Column("model", AnyText),
    Column("version", Text),
    _required("output", AnyText),
    Column("reasoning", AnyText),
    _required("tool_calls", Json),
    Column("finish_reason", AnyText),
    Column("prompt_ids", String(32)),
    Column("completion_ids", Numbers("I")),
    Column("logprobs", Numbers("f")),
    Column("input_tokens", Integer),
    Column("output_tokens", Integer),
    Column("cost", Double),
    _required("started_at", Moment),
    _required("latency", Double),
    Column("answered_by", Text),
    Column("seed", BigInteger),
    Column("raw", Json),
)

rewards = _labels(
    "rewards",
    _required("run", String(32), ForeignKey("runs.id", ondelete="CASCADE"), index=True),
    Column("value", Double),
    _required("source", Text),
    Column("name", AnyText),
    Column("agent", AnyText),
    _required("metrics", Json),
    Column("error", AnyText),
    Column("comment", AnyText),
    Column("scale", Ends),
)

credits = _log(
    "credits",
    _required("run", String(32), ForeignKey("runs.id", ondelete="CASCADE"), index=True),
    _required("agent", AnyText),
    _required("value", Double),
    _required("rule", AnyText),
    _required("baseline", AnyText),
    _required("reward", AnyText),
)

corrections = _labels(
    "corrections",
    _required("run", String(32), ForeignKey("runs.id", ondelete="CASCADE"), index=True),
    _required("call", String(32)),
    _required("agent", AnyText),
    _required("text", AnyText),
    Column("name", AnyText),
    _required("tool_calls", Json, server_default="[]"),
    _required("source", Text, server_default="person"),
)

findings = _log(
    "findings",
    _required("run", String(32), ForeignKey("runs.id", ondelete="CASCADE"), index=True, unique=True),
    _required("gains", Json),
    _required("reward", AnyText),
    Column("agent", AnyText),
    Column("call", String(32)),
    Column("gain", Double),
    Column("repair", AnyText),
    Column("replay", String(32)),
    Column("expert", AnyText),
)

preferences = _labels(
    "preferences",
    _required("winner", String(32), ForeignKey("runs.id", ondelete="CASCADE"), index=True),
    _required("loser", String(32), ForeignKey("runs.id", ondelete="CASCADE"), index=True),
    _required("source", Text),
    Column("name", AnyText),
    Column("comment", AnyText),
)

# A hash of the name, time and size of each table of feedback that was imported.
feedback_files = _keyed("feedback_files")

# A pair that the Label page has shown to somebody. With no verdict yet, it is held for them for a while.
offers = _keyed(
    "offers",
    _required("giver", AnyText, index=True),
    _required("name", AnyText),
    Column("tab", AnyText),
    _required("left_run", String(32), ForeignKey("runs.id", ondelete="CASCADE"), index=True),
    _required("right_run", String(32), ForeignKey("runs.id", ondelete="CASCADE"), index=True),
    _required("team", AnyText),
    _required("task", String(32)),
    Column("verdict", Text),
    _required("updated_at", Moment, index=True),
)

trainings = _numbered(
    "trainings",
    _required("id", String(32), unique=True),
    _required("team", AnyText),
    _required("algorithm", Text),
    _required("parent", Text),
    _required("config", Json),
    Column("tasks", String(32)),
    Column("reward", AnyText),
    _required("status", Text),
    Column("error", AnyText),
    _required("started_at", Moment),
)

training_steps = Table(
    "training_steps",
    metadata,
    Column("training", String(32), ForeignKey("trainings.id", ondelete="CASCADE"), primary_key=True),
    Column("step", Integer, primary_key=True),
    _required("metrics", Json),
    _required("created_at", Moment),
)

versions = Table(
    "versions",
    metadata,
    Column("team", AnyText, primary_key=True),
    Column("number", Integer, primary_key=True),
    _required("training", String(32), ForeignKey("trainings.id")),
    _required("manifest", Json),
)

evaluations = _log(
    "evaluations",
    _required("team", AnyText, index=True),
    _required("version", Text),
    _required("reward", AnyText),
    Column("agent", AnyText),
    _required("scores", Json),
    Column("app", Text),
    Column("reward_place", AnyText),
    Column("questions", Json),
    Column("conversations", Json),
    Column("retrieved", Json),
)

# A team's last row names its live version.
promotions = _log(
    "promotions",
    _required("team", AnyText),
    _required("version", Text),
    _required("kind", Text),
    Index("ix_promotions_team", "team", "serial"),
)

# A version that gets a share of traffic beside the live one. At most one of a team's has no ending.
releases = _log(
    "releases",
    _required("id", String(32)),
    _required("team", AnyText, index=True),
    _required("version", Text),
    _required("against", Text),
    _required("shares", Json),
    _required("risk", Double),
    Column("ending", Text),
    Column("ended_at", Moment),
)

# Traces that were sent to a server lately. A span may come long after the others, and remakes their run.
traces = _keyed(
    "traces",
    Column("team", AnyText),
    Column("run", String(32)),
    # "waiting" for its root, "read" without it, or "whole".
    _required("state", Text),
    _required("updated_at", Moment),
    Index("ix_traces_state", "state", "updated_at"),
)

spans = _keyed(
    "spans",
    _required("trace", String(32), ForeignKey("traces.id", ondelete="CASCADE"), index=True),
    _required("value", Text),
)
