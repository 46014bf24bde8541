"""The `mapl-flow` program. Commands import what they need when they run, so that it starts quickly."""

import atexit
import gc
import io
import logging
import sys
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Annotated

import typer

from mapl_flow.cli.guarding import GuardedGroup, guarded_output
from mapl_flow.cli.option_groups import with_groups
from mapl_flow.cli.printing import StderrHandler, note
from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.log_filter import OWN_LOGGERS
from mapl_flow.core.variables import holding
from mapl_flow.runtime.background import does_no_live_work

# Each command's module in this package, and its function or its group of subcommands there.
_COMMANDS = {
    "demo": "demo:demo",
    "init": "examples:init",
    "run": "run:run",
    "graph": "graph:graph",
    "runs": "runs:app",
    "feedback": "feedback:feedback",
    "score": "score:score",
    "import": "import_logs:import_logs",
    "replay": "replay:replay",
    "blame": "blame:blame",
    "credit": "credit:credit",
    "branch": "branch:branch",
    "check": "check:app",
    "train": "train:app",
    "eval": "evaluate:evaluate",
    "eval-router": "evaluate_router:evaluate_router",
    "compare": "compare:compare",
    "report": "report:report",
    "versions": "one_version:app",
    "promote": "versions:promote",
    "rollback": "versions:rollback",
    "export": "export:export",
    "serve": "serve:serve",
    "store": "store:app",
    "plugins": "plugins:plugins",
    "schema": "schema:schema",
}
_NEVER_LIVE = ("replay", "blame", "credit", "branch", "check", "train", "eval", "compare")

app = typer.Typer(
    cls=GuardedGroup, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for name, target in _COMMANDS.items():
    if isinstance(command := resolve_name(f"{__name__}.{target}"), typer.Typer):
        app.add_typer(command, name=name)
    else:
        app.command(name)(with_groups(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mapl-flow {version('mapl-flow')}")
        raise typer.Exit


@app.callback()
def _program(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Teams of LLM agents that learn from their own runs. Start with: mapl-flow demo"""
    context.with_resource(holding(does_no_live_work, context.invoked_subcommand in _NEVER_LIVE))


def main() -> None:
    """Exits with 1 for a failed job, 2 for bad input, 3 at a cap and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    # The libraries load a million objects that stay. Searching those for garbage as they come, and again at
    # exit, would take a quarter of a short command's time.
    gc.set_threshold(50_000, 20, 50)
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
    handler = StderrHandler()
    loggers = [logging.getLogger(package) for package in OWN_LOGGERS]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        with guarded_output():
            app(prog_name="mapl-flow")
    except (MaplFlowError, OSError) as error:
        note(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as end:
        if end.code == 130:
            note("Stopped. Every finished run is in the store.")
        raise
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
