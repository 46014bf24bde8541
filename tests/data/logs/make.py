"""Makes the logs in this folder: one app, traced and exported by each tool's own library.

    pip install langchain langchain-openai anthropic pandas pyarrow mlflow-skinny sqlalchemy alembic \
        arize-phoenix openinference-instrumentation-langchain opentelemetry-sdk==1.41.1
    python make.py langsmith|phoenix|mlflow|rows

The models and LangSmith's server are played by a server on loopback. Phoenix's server and MLflow's store are
real. Last run with langsmith 0.18.3, arize-phoenix 20.26.1 and mlflow-skinny 3.19.0.
"""

import gzip
import json
import os
import socket
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import uuid4

HERE = Path(__file__).resolve().parent
SYSTEM, QUESTION, ANSWER = "Answer as the shop.", "Any A7 or B2 left?", "Four A7, and no B2."
STOCK = {"A7": "4", "B2": "0"}
SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
TOOL = {"name": "stock", "description": "Count an item."}
RECEIVED = {}


def answer(path, body):
    """It asks for both counts at once, and answers when it has them."""
    asks = bool(body.get("tools")) and "call_A7" not in json.dumps(body)
    text = ANSWER if body.get("tools") else "stock"
    uses = [(f"call_{sku}", {"sku": sku}) for sku in STOCK]
    reply = {"id": "reply", "model": body["model"], "usage": {"input_tokens": 9, "output_tokens": 4}}
    if path.endswith("/messages"):
        thought = {"type": "thinking", "thinking": "Count both.", "signature": "c2lnbmVk"}
        blocks = [thought, *({"type": "tool_use", "id": i, "name": "stock", "input": a} for i, a in uses)]
        content, reason = (blocks, "tool_use") if asks else ([{"type": "text", "text": text}], "end_turn")
        return reply | {"type": "message", "role": "assistant", "content": content, "stop_reason": reason}
    made = [(i, {"name": "stock", "arguments": json.dumps(a)}) for i, a in uses]
    if path.endswith("/responses"):
        thought = {
            "type": "reasoning",
            "id": "rs",
            "summary": [{"type": "summary_text", "text": "Count both."}],
        }
        items = [thought, *({"type": "function_call", "id": f"fc_{i}", "call_id": i, **f} for i, f in made)]
        part = {"type": "output_text", "text": text, "annotations": []}
        said = {"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": [part]}
        return reply | {"object": "response", "status": "completed", "output": items if asks else [said]}
    calls = [{"id": i, "type": "function", "function": function} for i, function in made]
    message = {"role": "assistant", **({"content": None, "tool_calls": calls} if asks else {"content": text})}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if asks else "stop"}
    usage = {"prompt_tokens": 9, "completion_tokens": 4, "total_tokens": 13}
    return reply | {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/runs/query":
            return self.send({"runs": [one for one in RECEIVED.values() if "run_type" in one], "cursors": {}})
        if self.path.startswith(("/runs", "/feedback")):
            RECEIVED.setdefault(body["id"], {}).update({k: v for k, v in body.items() if v not in (None, {})})
            return self.send({})
        return self.send(answer(self.path, body))

    def do_GET(self):
        is_feedback = self.path.startswith("/feedback")
        self.send(
            [{"trace_id": None} | one for one in RECEIVED.values() if "key" in one] if is_feedback else {}
        )

    do_PATCH = do_POST

    def send(self, value):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


def run_graph(**config):
    """Two agents, of which the second has a tool."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph

    model = ChatOpenAI(model="shop-model", temperature=0.5)

    def stock(sku: str) -> str:
        """Count an item."""
        return STOCK[sku]

    def triage(state):
        model.invoke([("system", "Name the topic."), *state["messages"]])

    clerk = create_agent(model, [stock], system_prompt=SYSTEM, name="clerk")
    graph = StateGraph(MessagesState).add_sequence([triage, ("clerk", clerk)]).add_edge(START, "triage")
    config |= {"configurable": {"thread_id": "chat-1"}, "tags": ["prod"]}
    graph.compile().invoke({"messages": [("user", QUESTION)]}, config)


def run_anthropic(client):
    request = {"model": "shop-model", "max_tokens": 99, "system": SYSTEM}
    request |= {"tools": [TOOL | {"input_schema": SCHEMA}]}
    messages = [{"role": "user", "content": QUESTION}]
    while True:
        reply = client.messages.create(**request, messages=list(messages))
        messages.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
        if not (uses := [block for block in reply.content if block.type == "tool_use"]):
            return request | {"messages": messages}
        results = [
            {"type": "tool_result", "tool_use_id": u.id, "content": STOCK[u.input["sku"]]} for u in uses
        ]
        messages.append({"role": "user", "content": results})


def run_responses(client):
    request = {"model": "shop-model", "instructions": SYSTEM}
    request |= {"tools": [TOOL | {"type": "function", "parameters": SCHEMA}]}
    items = [{"role": "user", "content": QUESTION}]
    while True:
        output = [item.to_dict() for item in client.responses.create(**request, input=list(items)).output]
        if not (uses := [item for item in output if item["type"] == "function_call"]):
            return request | {"input": items, "output": output}
        counts = [(use["call_id"], STOCK[json.loads(use["arguments"])["sku"]]) for use in uses]
        items += [*output, *({"type": "function_call_output", "call_id": i, "output": n} for i, n in counts)]


def write(name, lines):
    text = "".join(f"{line}\n" for line in lines).replace(str(Path.cwd()), "/app").replace(str(HERE), "/app")
    (HERE / f"{name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def rows():
    import anthropic
    import openai

    write("rows.jsonl", map(json.dumps, [run_anthropic(anthropic.Client()), run_responses(openai.Client())]))


def langsmith():
    import anthropic
    import openai
    from langchain_core.tracers import LangChainTracer
    from langsmith import Client, traceable, tracing_context, wrappers

    client = Client(URL, api_key="none", auto_batch_tracing=False)
    run_graph(callbacks=[LangChainTracer(client=client, project_name="shop")], run_id=(root := uuid4()))
    with tracing_context(enabled=True, client=client, project_name="shop"):
        traceable(lambda question: run_anthropic(wrappers.wrap_anthropic(anthropic.Client())) and ANSWER)(
            QUESTION
        )
        traceable(lambda question: run_responses(wrappers.wrap_openai(openai.Client())) and ANSWER)(QUESTION)
    triage = next(one["id"] for one in RECEIVED.values() if one["name"] == "triage")
    client.create_feedback(root, "thumb", score=False, comment="Say when B2 is back.", session_id=uuid4())
    client.create_feedback(triage, "on_topic", score=0.75, feedback_source_type="model", session_id=uuid4())
    for one in RECEIVED.values():
        one.get("extra", {}).pop("runtime", None)
    runs = list(client.list_runs(project_id=uuid4()))
    given = client.list_feedback(run_ids=[run.id for run in runs])
    write("langsmith.jsonl", [one.model_dump_json() for one in (*runs, *given)])


def phoenix():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ.update(PHOENIX_WORKING_DIR=str(Path.cwd()), PHOENIX_HOST="127.0.0.1", PHOENIX_PORT=str(port))
    import phoenix
    from openinference.instrumentation.langchain import LangChainInstrumentor
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from phoenix.client import Client
    from phoenix.server import app

    async def nothing():
        pass

    # The first would listen on every address, and the second would download a sandbox.
    server = app.GrpcServer
    app.GrpcServer = lambda *given, **named: server(*given, **named | {"disabled": True})
    app.prefetch_wasm_binary_if_needed = nothing
    phoenix.launch_app()
    url = f"http://127.0.0.1:{port}"
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces")))
    LangChainInstrumentor().instrument(tracer_provider=provider)
    run_graph()
    time.sleep(5)
    client = Client(base_url=url)
    table = client.spans.get_spans_dataframe(project_identifier="default")
    root = table.index[table["parent_id"].isna()][0]
    given = {"annotation_name": "thumb", "score": 0, "explanation": "Say when B2 is back."}
    client.spans.add_span_annotation(span_id=root, sync=True, **given)
    notes = client.spans.get_span_annotations_dataframe(spans_dataframe=table).reset_index()
    # Parquet has no type for LangGraph's metadata, whose lists mix text and numbers.
    typed = table.assign(**{"attributes.metadata": table["attributes.metadata"].map(json.dumps)})
    typed.to_parquet(HERE / "phoenix.parquet", compression="zstd")
    write("phoenix.csv", [table.to_csv().strip()])
    write("phoenix.jsonl", [one.to_json(orient="records", lines=True).strip() for one in (table, notes)])
    phoenix.close_app()


def mlflow():
    import anthropic
    import mlflow
    import openai
    from mlflow.entities import AssessmentSource

    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    mlflow.langchain.autolog()
    # Both log each call of the graph.
    mlflow.openai.autolog()
    mlflow.anthropic.autolog()
    run_graph()
    mlflow.flush_trace_async_logging()
    given = {"name": "thumb", "value": False, "rationale": "Say when B2 is back."}
    mlflow.log_feedback(
        trace_id=mlflow.get_last_active_trace_id(), source=AssessmentSource("HUMAN", "ann"), **given
    )
    mlflow.trace(lambda question: run_anthropic(anthropic.Client()) and ANSWER)(QUESTION)
    mlflow.trace(lambda question: run_responses(openai.Client()) and ANSWER)(QUESTION)
    mlflow.flush_trace_async_logging()
    write("mlflow.jsonl", [trace.to_json() for trace in mlflow.search_traces(return_type="list")[::-1]])


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise OSError(f"{arguments[0]} is not this machine.")


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    models = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=models.serve_forever, daemon=True).start()
    URL = f"http://127.0.0.1:{models.server_port}"
    os.environ.update(
        OPENAI_BASE_URL=URL, OPENAI_API_KEY="none", ANTHROPIC_BASE_URL=URL, ANTHROPIC_API_KEY="none"
    )
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", MLFLOW_MODEL_CATALOG_URI="")
    os.environ.update(PHOENIX_TELEMETRY_ENABLED="false", PHOENIX_ALLOW_EXTERNAL_RESOURCES="false")
    os.environ.update(PHOENIX_DISABLE_AGENT_ASSISTANT="true", LOGNAME="ann", USER="ann")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        {"langsmith": langsmith, "phoenix": phoenix, "mlflow": mlflow, "rows": rows}[sys.argv[1]]()
