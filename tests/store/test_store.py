"""The store's conformance suite. It also runs on the PostgreSQL server at $TEST_POSTGRES_URL, if any."""

import subprocess
import sys
from dataclasses import replace

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import create_engine, func, select, text

from mapl_flow import Artifact, Call, InputError, Run, Store, Task, Version, promote
from mapl_flow.core.records import Feedback, new_id
from mapl_flow.store import tables
from mapl_flow.store.database import REVISION, VERSION_TABLE, alembic_config, parse_url
from mapl_flow.store.trainings import TrainingRecord
from stores import add


@pytest.fixture
def store(either_store):
    return either_store


def test_a_sqlite_store_is_copied_whole_with_its_weights_and_goes_on_numbering(
    url, tmp_path, cli, monkeypatch
):
    source = Store(tmp_path / "old" / "store.db")
    call = Call(
        new_id(), "a", "a#0", messages=({"role": "user", "content": "\0\ud800"},), completion_ids=(1, 2)
    )
    first, second = add(source, calls=(call,), tags=("x",)), add(source)
    source.add_reward(first.id, 0.5)
    source.add_correction(first.id, "better")
    source.add_preference(first.id, second.id)
    record = TrainingRecord(new_id(), "team", "sft", "base", {}, None, None)
    (folder := source.trainings.folder(record) / "a").mkdir(parents=True)
    source.trainings.begin(record)
    source.trainings.finish(
        record, Version("team", "", "sft", 1, {"a": Artifact("adapter", folder)}, {}, {}, record.id)
    )
    promote("team", "v1", store=source)

    with monkeypatch.context() as patch:
        patch.setenv("MAPL_FLOW_WEIGHTS", "shared")
        assert "nothing was copied" in cli("store", "copy", "old/store.db", url).err
    assert cli("store", "copy", "old/store.db", url, "--weights", "shared", "--json").json["runs"] == 2
    with Store(url, weights="shared") as target:
        assert list(target.runs()) == list(source.runs()) and target.preferences() == source.preferences()
        assert target.version("team", "live").artifacts["a"].path.is_relative_to(tmp_path / "shared")
        assert target.version("team", "live").artifacts["a"].path.is_dir()
        third = add(target)
        target.add_reward(third.id, 1)
        assert [run.id for run in target.runs()] == [first.id, second.id, third.id]
    refused = cli("store", "copy", "old/store.db", url)
    assert refused.code == 2 and "is not empty" in refused.err


def test_a_run_comes_back_whole(store):
    messages = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"})
    first = Call(
        new_id(), "z", "z#0:0", messages=messages, tools=({"type": "function", "function": {"name": "f"}},)
    )
    second = Call(
        *(new_id(), "a", "a#0:0", "model", (first.id,)),
        settings={"temperature": 0.7},
        reasoning="Hm.",
        tool_calls=({"id": "1", "function": {"name": "f", "arguments": "{}"}},),
        prompt_ids=tuple(range(150_000, 150_300)),
        completion_ids=(1, 2),
        logprobs=(-0.5, -1.25),
        cost=0.001,
    )
    feedback = (Feedback(0.1, "function", "mine", metrics={"exact": 1.0}),)
    task = Task("x", {"n": [1, None]}, messages)
    run = add(
        store, task, outputs={"z": "1", "a": "2"}, calls=(first, second), feedback=feedback, seed=2**63 - 1
    )
    assert store.run(run.id) == run
    assert list(store.run(run.id).outputs) == ["z", "a"]


@settings(
    derandomize=True, database=None, max_examples=30, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(st.sampled_from(["\0", "\ud83d", "\x01json:", '"', "\\", "'; --", "é", "😀", "\r\n"])).map(
        "".join
    )
)
def test_any_text_is_stored_as_it_is(store, text):
    call = Call(new_id(), text, "", messages=({"role": "user", "content": text},), output=text)
    run = add(store, Task(text, {text: text}), team=text, output=text, outputs={text: text}, calls=(call,))
    assert store.run(run.id) == run


def test_runs_are_filtered_and_paged(store):
    runs = [Run(new_id(), "ab"[i % 2], Task(str(i % 3)), origin="live" if i else "eval") for i in range(450)]
    for run in runs:
        store.writer.submit(run)
    assert list(store.runs()) == runs
    assert list(store.runs(newest_first=True, limit=201)) == runs[::-1][:201]
    assert list(store.runs(limit=200)) == runs[:200]
    assert list(store.runs(team="b", task=Task("0").id)) == runs[3::6]
    assert list(store.runs(origin="eval")) == runs[:1]
    with pytest.raises(InputError, match='Did you mean "eval"'):
        list(store.runs(origin="evals"))


def test_the_reward_is_the_latest_for_the_team_and_a_persons_first(store):
    run = add(store, outputs={"a": ""})
    for arguments, expected in [
        ({"value": 0.1, "source": "function"}, 0.1),
        ({"value": 0.2, "source": "judge"}, 0.2),
        ({"value": 0.3}, 0.3),
        ({"value": 0.4, "source": "function"}, 0.3),
        ({"value": 0.5, "agent": "a"}, 0.3),
        ({"value": 0.0}, 0.0),
    ]:
        store.add_reward(run.id, **arguments)
        assert store.run(run.id).reward == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"value": float("nan")}, "finite number"),
        ({"value": "1"}, "finite number"),
        ({"value": 1, "agent": "b"}, 'no agent "b"'),
        ({"value": 1, "source": "me"}, 'no source "me"'),
    ],
)
def test_a_bad_reward_is_refused(store, arguments, message):
    run = add(store, outputs={"a": ""})
    with pytest.raises(InputError, match=message):
        store.add_reward(run.id, **arguments)
    assert store.run(run.id).feedback == ()


def test_a_preference_is_between_two_runs_of_one_task(store):
    good, bad, other = add(store), add(store), add(store, "y")
    store.add_preference(winner=good.id[:12], loser=bad.id)
    with pytest.raises(InputError, match="different tasks"):
        store.add_preference(good.id, other.id)
    with pytest.raises(InputError, match="better than itself"):
        store.add_preference(good.id, good.id)
    assert [(p.winner, p.loser, p.source) for p in store.preferences(team="team")] == [
        (good.id, bad.id, "person")
    ]
    assert store.preferences(team="another") == []


def test_the_start_of_an_id_must_name_one_run(store):
    run = add(store, id="ab" + "1" * 30)
    add(store, id="ab" + "f" * 30)
    assert store.run("AB1") == run
    with pytest.raises(InputError, match="Several runs"):
        store.run("ab")
    for unknown in ("c", "%", "", "ab1" + "1" * 30):
        with pytest.raises(InputError, match="There is no run"):
            store.run(unknown)


def test_a_conversation_costs_its_length_and_not_its_square(store):
    messages = tuple({"role": "user", "content": str(i)} for i in range(50))
    for turn in range(1, 51):
        add(store, calls=(Call(new_id(), "a", "", messages=messages[:turn]),))
    with store.database.transaction() as connection:
        assert [
            connection.scalar(select(func.count()).select_from(t)) for t in (tables.contents, tables.links)
        ] == [50, 50]


def test_a_run_that_cannot_be_written_does_not_lose_its_batch(store):
    good = Run(new_id(), "team", Task("x"))
    bad = replace(good, id=new_id(), calls=(Call(new_id(), "a", "", completion_ids=(-1,)),))
    with store.writer._lock:
        futures = [store.writer.submit(run) for run in (bad, good)]
    assert [future.exception() is None for future in futures] == [False, True]
    assert list(store.runs()) == [good]


def test_a_run_that_is_still_waiting_at_exit_is_stored(store, url):
    code = (
        "import sys; from mapl_flow import Run, Store, Task; from mapl_flow.core.records import new_id\n"
        "Store(sys.argv[1]).writer.offer(Run(new_id(), 't', Task('x')))"
    )
    assert not list(store.runs())
    subprocess.run([sys.executable, "-c", code, url], check=True)
    assert len(list(store.runs())) == 1


def test_the_migrations_make_exactly_the_tables_that_the_code_uses(store):
    assert ScriptDirectory.from_config(alembic_config(None)).get_current_head() == REVISION
    with store.database.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        missing = sorted(index.name for _, index in compare_metadata(context, tables.metadata))
    assert missing == (["ix_runs_origin", "ix_runs_status", "ix_runs_version"] if store.database.file else [])


@pytest.mark.parametrize("url", ["mysql://host/db", "sqlite://", "://"])
def test_an_unusable_url_is_refused(url):
    with pytest.raises(InputError, match="sqlite:///"):
        Store(url)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hun@ter2@127.0.0.1/db",
        "postgresql://me:hun@ter2?x@127.0.0.1/db",
        "postgresql:me:hunter2@127.0.0.1",
        "dbname=x password=hunter2",
    ],
)
def test_a_url_whose_password_would_be_taken_for_a_name_is_refused_unquoted(url):
    with pytest.raises(InputError, match="URL") as refusal:
        Store(url)
    assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize("rest", ["me@host:word@127.0.0.1/db", "me@/db?host=/run/a@b", "/db?user=me@host"])
def test_a_user_or_a_socket_may_have_an_at_sign(rest):
    assert parse_url(f"postgresql://{rest}").get_backend_name() == "postgresql"


def test_a_password_is_not_shown():
    assert "hunter2" not in repr(Store("postgresql://me:hunter2@127.0.0.1/db?password=hunter2"))


def test_a_store_of_the_first_revision_keeps_its_runs(url):
    engine = create_engine(parse_url(url))
    with engine.begin() as connection:
        command.upgrade(alembic_config(connection), "0001")
        connection.execute(text("INSERT INTO tasks (id, input, fields) VALUES ('t', 'why', '{}')"))
        columns = "id, team, task, version, origin, status, output, outputs, started_at, latency"
        values = f"'{'a' * 32}', 'old', 't', 'base', 'live', 'ok', 'so', '{{}}', '2026-01-01 00:00:00', 0"
        connection.execute(text(f"INSERT INTO runs ({columns}) VALUES ({values})"))
    engine.dispose()
    with Store(url) as store:
        add(store, tags=("new",))
        assert [(run.input, run.tags, run.drift) for run in store.runs()] == [
            ("why", (), ()),
            ("x", ("new",), ()),
        ]
