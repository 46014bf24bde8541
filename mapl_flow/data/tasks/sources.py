"""Tasks that are not in a file: a team's logged inputs, and Hugging Face data sets."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mapl_flow.core.errors import InputError, describe, suggest
from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.records import Task
from mapl_flow.core.text import limits
from mapl_flow.data.readers.row import Row

if TYPE_CHECKING:
    from mapl_flow.store import StoreLike

LOGGED = "logged"
_LOGS = (LOGGED, f"{LOGGED}:train", f"{LOGGED}:held-out")
_HUB = "hf:"


def names_logs(source: str | PathLike[str]) -> bool:
    return str(source).partition(":")[0] == LOGGED and not Path(source).exists()


def names_data_set(source: str | PathLike[str]) -> bool:
    return str(source).startswith(_HUB) and not Path(source).exists()


def logged_tasks(source: str, team: str | None, store: "StoreLike") -> list[Task]:
    """The distinct tasks of a team's live and imported runs, oldest first."""
    from mapl_flow.data.feedback.splits import HELD_OUT, held_out, is_held_out, unseen_by
    from mapl_flow.store import as_store

    if source not in _LOGS:
        raise InputError(f'There are no tasks "{source}". {suggest(source, _LOGS)}')
    if team is None:
        raise InputError(f'The tasks "{source}" are those of a team. Name it with team=.')
    opened = as_store(store)
    runs = [r for r in opened.runs(team=team, origin=("live", "imported"), calls=False) if r.input.strip()]
    if not runs:
        others = [name for name in opened.teams() if name != team]
        fix = f"It has runs of: {', '.join(others)}." if others else "Record or import some."
        raise InputError(f'{opened.database.name} has no live or imported run of "{team}". {fix}')
    if source == LOGGED:
        chosen = runs
    elif source.endswith(":train"):
        chosen = [run for run in runs if not is_held_out(run, HELD_OUT)]
    else:
        held = held_out(runs, HELD_OUT)
        chosen = unseen_by(opened.versions(team), held, opened)
        if held and not chosen:
            raise InputError(
                f"Versions have learned from all of {source}. Log more runs, and train with --holdout 0.1."
            )
    if not chosen:
        raise InputError(f'None of the {len(runs)} runs of "{team}" falls in {source}. Log more of them.')
    return list({run.task.id: run.task for run in chosen}.values())


def data_set_rows(source: str, enough: int | None) -> list[Row]:
    """`hf:NAME`, `hf:NAME:SPLIT` or `hf:NAME:CONFIG:SPLIT`, where NAME is on the hub or is a folder."""
    require_extra("data", "A Hugging Face data set")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets

    # Loading would otherwise report each download to a counter.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    name, *parts = source.removeprefix(_HUB).split(":")
    config, split = [None, None, *parts][-2:]
    form = "Write it as hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT."
    if not name or len(parts) > 2:
        raise InputError(f'"{source}" does not name a data set. {form}')
    try:
        if any((Path(name) / file).exists() for file in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, config)
    except Exception as error:
        reason = " ".join(describe(error).split())[:300].rstrip(".")
        raise InputError(f'The data set "{name}" could not be loaded: {reason}. {form}') from None
    if isinstance(found, dict):
        # Guessing could evaluate on the training split.
        if split not in found and (split or len(found) > 1):
            problem = f'has no split "{split}"' if split else "has several splits, and none is named"
            raise InputError(f'The data set "{name}" {problem}. {suggest(split or "", found)} {form}')
        found = found[split or next(iter(found))]
    if (enough or len(found)) > limits.MOST_TASKS < len(found):
        raise InputError(
            f"{source} has over {limits.MOST_TASKS:,} tasks, which is the limit. Take its start with --limit."
        )
    return list(islice(_rows(source, found), limits.MOST_TASKS))


def _rows(source: str, records: Iterable[dict[str, Any]]) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        yield Row(f"{source}, row {number}", record)
