"""The manual is true: its guides run, and its links and commands lead somewhere."""

import ast
import re
import runpy
import shlex
import shutil
import textwrap
from importlib import import_module
from pathlib import Path

import pytest

from manual import DOCS, PAGES, ROOT, SOURCES, Reader, anchors, blocks, commands, links, prose
from mapl_flow import Store
from mapl_flow.runtime import record

NOT_RUN = {
    "make demo": "It installs, and trains the real model for minutes. test_real_model.py runs the demo.",
    "make test": "It installs, and starts these tests.",
}
# Added to the commands that start so, as more steps and tasks would only repeat the first ones.
SHORTER = {
    "mapl-flow train ": "--steps 1 --batch-size 2",
    "mapl-flow train mapl ": "--iterations 1 --samples 4",
    "mapl-flow run team.yaml --tasks ": "--limit 4",
    "mapl-flow eval ": "--limit 4",
}
# All that the stand-in can say, so that some of its answers earn the examples' rewards and some do not.
WORDS = "billing delivery login shipping Paris but so first then the note post late soon we you it 7"


def page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def reader(cli, monkeypatch, make_model, provider):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    # A script's recording lasts until its process ends, which here is the end of the test.
    started, start = [], record.Recording.start
    monkeypatch.setattr(record.Recording, "start", lambda own: started.append(own) or start(own))
    model = make_model(letters=(*(f"Ġ{word}" for word in WORDS.split()), *"aeiou"))
    reader = Reader(cli, monkeypatch, model)
    yield reader
    for one in started:
        one.stop()
    reader.forget_modules()


def follow(reader, page, chosen=None):
    for block in chosen or blocks(page):
        if block.language != "sh":
            reader.follow(page, block)
        for words, code in block.commands:
            if (line := shlex.join(words)) not in NOT_RUN:
                more = " ".join(flags for start, flags in SHORTER.items() if line.startswith(start))
                reader.type([*words, *more.split()], code)


def versions(team):
    with Store() as store:
        return [version.algorithm for version in store.versions(team)]


@pytest.mark.real_model
def test_the_readme_finds_the_real_model_with_a_bad_prompt_in_ten_lines(reader, capsys):
    follow(reader, ROOT / "README.md")
    printed = capsys.readouterr().out
    assert printed.startswith("finder: at fault in 1 of 1")
    assert textwrap.indent(printed, "    ") in (ROOT / "README.md").read_text()
    (code,) = (block.text for block in blocks(ROOT / "README.md") if block.language == "python")
    assert len([line for line in code.splitlines() if line]) <= 10


def test_the_guide_to_building_a_team_runs(reader, provider, capsys):
    follow(reader, DOCS / "guide-team.md")
    assert (versions("notes"), versions("memos")) == (["magrpo"], ["madpo"])
    assert capsys.readouterr().out
    assert len(provider.requests) == 4


def test_the_guide_to_recording_runs_and_quotes_the_examples_team_file(reader, store):
    page = DOCS / "guide-recording.md"
    follow(reader, page)
    assert [bool(run.credits) for run in store.runs(tag="prod", origin="live")] == [True] * 3
    assert versions("support") == ["sft"]
    quoted = [line.partition("#")[0].strip() for line in re.findall(r"^    .+", prose(page), re.MULTILINE)]
    assert len(quoted) > 3
    assert set(quoted) <= {line.strip() for line in Path("team.yaml").read_text().splitlines()}


def test_the_guide_to_training_from_logs_runs(reader):
    follow(reader, DOCS / "guide-logs.md")
    assert versions("triage") == ["kto", "sft"]
    assert any("These logs fit: kto, prompts, sft." in text for text in reader.printed)


def test_the_plugin_of_the_manual_is_found_and_runs(reader, provider, store):
    provider.answer = lambda request: "pass" if "mini" in request["model"] else "Accra"
    follow(reader, DOCS / "plugins.md")
    assert "Asks each agent in turn" in reader.printed[0]
    assert [(run.output, run.reward) for run in store.runs()] == [("Accra", 0.5)]


@pytest.mark.parametrize(
    ("name", "made"),
    [
        *((name, [name]) for name in ("magrpo", "madpo", "marlhf", "mapl")),
        ("collm", ["collm-cc", "collm-dc"]),
    ],
)
def test_an_algorithms_page_opens_with_commands_that_train(reader, name, made):
    """Those of sft and kto are in the guide to logs. cofi, scma and mmoa need answers that are right."""
    page = DOCS / "algorithms" / f"{name}.md"
    follow(reader, page, blocks(page)[:1])
    assert versions("summaries") == made


def test_the_support_examples_server_records_its_requests(reader, store, capsys):
    reader.type(["mapl-flow", "init", "support"])
    names = runpy.run_path("serve.py")
    names["recording"].stop()
    printed = capsys.readouterr().out
    assert [run.id[:8] in printed for run in store.runs(tag="demo", status="ok")] == [True] * 12


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*/make_tasks.py")), ids=page_id)
def test_an_examples_tasks_are_those_that_its_script_makes(script):
    runpy.run_path(shutil.copy(script, "."), run_name="__main__")
    made = {file.name: file.read_text() for file in Path().iterdir() if file.stem in ("tasks", "unseen")}
    kept = (file for file in script.parent.iterdir() if file.stem in ("tasks", "unseen"))
    assert made == {file.name: file.read_text() for file in kept}


def test_every_example_is_listed_and_has_only_scripts_that_a_test_runs():
    folders = {path for path in (ROOT / "examples").iterdir() if path.is_dir()}
    assert folders <= {file for file, _ in links(ROOT / "examples" / "README.md")}
    # test_cli.py evaluates each team, which runs its app and its reward. test_hooks.py installs the plugin.
    everywhere = {"app.py", "reward.py", "make_tasks.py"}
    others = {page_id(file) for file in ROOT.glob("examples/*/*.py") if file.name not in everywhere}
    plugin = {"examples/plugin/agent_dpo.py", "examples/plugin/reinforce.py"}
    assert others == {"examples/support/serve.py", "examples/triage/serve.py", *plugin}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - {file for file, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}


def test_every_page_that_the_code_names_exists():
    texts = (file.read_text(encoding="utf-8") for file in [*SOURCES, *ROOT.glob("examples/*/*.yaml")])
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named <= set(map(page_id, PAGES))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_command_and_import_that_a_page_shows_exists(page):
    lines = [words for block in blocks(page) for words, _ in block.commands]
    lines += [text.split() for text in re.findall(r"`(mapl-flow [^`]+)`", prose(page))]
    for _, *words in (words for words in lines if words[0] == "mapl-flow"):
        name = max((known for known in commands() if tuple(words[: len(known)]) == known), key=len)
        flags = {word.partition("=")[0] for word in words if word.startswith("--")} - {"--help"}
        assert name or words[0].isupper() or words[0].startswith("--"), words
        assert flags <= commands()[name] or "ALGO" in words, words
    for block in (block for block in blocks(page) if block.language == "python"):
        for node in ast.walk(ast.parse(block.text)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mapl_"):
                assert {one.name for one in node.names} <= set(import_module(node.module).__all__)
