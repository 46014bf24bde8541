"""The `mapl-flow` program. Commands import what they need when they run, so that it starts quickly."""

import io
import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from mapl_flow.cli import (
    branch,
    check,
    compare,
    credit,
    demo,
    evaluate,
    evaluate_router,
    examples,
    export,
    feedback,
    graph,
    import_logs,
    plugins,
    replay,
    report,
    run,
    runs,
    schema,
    score,
    serve,
    store,
    train,
    versions,
)
from mapl_flow.cli.guarding import GuardedGroup, guarded_output
from mapl_flow.cli.printing import StderrHandler, note
from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.log_filter import OWN_LOGGERS

app = typer.Typer(
    cls=GuardedGroup, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(demo.demo)
app.command()(examples.init)
app.command()(run.run)
app.command()(graph.graph)
app.add_typer(runs.app, name="runs")
app.command()(feedback.feedback)
app.command()(score.score)
app.command("import")(import_logs.import_logs)
app.command()(replay.replay)
app.command()(credit.credit)
app.command()(branch.branch)
app.add_typer(check.app, name="check")
app.add_typer(train.app, name="train")
app.command("eval")(evaluate.evaluate)
app.command("eval-router")(evaluate_router.evaluate_router)
app.command()(compare.compare)
app.command()(report.report)
app.add_typer(versions.app, name="versions")
app.command()(versions.promote)
app.command()(versions.rollback)
app.command()(export.export)
app.command()(serve.serve)
app.add_typer(store.app, name="store")
app.command()(plugins.plugins)
app.command()(schema.schema)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mapl-flow {version('mapl-flow')}")
        raise typer.Exit


@app.callback()
def _program(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Teams of LLM agents that learn from their own runs. Start with: mapl-flow demo"""


def main() -> None:
    """Exits with 1 for a failed job, 2 for bad input, 3 at a cap and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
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
