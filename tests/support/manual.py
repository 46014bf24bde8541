"""Reads the manual's pages, and follows one as its reader would, with stand-ins for the models."""

import re
import runpy
import shlex
import sys
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import typer

from mapl_flow import Store
from mapl_flow.cli import app

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
SOURCES = [file for folder in ("mapl_flow", "graphs", "trainers") for file in ROOT.glob(f"{folder}/**/*.py")]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")])
LOCAL_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"

_FENCE = re.compile(r"^(?:`([\w.]+)`:\n\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    """One with a caption such as `team.yaml`: is a file for the reader to save."""

    file: str | None
    language: str
    text: str
    line: int

    @property
    def commands(self):
        """Each line's words, and the exit code that its comment gives."""
        for line in self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else ():
            if words := shlex.split(line, comments=True):
                said = re.search(r"# exits with (\d+)", line)
                yield words, int(said[1]) if said else 0


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [Block(*found.groups(), text.count("\n", 0, found.start(3))) for found in _FENCE.finditer(text)]


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    seen = []
    for heading in re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", re.sub(r"\]\(.*?\)", "", heading).lower()).replace(" ", "-")
        yield f"{slug}-{seen.count(slug)}" if slug in seen else slug
        seen.append(slug)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"\w+:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@cache
def commands():
    """Each command's flags, by its words."""

    def walk(command, words):
        yield words, {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
        context = typer.Context(command)
        for name in command.list_commands(context) if hasattr(command, "list_commands") else ():
            if not (child := command.get_command(context, name)).hidden:
                yield from walk(child, (*words, name))

    return dict(walk(typer.main.get_command(app), ()))


class Reader:
    """Works in the current folder, in this process. `model` takes the place of the manual's local model."""

    def __init__(self, cli, monkeypatch, model):
        self._cli, self._monkeypatch, self._model = cli, monkeypatch, model
        self._names = {"__name__": "__main__"}
        self.printed = []
        monkeypatch.syspath_prepend(Path.cwd())

    def follow(self, page, block):
        text = block.text.replace(LOCAL_MODEL, self._model)
        if block.file:
            Path(block.file).write_text(text, encoding="utf-8")
        else:
            assert block.language == "python", f"{page.name}, line {block.line}: say which file this is."
            exec(compile("\n" * block.line + text, page, "exec"), self._names)

    def type(self, words, code=0):
        match words:
            case ["mapl-flow", *arguments]:
                self._mapl_flow([self._newest_run() if word == "RUN" else word for word in arguments], code)
            case ["python", script]:
                runpy.run_path(script, run_name="__main__")
            case ["pip", "install", "."]:
                self._register_entry_points()
            case _:
                raise AssertionError(f"Run this in the test, or give a reason not to: {shlex.join(words)}")

    def _mapl_flow(self, arguments, code):
        result = self._cli(*arguments)
        # The stand-in learns nothing, so any of its versions may be refused.
        if arguments[0] == "promote" and "evaluated worse" in result.err:
            result = self._cli(*arguments, "--force")
        assert result.code == code, f"mapl-flow {shlex.join(arguments)}\n{result.out}{result.err}"
        self.printed.append(result.out)
        if arguments[0] == "init":
            team = Path("team.yaml")
            team.write_text(team.read_text(encoding="utf-8").replace(LOCAL_MODEL, self._model), "utf-8")

    def _newest_run(self):
        with Store() as store:
            return next(store.runs(origin="live", newest_first=True)).id[:8]

    def _register_entry_points(self):
        """What an install would leave. A real one would fetch a build back end and change the environment."""
        project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
        folder = Path("site", f"{project['name']}-{project['version']}.dist-info")
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
        (folder / "entry_points.txt").write_text(
            "".join(
                f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
                for group, points in project["entry-points"].items()
            )
        )
        self._monkeypatch.syspath_prepend(folder.parent.resolve())

    def forget_modules(self):
        """Several examples have an app.py or a reward.py."""
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__") if module else "").startswith(str(Path.cwd())):
                del sys.modules[name]
