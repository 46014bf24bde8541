"""`serve`."""

import gc
import json
import os
import shlex
import signal
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.printing import note, say
from mapl_flow.core.errors import InputError
from mapl_flow.core.process.extras import require_extra
from mapl_flow.server.limits import GRACE_SECONDS, MAX_BODY, MAX_REQUESTS

if TYPE_CHECKING:
    from mapl_flow import Store, Team


def serve(
    context: Context,
    team_files: Annotated[
        list[Path] | None,
        Argument(metavar="TEAM", help="Team files. With none, it serves the pages, feedback and traces."),
    ] = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 8000,
    token: Annotated[
        str | None,
        Option(metavar="TEXT", help="The API key that clients must give. Or set $MAPL_FLOW_TOKEN."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another host name to answer to. Can be repeated.")
    ] = None,
    max_body: Annotated[int, Option(metavar="BYTES", min=1, help="A larger body gets 413.")] = MAX_BODY,
    max_requests: Annotated[
        int, Option(metavar="N", min=1, help="Requests in progress at once. One more gets 429.")
    ] = MAX_REQUESTS,
    grace: Annotated[
        int, Option(metavar="SECONDS", min=0, help="How long requests may go on after SIGTERM or Ctrl-C.")
    ] = GRACE_SECONDS,
    workers: Annotated[
        int, Option(metavar="N", min=1, max=256, help="Processes that take requests. Each uses one core.")
    ] = 1,
    redact: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="A function that all text passes before it is stored."),
    ] = None,
    store: options.StoreUrl = None,
) -> None:
    """Serve an OpenAI-compatible API and the web pages."""
    require_extra("serve", "mapl-flow serve")
    # Nearly all that is made from here until the server is ready stays in use.
    gc.disable()
    context.call_on_close(gc.enable)
    from mapl_flow.core.costs import quiet_litellm
    from mapl_flow.core.team_redaction import load_redact, redacting_all
    from mapl_flow.server.access import Access
    from mapl_flow.server.app import create_app
    from mapl_flow.server.running import Server, listen, url_of
    from mapl_flow.server.served import Served
    from mapl_flow.server.workers import Workers

    token = os.environ.get("MAPL_FLOW_TOKEN") or None if token is None else token
    # What is quick to refuse comes before any model is loaded.
    access = Access(host, token, allow_host or ())

    def work(shared: Path | None, on_ready: Callable[[str], None], replaces: bool = False) -> None:
        """A user's code is loaded only here, after any fork, as it may open connections or start threads."""
        with mapl_flow.Store(store) as opened, redacting_all(load_redact(redact, Path()) if redact else None):
            # A store that cannot be opened is an error at the start. Later it is an outage.
            if not replaces:
                with opened.database.transaction():
                    pass
            teams = _loaded(team_files or [], opened)
            app = create_app(Served(opened, teams), access, max_body, max_requests, shared)
            ready = partial(on_ready, _about(url, teams, needs_token=token is not None))
            # Or each full collection would walk all that has been loaded, while every request waits.
            gc.freeze()
            gc.enable()
            server = Server(app, ready, grace)
            # Once it has shut down, uvicorn raises the signal again, which would skip all that follows.
            before = signal.signal(signal.SIGTERM, server.handle_exit)
            try:
                server.run([listener])
            finally:
                signal.signal(signal.SIGTERM, before)

    def announce(about: str) -> None:
        say(f"Ready at {url}")
        note(about)

    with listen(host, port) as listener:
        url = url_of(listener)
        if workers == 1:
            work(None, announce)
        else:
            if team_files:
                quiet_litellm()
            # So that the workers go on sharing this memory.
            gc.freeze()
            with TemporaryDirectory(prefix="mapl-flow-") as shared:
                Workers(workers, partial(work, Path(shared)), listener).run(announce)
    note("Stopped.")


def _loaded(files: list[Path], store: "Store") -> dict[str, "Team"]:
    from mapl_flow.jobs.attempt import load_models

    teams: dict[str, Team] = {}
    for file in files:
        team = mapl_flow.load_team(file, store=store)
        if team.name in teams:
            raise InputError(f'Two teams are named "{team.name}". Give the one in {file} another "name".')
        team.check(reward=False)
        teams[team.name] = team
    for team in teams.values():
        if any(agent.is_local and not agent.served_by for agent in team.agents.values()):
            note(f"Loading the models of {team.name}...")
        load_models(team)
    return teams


def _about(url: str, teams: Mapping[str, "Team"], *, needs_token: bool) -> str:
    lines = [f"  Pages: {url}/", f"  API:   {url}/v1"]
    for team in teams.values():
        lines.append(
            f"  {team.name} is at {team.version_name}. Its agents: {', '.join(team.agents) or 'none'}"
        )
    curl = 'curl -H "Authorization: Bearer $MAPL_FLOW_TOKEN"' if needs_token else "curl"
    if not teams:
        return "\n".join([*lines, "No team is served. Read the runs with:", f"  {curl} {url}/v1/runs"])
    body = json.dumps({"model": next(iter(teams)), "messages": [{"role": "user", "content": "Hello"}]})
    chat = f"{url}/v1/chat/completions -H 'Content-Type: application/json'"
    return "\n".join([*lines, "Try:", f"  {curl} {chat} -d {shlex.quote(body)}"])
