"""The arguments and flags that several commands share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option

import mapl_flow
from mapl_flow.cli.printing import command, keep_stdout_for_json, note
from mapl_flow.core.caps import CapError
from mapl_flow.core.errors import InputError
from mapl_flow.core.process.user_code import load_target
from mapl_flow.core.records import BASE, CONCURRENCY, Task
from mapl_flow.data.tasks.read import read_tasks
from mapl_flow.jobs.ray.on_ray import on_ray

if TYPE_CHECKING:
    from mapl_flow import Store, Team

TASK_SOURCES = "a text, Parquet or .xlsx file, hf:NAME:SPLIT, or logged, logged:train or logged:held-out."

_EXIT_AT_CAP = 3

TeamFile = Annotated[Path, Argument(metavar="TEAM", help="A team file.")]
RunId = Annotated[str, Argument(metavar="RUN", help="A run's id, or its first characters.")]
UnseenTasks = Annotated[
    Path, Option("--tasks", metavar="FILE", help=f"Tasks that training has not seen: {TASK_SOURCES}")
]
TaskFile = Annotated[Path | None, Option("--tasks", metavar="FILE", help=f"Tasks: {TASK_SOURCES}")]
InputField = Annotated[
    str | None, Option(metavar="NAME", help="The column that holds the input, if not 'input'.")
]
Samples = Annotated[int, Option(metavar="G", min=1, help="Runs of each task.")]
Seed = Annotated[int | None, Option(metavar="N", help="Makes local agents' samples repeatable.")]
RewardName = Annotated[
    str | None,
    Option(
        "--reward",
        metavar="NAME",
        help="A reward, file.py:function or a judge's .yaml file, in place of the team's.",
    ),
]
StoreUrl = Annotated[
    str | None,
    Option(
        "--store",
        metavar="URL",
        help="A database URL or SQLite file. By default $MAPL_FLOW_STORE or .mapl-flow/store.db.",
    ),
]
Start = Annotated[
    str | None, Option("--from", metavar="V", help="The version to start from. Default: the live one.")
]
OfTeam = Annotated[
    str | None, Option("--team", metavar="NAME", help="Only the runs of this team, by its name or its file.")
]
OfVersion = Annotated[str | None, Option("--version", metavar="V", help="Only this version's runs.")]
Tag = Annotated[str | None, Option("--tag", metavar="TEXT", help="Only the runs with this tag.")]
Agents = Annotated[
    list[str] | None, Option("--agent", metavar="NAME", help="Only this agent. Can be repeated.")
]
Redact = Annotated[
    str | None, Option(metavar="FILE.py:NAME", help="The function that the runs were redacted with.")
]
Normalize = Annotated[
    str | None, Option(metavar="FILE.py:NAME", help="Takes ids and the like out of prompts, to compare them.")
]


def _use_ray(context: Context, address: str | None) -> str | None:
    context.with_resource(on_ray(address))
    return address


Ray = Annotated[
    str | None,
    Option(
        "--ray",
        metavar="ADDRESS",
        callback=_use_ray,
        help="Spread the runs over a Ray cluster: HOST:PORT or auto.",
    ),
]
Json = Annotated[bool, Option("--json", callback=keep_stdout_for_json, help="Print JSON.")]


@dataclass(frozen=True)
class Usual:
    """The flags of nearly every command."""

    store: StoreUrl = None
    json: Json = False

    @cached_property
    def opened(self) -> "Store":
        return mapl_flow.Store(self.store)

    def command(self, *words: object) -> str:
        """One to suggest, on the same store."""
        return command(*words, store=self.store)


@dataclass(frozen=True)
class Capped(Usual):
    """The flags of a command that calls models and scores runs."""

    reward: RewardName = None
    max_calls: Annotated[
        int | None, Option(metavar="N", min=0, help="Make at most N model calls, a judge's included.")
    ] = None
    max_cost: Annotated[
        float | None, Option(metavar="DOLLARS", help="Start no model call once this much has been spent.")
    ] = None

    @contextmanager
    def capped(self, way_on: str | Callable[[], str]) -> Iterator[None]:
        """`way_on` says what is kept if a cap stops the command, and what to do."""
        if self.max_calls is None and self.max_cost is None:
            yield
            return
        try:
            with mapl_flow.cap(calls=self.max_calls, cost=self.max_cost) as spent:
                yield
        except CapError as error:
            if isinstance(error, InputError):
                raise
            note(f"Stopped. {error} {way_on() if callable(way_on) else way_on}")
            raise Exit(_EXIT_AT_CAP) from None
        note(f"Spent: {spent}.")


@dataclass(frozen=True)
class Job(Capped):
    seed: Seed = None
    concurrency: Annotated[int, Option(metavar="N", min=1, help="Runs in progress at once.")] = CONCURRENCY
    ray: Ray = None


@dataclass(frozen=True)
class EvaluationJob(Job):
    seed: Annotated[int, Option(metavar="N", help="Fixes local agents' samples.")] = 0
    samples: Samples = 1

    @property
    def sampling(self) -> dict[str, Any]:
        return {"samples": self.samples, "seed": self.seed, "concurrency": self.concurrency}


@dataclass(frozen=True)
class TaskChoice:
    input_field: InputField = None
    skip: Annotated[int, Option(metavar="N", help="Pass over the first N tasks.")] = 0
    limit: Annotated[int | None, Option(metavar="N", help="Take at most N tasks.")] = None

    def read(self, file: Path | None, team: str, store: "Store") -> list[Task] | None:
        if file:
            return read_tasks(file, **vars(self), team=team, store=store)
        if self.input_field or self.skip or self.limit is not None:
            raise InputError(
                "--input-field, --skip and --limit choose among --tasks. Give it, or leave them out."
            )
        return None


def typed(text: str) -> str:
    """In an ASCII locale, Python reads other bytes of an argument as lone surrogates."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def pairs(flag: str, given: list[str], form: str) -> dict[str, str]:
    for pair in given:
        if "=" not in pair:
            raise InputError(f'{flag} "{pair}" has no value. Write it as {form}.')
    return dict(typed(pair).split("=", 1) for pair in given)


def functions(**targets: str | None) -> dict[str, Any]:
    return {name: load_target(target) for name, target in targets.items() if target}


def base_team(file: Path | str) -> "Team":
    return mapl_flow.load_team(file, version=BASE)


def team_or_name(given: str) -> "Team | str":
    return base_team(given) if given.lower().endswith((".yaml", ".yml")) else typed(given)


def team_name(given: str | None) -> str | None:
    team = team_or_name(given) if given else given
    return team if isinstance(team, str | None) else team.name


def existing_store(url: str | None) -> "Store":
    """For a command that would otherwise make an empty store of a misspelt path, and report success."""
    store = mapl_flow.Store(url)
    if store.database.file and not store.database.file.exists():
        raise InputError(f"There is no store at {store.database.name}. Name one with --store.")
    return store
