"""The web pages: runs, what if, labelling, trainings and versions."""

from fastapi import FastAPI
from fastapi.responses import RedirectResponse

from mapl_flow.server.served import Served


def add_pages(app: FastAPI, served: Served) -> None:
    app.add_api_route("/", lambda: RedirectResponse("/ui/runs"), include_in_schema=False)
