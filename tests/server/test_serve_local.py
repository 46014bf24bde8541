"""Local agents behind the server: shared batches, cancelling, versions, and training on joined runs."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import openai
import pytest

from mapl_flow import Agent, Store, promote, train
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.decoding.batch import Decoding
from mapl_flow.models.engine.decoding.draws import Row
from mapl_graphs import sequential
from serving import serving, until

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    with Store(tmp_path_factory.mktemp("served") / "store.db") as store:
        team = sequential([Agent(name, model, max_tokens=6) for name in ("a", "b")], name="pair")
        live = team.with_version("live", store)
        with serving(store, live) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:

            def ask(model, text="Hi", run=None, **options):
                headers = {"X-Mapl-Flow-Run": run} if run else {}
                messages = [{"role": "user", "content": text}]
                return client.chat.completions.create(
                    model=model, messages=messages, extra_headers=headers, **options
                )

            yield ask, store, live, client


def test_a_streamed_reply_is_the_whole_one_and_is_recorded_alike(served):
    ask, store, *_ = served
    whole, chunks = (
        ask("pair/a", seed=3, max_tokens=40),
        list(ask("pair/a", seed=3, max_tokens=40, stream=True)),
    )
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(pieces) == whole.choices[0].message.content and len(pieces) > 5
    (one,), (other,) = store.run(whole.id).calls, store.run(chunks[0].id).calls
    assert one.completion_ids and (one.completion_ids, one.logprobs) == (other.completion_ids, other.logprobs)
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == one.finish_reason


def test_concurrent_requests_share_a_batch(served, model, monkeypatch):
    ask, engine, go, sizes = served[0], engine_for(model), Event(), []
    add = Decoding.add
    monkeypatch.setattr(
        Decoding, "add", lambda own, rows, most: (sizes.append(len(rows)), add(own, rows, most))
    )
    engine._jobs.put(lambda: go.wait(60))
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(ask, ["pair/a", "pair/b"] * 3)
        until(lambda: engine._waiting.qsize() == 6)
        go.set()
        assert len({reply.id for reply in replies}) == 6
    assert sizes == [6]


def test_a_reader_that_leaves_stops_the_engine(served, model, monkeypatch):
    ask, store, *_ = served
    append, rows = Row.append, []

    def wait_for_the_reader(row, *token):
        append(row, *token)
        if len(row.ids) == 20:
            rows.append(row)
            until(lambda: row.done)

    monkeypatch.setattr(Row, "append", wait_for_the_reader)
    with ask("pair/a", seed=3, max_tokens=500, stream=True) as stream:
        run_id = next(stream).id
        until(lambda: rows)
    (run,) = until(lambda: list(store.runs(status="cancelled")))
    engine_for(model).call(lambda: None)
    assert rows[0].future.cancelled() and len(rows[0].ids) == 20
    assert run.id == run_id and run.calls[0].status == "cancelled" and run.calls[0].output


def test_what_a_local_model_cannot_do_is_the_clients_error(served):
    ask = served[0]
    with pytest.raises(openai.BadRequestError, match="reads 2048"):
        ask("pair", "x" * 3000)
    with pytest.raises(openai.BadRequestError, match="local model"):
        ask("pair/a", response_format={"type": "json_object"})
    assert ask("pair/a", temperature=1e-300, top_p=0, seed=-1, frequency_penalty=0).usage.completion_tokens


def test_joined_runs_are_trained_on_and_keep_their_version_across_a_promotion(served):
    ask, store, team, client = served
    rated = []
    for i in range(4):
        draft = ask("pair/a", f"task {i}", run=f"job {i}", seed=i)
        rated.append(ask("pair/b", f"Edit: {draft.choices[0].message.content}", run=f"job {i}", seed=i).id)
        client.post("/rewards", body={"run": rated[-1], "value": i % 2}, cast_to=object)
    version = train("kto", team, store=store, steps=2, learning_rate=0.05)
    assert set(version.artifacts) == {"a", "b"} and set(version.runs) == set(rated)

    def logprobs(model, **options):
        return store.run(ask(model, seed=1, **options).id).calls[-1].logprobs

    before = logprobs("pair/a", run="long")
    promote(team, version, store=store, force=True)
    assert logprobs("pair/a", run="long") == logprobs("pair@base/a") == before
    assert logprobs("pair/a") == logprobs("pair@v1/a") != before
    assert [store.run(ask(model).id).version for model in ("pair", "pair@base")] == ["v1", "base"]
    assert "pair@v1/b" in [model.id for model in client.models.list()]
    with pytest.raises(openai.BadRequestError, match="began at version base"):
        ask("pair@v1/a", run="long")
