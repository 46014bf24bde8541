"""`store copy` and `store compact`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.option_groups import subcommands
from mapl_flow.cli.printing import note, say, say_json
from mapl_flow.core.errors import InputError
from mapl_flow.core.tally import counted


def copy(
    stores: Annotated[
        list[str],
        Argument(metavar="[SOURCE] TARGET", help="URLs or SQLite files. SOURCE is by default --store."),
    ],
    usual: options.Usual,
    weights: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where the target is to keep its weights.")
    ] = None,
) -> None:
    """Copy a whole store into an empty one. It may go from SQLite to PostgreSQL. The source is kept."""
    from mapl_flow.store.copying import copy_store

    if len(stores) + bool(usual.store) > 2:
        raise InputError("Give one source and one target: mapl-flow store copy SOURCE TARGET")
    with (
        mapl_flow.Store(stores[0] if len(stores) == 2 else usual.store) as source,
        mapl_flow.Store(stores[-1], weights=weights) as target,
    ):
        rows = copy_store(source, target)
    folder = target.trainings.weights
    if usual.json:
        say_json({table: rows[table] for table in ("runs", "calls", "versions")} | {"weights": folder})
        return
    copied = ", ".join(counted(rows[f"{noun}s"], noun) for noun in ("run", "call", "version"))
    say(f"Copied {copied} to {target.database.name}.")
    note(f"To use it, set MAPL_FLOW_STORE to its URL and MAPL_FLOW_WEIGHTS to {folder}, on every machine.")


def compact(store: options.StoreUrl = None) -> None:
    """Clear what was deleted from the store's files. They are written anew, and others wait meanwhile."""
    from mapl_flow.store import deleting_bytes, deleting_examples, deleting_text

    with options.existing_store(store) as opened:
        deleting_examples.clear_copies(opened)
        deleting_text.sweep(opened.database)
        deleting_bytes.compact(opened.database)
    say(f"Compacted {opened.database.name}.")


app = subcommands("Look after a store.", copy=copy, compact=compact)
