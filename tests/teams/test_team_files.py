"""Team files as people save and type them."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from mapl_flow import InputError, load_team
from mapl_flow.teams.file.parsing import parse
from mapl_flow.teams.file.values import typed

CLEAN = """\
name: café
structure: discussion
model: local/tiny
temperature: 0.7
agents:
  no:
    system: Réponds “oui” ou non
    max_tokens: 12
  007:
    prompt: |-
      Say:
        {input}
    frozen: true
  Chair:
options:
  rounds: 3
  judge: no
hooks:
  - early-stopping:
      min_delta: 0.05
"""
BUILD = """\
from langgraph.graph import MessagesState, StateGraph
def build(agents, code: str = "", strict=False, **others):
    graph = StateGraph(MessagesState).add_node("a", lambda _: {}).set_entry_point("a").compile()
    return graph.with_config(metadata={"got": {"code": code, "strict": strict, **others}})
"""
seeded = settings(derandomize=True, deadline=None, database=None)


def load(text, encoding="utf-8"):
    Path("team.yaml").write_bytes(text.encode(encoding))
    return load_team("team.yaml", version="base")


def meaning(team):
    kept = {"system", "prompt", "temperature", "max_tokens", "frozen"}
    agents = {name: agent.model_dump(include=kept) for name, agent in team.agents.items()}
    return team.name, agents, list(team.graph.nodes), team.hooks[0]._min_delta


def one_agent(line):
    return load(f"model: local/tiny\nagents:\n  a:\n    {line}\n").agents["a"]


def test_a_clean_file_keeps_its_names_and_values():
    name, agents, nodes, min_delta = meaning(load(CLEAN))
    assert (name, list(agents), min_delta) == ("café", ["no", "007", "Chair"], 0.05)
    assert (agents["no"]["system"], agents["007"]["prompt"]) == ("Réponds “oui” ou non", "Say:\n  {input}")
    assert nodes[-4:] == ["007 (round 3)", "Chair (round 3)", "no", "(answer)"]


KEYS = ["name", "structure", "model", "temperature", "agents", "system", "max_tokens", "prompt", "frozen"]
KEYS += ["options", "rounds", "judge", "hooks", "min_delta"]
SPELLINGS = ["{}", "{} ", '" {} "', "{}\t"]


@settings(seeded, max_examples=40)
@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    colon=st.sampled_from([" ", "   ", "\t"]),
    point=st.sampled_from(".,"),
    flag=st.sampled_from(["true", "True", "TRUE", "yes", "On"]),
    before=st.sampled_from(["", "---\n", "\n\n# A title\n"]),
    after=st.sampled_from(["", "\n\n  \n", "...\n", "---\n"]),
    data=st.data(),
)
def test_however_it_is_saved_or_typed_a_file_gives_the_same_team(
    encoding, end, colon, point, flag, before, after, data
):
    text = CLEAN.replace("0.", f"0{point}").replace("true", flag).replace(": ", f":{colon}")
    text = text.replace("discussion", data.draw(st.sampled_from(["discussion", "Discussion"])))
    text = text.replace("3", data.draw(st.sampled_from(["3", '"3"', "03"])))
    for key in KEYS:
        cased = data.draw(st.sampled_from([str.lower, str.upper, str.title]))(key)
        joined = cased.replace("_", data.draw(st.sampled_from("_- ")))
        text = text.replace(f"{key}:", data.draw(st.sampled_from(SPELLINGS)).format(joined) + ":")
    assert meaning(load((before + text + after).replace("\n", end), encoding)) == meaning(load(CLEAN))


LOOKALIKES = ["no", "Yes", "off", "true", "007", "1e-4", "12:30", "2026-01-02", "2026-13-45", "1.10", "0x1F"]


@pytest.mark.parametrize(
    "text", [*LOOKALIKES, "0,7", "1_000", ".inf", "=", "9" * 5000], ids=lambda text: text[:12]
)
def test_text_stays_as_written_where_text_is_wanted(text):
    team = load(f"name: {text}\nmodel: local/tiny\nsystem: {text}\nstop:\n  - {text}\nagents:\n  a:\n")
    assert (team.name, team.agents["a"].system, team.agents["a"].stop) == (text, text, [text])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("temperature", "0,7", 0.7),
        ("temperature", "0,700", 0.7),
        ("temperature", "1.000", 1),
        ("temperature", "1e-4", 0.0001),
        ("temperature", ".5", 0.5),
        ("max_tokens", "010", 10),
        ("max_tokens", "1_000", 1000),
        ("frozen", "No", False),
    ],
)
def test_a_number_or_a_flag_is_read_where_one_is_wanted(key, text, value):
    assert getattr(one_agent(f"{key}: {text}"), key) == value


def test_a_functions_options_follow_its_annotations_and_else_only_plain_numbers_and_flags_are_read():
    Path("app.py").write_text(BUILD)
    team = load(
        "graph: app.py:build\noptions: {Code: 1.10, strict: no, zip: 007, at: 12:30, day: 2026-01-02,\n"
        "  rate: 1e-4, n: -3, on: TRUE, country: 'no', none: ~, tagged: !!str 5, pair: [0,7]}\n"
    )
    assert team.graph.config["metadata"]["got"] == {
        "code": "1.10",
        "strict": False,
        "zip": "007",
        "at": "12:30",
        "day": "2026-01-02",
        "rate": 0.0001,
        "n": -3,
        "on": True,
        "country": "no",
        "none": None,
        "tagged": "5",
        "pair": [0, 7],
    }


def test_aliases_and_merges_share_settings():
    team = load(
        "structure: parallel\nagents:\n  a: &a {model: local/tiny, top_k: 1, system: &text no}\n"
        "  b: &b {model: local/tiny, top_k: 2, seed: 2}\n  c: {<<: [*a, *b], seed: 3, prompt: *text}\n"
    )
    c = team.agents["c"]
    assert (c.top_k, c.seed, c.system, c.prompt) == (1, 3, "no", "no")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_tokens: 1,000", "Write it with digits alone, as 1000."),
        ("max_tokens: 2.048", "2.048 is no plain whole number"),
        ('max_tokens: "1.000"', "1.000 is no plain whole number"),
        ("timeout: 1,500", "1,500 can be read in two ways. Write 1.5 or 1500."),
        ("timeout: 1:30", "\"timeout\" cannot be '1:30'"),
        ("temperature: true", "\"temperature\" cannot be 'true'"),
        ("chat_template_kwargs: {enable_thinking: no}", 'Write "no" in quotes, or false.'),
        ("chat_template_kwargs: {share: 0,5}", "In braces, a comma ends a value"),
        ("presence_penalty: 0,5", 'Write 0.5, or "0,5" in quotes'),
        ("system: You are the #1 fan", '"#" starts a comment'),
        ("system: Rule #1 is to be brief", '"#" starts a comment'),
        ("system: *Be* brief", "Put single quotes around text"),
        ("system: *brief", "* starts an alias"),
        ("system: !important Be brief", "! starts a YAML tag"),
        ("system: !!python/name:os.getcwd", "! starts a YAML tag"),
        ("system: 'Be brief\n  b:", "unexpected end of stream while scanning a quoted scalar"),
        ('system: "C:\\data"', "Put single quotes around text that has a colon or a backslash"),
        ("system: bell\x07", "U+0007"),
        ("system: {{input}}", "Put quotes around text that has braces"),
        ("tools: &loop [*loop]", "no finished value above"),
        ("<<: text", '"<<" takes the alias of a mapping'),
        ("{top_k: 1, top_k: 2}", '"top_k" is given twice'),
        ("{top_k: 1, Top K: 2}", '"top_k" is given twice'),
    ],
)
def test_what_could_be_misread_is_refused_with_its_line_and_cause(line, message):
    with pytest.raises(InputError, match=r"^team\.yaml, line 4\b") as raised:
        one_agent(line)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    max_tokens", "\tmax_tokens", "line 8 is not valid YAML: found a tab character"),
        ("  no:", "\tno:", "line 6 is not valid YAML: found character that cannot start any token"),
        (
            "    max_tokens",
            "\xa0\xa0\xa0\xa0max_tokens",
            "line 8 is not valid YAML: it is indented with a special space, U+00A0",
        ),
        ("model: ", "model:\xa0", "line 3 is not valid YAML: could not find expected ':'"),
        ("model: ", "model:", "line 3 is not valid YAML: could not find expected ':'"),
        ("hooks:", "Name: b\nhooks:", 'line 18 is not valid YAML: "name" is given twice, first on line 1'),
        ("hooks:", "---\nhooks:", 'line 18: "---" starts a second document'),
        ("name:", "```yaml\nname:", "line 1 is not valid YAML: found character that cannot start"),
        ("rounds: 3", "rounds: [3", "flow sequence from line 16"),
        ("hooks:", "stand_ins: [{api_key: sk-1}]\nhooks:", "and is a list."),
    ],
)
def test_a_fault_in_the_layout_gets_its_line_and_cause(old, new, message):
    with pytest.raises(InputError) as raised:
        load(CLEAN.replace(old, new))
    assert message in str(raised.value)


def test_a_fault_that_cannot_be_seen_is_among_the_rules_that_the_message_gives():
    with pytest.raises(InputError, match="not tabs or no-break spaces"):
        load(CLEAN.replace(": ", ":\xa0"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("graph: app.py:build\nsystme: x\n", 'line 2: A team has no setting "systme"'),
        ("graph: built.py:graph\noptions: {a: 1}\n", "line 2: built.py:graph is already built"),
    ],
)
def test_a_setting_that_nothing_would_read_is_refused(text, message):
    Path("app.py").write_text(BUILD)
    Path("built.py").write_text(f"{BUILD}graph = build({{}})\n")
    with pytest.raises(InputError, match=message):
        load(text)


_WORDS = st.text(st.characters(min_codepoint=32, max_codepoint=0x24F, exclude_categories=["Cc"]), max_size=12)
_DATA = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(-1e90, 1e90).filter(lambda x: not 0 < abs(x) < 1e-90)
    | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(_DATA)
def test_json_is_read_as_json(data):
    assert typed(parse(json.dumps(data, ensure_ascii=False), Path("f"))) == data


@seeded
@given(
    st.dictionaries(_WORDS | st.sampled_from(LOOKALIKES), _WORDS | st.sampled_from(LOOKALIKES), max_size=4)
)
def test_text_that_a_program_wrote_is_read_back(data):
    assert typed(parse(yaml.safe_dump(data), Path("f")), dict[str, str]) == data


@settings(seeded, max_examples=250)
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 8),
    st.text(" \t\n:-#&*!|>'\"%@`[]{},?<0a\xa0\x85\ufeff", max_size=4),
)
def test_a_damaged_file_gives_a_team_or_one_message_that_names_it(at, cut, put):
    try:
        load(CLEAN[:at] + put + CLEAN[at + cut :])
    except InputError as error:
        assert str(error).startswith("team.yaml")
        assert str(error).count("team.yaml, line") <= 1
