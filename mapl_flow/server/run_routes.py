"""Reading runs, and giving them rewards, preferences and corrections."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Self

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field, model_validator
from sqlalchemy import select

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import UNNAMED, Labeller, Origin, Run, Source, Status, new_id
from mapl_flow.server.refusals import api_router
from mapl_flow.server.wire import ApiError, Json
from mapl_flow.store import LabelKind, Store, tables
from mapl_flow.store.findings import TRIAL, trial_rows
from mapl_flow.store.outages import Found, look_up
from mapl_flow.store.run_rows import UnknownRunError, find_run, narrowed, read_runs

_Name = Annotated[str, Field(max_length=200)]


class _Given(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)

    name: _Name | None = None
    """Who or what gives it."""
    giver: _Name | None = None
    """An id of the person, for when names do not tell people apart. With neither, the reply has a new one."""

    @model_validator(mode="after")
    def _told_apart(self) -> Self:
        if not (self.name or self.giver) and vars(self)["source"] == "person":
            self.giver = UNNAMED + new_id()[:12]
        return self


class RewardGiven(_Given):
    run: _Name
    value: float | bool
    """true and false are thumbs."""
    scale: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The lowest and highest value that can be given, such as [1, 5]."""
    source: Source = "person"
    agent: _Name | None = None
    """The one agent that it is for."""
    metrics: dict[_Name, float] = Field(default={}, max_length=1000)
    comment: str | None = None
    """Why, in words."""


class PreferenceGiven(_Given):
    winner: _Name
    loser: _Name
    source: Source = "person"
    comment: str | None = None
    """Why, in words."""


class CorrectionGiven(_Given):
    run: _Name
    text: str = ""
    """What the agent should have answered."""
    tool_calls: list[dict[str, Any]] = []
    """The tool calls that it should have made, in OpenAI's form."""
    agent: _Name | None = None
    call: str | None = None
    """The call to correct: its id, the start of that, or its address."""
    source: Labeller = "person"


class TakenBack(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)

    run: _Name
    kind: LabelKind
    name: _Name | None = None
    giver: _Name | None = None
    source: _Name | None = None
    agent: _Name | None = None
    call: str | None = None
    """For a correction: the call's id, the start of that, or its address."""
    other: _Name | None = None
    """For a preference or a tie: the other run."""


class RunFilter(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    team: str | None = None
    version: str | None = Field(default=None, pattern=r"^\w+$")
    origin: Origin | None = None
    status: Status | None = None
    task: str | None = Field(default=None, pattern=r"^[0-9a-f]+$")
    thread: str | None = None
    tag: str | None = None
    limit: int = Field(default=20, ge=1, le=200)
    after: _Name | None = None
    """The last id of the page before."""


def run_routes(store: Store) -> APIRouter:
    router = api_router()

    def to_label(run_id: str, param: str) -> Found:
        with _known(run_id, param):
            return look_up(store.writer, run_id, whole=False)

    @router.get("/v1/runs")
    def list_runs(wanted: Annotated[RunFilter, Query()]) -> Json:
        """Runs without their calls, newest first."""
        table = tables.runs
        query = narrowed(select(table), **wanted.model_dump(exclude={"limit", "after"}))
        if not (wanted.tag or "").startswith(TRIAL):
            query = query.where(~trial_rows())
        store.writer.flush()
        with store.database.transaction() as connection:
            if wanted.after is not None:
                with _known(wanted.after, "after"):
                    last = find_run(connection, wanted.after, store.database.name)
                query = query.where(table.c.serial < last["serial"])
            query = query.order_by(table.c.serial.desc()).limit(wanted.limit + 1)
            rows = connection.execute(query).mappings().all()
            runs = read_runs(connection, rows[: wanted.limit], store.database.name, whole=False)
        page = {"has_more": len(rows) > len(runs), "last_id": runs[-1].id if runs else None}
        return Json({"object": "list", "data": [_shown(run, "calls") for run in runs], **page})

    @router.get("/v1/runs/{run}")
    def get_run(run: str) -> Json:
        """A run with its calls and feedback."""
        with _known(run, "run"):
            return Json(_shown(store.run(run)))

    @router.post("/v1/rewards")
    def add_reward(given: RewardGiven) -> Json:
        """Reward a run, or one agent in it."""
        run, rest = to_label(given.run, "run"), given.model_dump(exclude={"run"})
        store.add_reward(run.id, **rest)
        return Json({"object": "reward", "run": run.id, **rest, **_waiting(run)})

    @router.post("/v1/preferences")
    def add_preference(given: PreferenceGiven) -> Json:
        """Say that one run is better than another run of the same task."""
        winner, loser = to_label(given.winner, "winner"), to_label(given.loser, "loser")
        said: dict[str, Any] = given.model_dump() | {"winner": winner.id, "loser": loser.id}
        store.add_preference(**said)
        return Json({"object": "preference", **said, **_waiting(winner, loser)})

    @router.post("/v1/corrections")
    def add_correction(given: CorrectionGiven) -> Json:
        """Say what an answer in a run should have been."""
        run = to_label(given.run, "run")
        answer = {"content": given.text, "tool_calls": given.tool_calls} if given.tool_calls else given.text
        try:
            correction = store.add_correction(
                run.id, answer, **given.model_dump(exclude={"run", "text", "tool_calls"})
            )
        except InputError as error:
            raise InputError(re.sub("with --(agent|call):", r'with "\1":', str(error), count=1)) from None
        return Json({"object": "correction", "run": run.id, **vars(correction), **_waiting(run)})

    @router.post("/v1/take-back")
    def take_back(given: TakenBack) -> Json:
        """Take back one giver's reward, preference, tie or correction."""
        run, name = to_label(given.run, "run"), given.giver or given.name
        if not name:
            # Only the run can tell whose is meant.
            with _known(run.id, "run"):
                store.run(run.id)
        label = store.take_back(run.id, name=name, **given.model_dump(exclude={"run", "name", "giver"}))
        return Json({"object": "taken_back", "run": run.id, given.kind: vars(label), **_waiting(run)})

    return router


def _waiting(*runs: Found) -> dict[str, bool]:
    return {} if all(one.run for one in runs) else {"waiting": True}


@contextmanager
def _known(run_id: str, param: str) -> Iterator[None]:
    try:
        yield
    except UnknownRunError:
        message = f'There is no run "{run_id:.60}". A run is there once its reply has ended.'
        raise ApiError(404, message, "run_not_found", param=param) from None


def _shown(run: Run, *without: str) -> dict[str, Any]:
    own = {name: value for name, value in vars(run).items() if name[0] != "_" and name not in without}
    task = {"id": run.task.id, "input": run.input, "fields": run.task.fields, "messages": run.task.messages}
    derived = {name: getattr(run, name) for name in ("input", "reward", "metrics")}
    return {"object": "run", **own, "task": task, **derived}
