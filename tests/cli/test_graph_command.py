import json
from pathlib import Path


def draw(cli, structure, names, *flags, **options):
    team = {"structure": structure, "model": "openai/gpt-4o-mini", "agents": dict.fromkeys(names)}
    Path("team.yaml").write_text(json.dumps({**team, "options": options}))
    return cli("graph", "team.yaml", *flags)


def arrows(result):
    return {f"{e['source']} {'?' if e['conditional'] else '>'} {e['target']}" for e in result.json["edges"]}


def test_a_team_is_drawn_with_no_key_and_no_store(cli):
    assert draw(cli, "planner-solver-critic", ["plan", "solve", "end"]).out.splitlines() == [
        "flowchart TD",
        '    n0(["input"])',
        '    n1["plan"]',
        '    n2["solve"]',
        '    n3["end"]',
        '    n4["solve (revision)"]',
        '    n5["(answer)"]',
        '    n6(["output"])',
        "    n0 --> n1",
        "    n1 --> n2",
        "    n2 --> n3",
        '    n3 -.->|"revise"| n4',
        '    n3 -.->|"done"| n5',
        "    n4 --> n3",
        "    n5 --> n6",
    ]
    assert not Path(".mapl-flow").exists()


def test_routing_is_drawn_before_or_after_the_agents(cli):
    assert arrows(draw(cli, "routing", "ab", "--json")) == {
        *("__start__ > a", "__start__ > b", "a > (router)", "b > (router)"),
        *("(router) > (answer)", "(answer) > __end__"),
    }
    assert arrows(draw(cli, "routing", "ab", "--json", propose=False)) == {
        *("__start__ > (router)", "(router) ? a", "(router) ? b"),
        *("a > (answer)", "b > (answer)", "(answer) > __end__"),
    }


def test_an_arrow_comes_from_each_answer_that_an_agent_is_shown(cli):
    assert {"a > b", "a > c", "b > c"} < arrows(draw(cli, "sequential", "abc", "--json"))


def test_names_that_differ_in_punctuation_stay_apart_and_markdown_stays_text(cli):
    drawn = draw(cli, "parallel", ["a.b", "a b", "a_b", "réviseur", "1. a _b_"], "--json").json["mermaid"]
    for line in ('n1["a.b"]', 'n2["a b"]', 'n3["a_b"]', 'n4["réviseur"]', 'n5["1#46; a #95;b#95;"]'):
        assert line in drawn
