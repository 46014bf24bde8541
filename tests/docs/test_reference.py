"""The reference and the code have the same public names, arguments, flags, routes, settings and variables."""

import inspect
import re
import tomllib
from pathlib import Path

import pytest

import mapl_flow
import mapl_graphs
import mapl_trainers
from manual import DOCS, ROOT, SOURCES, anchors, commands, links, prose
from mapl_flow.core.process.plugins import plugin_names
from mapl_flow.rewards import code as code_reward
from mapl_flow.rewards import travel
from mapl_flow.server.app import create_app
from mapl_flow.server.served import Served
from mapl_flow.training.train import load_trainer

MODULES = (mapl_flow, mapl_graphs, mapl_trainers, code_reward, travel)
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}


def section(page, anchor):
    """Up to the next heading of any level."""
    return dict(zip(anchors(page), re.split(r"^#+ .+$", prose(page), flags=re.MULTILINE)[1:], strict=True))[
        anchor
    ]


def code_in(text):
    return re.findall(r"`(.+?)`", text)


def rows(text):
    """The code in each row's first cell, and the text of its others."""
    return [(code_in(first), rest) for first, rest in re.findall(r"^\| (.+?) \|(.*)", text, re.MULTILINE)]


def first_cells(page):
    return [code for first, _ in rows(prose(page)) for code in first]


def arguments_by_name(codes):
    """None for a name that is written without brackets."""
    parts = (code.partition("(") for code in codes)
    return {name: set(re.findall(r"\w+", rest)) if bracket else None for name, bracket, rest in parts}


def arguments_of(function):
    return inspect.signature(
        function.__init__ if inspect.isclass(function) else function
    ).parameters.keys() - {"self"}


def members_of(kind):
    """Those without an underscore that it adds to its bases in other libraries and to Hooks."""

    def declared(bases):
        for base in bases:
            yield from (*vars(base), *vars(base).get("__annotations__", ()))
            if made := getattr(vars(base).get("__init__"), "__code__", None):
                source = inspect.getsource(made) if Path(made.co_filename) in SOURCES else ""
                yield from re.findall(r"self\.(\w+)", source)

    is_ours = [
        kind,
        *(b for b in kind.__mro__ if b.__module__.startswith("mapl_") and b is not mapl_flow.Hooks),
    ]
    own = set(declared(is_ours)) - set(declared(base for base in kind.__mro__ if base not in is_ours))
    return {name for name in own if name[0] != "_"}


def test_the_reference_has_every_public_name_with_all_its_arguments():
    names = prose(DOCS / "python.md").partition("## Attributes and methods")[0]
    listed = arguments_by_name(code for first, _ in rows(names) for code in first)
    assert listed.keys() == PUBLIC.keys()
    for name, shown in listed.items():
        if name in mapl_graphs.__all__:
            shown |= {"name", "reward", "checkpointer"}
        if shown is not None or not inspect.isclass(PUBLIC[name]):
            assert shown == arguments_of(PUBLIC[name]), name


@pytest.mark.parametrize("name", [name for name, one in PUBLIC.items() if inspect.isclass(one)])
def test_each_attribute_and_method_in_the_reference_exists_with_its_arguments(name):
    kind, table = (
        PUBLIC[name],
        section(DOCS / "python.md", "attributes-and-methods").partition("| Value |")[0],
    )
    row = next((rest for first, rest in rows(table) if name in first), "")
    elsewhere = [section(DOCS / page, anchor) for page, anchor in re.findall(r"\]\((.+?)#(.+?)\)", row)]
    listed = arguments_by_name(code_in(" ".join([*elsewhere, row])))
    assert arguments_by_name(code_in(row)).keys() <= {*members_of(kind), *dir(kind), "name"}
    for member in members_of(kind) & listed.keys():
        if inspect.isfunction(method := getattr(kind, member, None)):
            assert listed[member] == arguments_of(method), member


def test_the_reference_has_every_flag_of_every_command():
    table = section(DOCS / "commands.md", "flags").partition("| Command |")[2]
    listed = {command: set(code_in(flags)) for first, flags in rows(table) for command in first}
    for words, flags in commands().items():
        if words[:1] in (("train",), ("check",)):
            if not words[1:]:
                continue
            settings = [name.replace("_", "-") for name in load_trainer(words[1]).model_fields]
            words, flags = words[:1], flags - {f"--{no}{name}" for name in settings for no in ("", "no-")}
        if words:
            own = {flag for flag in flags if flag.startswith("--")} - {"--json", "--store"}
            assert own == listed.get(" ".join(words), set()), words


def test_the_page_on_serving_has_every_route(store):
    paths = create_app(Served(store, {})).openapi()["paths"]
    routes = {
        f"{method.upper()} {re.sub(r'{(.+)}', lambda found: found[1].upper(), path)}"
        for path, methods in paths.items()
        for method in methods
    }
    listed = {code for first, _ in rows(section(DOCS / "serving.md", "routes")) for code in first}
    assert listed == routes | {"GET /openapi.json"}


def test_the_reference_has_every_command():
    groups = {words[:-1] for words in commands()}
    wanted = {words[:1] if words[0] in ("train", "check") else words for words in commands().keys() - groups}
    listed = [tuple(code.split()) for code in first_cells(DOCS / "commands.md")]
    assert [words for words in wanted if not any(one[: len(words)] == words for one in listed)] == []


def test_the_reference_has_every_environment_variable():
    used = {name for file in SOURCES for name in re.findall(r"\bMAPL_FLOW_[A-Z_]+", file.read_text("utf-8"))}
    assert used == {code for code in first_cells(DOCS / "commands.md") if code.startswith("MAPL_FLOW_")}


def test_the_page_on_installing_has_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert set(first_cells(DOCS / "install.md")) == extras.keys() - {"dev"}


@pytest.mark.parametrize("name", plugin_names("trainers"))
def test_every_setting_of_a_trainer_is_on_its_page_or_on_one_that_it_builds_on(name):
    page = DOCS / "algorithms" / f"{name.partition('-')[0]}.md"
    built_on = [file for file, _ in links(page) if file.parent == page.parent]
    text = " ".join(map(prose, [page, *built_on, DOCS / "training.md"]))
    named = {word.replace("-", "_") for word in re.findall(r"`(?:--)?([\w-]+)", text)}
    assert load_trainer(name).model_fields.keys() - named == set()


@pytest.mark.parametrize("group", [(), ("runs",), ("versions",), ("store",)])
def test_help_cuts_no_commands_summary_short(cli, monkeypatch, group):
    monkeypatch.setenv("COLUMNS", "80")
    summaries = cli(*group, "--help").out.partition("Commands:")[2].splitlines()
    assert summaries and [line for line in summaries if line.endswith("...")] == []
