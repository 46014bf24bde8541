"""`serve`."""

import gc
import json
import os
import shlex
import signal
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.printing import note, say
from mapl_flow.core.errors import InputError
from mapl_flow.core.process.extras import require_extra
from mapl_flow.server.limits import GRACE_SECONDS, MAX_BODY, MAX_REQUESTS

if TYPE_CHECKING:
    from mapl_flow import Store, Team


def serve(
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
    store: options.StoreUrl = None,
) -> None:
    """Serve an OpenAI-compatible API and the web pages."""
    require_extra("serve", "mapl-flow serve")
    from mapl_flow.server.access import Access
    from mapl_flow.server.app import create_app
    from mapl_flow.server.running import Server, listen, url_of
    from mapl_flow.server.served import Served

    token = os.environ.get("MAPL_FLOW_TOKEN") or None if token is None else token
    # What is quick to refuse comes before any model is loaded.
    access = Access(host, token, allow_host or ())
    with listen(host, port) as listener, mapl_flow.Store(store) as opened:
        teams = _loaded(team_files or [], opened)
        app = create_app(Served(opened, teams), access, max_body, max_requests)
        ready = partial(_announce, url_of(listener), teams, needs_token=token is not None)
        # Or each full collection would walk all that the libraries have loaded, while every request waits.
        gc.freeze()
        # Once it has shut down, uvicorn raises the signal again, which would skip all that follows.
        before = signal.signal(signal.SIGTERM, lambda *_: None)
        try:
            Server(app, ready, grace).run([listener])
        finally:
            signal.signal(signal.SIGTERM, before)
    note("Stopped.")


def _loaded(files: list[Path], store: "Store") -> dict[str, "Team"]:
    from mapl_flow.jobs.attempt import load_models

    # A store that cannot be opened is an error now, and not a lost run later.
    with store.database.transaction():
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


def _announce(url: str, teams: Mapping[str, "Team"], *, needs_token: bool) -> None:
    say(f"Ready at {url}")
    note(f"  Pages: {url}/\n  API:   {url}/v1")
    for team in teams.values():
        note(f"  {team.name} is at {team.version_name}. Its agents: {', '.join(team.agents) or 'none'}")
    curl = 'curl -H "Authorization: Bearer $MAPL_FLOW_TOKEN"' if needs_token else "curl"
    if not teams:
        note(f"No team is served. Read the runs with:\n  {curl} {url}/v1/runs")
        return
    body = json.dumps({"model": next(iter(teams)), "messages": [{"role": "user", "content": "Hello"}]})
    chat = f"{url}/v1/chat/completions -H 'Content-Type: application/json'"
    note(f"Try:\n  {curl} {chat} -d {shlex.quote(body)}")
