"""Versions by hand, and a local student, for an app with `ChatOpenAI` and no `agents`."""

import pickle
from pathlib import Path

import httpx
import pytest

from mapl_flow import (
    AgentSettings,
    Example,
    InputError,
    Store,
    Team,
    evaluate,
    load_team,
    new_version,
    promote,
    record,
    replay,
    rollback,
    train,
)
from mapl_flow.jobs.ray.shipping import pack, unpack
from serving import serving

APP = """
import openai
from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState, StateGraph

http, ahttp = openai.DefaultHttpxClient(verify=False), openai.DefaultAsyncHttpxClient(verify=False)
clients = {"http_client": http, "http_async_client": ahttp}
llm = ChatOpenAI(model="m", api_key="k", temperature=0, max_tokens=4, **clients)


def ask(state):
    return {"messages": [llm.invoke([("system", "Help."), ("user", state["messages"][-1].text)])]}


builder = StateGraph(MessagesState).add_sequence([("eu.billing", ask), ("writer", ask)])
graph = builder.add_edge("__start__", "eu.billing").compile()
"""


@pytest.fixture
def team(provider, store, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    Path("app.py").write_text(APP)
    Path("team.yaml").write_text("graph: app.py:graph\n")
    return load_team("team.yaml")


def system_of_writer(team, provider):
    team.invoke("hi")
    return provider.requests[-1]["messages"][0]["content"]


def test_a_version_is_made_shown_and_exported_from_the_command_line(team, store, cli):
    Path("told.txt").write_text("Be brief.\nQuote the order.\n")
    Path("shots.jsonl").write_text('{"input": "Refund?", "output": "Done."}\n')
    files = [
        "--set-file",
        "eu.billing.instructions=told.txt",
        "--set-file",
        "eu.billing.examples=shots.jsonl",
    ]
    made = cli("versions", "new", "team.yaml", *files, "--set", "writer.temperature=0.5", "--json").json
    edits = ["--set", "eu.billing.instructions=Be brief.\nSay a=b.", "--unset", "writer.temperature"]
    assert cli("versions", "new", "team.yaml", "--from", made["version"], *edits).code == 0

    assert store.version("team", "v2").settings == {
        "eu.billing": AgentSettings("Be brief.\nSay a=b.", (Example("Refund?", "Done."),))
    }
    assert cli("versions", "show", "v2").out.splitlines()[2:] == [
        "  eu.billing.instructions:",
        "      Be brief.",
        "    - Quote the order.",
        "    + Say a=b.",
        "  writer.temperature:",
        "    - 0.5",
        "  as in v1: eu.billing.examples",
    ]
    assert not store.trainings.weights.exists()
    assert cli("versions", "export", "v1", "out").code == 0
    assert cli("versions", "new", "team.yaml", "--file", "out/settings.json").code == 0
    assert store.version("team", "v3").settings == store.version("team", "v1").settings


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"writter": {"instructions": "a"}}, 'no agent "writter". Did you mean "writer"'),
        ({"writer": {"instruction": "a"}}, 'Did you mean "instructions"'),
        ({"writer": {"model": "nobodys-model"}}, '"nobodys-model" is unknown'),
        ({"writer": {"temperature": -1}}, '"temperature" of "writer" cannot be -1'),
        ({"writer": {"examples": [{"input": "a"}]}}, 'Example 1 of "writer" must be'),
        ({"writer": {"instructions": None}}, "Nothing would change"),
    ],
)
def test_a_wrong_change_is_refused_and_makes_no_version(team, store, changes, problem):
    with record(store):
        team.invoke("hi")
    with pytest.raises(InputError, match=problem):
        new_version(team, changes)
    assert store.versions("team") == []


def test_a_team_around_a_graph_has_its_runs_name_and_follows_the_store_that_records_it(team, provider):
    graph, elsewhere = team.plain, Store("other/store.db")
    wrapped = Team(graph)
    with record(elsewhere, team="support"):
        graph.invoke({"messages": ["hi"]})
        assert system_of_writer(wrapped, provider) == "Help."
        version = new_version(wrapped, {"writer": {"instructions": "Be brief."}})
        promote("support", version.name, store=elsewhere, force=True)
        assert system_of_writer(wrapped, provider) == "Help.\n\nBe brief."
        assert system_of_writer(wrapped.with_version("base"), provider) == "Help."
        rollback("support", store=elsewhere)
        assert system_of_writer(wrapped, provider) == "Help."

    runs = [(run.team, run.version) for run in elsewhere.runs()]
    assert runs == [("support", version) for version in ("base", "base", "v1", "base", "base")]
    assert Team(graph).name == "LangGraph"


def test_a_served_version_answers_with_its_settings_and_its_page_shows_them(team, provider, store):
    promote(team, new_version(team, {"writer": {"instructions": "Be <b>brief."}}).name, force=True)
    with serving(store, team) as url, httpx.Client(base_url=url, verify=False) as client:
        client.post(
            "/v1/chat/completions", json={"model": "team", "messages": [{"role": "user", "content": "hi"}]}
        )
        page, trainings = client.get("/ui/versions/v1?team=team").text, client.get("/ui/trainings").text

    assert [one["messages"][0]["content"] for one in provider.requests] == ["Help.", "Help.\n\nBe <b>brief."]
    assert "<ins>Be &lt;b&gt;brief.</ins>" in page and "No trainings yet" in trainings


def test_a_trial_version_travels_to_a_worker(team, provider):
    trial = team.with_settings("trial", {"writer": AgentSettings("Be brief.", model="openai/other")})

    arrived = unpack(pickle.loads(pickle.dumps(pack(trial))))

    assert (system_of_writer(arrived, provider), provider.requests[-1]["model"]) == (
        "Help.\n\nBe brief.",
        "other",
    )


def test_an_app_that_starts_while_its_store_is_down_has_the_settings_that_it_last_saw(team, provider):
    admin = Store("db/store.db", weights="admin")
    promote(
        team,
        new_version(team, {"writer": {"instructions": "Be brief."}}, store=admin).name,
        store=admin,
        force=True,
    )
    with Store("db/store.db", weights="app") as seen:
        load_team("team.yaml", store=seen)

    with admin.database.transaction(write=True) as connection:
        for table in ("promotions", "versions"):
            connection.exec_driver_sql(f"ALTER TABLE {table} RENAME TO {table}_gone")

    restarted = load_team("team.yaml", store=Store("db/store.db", weights="app"))

    assert system_of_writer(restarted, provider) == "Help.\n\nBe brief."


def test_a_student_takes_over_a_chat_model_and_is_trained_further_on_its_own_tokens(
    team, provider, store, model
):
    def score(task, run):
        return sum(map(ord, run.output)) % 7

    told = new_version(team, {"writer": {"instructions": "Be brief."}})
    with record(store):
        team.with_version(told).invoke("hi")
    with pytest.raises(InputError, match='Did you mean "writer"'):
        train("sft", team, agent="writter", student=model, progress=False)
    student = train("sft", team, start=told, agent="writer", student=model, steps=1, progress=False)
    further = train(
        "magrpo", team, start=student, tasks=["a"], reward=score, steps=1, samples=3, progress=False
    )

    assert further.settings == {"writer": AgentSettings("Be brief.", model=model)}
    assert further.artifacts["writer"] != student.artifacts["writer"]
    sampled = [run.calls[1] for run in store.runs(training=further.training)]
    assert len({call.completion_ids for call in sampled}) == 3
    assert all(
        call.model == model and len(call.logprobs) == len(call.completion_ids) <= 4 for call in sampled
    )
    promote(team, further.name, force=True)
    provider.requests.clear()
    with record(store) as recording:
        team.invoke("hi")
    run = store.run(recording.run_ids[0])
    own = run.calls[1]
    assert (own.model, own.version, own.settings["temperature"]) == (model, "v3", 0)
    assert own.messages[0]["content"] == "Help.\n\nBe brief."
    assert (replay(team, run).drift, len(provider.requests)) == ((), 1)
    assert evaluate(team, ["b"], reward=score, against="base").n == 1
    back = new_version(team, {"writer": {"model": None}})
    assert (back.artifacts, back.settings) == ({}, told.settings)
