"""Retrievers, vector stores and embeddings in recordings and replays."""

import asyncio
import re
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypedDict

import numpy
import openai
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.graph import StateGraph

from mapl_flow import Team, evaluate, record, replay
from mapl_flow.core.costs import cost_of, quiet_litellm
from mapl_flow.evaluation.counterfactual.changes import Changes
from mapl_flow.evaluation.counterfactual.replaying import Replayer
from mapl_flow.jobs.job import run_job
from wires import in_its_form, last_text

SMALL = "text-embedding-3-small"


class State(TypedDict):
    input: str
    output: str


class Remote(Embeddings):
    def __init__(self, url):
        http = openai.DefaultHttpxClient(verify=False)
        self.client = openai.OpenAI(base_url=url, api_key="none", http_client=http)

    def embed_documents(self, texts):
        return [one.embedding for one in self.client.embeddings.create(model=SMALL, input=texts).data]

    def embed_query(self, text):
        return self.embed_documents([text])[0]


@pytest.fixture
def embeddings(provider):
    provider.answer = lambda request: in_its_form(request, f"echo {last_text(request)}")
    return Remote(provider.url)


@pytest.fixture
def index(provider, embeddings):
    made = InMemoryVectorStore.from_texts(["A cat naps.", "The dog barks at the postman."], embeddings)
    provider.requests.clear()
    return made


def chain(**nodes):
    graph = StateGraph(State).add_sequence(list(nodes.items()))
    return graph.add_edge("__start__", next(iter(nodes))).compile()


def recorded(store, graph, text="Who naps?", **options):
    with record(store, **options) as recording:
        graph.invoke({"input": text})
    return store.run(recording.run_ids[0])


def for_free(store, graph, run):
    (new,) = run_job([Replayer(graph, store).attempt(run, Changes(), budget=0)], None, concurrency=1)
    return new


def embedded(provider):
    return [request["input"] for request in provider.requests if "input" in request]


def test_a_method_that_wraps_a_callable_object_is_recorded(store):
    class Own(Embeddings):
        embed_documents = None
        embed_query = wraps(partial(len))(lambda _, text: [float(len(text))])

    run = recorded(store, chain(embed=lambda _: {"output": str(Own().embed_query("abc"))}))
    assert (run.output, [call.tool for call in run.calls]) == ("[3.0]", ["Own.embed_query"])


def asking(provider, name, key="output"):
    agent = provider.agent(name)
    return lambda state: {"output": agent.invoke(state[key]).text}


SEARCHES = {
    "VectorStoreRetriever": lambda index, query: index.as_retriever(search_kwargs={"k": 1}).invoke(query)[0],
    "async": lambda index, query: asyncio.run(index.as_retriever().ainvoke(query))[0],
    "InMemoryVectorStore.similarity_search": lambda index, query: index.similarity_search(query, k=1)[0],
    "scored": lambda index, query: asyncio.run(index.asimilarity_search_with_score(query))[0][0],
}


@pytest.mark.parametrize("way", SEARCHES)
def test_a_search_is_one_call_that_the_log_answers_when_it_is_asked_the_same(store, provider, index, way):
    agent = provider.agent("writer")

    def find(state):
        return {"output": agent.invoke(SEARCHES[way](index, state["output"]).page_content).text}

    graph = chain(plan=asking(provider, "planner", "input"), find=find)
    run = recorded(store, graph)

    plan, search, write = run.calls
    assert (search.kind, search.agent, search.parents, write.parents) == (
        "tool",
        "find",
        (plan.id,),
        (search.id,),
    )
    assert (write.address, cost_of(search), len(embedded(provider))) == ("find#0:0", pytest.approx(2e-5), 1)
    assert search.output.startswith("A cat naps.") and (search.tool == way or way.islower())

    index.add_texts(["echo Who naps?"])
    provider.requests.clear()
    again = for_free(store, graph, run)
    assert (again.output, again.drift, provider.requests) == ("echo A cat naps.", (), [])
    assert replay(graph, run, replace={search.id: "A bat naps."}).output == "echo A bat naps."
    assert not embedded(provider)
    other = replay(graph, run, replace={"planner": "Who barks at the postman now?"})
    assert (other.output, other.drift) == ("echo The dog barks at the postman.", ())

    provider.requests.clear()
    edited = replace(run, calls=(replace(plan, _raw=None, output="Who barks?"), search, write))
    assert (for_free(store, graph, edited).status, provider.requests) == ("blocked", [])


def test_after_a_change_the_log_answers_only_for_the_same_index(store, provider, index, embeddings):
    other = InMemoryVectorStore.from_texts(["Bills are due."], embeddings)

    def find(state):
        chosen = other if state["output"] == "billing" else index
        return {"output": chosen.similarity_search(state["input"])[0].page_content}

    graph = chain(route=asking(provider, "router", "input"), find=find)
    run = recorded(store, graph)

    assert replay(graph, run, replace={"router": "pets"}).calls[1].answered_by == "log"
    assert replay(graph, run, replace={"router": "billing"}).output == "Bills are due."


@pytest.mark.parametrize("kind", ["same start", "own field", "made in the node"])
def test_after_a_change_an_index_that_only_looks_the_same_is_really_asked(store, provider, embeddings, kind):
    class Tenant(BaseRetriever):
        account: str

        def _get_relevant_documents(self, query):
            return [Document(self.account)]

    def whole(text):
        made = InMemoryVectorStore.from_texts(["Terms apply."] * 32 + [text], embeddings)
        return made.as_retriever(search_kwargs={"k": 33})

    make = whole if kind == "same start" else lambda text: Tenant(account=text)
    pick = make if kind == "made in the node" else {name: make(name) for name in ("Ours.", "Theirs.")}.get

    def find(state):
        found = pick("Theirs." if state["output"] == "other" else "Ours.").invoke(state["input"])
        return {"output": min(one.page_content for one in found if one.page_content != "Terms apply.")}

    graph = chain(route=asking(provider, "router", "input"), find=find)
    run = recorded(store, graph)

    assert replay(graph, run, replace={"router": "same"}).calls[1].answered_by == "log"
    assert replay(graph, run, replace={"router": "other"}).output == "Theirs."


def test_a_model_within_a_retriever_keeps_its_address_and_can_be_changed(store, provider, index):
    agent = provider.agent("rewriter")

    class Rewriting(BaseRetriever):
        inner: Any

        def _get_relevant_documents(self, query, *, run_manager):
            config = {"callbacks": run_manager.get_child()}
            first = self.inner.invoke(query, config)
            return first + self.inner.invoke(agent.invoke(query, config).text, config)

    retriever = Rewriting(inner=index.as_retriever(search_kwargs={"k": 1}))
    graph = chain(find=lambda state: {"output": retriever.invoke(state["input"])[1].page_content})
    run = recorded(store, graph)

    inner = "find#0/VectorStoreRetriever#"
    assert [call.address for call in run.calls] == [
        "find#0/Rewriting#0",
        f"{inner}0",
        "find#0:0",
        f"{inner}1",
    ]
    again = for_free(store, graph, run)
    assert (again.output, again.drift, len(provider.requests)) == ("A cat naps.", (), 3)
    other = replay(graph, run, replace={"rewriter": "Who barks at the postman now?"})
    assert (other.output, len(provider.requests)) == ("The dog barks at the postman.", 4)


def test_embeddings_come_back_exactly_and_a_bulk_is_not_kept(store, provider, embeddings):
    class Local(Embeddings):
        embed_documents = None

        def embed_query(self, text):
            return numpy.random.default_rng().random(4, "float32")

    lite = {"api_base": provider.url, "api_key": "none"}

    def node(state):
        vectors = [
            embeddings.embed_query(state["input"]),
            embeddings.client.embeddings.create(model=SMALL, input="a").data[0].embedding,
            quiet_litellm().embedding(SMALL, ["b"], **lite).data[0]["embedding"],
            Local().embed_query("c"),
            embeddings.embed_documents(["long " * 1000] * 5)[4],
        ]
        return {"output": repr(vectors)}

    run = recorded(store, graph := chain(node=node))
    provider.requests.clear()
    again = for_free(store, graph, run)

    assert [call.tool for call in run.calls[:3]] == [
        "Remote.embed_query",
        "openai.embeddings",
        "litellm.embeddings",
    ]
    assert (again.output, again.drift, len(provider.requests)) == (run.output, (), 1)
    assert len(repr(vars(run.calls[-1]))) < 1500


def test_a_vector_is_dropped_with_its_redacted_text_and_is_otherwise_left_alone(store, embeddings):
    def node(state):
        return {"output": str(len([embeddings.embed_query(text) for text in (state["input"], "plain")]))}

    run = recorded(store, chain(node=node), "call 555", redact=lambda text: re.sub(r"\d", "#", text))

    assert run.calls[0].raw is None
    assert "#" not in run.calls[1].raw["vectors"][0][0]


def test_a_run_from_before_lookups_were_recorded_replays_with_no_drift(store, provider, index):
    graph = chain(
        find=lambda state: {"output": index.as_retriever().invoke(state["input"])[0].page_content},
        write=asking(provider, "writer"),
    )
    run = recorded(store, graph)

    again = for_free(store, graph, replace(run, calls=(replace(run.calls[1], parents=()),)))

    assert (again.output, again.drift, again.calls[1].answered_by) == (run.output, (), "log")


def test_a_safe_tool_that_searches_is_replayed_from_the_log_and_an_evaluation_reads_today(store):
    shelf = ["old"]

    class Shelf(BaseRetriever):
        def _get_relevant_documents(self, query):
            return [Document(shelf[-1])]

    @tool
    def search(query: str) -> str:
        """Search the shelf."""
        return f"{Shelf().invoke(query)[0].page_content} of {len(shelf)}"

    graph = chain(
        find=lambda s: {"output": f"{search.invoke(s['input'])}, {Shelf().invoke('a')[0].page_content}"}
    )
    team = Team(graph, name="shelf", safe_tools=[search], reward=lambda _, run: run.output == "new of 2, new")
    run = recorded(store, team)
    shelf.append("new")

    assert replay(team, run).output == "old of 1, old"
    assert evaluate(team, [run.task], store=store).mean == 1
