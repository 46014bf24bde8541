import json
from functools import cache
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

ROOT = Path(__file__).parents[2]
SHIPPED = "mapl_flow/teams/file/team.schema.json"
TEAM = "model: openai/m\nagents: {a: , b: }\n"


@cache
def validator():
    return Draft7Validator(json.loads((ROOT / SHIPPED).read_text()))


def test_the_schema_that_init_copies_is_the_one_that_the_code_makes(cli):
    printed = cli("schema")
    Draft7Validator.check_schema(printed.json)
    assert printed.err == ""
    assert printed.json == validator().schema, f"Run: mapl-flow schema > {SHIPPED}"


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*/team.yaml")), ids=lambda file: file.parent.name)
def test_every_example_fits_the_schema(file):
    validator().validate(yaml.safe_load(file.read_text()))


@pytest.mark.parametrize(
    ("right", "old", "new"),
    [
        ("structure: parallel", "parallel", "paralel"),
        ("structure: parallel", "structure", "structur"),
        ("temperature: 0.7", "temperature", "temprature"),
        ("temperature: 0.7", "0.7", "-1"),
        ("reasoning_effort: low", "effort", "efort"),
        ("input_cost_per_token: 0.1", "_cost_", "_"),
        ("agents: {a: {max_tokens: 5}}", "5", "many"),
        ("agents: {a: {prompt: '{input}'}}", "'", ""),
        ("agents: {a: {prompt: x}}", "prompt", "promt"),
        ("agents: {a: , b: }", "{a: , b: }", "[a, b]"),
        ("structure: moa\noptions: {layers: 2}", "2", "1"),
        ("structure: moa\noptions: {layers: 2}", "layers", "rounds"),
        ("structure: discussion\noptions: {rounds: 100, judge: a}", "100", "101"),
        ("structure: discussion\noptions: {rounds: 2}", "options: {rounds: 2}", "rounds: 2"),
        ("structure: routing\noptions: {explore: 0.1, router: r.py:pick}", "0.1", "true"),
        ("structure: mmoa\noptions: {explore: true}", "true", "0.1"),
        ("graph: app.py:build\noptions: {anything: 1}", "options: {anything: 1}", "structure: moa"),
        ("graph: app.py:build\ninput: question", "graph: app.py:build\n", ""),
        ("graph: app.py:build", ":build", ""),
        ("reward: {model: openai/j, rubric: Short}", ", rubric: Short", ""),
        ("hooks: [tensorboard, mine.py:Hook, {mine.py:Hook: {a: 1}}]", "tensorboard", "tensorbord"),
        ("hooks: [{early-stopping: {patience: 2}}]", "patience", "patients"),
        ("safe_tools: [look_up]", "[look_up]", "look_up"),
    ],
)
def test_a_typical_mistake_does_not_fit(right, old, new):
    validator().validate(yaml.safe_load(TEAM + right))
    assert not validator().is_valid(yaml.safe_load(TEAM + right.replace(old, new)))


def test_init_points_an_editor_to_a_schema_beside_the_team_file_and_keeps_the_users_own(cli):
    assert cli("init", "--dir", "new").code == 0
    assert (
        Path("new/team.yaml").read_text().startswith("# yaml-language-server: $schema=./team.schema.json\n")
    )
    assert json.loads(Path("new/team.schema.json").read_text()) == validator().schema

    Path("new/team.schema.json").write_text("{}")
    assert cli("init", "--dir", "new").code == 0
    assert Path("new/team.schema.json").read_text() == "{}"
