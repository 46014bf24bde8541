import base64
import copy
import json
import tracemalloc
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mapl_flow.core.records import Run
from mapl_flow.data.importers.traces import SPAN_LISTS, Span, read_trace, read_traces, recognise, spans_of
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.data.tasks.files import read_rows

# For each file: its format, and the agent of each model call, run by run.
FILES = {
    "otel_genai_convention_spans": ("span list", [["WeatherAssistant"] * 2]),
    "openai_agents_genai_live_spans": (
        "span list",
        [
            [
                "coordinator",
                *["research_specialist"] * 2,
                "coordinator",
                *["math_specialist"] * 3,
                "coordinator",
            ]
        ],
    ),
    "openai_agents_genai_adot_spans": ("span list", [["coordinator", *["math_specialist"] * 2]]),
    "adk_live_spans": ("span list", [["math_agent"] * 2]),
    "autogen_live_spans": ("span list", []),
    "openinference_live_spans": ("span list", [["logs"] * 2]),
    "openinference_adot_spans": ("span list", [["logs"] * 2, ["logs"]]),
    "openai_agents_openinference_live_spans": (
        "span list",
        [["coordinator", *["math_specialist"] * 3, "coordinator"]],
    ),
    "openai_agents_openinference_adot_spans": ("span list", [["coordinator", *["math_specialist"] * 2]]),
    "smolagents_live_spans": ("span list", [["CodeAgent"] * 2]),
    "claude_live_spans": ("span list", []),
    "claude_adot_spans": ("span list", []),
    "tempo_export_with_batches": ("OTLP", [["helm_agent"] * 2]),
    "helm_2": ("Jaeger", [["helm_agent"]]),
    "langgraph-2025-08-22": ("Langfuse", [["agent"] * 2]),
}
SECOND = 10**9
TRACE = "5b8efff798038103d269b633813fc60c"
USER = {"role": "user", "content": "Hi"}
properties = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="session")
def rows(shared_data):
    paths = {path.stem: path for path in (shared_data / "logs/traces").glob("*/*.json")}
    assert paths.keys() == FILES.keys()
    return cache(lambda name: read_rows(paths[name]))


@pytest.fixture
def imported(rows):
    return lambda name: next(read_traces(rows(name), None, "logs"))


def read(*values, team=None):
    found = list(read_traces([Row(f"line {n}", value) for n, value in enumerate(values, 1)], team, "logs"))
    return [one for one in found if isinstance(one, Run)], [one for one in found if isinstance(one, Skipped)]


def only_run(*values):
    (run,), skipped = read(*values)
    assert skipped == []
    return run


def models(run):
    return [call for call in run.calls if call.kind == "model"]


def parents(run):
    ids = [call.id for call in run.calls]
    return [[ids.index(parent) for parent in call.parents] for call in run.calls]


def span(name, start, end, attributes=None, parent=None, **others):
    times = {"start_time": start * SECOND, "end_time": end * SECOND}
    ids = {"trace_id": TRACE, "span_id": name, "parent_span_id": parent}
    return {**ids, **times, "name": name, "attributes": attributes or {}, **others}


def says(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def chat(answer="Hello", prompt="Hi", **others):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": json.dumps([says("user", prompt)] if isinstance(prompt, str) else prompt),
        "gen_ai.output.messages": json.dumps(
            [says("assistant", answer)] if isinstance(answer, str) else answer
        ),
        **others,
    }


def agent(name):
    return {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}


def asked(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def langfuse(*observations, **trace):
    common = {"type": "GENERATION", "input": [USER], "output": "Hello"}
    timed = [
        {"id": f"step{n}", "startTime": f"2025-01-01T00:00:0{n}Z", **common, **one}
        for n, one in enumerate(observations)
    ]
    return {"trace": {"id": TRACE, "timestamp": "2025-01-01T00:00:00Z", **trace}, "observations": timed}


@pytest.mark.parametrize("name", FILES)
def test_each_public_trace_keeps_its_calls_agents_and_order(rows, name):
    kind, agents = FILES[name]
    assert {recognise(row.value) for row in rows(name)} == {kind}
    runs, skipped = read(*(row.value for row in rows(name)))
    assert [[call.agent for call in models(run)] for run in runs] == agents
    assert {one.reason for one in skipped} == (set() if agents else {"trace with no model call"})
    for run in runs:
        assert (run.origin, run.status) == ("imported", "ok") and run.input and run.output
        assert (
            len({call.address for call in run.calls})
            == len({call.id for call in run.calls})
            == len(run.calls)
        )
        assert [call.started_at for call in run.calls] == sorted(call.started_at for call in run.calls)
        assert all(found and max(found) < index for index, found in enumerate(parents(run)) if index)
        for call in models(run):
            requests = [made for message in call.messages for made in message.get("tool_calls", ())]
            assert all(
                type(json.loads(c["function"]["arguments"])) is dict for c in (*requests, *call.tool_calls)
            )
            results = [message["tool_call_id"] for message in call.messages if message["role"] == "tool"]
            assert sorted(results) == sorted(made["id"] for made in requests)
            assert all(tool["function"]["parameters"]["type"] == "object" for tool in call.tools)


def test_genai_events_give_exact_messages_and_a_failed_tool_does_not_fail_the_run(imported):
    run = imported("otel_genai_convention_spans")
    first, paris, london, last = run.calls
    requests = [
        asked("call_paris_001", "get_weather", '{"location": "Paris"}'),
        asked("call_london_001", "get_weather", '{"location": "London"}'),
    ]
    assert last.messages == (
        {"role": "user", "content": "What's the weather in Paris and London?"},
        {"role": "assistant", "content": "Let me check the weather for both cities.", "tool_calls": requests},
        {"role": "tool", "content": "rainy, 57°F", "tool_call_id": "call_paris_001"},
        {"role": "tool", "content": "Error: TimeoutError", "tool_call_id": "call_london_001"},
    )
    assert (first.finish_reason, first.model, first.input_tokens, first.latency) == (
        "tool_calls",
        "gpt-4o",
        80,
        1,
    )
    assert first.tools[0]["function"]["name"] == "get_weather"
    assert (paris.output, london.status, london.error) == ("rainy, 57°F", "failed", "TimeoutError")
    assert parents(run) == [[], [0], [0], [1, 2]]
    assert (run.thread, run.latency) == ("conv_otel_test_001", 6)


def test_an_agent_used_as_a_tool_follows_the_tool_even_if_logged_beside_it(imported):
    run = imported("openai_agents_genai_live_spans")
    assert [call.tool for call in run.calls[:4]] == [
        None,
        "ask_research_specialist",
        None,
        "lookup_stock_price",
    ]
    assert parents(run)[:6] == [[], [0], [1], [2], [3], [1, 4]]
    assert run.calls[1].tool_calls[0]["id"] == "call_s6F0eFD5axqDZTStwEzNBOBw"
    assert run.outputs["research_specialist"] == "The current stock price of Amazon (AMZN) is $240.98."
    assert run.output == run.outputs["coordinator"] != run.outputs["math_specialist"]


def test_tool_calls_logged_as_python_objects_are_read_and_partial_prompts_are_tagged(imported):
    run = imported("openai_agents_genai_adot_spans")
    assert [call.tool for call in run.calls if call.tool] == [
        "transfer_to_math_specialist",
        "multiply_numbers",
    ]
    made = asked("call_jJ9VuMX3v20km2IbQsVqFji1", "multiply_numbers", '{"a":42,"b":7}')
    assert (models(run)[1].output, models(run)[1].tool_calls) == ("", (made,))
    assert run.tags == ("partial-prompts",)
    assert imported("openai_agents_openinference_adot_spans").tags == ()


def test_parallel_requests_of_the_responses_api_are_one_message(imported):
    call = models(imported("openai_agents_openinference_live_spans"))[2]
    assert [message["role"] for message in call.messages] == ["system", "user", "assistant", "tool", "tool"]
    assert call.settings == {
        "temperature": 1,
        "top_p": 1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "tool_choice": "auto",
    }


def test_nested_spans_of_one_call_give_the_request_that_the_provider_saw(imported):
    run = imported("tempo_export_with_batches")
    first, tool, last = run.calls
    assert (run.team, run.input) == ("helm_agent", "list all helm releases\n")
    assert last.messages[-1]["content"].startswith("NAME ") and len(last.tools) == 10
    assert (first.model, first.finish_reason, first.settings) == ("gpt-4.1-mini-2025-04-14", "tool_calls", {})
    assert first.started_at.timestamp() + first.latency == pytest.approx(
        tool.started_at.timestamp(), abs=1e-3
    )


def test_geminis_messages_become_openais(imported):
    first, _, last = imported("adk_live_spans").calls
    assert last.messages[0]["content"].startswith("You are a math assistant.")
    made = asked("uwpsprd2", "calculator", '{"expression": "15 * 37"}')
    assert last.messages[2:] == (
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "content": '{"result": "555"}', "tool_call_id": "uwpsprd2"},
    )
    assert (first.finish_reason, last.finish_reason, last.output_tokens) == ("tool_calls", "stop", 33)


def test_the_task_and_the_answer_are_the_agents_and_not_its_prompts(imported):
    run = imported("smolagents_live_spans")
    assert run.input == "What is the population of Tokyo?"
    assert run.output.startswith("The population of Tokyo is approximately 14 million")
    assert [message["role"] for message in models(run)[1].messages] == ["system", "user", "assistant", "user"]
    assert run.calls[1].tool_calls[0]["function"]["arguments"] == '{"query": "population of Tokyo"}'


def test_a_langfuse_export_has_its_tools_costs_and_scores(imported):
    run = imported("langgraph-2025-08-22")
    first, tool, last = run.calls
    assert (run.input, run.task.messages) == ("Search the web for 'example' and summarize.", ())
    assert [message["role"] for message in last.messages] == ["user", "user", "assistant", "tool"]
    assert json.loads(last.messages[-1]["content"])[0]["url"] == "https://example.com"
    assert first.tools[0]["function"]["name"] == tool.tool == "Web-Search"
    assert (first.cost, first.input_tokens, first.settings) == (7.5e-05, 60, {"temperature": 0})
    scores = [(one.metrics, one.source) for one in run.feedback]
    assert (scores, run.reward) == ([({"toxicity": 0}, "judge"), ({"hallucination": 0.1}, "judge")], None)
    assert (run.output, run.thread) == (last.output, "demo-thread-1")


def test_scores_keep_their_source_and_agent_or_are_counted():
    scores = [
        {
            "name": "thumb",
            "value": 1,
            "source": "ANNOTATION",
            "observationId": "step1",
            "dataType": "BOOLEAN",
        },
        {"name": "exact", "value": 0.5, "source": "API", "comment": "Half right"},
        {"name": "tone", "value": 0, "stringValue": "warm", "dataType": "CATEGORICAL"},
        {"name": "lost", "value": 1, "observationId": "other"},
        {"name": "odd", "value": float("nan")},
    ]
    steps = [{"metadata": {"langgraph_node": name}} for name in ("drafter", "editor")]
    (run,), skipped = read(langfuse(*steps, scores=scores, name="notes", tags=["beta"], sessionId="s"))
    found = [(one.value, one.source, one.agent) for one in run.feedback]
    assert found == [(1, "person", "editor"), (0.5, "function", None)]
    assert [one.comment for one in run.feedback] == [None, "Half right"]
    assert (run.team, run.tags, run.thread, run.reward) == ("notes", ("beta",), "s", 0.5)
    assert [(one.place[-7:], one.reason) for one in skipped] == [
        ("score 3", "score that is not a number"),
        ("score 4", "score on a missing span"),
        ("score 5", "malformed score"),
    ]


def test_langfuse_texts_are_unquoted_and_cached_tokens_are_counted_once():
    apart = {"input": 10, "input_cache_read": 90, "output": 5, "total": 105}
    export = langfuse(
        {"usageDetails": apart},
        {"usageDetails": apart | {"input": 100}, "output": {"city": "Oslo"}},
        input=json.dumps(json.dumps("Hi")),
        output=json.dumps('Say "Oslo"'),
    )
    run = only_run(export)
    assert [call.input_tokens for call in run.calls] == [100, 100]
    assert (run.input, run.output, run.calls[1].output) == ("Hi", 'Say "Oslo"', '{"city": "Oslo"}')


def _otlp(spans, encode, error):
    def convert(one):
        attributes = [{"key": k, "value": {"stringValue": v}} for k, v in one["attributes"].items()]
        return {
            "traceId": encode(TRACE),
            "spanId": encode(one["span_id"]),
            "parentSpanId": encode(one["parent_span_id"] or ""),
            "startTimeUnixNano": str(one["start_time"]),
            "endTimeUnixNano": str(one["end_time"]),
            "attributes": [*attributes, {"key": "gen_ai.usage.input_tokens", "value": {"intValue": "7"}}],
            "status": {"code": error, "message": "Down"} if "status" in one else {},
        }

    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "shop"}}]}
    return [
        {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [convert(s)]}]}]} for s in spans
    ]


def _jaeger(spans):
    def convert(one):
        tags = one["attributes"] | {"gen_ai.usage.input_tokens": 7}
        tags |= {"error": True, "otel.status_description": "Down"} if "status" in one else {}
        parent = {"refType": "CHILD_OF", "traceID": TRACE, "spanID": one["parent_span_id"]}
        return {
            "traceID": TRACE,
            "spanID": one["span_id"].lstrip("0"),
            "references": [parent] if one["parent_span_id"] else [],
            "startTime": one["start_time"] // 1000,
            "duration": (one["end_time"] - one["start_time"]) // 1000,
            "tags": [{"key": key, "value": value} for key, value in tags.items()],
            "processID": "p1",
        }

    processes = {"p1": {"serviceName": "shop"}}
    return [{"data": [{"traceID": TRACE, "spans": [convert(one) for one in spans], "processes": processes}]}]


def _console(spans):
    return [
        {
            "context": {"trace_id": f"0x{TRACE}", "span_id": f"0x{one['span_id']}"},
            "parent_id": one["parent_span_id"] and f"0x{one['parent_span_id']}",
            **{key: f"1970-01-01T00:00:0{one[key] // SECOND}.000000Z" for key in ("start_time", "end_time")},
            "status": {"status_code": "ERROR", "description": "Down"} if "status" in one else {},
            "attributes": one["attributes"] | {"gen_ai.usage.input_tokens": 7},
            "resource": {"attributes": {"service.name": "shop"}},
        }
        for one in spans
    ]


def test_every_container_gives_the_same_run_with_the_same_ids():
    root = "00f067aa0ba902b7"
    spans = [span("fbff" * 4, 2, 3, chat(), root), span(root, 1, 4, agent("billing"), status="ERROR")]
    forms = [
        _otlp(spans, str.upper, 2),
        _otlp(spans, lambda text: base64.b64encode(bytes.fromhex(text)).decode(), "STATUS_CODE_ERROR"),
        _jaeger(spans),
        _console(spans),
    ]
    assert [recognise(form[0]) for form in forms] == ["OTLP", "OTLP", "Jaeger", "span list"]
    run, *others = (only_run(*form) for form in forms)
    assert others == [run] * 3
    assert (run.team, run.status, run.error, run.latency) == ("shop", "failed", "Down", 3)
    assert (run.calls[0].agent, run.calls[0].input_tokens, len(run.id)) == ("billing", 7, 32)
    (renamed,), _ = read(*forms[0], team="other")
    assert renamed.team == "other" and renamed.id != run.id and renamed.calls[0].id != run.calls[0].id


@pytest.mark.parametrize("name", ["tempo_export_with_batches", "helm_2", "openai_agents_genai_adot_spans"])
def test_a_document_can_be_recognised_by_its_skeleton_and_read_in_pieces(rows, name):
    document = rows(name)[0].value
    skeleton = {key: value[:1] if isinstance(value, list) else value for key, value in document.items()}
    assert recognise(skeleton) == FILES[name][0]
    pieces = [{key: [item]} for key in SPAN_LISTS for item in document.get(key, ())]
    assert only_run(*pieces) == only_run(document)


def test_rows_of_other_kinds_are_not_claimed():
    others = [
        {"messages": [USER], "trace_id": "t", "span_id": "s", "start_time": 1},
        {"data": [{"messages": [USER]}]},
        {"text": "Ada", "spans": [{"start": 0, "end": 3}]},
        {"prompt": "Hi", "completion": "Hello", "trace_id": "t"},
        *({"data": []}, [], "text", None),
    ]
    assert [recognise(value) for value in others] == [None] * len(others)
    assert read({"resourceLogs": []}) == ([], [Skipped("line 1", "not a span or a trace")])


def test_interleaved_traces_are_told_apart_and_a_span_sent_twice_counts_once():
    first, second = span("one", 1, 2, chat("A"), "lost"), span("two", 3, 4, chat("B"), "lost")
    runs, _ = read(second, first | {"trace_id": "other"}, first, second)
    assert [[call.output for call in run.calls] for run in runs] == [["A", "B"], ["A"]]
    assert parents(runs[0]) == [[], [0]]


def test_parallel_agents_do_not_follow_each_other_and_the_next_follows_both():
    run = only_run(
        span("left", 1, 8, agent("left")),
        span("right", 1, 8, agent("right")),
        span("l1", 1, 2, chat(), "left"),
        span("r1", 3, 4, chat(), "right"),
        span("l2", 5, 6, chat(), "left"),
        span("join", 7, 9, chat(**{"gen_ai.agent.name": "judge"})),
    )
    assert [call.address for call in run.calls] == ["left#0:0", "right#0:0", "left#0:1", "judge#0:0"]
    assert parents(run) == [[], [], [0], [1, 2]]


@pytest.mark.parametrize(("maker", "name"), [("langchain_create_agent", "assistant"), ("langgraph", "model")])
def test_an_agent_with_no_name_is_called_what_recording_calls_it(maker, name):
    metadata = json.dumps({"langgraph_node": "model", "ls_integration": maker})
    assert [call.agent for call in only_run(span("x", 1, 2, chat(metadata=metadata))).calls] == [name]


def test_parents_come_first_when_clocks_disagree_or_spans_are_circular():
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "expert"}
    run = only_run(
        span("ask", 5, 9, tool, "inner"), span("inner", 6, 7, {}, "ask"), span("x", 1, 2, chat(), "ask")
    )
    assert [(call.kind, call.agent) for call in run.calls] == [("tool", "logs"), ("model", "expert")]


def test_langgraph_nodes_are_agents_but_the_nodes_of_an_agents_loop_are_not():
    def step(path, **metadata):
        return {"metadata": {"langgraph_node": "x", "langgraph_checkpoint_ns": path, **metadata}}

    steps = [step("research:1|agent:2"), step("write:3"), step("check:4|model:5", lc_agent_name="critic")]
    assert [call.agent for call in only_run(langfuse(*steps)).calls] == ["research", "write", "critic"]


def test_a_handoff_names_the_agents_on_both_sides():
    handoff = {"gen_ai.handoff.from_agent": "triage", "gen_ai.handoff.to_agent": "refunds"}
    run = only_run(
        span("before", 1, 2, chat()),
        span("handoff", 2, 3, {"gen_ai.operation.name": "agent_handoff", **handoff}),
        span("after", 3, 4, chat()),
    )
    assert [call.agent for call in run.calls] == ["triage", "triage", "refunds"]


def test_a_wrapper_around_two_calls_is_not_a_call_and_a_guard_within_a_call_is():
    wrapped = [
        span("all", 1, 5, chat("B")),
        span("x", 1, 2, chat("A"), "all"),
        span("y", 3, 4, chat("B"), "all"),
    ]
    assert [call.output for call in only_run(*wrapped).calls] == ["A", "B"]
    run = only_run(span("call", 1, 5, chat()), span("guard", 2, 3, chat("safe", "Is this safe?"), "call"))
    assert ([call.output for call in run.calls], run.output) == (["Hello", "safe"], "Hello")


def test_earlier_turns_instructions_reasoning_and_settings_are_kept_apart():
    picture = {"type": "uri", "modality": "image", "uri": "https://example.com/a.png"}
    question = {"role": "user", "parts": [{"type": "text", "content": "And this?"}, picture]}
    parts = [{"type": "reasoning", "content": "A cat?"}, {"type": "text", "content": "It is a"}]
    choices = [{"role": "assistant", "parts": parts, "finish_reason": "max_tokens"}]
    choices.append(says("assistant", "A dog") | {"finish_reason": "stop"})
    others = {
        "gen_ai.system_instructions": '[{"type": "text", "content": "Be brief."}]',
        "gen_ai.request.stop_sequences": ["END"],
        "gen_ai.request.api_key": "secret",
    }
    prompt = [says("user", "Hi"), says("assistant", "Hello"), question]
    run = only_run(span("call", 1, 2, chat(choices, prompt, **others)))
    (call,) = run.calls
    assert (run.input, run.task.messages) == ("And this?", (USER, {"role": "assistant", "content": "Hello"}))
    assert call.messages[0] == {"role": "system", "content": "Be brief."}
    assert call.messages[-1]["content"][1] == {"type": "image_url", "image_url": {"url": picture["uri"]}}
    assert (call.output, call.reasoning, call.finish_reason) == ("It is a", "A cat?", "length")
    assert call.settings == {"stop": ["END"]}


def test_a_trace_of_several_turns_pairs_its_answer_with_the_last_question():
    def turns(second):
        prompt = [says("user", "Hi"), says("assistant", "Hello"), says("user", second)]
        return span("first", 1, 2, chat()), span("second", 5, 6, chat("Paris", prompt))

    run = only_run(*turns("And the capital?"))
    assert (run.input, run.output) == ("And the capital?", "Paris")
    assert run.task.messages == (USER, {"role": "assistant", "content": "Hello"})
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "map"}
    looked_up = span("tool", 3, 4, tool | {"gen_ai.tool.call.result": "Paris, France"})
    assert only_run(*turns("Observation: Paris, France"), looked_up).input == "Hi"
    assert only_run(*turns("Improve this: Hello")).input == "Hi"


def test_a_result_logged_under_another_id_than_its_call_is_tied_to_the_right_call():
    def requests(*ids):
        parts = [{"type": "tool_call", "id": one, "name": "add", "arguments": {"a": one[-1]}} for one in ids]
        return {"role": "assistant", "parts": parts}

    results = [{"type": "tool_call_response", "id": f"call_{n}", "response": n} for n in (2, 1)]
    prompt = [says("user", "Hi"), requests("fc_1", "fc_2"), {"role": "tool", "parts": results}]
    run = only_run(span("x", 1, 2, chat([requests("call_1", "call_2")])), span("y", 3, 4, chat("3", prompt)))
    assert run.calls[1].messages[1]["tool_calls"] == list(run.calls[0].tool_calls)


def test_two_spans_of_one_tool_call_count_once():
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "add"}
    inner = span("inner", 4, 5, tool | {"gen_ai.tool.call.result": "2"}, "outer")
    run = only_run(span("call", 1, 2, chat()), span("outer", 3, 6, tool), inner)
    assert [(call.tool, call.output) for call in run.calls[1:]] == [("add", "2")]


def test_a_trace_too_deep_to_walk_is_skipped():
    chain = [span(f"s{n}", 1, 2, parent=f"s{n - 1}") for n in range(600)]
    runs, skipped = read(*chain, span("call", 1, 2, chat(), "s599"))
    assert (runs, [one.reason for one in skipped]) == ([], ["trace that is nested too deeply"])


def _events(*events):
    return span(
        "call", 1, 2, events=[{"name": f"gen_ai.{name}", "attributes": fields} for name, fields in events]
    )


_MADE = asked("call_0", "add", '{"a": 1}')
_USE = {"type": "tool_use", "id": "call_0", "name": "add", "input": {"a": 1}}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
DIALECTS = {
    "one event a message": _events(
        ("user.message", {"content": "Hi"}),
        ("assistant.message", {"tool_calls": json.dumps([asked("call_0", "add", json.dumps('{"a": 1}'))])}),
        ("tool.message", {"gen_ai.event.content": '{"id": "call_0", "content": "2"}'}),
        ("choice", {"finish_reason": "stop", "message": '{"role": "assistant", "content": "Two"}'}),
    ),
    "bedrock": _events(
        ("user.message", {"content": '[{"text": "Hi"}]'}),
        (
            "assistant.message",
            {"content": '[{"toolUse": {"toolUseId": "call_0", "name": "add", "input": {"a": 1}}}]'},
        ),
        (
            "tool.message",
            {"content": '[{"toolResult": {"toolUseId": "call_0", "content": [{"text": "2"}]}}]'},
        ),
        ("choice", {"finish_reason": "end_turn", "message": '[{"text": "Two"}]'}),
    ),
    "anthropic": langfuse(
        {
            "input": {
                "messages": [
                    USER,
                    {"role": "assistant", "content": [_USE]},
                    {
                        "role": "user",
                        "content": [{"type": "tool_result", "tool_use_id": "call_0", "content": "2"}],
                    },
                ],
                "tools": [{"name": "add", "input_schema": _SCHEMA}],
            },
            "output": {
                "role": "assistant",
                "content": [{"type": "text", "text": "Two"}],
                "stop_reason": "end_turn",
            },
        }
    ),
    "gemini without ids": langfuse(
        {
            "input": {
                "contents": [
                    {"role": "user", "parts": [{"text": "Hi"}]},
                    {"role": "model", "parts": [{"functionCall": {"name": "add", "args": {"a": 1}}}]},
                    {"role": "user", "parts": [{"functionResponse": {"name": "add", "response": 2}}]},
                ],
                "tools": [
                    {"functionDeclarations": [{"name": "add", "parameters": _SCHEMA | {"type": "OBJECT"}}]}
                ],
            },
            "output": {
                "candidates": [
                    {"content": {"role": "model", "parts": [{"text": "Two"}]}, "finishReason": "STOP"}
                ]
            },
        }
    ),
    "raw openai payloads": span(
        "call",
        1,
        2,
        {
            "openinference.span.kind": "LLM",
            "input.value": json.dumps(
                {
                    "messages": [
                        USER,
                        {"role": "assistant", "content": None, "function_call": _MADE["function"]},
                        {"role": "function", "name": "add", "content": "2"},
                    ],
                    "functions": [{"name": "add", "parameters": _SCHEMA}],
                }
            ),
            "output.value": '{"choices": [{"message": {"content": "Two"}, "finish_reason": "stop"}]}',
        },
    ),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_providers_messages_become_the_same_call(dialect):
    (call,) = only_run(DIALECTS[dialect]).calls
    assert call.messages == (
        USER,
        {"role": "assistant", "content": "", "tool_calls": [_MADE]},
        {"role": "tool", "content": "2", "tool_call_id": "call_0"},
    )
    assert (call.output, call.finish_reason) == ("Two", "stop")
    schema = {"type": "function", "function": {"name": "add", "parameters": _SCHEMA}}
    assert call.tools == (() if "events" in DIALECTS[dialect] else (schema,))


def _flattened(indexes, text="Hi"):
    message = {"role": "user", "content": text}
    prompt = {f"llm.input_messages.{n}.message.{k}": v.format(n) for n in indexes for k, v in message.items()}
    return {"openinference.span.kind": "LLM", "llm.output_messages.0.message.content": "Hello", **prompt}


def sent(**attributes):
    """An observation that Langfuse made from a span, and of which it understood nothing."""
    return {"input": None, "output": None, "metadata": {"attributes": attributes}}


def test_a_call_id_that_is_a_list_ties_its_result_and_a_prompt_without_its_question_is_tagged():
    use = {"type": "tool_call", "id": ["run_1", "call_0"], "name": "add", "arguments": {"a": 1}}
    result = {"type": "tool_call_response", "id": '["run_1", "call_0"]', "response": "2"}
    turns = [{"role": "assistant", "parts": [use]}, {"role": "tool", "parts": [result]}]
    tool = sent(**{"gen_ai.tool.name": "add", "gen_ai.tool.call.id": use["id"]}) | {"type": "SPAN"}
    run = only_run(langfuse({"output": turns[:1]}, tool | {"output": "2"}, {"input": turns}))
    assert [call.tool_calls for call in run.calls] == [(_MADE,), (_MADE,), ()]
    assert (run.calls[2].messages[1]["tool_call_id"], run.tags) == ("call_0", ("partial-prompts",))


@pytest.mark.parametrize(
    "logged",
    [
        {"input": {"args": ["Hi"]}},
        {"input": {"args": [], "kwargs": {"messages": [USER]}}},
        {"input": "user: Hi"},
        {"output": {"index": 0, "message": {"role": "assistant", "content": "Hello"}}},
        {"output": {"messages": [{"role": "assistant", "content": "Hello"}]}},
        {"metadata": {"ls_provider": "openai", "instructions": "A value of the app's config."}},
        sent(**_flattened([0])) | {"input": {"messages": ["role='user' content='Hi' name=None"]}},
    ],
)
def test_a_generation_is_read_however_its_framework_wraps_it(logged):
    (call,) = only_run(langfuse(logged)).calls
    assert (call.messages, call.output) == ((USER,), "Hello")


@pytest.mark.parametrize(
    ("step", "agent"),
    [
        ({"type": "SPAN", "name": "invoke_agent critic"}, "critic"),
        ({"type": "AGENT", "name": "invoke_agent critic"}, "critic"),
        ({"type": "SPAN", "name": "critic run", **sent(agent_name="critic")}, "critic"),
        ({"type": "AGENT", "name": "run.00000000-1111-2222-3333-444444444444"}, "logs"),
    ],
)
def test_an_agent_keeps_its_name_in_langfuse_unless_that_is_new_in_every_run(step, agent):
    assert only_run(langfuse(step, {"parentObservationId": "step0"})).calls[0].agent == agent


def test_instructions_that_only_the_response_repeats_are_part_of_the_prompt():
    said = [{"role": "assistant", "content": "Hello"}]
    logged = {"output": {"object": "response", "instructions": "Be brief.", "output": said}}
    (call,) = only_run(langfuse(logged | {"modelParameters": {"max_tokens": -1}})).calls
    assert (call.messages, call.settings) == (({"role": "system", "content": "Be brief."}, USER), {})


def test_instructions_and_tools_that_were_logged_as_metadata_are_part_of_the_prompt():
    rest = {
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "add", "parameters": _SCHEMA}],
    }
    system = {"role": "system", "content": "Be brief."}
    run = only_run(langfuse({"input": "Hi", "metadata": rest}, {"input": [system, USER], "metadata": rest}))
    assert [(call.messages, len(call.tools)) for call in run.calls] == [((system, USER), 1)] * 2
    assert run.tags == ()
    assert only_run(langfuse({"metadata": {"previous_response_id": "resp_1"}})).tags == ("partial-prompts",)


@pytest.mark.parametrize(
    "output",
    [
        [{"role": "assistant", "finish_reason": "tool_calls", "content": [_MADE | {"id": n}]} for n in "xy"],
        [{"toolCallId": n, "toolName": "add", "input": '{"a": 1}'} for n in "xy"],
    ],
)
def test_tool_calls_that_were_logged_as_content_are_tool_calls(output):
    (call,) = only_run(langfuse({"output": output})).calls
    assert (call.output, call.tool_calls) == ("", (_MADE | {"id": "x"}, _MADE | {"id": "y"}))


def test_a_prompt_and_its_answer_in_separate_observations_are_one_call_unless_calls_overlap():
    def end(*tokens, first=0):
        return sent(**{f"llm.output_messages.{n}.message.content": t for n, t in enumerate(tokens, first)})

    def start(text):
        return {"input": text, "output": None}

    run = only_run(langfuse(start("Hi"), end("Hel", "lo", " there"), start("Bye"), end("So long")))
    assert [(c.messages[0]["content"], c.output) for c in run.calls] == [
        ("Hi", "Hello there"),
        ("Bye", "So long"),
    ]
    (run,), skipped = read(langfuse(start("Hi"), end("end.", first=70), start("Bye"), end("So long")))
    assert [(c.messages[0]["content"], c.output) for c in run.calls] == [("Bye", "So long")]
    assert "model calls whose messages are cut off" in [one.reason for one in skipped]
    runs, (skipped,) = read(langfuse(start("Hi"), start("Bye"), end("So long"), end("Hello")))
    assert (runs, skipped.reason) == ([], "trace with model calls whose answers were not captured")


def test_an_inner_instrument_that_logs_only_text_adds_no_call_and_hides_no_tool_call():
    outer = {"input": [{"role": "system", "content": "Add."}, USER], "output": {"tool_calls": [_MADE]}}
    inner = {"input": "developer: Add.\nuser: Hi", "output": "None", "parentObservationId": "step0"}
    (call,) = only_run(langfuse(outer, inner)).calls
    assert (list(call.messages), call.output, call.tool_calls) == (outer["input"], "", (_MADE,))


def test_two_instruments_side_by_side_log_one_call_but_parallel_calls_that_agree_are_two():
    def count(inner, **others):
        outer = span("framework", 1, 4, chat(**{"gen_ai.request.model": "gpt", "gen_ai.agent.name": "a"}))
        return len(only_run(outer, span("client", 2, 3, inner, **others)).calls)

    assert count(chat(**{"gen_ai.response.model": "gpt-2026"})) == 1
    assert count(chat()) == 1
    assert count(chat("Hey")) == count(chat(), start_time=5 * SECOND, end_time=6 * SECOND) == 2
    assert count(chat(**{"gen_ai.request.model": "claude"})) == count(chat(**{"gen_ai.agent.name": "b"})) == 2
    samples = [span(own, 1, 4, chat()) | {"name": "chat"} for own in ("one", "two")]
    assert len(only_run(*samples).calls) == 2


@pytest.mark.parametrize("damaged", ["n/a", "NaN", -1, []])
def test_a_damaged_count_or_cost_is_left_out_of_its_call(damaged):
    counts = {
        "llm.token_count.prompt": damaged,
        "llm.cost.total": damaged,
        "llm.token_count.completion": "4.0",
    }
    (call,) = only_run(span("call", 1, 2, _flattened([0]) | counts)).calls
    assert (call.input_tokens, call.cost, call.output_tokens) == (None, None, 4)


def test_flattened_messages_are_in_numeric_order():
    (call,) = only_run(span("call", 1, 2, _flattened(range(12), "{}"))).calls
    assert [message["content"] for message in call.messages] == [str(n) for n in range(12)]


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"gen_ai.operation.name": "embeddings", "gen_ai.request.model": "m"}, "no model call"),
        ({"gen_ai.operation.name": "chat"}, "not captured"),
        (chat(answer=[]), "answers were not captured"),
        (chat(prompt=[{"role": "user"}]), "not captured"),
        (_flattened([0], "__REDACTED__"), "not captured"),
        (_flattened([5, 6]), "are cut off"),
        (chat(**{"gen_ai.input.messages": '[{"role": "user", "par'}), "are cut off"),
        (chat(prompt=[says("narrator", "Hi")]), 'have the unknown role "narrator"'),
        (chat(prompt=[]), "prompts were not captured"),
        (
            {"openinference.span.kind": "LLM", "input.value": '{"question": "Hi"}', "output.value": "Hello"},
            "are in an unknown form",
        ),
        (
            {"openinference.span.kind": "LLM", "input.value": "Hi", "output.value": '{"choices": ['},
            "are cut off",
        ),
    ],
)
def test_a_trace_with_no_readable_model_call_says_why(attributes, reason):
    runs, (skipped,) = read(span("call", 1, 2, attributes))
    assert (runs, skipped.place) == ([], f"line 1, trace {TRACE}")
    assert skipped.reason.startswith("trace with") and skipped.reason.endswith(reason)


def test_what_is_left_out_of_a_run_is_named_and_the_run_is_tagged():
    (run,), skipped = read(
        span("root", 1, 9, agent("billing")),
        span("step", 1, 9, parent="root", start_time="soon"),
        span("good", 2, 3, chat(), "step"),
        span("bare", 4, 5, {"gen_ai.operation.name": "chat"}, "root"),
        {"spans": [span("idless", 1, 2) | {"span_id": {"a": 1}}]},
    )
    assert ([call.agent for call in run.calls], run.tags) == (["billing"], ("missing-spans",))
    assert skipped == [
        Skipped("line 5", "malformed span"),
        Skipped("line 2, span step", "malformed span"),
        Skipped("line 4, span bare", "model calls whose messages were not captured"),
    ]


def test_a_run_fails_with_its_last_call_unless_a_retry_succeeds():
    raised = {"name": "exception", "attributes": {"exception.type": "RateLimit", "exception.message": "429"}}
    failed = span("first", 1, 2, chat(answer=[]), status={"code": "ERROR"}, events=[raised])
    run = only_run(failed)
    assert (run.status, run.error, run.calls[0].messages, run.outputs) == (
        "failed",
        "RateLimit: 429",
        (USER,),
        {},
    )
    run = only_run(failed, span("second", 3, 4, chat()))
    assert (run.status, run.output, [call.status for call in run.calls]) == ("ok", "Hello", ["failed", "ok"])
    paused = span("graph", 1, 5, status={"code": "ERROR", "message": "GraphInterrupt()"})
    assert only_run(paused, span("call", 3, 4, chat(), "graph")).status == "interrupted"


def test_memory_does_not_grow_with_the_file():
    text = "word " * 10_000
    lines = (Row("line", span("call", 1, 2, chat(text)) | {"trace_id": f"t{n}"}) for n in range(100))
    tracemalloc.start()
    try:
        assert sum(run.output == text for run in read_traces(lines, None, "logs")) == 100
        assert tracemalloc.get_traced_memory()[1] < 25 * len(text)
    finally:
        tracemalloc.stop()


@settings(properties, max_examples=30)
@given(
    name=st.sampled_from([name for name in FILES if FILES[name][1]]), random=st.randoms(use_true_random=True)
)
def test_the_order_of_spans_changes_nothing_and_neither_does_storing_them(rows, name, random):
    spans = [one for row in rows(name) for one in spans_of(row)]
    spans = [one for one in spans if one.trace == spans[0].trace]
    shuffled = [
        Span.from_json(replace(one, place="later").to_json()) for one in random.sample(spans, len(spans))
    ]
    assert read_trace(shuffled, None, "logs") == read_trace(spans, None, "logs")


JUNK = [
    None,
    True,
    -1,
    10**30,
    float("nan"),
    "",
    "x",
    "\ud800",
    "[",
    "[[]]",
    "{'a':",
    [],
    [None],
    {},
    {"0": []},
]


def mangled(value, random):
    """One value is replaced, at any depth, even within JSON that is held as text."""
    if isinstance(value, str) and value.startswith(('{"', "[{")) and random.random() < 0.9:
        return json.dumps(mangled(json.loads(value), random))
    if not isinstance(value, dict | list) or not value or random.random() < 0.05:
        return random.choice(JUNK)
    value = copy.copy(value)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    # Weighted by size, or most changes would fall on spans and fields that are never read.
    (key,) = random.choices(keys, [len(str(value[key])) ** 0.5 + 1 for key in keys])
    value[key] = mangled(value[key], random)
    return value


@settings(properties, max_examples=150)
@given(name=st.sampled_from([*FILES, *DIALECTS]), random=st.randoms(use_true_random=True))
def test_mangled_values_never_raise(rows, name, random):
    values = [row.value for row in rows(name)] if name in FILES else [DIALECTS[name]]
    runs, _ = read(*[mangled(value, random) for value in values])
    for run in runs:
        texts = [run.team, run.input, run.output, *(text for c in run.calls for text in (c.agent, c.output))]
        assert {type(text) for text in texts} == {str} and run.task.id
