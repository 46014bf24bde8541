import gzip
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mapl_flow import (
    Call,
    InputError,
    Run,
    Task,
    export_logs,
    export_version,
    import_logs,
    read_tasks,
    to_dataset,
)
from mapl_flow.core.records import Contribution, new_id
from mapl_flow.data.feedback.groups import group_runs
from mapl_flow.data.feedback.pairs import pairs_by_task
from mapl_flow.data.feedback.splits import held_out, is_held_out
from mapl_flow.runtime.replies import tool_call
from mapl_flow.store.ties import add_tie
from tiny_models import published_template


def call(agent, prompt, output, **more):
    return Call(
        new_id(), agent, agent, messages=({"role": "user", "content": prompt},), output=output, **more
    )


def put(store, input, rewards=(), *, calls=None, source="person", **more):
    run = Run(
        new_id(),
        more.pop("team", "t"),
        Task(input),
        calls=calls or (call("a", input, f"to {input}"),),
        **more,
    )
    store.writer.submit(run).result()
    for value in rewards:
        store.add_reward(run.id, value, source=source)
    return run


def rows(format, **filters):
    export_logs(format, "out.jsonl", **filters)
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def labels(**filters):
    return {
        row["completion"][0]["content"].removeprefix("to "): row["label"] for row in rows("kto", **filters)
    }


@pytest.mark.parametrize(
    ("source", "values", "expected"),
    [
        ("person", [1, 0], [True, False]),
        ("person", [1, 0, -1], [True, None, False]),
        ("person", [0.8, 0.9], [True, True]),
        ("person", [5, 4, 3, 1], [True, True, None, False]),
        ("person", [0, 0], [False, False]),
        ("function", [-30, -10, -11], [False, True, True]),
        ("function", [1, 1], [True, True]),
    ],
)
def test_good_and_bad_follow_the_scale_that_the_values_are_on(store, source, values, expected):
    for i, value in enumerate(values):
        put(store, str(i), [value], source=source)
    put(store, "unrated")
    assert labels() == {str(i): good for i, good in enumerate(expected) if good is not None}


def test_one_signal_rates_every_answer_and_another_can_be_chosen(store):
    liked, scored, _ = (
        put(store, "liked", [1]),
        put(store, "scored", [0.9], source="judge"),
        put(store, "low", [0.2], source="judge"),
    )
    store.add_reward(put(store, "disliked", [0]).id, 0.9, source="judge")
    store.add_reward(liked.id, 0.1, source="judge")
    store.set_credits({scored.id: [Contribution("a", -0.3, "leave-one-out", "empty", "r")]})
    assert labels(select="reward") == {"liked": False, "scored": True, "low": False}
    assert labels(select="reward", threshold=0.2) == {"liked": False, "scored": True, "low": True}
    assert labels() == labels(reward_source="person") == {"liked": True, "disliked": False}
    assert labels(select="credit") == {"scored": False}
    assert labels(select="all") == {"liked": True, "scored": True, "low": True, "disliked": False}


def test_a_rating_that_was_replaced_is_no_part_of_the_scale_and_a_middling_one_is_never_good(store):
    put(store, "up", [5, 1])
    put(store, "down", [-1, 0])
    assert labels() == labels(select="all") == {"up": True, "down": False}
    put(store, "worse", [-1])
    assert labels(select="all") == {"up": True, "worse": False}


def test_a_preference_marks_only_the_answers_that_differ(store):
    won, lost = (
        put(store, "q", calls=(call("a", "q", "same"), call("b", "q", text))) for text in ("won", "lost")
    )
    store.add_preference(lost.id, won.id)
    store.add_preference(won.id, lost.id)
    assert labels() == {"won": True, "lost": False}
    (row,) = rows("dpo")
    assert (row["agent"], row["chosen"][0]["content"], row["rejected"][0]["content"]) == ("b", "won", "lost")


def test_pairs_come_from_corrections_and_from_rewards_of_one_task(store):
    store.add_correction(put(store, "x").id, "better")
    for value in (0.1, 0.5, 0.9):
        put(store, "y", [value], calls=(call("a", "y", str(value)),))
    assert [
        (row["preferred_output"][0]["content"], row["non_preferred_output"][0]["content"])
        for row in rows("openai-dpo")
    ] == [
        ("better", "to x"),
        ("0.9", "0.1"),
        ("0.9", "0.5"),
        ("0.5", "0.1"),
    ]
    assert [row["rejected"][0]["content"] for row in rows("dpo", pairs_per_task=1)] == ["to x", "0.1"]
    with pytest.raises(InputError, match="--pairs-per-task does not apply"):
        rows("sft", pairs_per_task=1)


def test_a_persons_tie_overrules_the_rewards_of_its_two_runs(store):
    def pairs():
        runs = list(store.runs())
        return pairs_by_task(runs, group_runs(runs)[0], [], 16, "winner")

    one, other = (put(store, "y", [value], calls=(call("a", "y", str(value)),)) for value in (0, 1))
    assert pairs() and rows("dpo")
    with store.database.transaction(write=True) as connection:
        add_tie(connection, one.id, other.id, "me")
    with pytest.raises(InputError, match="no pairs"):
        rows("dpo")
    assert not pairs()


def test_evaluations_failed_runs_and_cut_off_answers_are_no_training_data(store, cli):
    put(store, "kept")
    put(store, "evaluated", origin="eval")
    put(store, "failed", status="failed")
    put(store, "partial", tags=("partial-prompts",))
    put(store, "cut", calls=(call("a", "cut", "to cu", finish_reason="length"),))
    result = cli("export", "sft", "--json")
    assert (result.json["runs"], result.json["skipped"], result.json["files"]) == (1, 1, {"sft.jsonl": 1})
    assert "cut off" in result.err and "there already" in cli("export", "sft").err


def test_filters_choose_runs_and_each_agent_can_have_a_file(store):
    put(store, "old", started_at=datetime(2020, 1, 1, tzinfo=UTC), tags=("x",))
    put(store, "new", calls=(call("a", "p", "to new"), call("../b", "p", "to other")), version="v1")
    put(store, "theirs", team="u")
    with pytest.raises(InputError, match="--team: t, u"):
        labels()
    assert list(labels(team="t", tag="x")) == ["old"]
    for filters in ({"since": "2021-01-01"}, {"version": "v1"}, {"limit": 1}):
        assert list(labels(team="t", agent="a", **filters)) == ["new"]
    assert export_logs("sft", "{agent}.jsonl.gz", team="t").files == {"a.jsonl.gz": 2, "_b.jsonl.gz": 1}
    assert json.loads(gzip.decompress(Path("_b.jsonl.gz").read_bytes()))["agent"] == "../b"


def test_a_file_that_other_users_could_not_read_stays_so(store):
    put(store, "x")
    Path("out.jsonl").touch(0o600)
    assert len(rows("sft")) == 1 and Path("out.jsonl").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("version", ["v1", None])
def test_only_a_trained_version_has_weights_to_export(version):
    with pytest.raises(InputError, match=r"Give a trained Version, such as store\.version"):
        export_version(version, "out")


def test_an_export_that_finds_nothing_says_why_and_leaves_the_file(store):
    put(store, "x")
    Path("out.jsonl").write_text("mine")
    with pytest.raises(InputError, match=r"no pairs to export.*branch"):
        rows("dpo")
    with pytest.raises(InputError, match='The agent "b" is not in'):
        rows("sft", agent="b")
    with pytest.raises(InputError, match="is the store itself"):
        export_logs("runs", ".mapl-flow/store.db")
    assert sorted(path.name for path in Path().iterdir()) == [".mapl-flow", "out.jsonl"]
    assert Path("out.jsonl").read_text() == "mine"


def with_tools(store):
    for name, arguments in (("pay", {"n": 1}), ("find", {"city": "Oslo", "near": {"km": 2}})):
        schema = {
            "type": "function",
            "function": {"name": name, "parameters": {"properties": dict.fromkeys(arguments, True)}},
        }
        answers = ({"output": "", "tool_calls": (tool_call("c", name, arguments),)}, {"output": "no \ud800"})
        won, lost = (
            put(store, name, calls=(call("a", name, tools=(schema,), **answer),)) for answer in answers
        )
        store.add_preference(won.id, lost.id)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["sft", "dpo", "kto"])
def test_exports_train_in_trls_own_trainers_unchanged(store, make_model, format):
    import datasets
    import trl

    with_tools(store)
    model = make_model(template=published_template("qwen2_5")).removeprefix("local/")
    sources = [to_dataset(format)]
    for kind, file in (("json", "out.jsonl"), ("parquet", "out.parquet")):
        export_logs(format, file)
        sources.append(getattr(datasets.Dataset, f"from_{kind}")(file, cache_dir="cache"))
    config = getattr(trl, f"{format.upper()}Config")(
        "trl",
        max_steps=1,
        per_device_train_batch_size=2,
        bf16=False,
        report_to="none",
        save_strategy="no",
        max_length=None,
    )
    for source in sources:
        trainer = getattr(trl, f"{format.upper()}Trainer")(model, args=config, train_dataset=source)
        columns = [name for name in trainer.train_dataset.column_names if name.endswith("_ids")]
        text = "".join(
            trainer.processing_class.decode(row[name]) for row in trainer.train_dataset for name in columns
        )
        assert (
            '"arguments": {"n": 1}}' in text
            and '{"city": "Oslo", "near": {"km": 2}}' in text
            and "null" not in text
        )
    assert trainer.train().training_loss > 0


def test_openai_files_weigh_only_the_last_answer_and_import_again(store, shared_data):
    import_logs(shared_data / "logs/llamafactory/glaive_toolcall_en_demo.json", team="t")
    exported = rows("openai", team="t")
    for row in exported:
        *earlier, answer = row["messages"]
        assert (
            all(one["weight"] == 0 for one in earlier if one["role"] == "assistant")
            and "weight" not in answer
        )
        assert all(isinstance(made["function"]["arguments"], str) for made in answer.get("tool_calls", ()))
    import_logs("out.jsonl", team="again")
    assert len(exported) > 100 and rows("openai", team="again") == exported


def test_parquet_has_a_row_for_each_call(store, cli):
    from pyarrow import parquet

    with_tools(store)
    assert cli("export", "parquet", "--json").json["calls"] == 4
    first, second, *_ = parquet.read_table("calls.parquet").to_pylist()
    assert json.loads(first["tool_calls"])[0]["function"]["name"] == "pay" and first["started_at"].tzinfo
    assert (second["output"], second["reward"]) == ("no \ufffd", None)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.none() | st.sampled_from("stuvwxyz"))))
def test_no_task_and_no_thread_is_on_both_sides_of_a_split(given):
    runs = [Run(new_id(), "t", Task(input), thread=thread) for input, thread in given]
    trained = [run for run in runs if not is_held_out(run, 0.5)]
    for run in held_out(runs, 0.5):
        assert all(
            run.input != other.input and (not run.thread or run.thread != other.thread) for other in trained
        )


def test_logged_inputs_are_tasks_and_split_as_exports_do(store):
    for i in [*range(60), 0]:
        put(store, str(i))
    put(store, "evaluated", origin="eval")
    everything, train, held = (
        [task.input for task in read_tasks(f"logged{part}", team="t")] for part in ("", ":train", ":held-out")
    )
    assert everything == list(map(str, range(60))) and sorted(train + held) == sorted(everything)
    assert 0 < len(held) < 15 and list(labels(split="held-out")) == held
    with pytest.raises(InputError, match='Did you mean "logged:held-out"'):
        read_tasks("logged:heldout", team="t")


def test_tasks_come_from_parquet_and_from_a_data_set(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    splits = {
        name: datasets.Dataset.from_list([{"question": f"{name}?", "id": "007"}])
        for name in ("train", "test")
    }
    datasets.DatasetDict(splits).save_to_disk("saved")
    for name, split in splits.items():
        split.to_parquet(f"files/{name}.parquet")
    for source in ("files/test.parquet", "hf:saved:test", "hf:./files:test"):
        assert read_tasks(source, input_field="question") == [Task("test?", {"id": "007"})]
    with pytest.raises(InputError, match=r"several splits.*train, test"):
        read_tasks("hf:saved")
    Path("cut.parquet").write_bytes(Path("files/test.parquet").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"cut\.parquet: the Parquet data is cut off"):
        read_tasks("cut.parquet")


def test_what_a_reward_gave_before_an_edit_is_exported_only_if_its_hash_is_named(store):
    first, second, third = (put(store, "q", calls=(call("a", "q", text),)) for text in ("1", "2", "3"))
    for run, value in ((first, 1), (second, 0), (third, 0)):
        store.add_reward(run.id, value, source="function", name="correct@aaaaaa")
    store.add_preference(first.id, second.id, source="function", name="correct@aaaaaa")
    store.set_credits({first.id: [Contribution("a", 1, "leave-one-out", "empty", "correct@aaaaaa")]})
    for run, value in ((first, 0), (second, 1)):
        store.add_reward(run.id, value, source="function", name="correct@bbbbbb")

    def chosen(**filters):
        return {row["chosen"][0]["content"] for row in rows("dpo", **filters)}

    assert labels() == labels(reward_source="correct") == {"1": False, "2": True}
    assert (labels(select="all"), chosen()) == ({"1": False, "2": True, "3": True}, {"2"})
    with pytest.raises(InputError, match="No run has a credit"):
        labels(select="credit")
    assert labels(reward_source="correct@aaaaaa") == {"1": True, "2": False, "3": False}
    assert chosen(reward_source="correct@aaaaaa") == {"1"}


@pytest.mark.parametrize(
    "only", [{"tag": "new"}, {"version": "v1"}, {"limit": 2}, {"origin": "imported"}, {"split": "held-out"}]
)
def test_a_filter_does_not_change_what_counts_as_good(store, only):
    def named(*, held):
        return (str(n) for n in range(999) if is_held_out(Run("", "t", Task(str(n))), 0.1) == held)

    old, new = named(held=False), named(held=True)
    rated = put(store, next(old), [0.9], source="function")
    put(store, next(old), [0.9], source="function")
    for score in (0.1, 0.2):
        put(store, next(new), [score], source="function", tags=("new",), version="v1", origin="imported")
    assert list(labels(**only).values()) == [False, False]
    store.add_reward(rated.id, True)
    with pytest.raises(InputError, match=r"no good answers to export\. A person's rating"):
        rows("sft", **only)


def test_a_filter_does_not_bring_back_the_pairs_of_an_edited_reward(store):
    for tag, edit in (("old", "right@aaaaaa"), ("new", "right@bbbbbb")):
        for score in (0, 1):
            run = put(store, tag, calls=(call("a", tag, str(score)),), tags=(tag,))
            store.add_reward(run.id, score, source="function", name=edit)
    assert len(rows("dpo")) == len(rows("dpo", tag="new")) == 1
    with pytest.raises(InputError, match="no pairs"):
        rows("dpo", tag="old")
