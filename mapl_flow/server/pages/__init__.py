"""The web pages: a team, runs, what if, blame, labelling, trainings and versions."""

from functools import partial
from threading import BoundedSemaphore

from fastapi import FastAPI

from mapl_flow.server.pages import blame, label, run, run_list, team, trainings, versions, what_if
from mapl_flow.server.pages.rendering import redirect
from mapl_flow.server.pages.visits import Page, endpoint, nowhere, static_file
from mapl_flow.server.served import Served


def add_pages(app: FastAPI, served: Served) -> None:
    pages: list[tuple[str, str, Page]] = [
        ("GET", "/", lambda visit: redirect("/ui/team")),
        ("GET", "/ui/", lambda visit: redirect("/ui/team")),
        ("GET", "/static/{name:path}", static_file),
        ("GET", "/ui/team", team.show),
        ("GET", "/ui/runs", run_list.show),
        ("GET", "/ui/runs/{run}", run.show),
        ("GET", "/ui/runs/{run}/calls/{call}", run.show_call),
        ("POST", "/ui/runs/{run}/reward", run.reward),
        ("POST", "/ui/runs/{run}/correction", run.correct),
        ("POST", "/ui/runs/{run}/take-back", run.take_back),
        ("GET", "/ui/runs/{run}/what-if", what_if.ask),
        ("POST", "/ui/runs/{run}/what-if", partial(what_if.replay, BoundedSemaphore(what_if.AT_ONCE))),
        ("GET", "/ui/runs/{run}/changes", what_if.show_changes),
        ("POST", "/ui/runs/{run}/preference", what_if.prefer),
        ("GET", "/ui/blame", blame.show),
        ("GET", "/ui/blame/runs", blame.show_runs),
        ("GET", "/ui/label", label.show),
        ("POST", "/ui/label", label.decide),
        ("POST", "/ui/label/name", label.set_name),
        ("GET", "/ui/trainings", trainings.show_all),
        ("GET", "/ui/trainings/{training}", trainings.show),
        ("GET", "/ui/versions", versions.show_all),
        ("GET", "/ui/versions/{version}", versions.show),
        ("POST", "/ui/versions/{version}/promote", versions.promote),
        ("POST", "/ui/rollback", versions.roll_back),
        ("GET", "/ui/{rest:path}", nowhere),
        ("POST", "/ui/{rest:path}", nowhere),
    ]
    for method, path, page in pages:
        app.add_route(path, endpoint(page, served), methods=[method], include_in_schema=False)
