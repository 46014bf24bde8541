"""No key or password reaches the store, a log, an error or a page. Each one here holds "S3CR3T"."""

import base64
import json
import logging
import random
import socket
import sys
import traceback
import warnings
from pathlib import Path
from urllib.parse import quote

import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableLambda
from langgraph.graph import START, MessagesState, StateGraph

from mapl_flow import Agent, Artifact, MaplFlowError, Store, Trainer, record, replay, train
from mapl_flow.cli import app
from mapl_flow.cli.printing import command
from mapl_flow.core import credentials
from mapl_flow.core.credentials import hide, hide_in_message, secrets_within
from mapl_flow.training import train as training
from mapl_graphs import single
from provider import error
from serving import http, serving

MARK = "S3CR3T"
DSN = f"postgresql://app:{MARK}dsn@db.test/shop"
KEYS = [
    f"AIza{MARK}{'k' * 29}",
    f"hf_{MARK}{'k' * 28}",
    f"sk-{MARK}{'k' * 42}",
    f"sk-proj-{MARK}{'k_-' * 50}",
]


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(credentials, "_remembered", ())


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def kept(folder=".mapl-flow"):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return "".join(f"{path} {path.read_bytes().decode('latin-1')}" for path in files)


@pytest.mark.parametrize(
    "text",
    [
        f"connect to {DSN} failed",
        f"redis://:{MARK}@cache:6379/0",
        f"postgresql://app:p@ss#{MARK}@db/shop",
        f"postgresql://db/shop?sslmode=require&password={MARK}",
        f"host=db user=app password={MARK} dbname=shop",
        f"host=db password='a {MARK}'",
        f"Server=db;Password={MARK};",
        f"Authorization: Bearer {MARK}0123456789ab",
        f"GET /v1?access_token={MARK}0123456789ab",
        f'{{"api_key": "{MARK}-key"}}',
        f'{{"user":"ann","access_token":"ya29.{MARK}"}}',
        f"{{'db_password': '{MARK}!'}}",
        f"postgresql://app:$uper{MARK}@db/shop",
    ],
)
def test_a_secrets_form_is_hidden_in_any_text(text):
    clean = hide(text, ())
    assert MARK not in clean and hide(clean, ()) == clean and MARK not in hide_in_message(text)


@pytest.mark.parametrize("value", ["$uper123", "$uperSecret", "{a9!x7Q}", "$ECRET123", "HUNTER_TWO"])
def test_a_password_that_looks_like_a_placeholder_is_hidden(value):
    assert hide(f'{{"password": "{value}"}}', ()) == '{"password": "[key]"}'


@pytest.mark.parametrize("start", ["ghp_", "ghs_", f"github_pat_{'a' * 22}_", "sk_live_", "rk_live_"])
def test_githubs_and_stripes_keys_are_hidden_by_their_form(start):
    assert hide(f"Use {start}{'aB3' * 20}.", ()) == "Use [key]."
    assert hide(f"It starts with {start}.", ()) == f"It starts with {start}."


@pytest.mark.parametrize(
    "value",
    [
        "correct horse battery staple",
        "the quick key pie",
        "it's me",
        'a "b" c',
        "a\\b\\",
        "1234",
        "pässwört",
        "a\nb",
    ],
)
@pytest.mark.parametrize("name", ["password", "user_password", "recovery_passphrase"])
def test_a_fields_secret_goes_whole_however_the_text_was_written(name, value):
    for write in (json.dumps, lambda one: json.dumps({"result": json.dumps(one)}), repr):
        given, wanted = ({name: one, "user": "ann"} for one in (value, "[key]"))
        assert hide(write(given), ()).replace('"[key]"', "'[key]'") == write(wanted).replace(
            '"[key]"', "'[key]'"
        )


def test_a_password_may_be_a_number():
    assert json.loads(hide('{"password": 48291736, "order": 48291736}', ())) == {
        "password": "[key]",
        "order": 48291736,
    }


def test_a_fields_secret_needs_no_digit():
    found = '{"password": "sunshine", "client_secret": "abcdefGHIJKL", "user": "annabel"}'
    assert hide(found, ()) == '{"password": "[key]", "client_secret": "[key]", "user": "annabel"}'


@pytest.mark.parametrize(
    "text",
    [
        f"https://{MARK}@git.test/repo",
        f"postgresql://app:a/{MARK}@db/shop",
        f"https://api.test/v1?api-version=1&subscription-key={MARK}",
        f"password={MARK}",
        f"{{'password': '{MARK}'}}",
    ],
)
def test_a_message_loses_more(text):
    clean = hide_in_message(text)
    assert MARK not in clean and hide_in_message(clean) == clean


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://user:password@localhost/db, mysql://u:${DB_PASSWORD}@h/db or amqp://u:<password>@h",
        "postgresql://app:***@db/shop",
        '{"password": "string", "api_key": "The key of 1 user", "next_page_token": "abc123"}',
        '{"password": "Must be at least 8 characters", "old_password": "This field is required."}',
        '{"reset_password": "Go to Settings.", "requires_api_key": "yes", "authorization": "By a manager"}',
        '{"Authorization": "Bearer " + token, "authorization": "Bearer <token>", "password": 0}',
        '{"password": "required", "api_key": "YOUR_API_KEY", "access_token": "<token>"}',
        "http://localhost:8000/@ann, http://localhost:8000?to=ann@mail.test and https://blog.test/@ann",
        "I forgot my password: where is the key? Bearer bonds. reward.py:length@0a1b2c",
    ],
)
def test_ordinary_text_stays(text):
    assert hide(text, ()) == text
    assert hide("connect(user=name, password=given)", ()) == "connect(user=name, password=given)"


def media(seed, size=3000):
    """Random bytes whose URL-safe base64 has the form of each key, and whose standard one has Google's."""
    draw = random.Random(seed)
    spelled = (f"AIza{'k' * 35}-", f"-hf_{'k' * 35}-", f"-sk-{'k1' * 18}")
    parts = [base64.urlsafe_b64decode(one) + draw.randbytes(draw.randrange(size // 9) * 3) for one in spelled]
    return draw.randbytes(size // 3 * 3) + b"".join(parts) + draw.randbytes(seed % 3)


def encoded(data):
    return base64.b64encode(data).decode()


WRITERS = {
    "bare": encoded,
    "data URL": lambda data: f"data:image/png;base64,{encoded(data)}",
    "URL-safe": lambda data: base64.urlsafe_b64encode(data).decode(),
    "URL-safe with no padding": lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    "in lines": lambda data: base64.encodebytes(data).decode(),
    "in lines, in JSON": lambda data: json.dumps(base64.encodebytes(data).decode().replace("\n", "\r\n")),
    "slashes escaped": lambda data: encoded(data).replace("/", "\\/"),
    "in a URL": lambda data: quote(encoded(data), safe=""),
    "raw": lambda data: (data + b"://\x9a:\x01Q@").decode("latin-1"),
    "printed": lambda data: repr(data + b"://Q:\xe9Q@"),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_binary_data_stays_whole_and_a_key_beside_it_goes(write):
    for seed in range(20):
        text = write(media(seed))
        assert hide(text, ()) == text
        gap = ' \n",:&'[seed % 6]
        for key in KEYS:
            assert hide(gap.join([key, text, key, text]), ()) == gap.join(["[key]", text] * 2)


@pytest.mark.parametrize("text", [f"EqQB{KEYS[0]}CkYI", f"data:image/gif;base64,R0lG{KEYS[0]}/"])
def test_a_short_signature_or_image_stays_whole(text):
    assert hide(text, ()) == text


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize(
    "text",
    [
        "https://api.test/v1beta/projects/shop/locations/global/keys/{0}/models/generate",
        '"Use this:\\n{0}\\nand that:\\t{0}"',
        "next=Bearer%20{0}%26page",
        "密钥是{0}请保密",
        "{0}\n{0}\n{0}\n{0}\n{0}",
    ],
)
def test_a_key_goes_from_a_path_an_escaped_text_and_a_list(text, key):
    assert hide(text.format(key), ()) == text.format("[key]")


def test_a_known_secret_goes_though_it_is_long_base64():
    token = encoded(media(0))
    assert hide(f"Signed with {token}.", [token]) == "Signed with [key]."


def test_media_is_recorded_exported_and_imported_as_it_was_sent(store, cli):
    data = [encoded(media(seed)) for seed in range(7)]
    blocks = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data[0]}"}},
        {"type": "input_audio", "input_audio": {"format": "wav", "data": data[1]}},
        {
            "type": "file",
            "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{data[2]}"},
        },
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data[3]}},
        {"type": "image", "base64": data[4], "mime_type": "image/png"},
        {"type": "media", "mime_type": "image/png", "data": data[5]},
        {"type": "text", "text": f"My key is {KEYS[0]}"},
    ]
    answer = AIMessage([{"type": "thinking", "thinking": "Hm.", "signature": data[6]}, "A cat."])
    llm = GenericFakeChatModel(messages=iter([answer]))
    graph = StateGraph(MessagesState).add_node("look", lambda s: {"messages": llm.invoke(s["messages"])})
    with record(store):
        graph.add_edge(START, "look").compile().invoke({"messages": [HumanMessage(blocks)]})
    assert cli("export", "runs", "--output", "runs.jsonl").code == 0
    assert cli("import", "runs.jsonl", "--store", "other.db").code == 0
    assert cli("export", "runs", "--store", "other.db", "--output", "again.jsonl").code == 0
    stored = Path("again.jsonl").read_text()
    assert [one in stored for one in data] == [True] * 7 and MARK not in stored
    assert stored.count("[key]") == stored.count("My key is [key]") > 0
    (run,) = store.runs()
    assert data[0] in cli("runs", "show", run.id, "--json").out


PICTURE = media(0) + b"://\x9a:\x01Q@"


@pytest.mark.parametrize(
    ("block", "logged"),
    [
        ({"type": "media", "mime_type": "image/png", "data": PICTURE}, encoded(PICTURE)),
        ({"type": "media", "mime_type": "audio/wav", "data": PICTURE}, encoded(PICTURE)),
        ({"type": "document", "document": {"source": {"bytes": PICTURE}}}, encoded(PICTURE)),
        ({"type": "video", "mime_type": "video/mp4", "base64": encoded(PICTURE)}, encoded(PICTURE)),
        ({"type": "image", "source": {"type": "url", "url": "https://shop.test/a.png"}}, "shop.test/a.png"),
        ({"type": "file", "url": "https://shop.test/a.pdf"}, "shop.test/a.pdf"),
    ],
    ids=["image bytes", "audio bytes", "document bytes", "video", "image URL", "file URL"],
)
def test_any_providers_media_is_recorded_and_given_to_a_replay(store, block, logged):
    llm, seen = GenericFakeChatModel(messages=iter(["A cat."])), []

    def look(state):
        seen.append(state["messages"][0].content)
        return {"messages": llm.invoke(state["messages"])}

    graph = StateGraph(MessagesState).add_node(look).add_edge(START, "look").compile()
    with record(store):
        graph.invoke({"messages": [HumanMessage([block, {"type": "text", "text": KEYS[0]}])]})
    (run,) = store.runs()
    kept_block, text = run.calls[0].messages[0]["content"]
    assert logged in json.dumps(kept_block) and text == {"type": "text", "text": "[key]"}
    again = replay(graph, run)
    assert (again.output, again.drift, seen[-1]) == ("A cat.", (), [block, text])


def test_a_urls_password_is_hidden_in_the_forms_that_it_is_sent_in():
    secrets = secrets_within({"api_base": "https://ann:a%2Fsecret@host.test"})
    assert hide_in_message("a%2Fsecret a/secret YW5uOmEvc2VjcmV0", secrets) == "[key] [key] [key]"


def test_a_common_word_as_a_password_takes_nothing_out_of_runs():
    Store("postgresql://postgres:postgres@127.0.0.1/unused")
    for text in ("Ask about postgres.", "postgresql://app@db:5432/shop", "postgresql://app:***@db/shop"):
        assert hide_in_message(text) == text


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://app:{mark}@127.0.0.1:{port}/runs",
        "postgresql://app@127.0.0.1:{port}/runs?password={mark}",
        "postgresql://app:{mark}@127.0.0.1:{port}/runs?no_such_option=1",
        "postgresql://app:{mark}@127.0.0.1:port/runs",
        "postgresql:/app:{mark}@127.0.0.1:{port}/runs",
        "mysql://app:{mark}@127.0.0.1:{port}/runs",
        "host=127.0.0.1 port={port} password={mark}",
    ],
)
def test_a_stores_password_is_never_shown(url, closed_port, cli, caplog):
    url = url.format(mark=MARK, port=closed_port)
    for arguments in (
        ("runs", "list", "--store", url),
        ("runs", "list", url),
        ("runs", "list", "--limit", url),
        ("runs", "show", url),
        ("import", url),
        ("store", "copy", url),
        (url,),
    ):
        result = cli(*arguments)
        assert result.code and MARK not in result.out + result.err, arguments
    with pytest.raises(MaplFlowError) as raised:
        store = Store(url)
        assert MARK not in repr(store)
        list(store.runs())
    assert MARK not in "".join(traceback.format_exception(raised.value))
    assert MARK not in command("runs", "list", store=url) + caplog.text + kept(".")


@pytest.mark.parametrize(("status", "user"), [(400, ""), (401, ""), (400, f"ann:{MARK}url@")])
def test_what_a_provider_echoes_is_hidden_everywhere(provider, cli, caplog, store, status, user):
    provider.answer = lambda _: error(status, f"Not {MARK}k, {MARK}query or {MARK}header")
    settings = {
        "model": "openai/test-model",
        "api_base": provider.url.replace("://", f"://{user}") + f"?key={MARK}query",
        "max_retries": 0,
        "api_key": f"{MARK}k",
        "extra_headers": {"X-Gateway-Token": f"{MARK}header"},
    }
    Path("team.yaml").write_text(json.dumps({"name": "t", **settings, "agents": {"a": None}}))
    results = [cli("run", "team.yaml", "--input", "hi", *flags) for flags in ((), ("--json",))]
    team = single([Agent("a", **settings)], name="t")
    with pytest.raises(MaplFlowError, match="model" if user else "Not ") as raised, record(store):
        team.invoke({"input": "hi"})
    with serving(store, team) as url:
        body = {"model": "t", "messages": [{"role": "user", "content": "hi"}]}
        shown = [http.post(f"{url}/v1/chat/completions", json=body).text]
        paths = [f"/{part}/runs/{run.id}" for run in store.runs() for part in ("ui", "v1")]
        shown += [http.get(url + path).raise_for_status().text for path in paths]
    shown += [result.out + result.err for result in results]
    shown += [*traceback.format_exception(raised.value), caplog.text, kept(), repr(team), repr(team.agents)]
    assert [text for text in shown if MARK in text] == []


@pytest.mark.parametrize(
    "line",
    [
        f"api_key: [{MARK}]",
        f'api_key: "{MARK}',
        f"api_key: {MARK}: x",
        f"api_key: {MARK}\napi_key: {MARK}2",
        f"api_key:{MARK}-key",
        f"api_base: ann:{MARK}@host.test/v1",
        f"api_base: ftp://ann:{MARK}{'x' * 80}@host.test",
        f"timeout: {{api_key: {MARK}}}",
    ],
)
def test_a_mistake_in_a_team_file_does_not_quote_its_key(cli, line):
    Path("team.yaml").write_text(f"model: openai/test-model\n{line}\nagents:\n  a:\n")
    result = cli("graph", "team.yaml")
    assert result.code == 2 and MARK not in result.err


def test_an_apps_own_secrets_stay_out_of_its_runs(store, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", f"{MARK}environment")

    def fail(_):
        raise ConnectionError(f"{DSN} refused {MARK}environment")

    def node(state):
        RunnableLambda(fail).with_fallbacks([RunnableLambda(str)]).invoke({"password": MARK})
        return {"messages": [AIMessage(f"I used {DSN}", additional_kwargs={"db_password": MARK})]}

    graph = StateGraph(MessagesState).add_sequence([("ask", node), ("fail", fail)]).add_edge(START, "ask")
    with pytest.raises(ConnectionError), record(store):
        graph.compile().invoke({"messages": [("user", DSN)]}, {"configurable": {"url": DSN}})
    (run,) = store.runs()
    assert run.input == "postgresql://app:[key]@db.test/shop" and MARK not in kept()


def test_files_traces_and_corrections_bring_none_in(store, cli):
    messages = [{"role": "user", "content": DSN}, {"role": "assistant", "content": "Done."}]
    row = {"messages": messages, "api_key": MARK, "extra_headers": {"Authorization": MARK}, "api_base": DSN}
    Path("logs.jsonl").write_text(json.dumps(row))
    assert cli("import", "logs.jsonl", "--json").json["runs"] == 1
    values = {"url.full": {"stringValue": DSN}}
    for header in ("authorization", "cookie", "x-api-key"):
        values[f"http.request.header.{header}"] = {"arrayValue": {"values": [{"stringValue": MARK}]}}
    span = {
        "traceId": "a" * 32,
        "spanId": "b" * 16,
        "name": "GET",
        "startTimeUnixNano": 1,
        "endTimeUnixNano": 2,
    }
    span["attributes"] = [{"key": key, "value": value} for key, value in values.items()]
    with serving(store) as url:
        http.post(f"{url}/v1/traces", json={"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    assert "header.cookie" in kept() and MARK not in kept()


class Keyed(Trainer):
    api_key: str
    judge_url: str

    def fit(self, training):
        assert MARK in self.api_key and MARK in self.judge_url
        if self.seed:
            raise RuntimeError(f"No answer from {self.judge_url}")
        (training.folder / "a").mkdir()
        return {"a": Artifact("adapter", training.folder / "a")}


def test_a_trainers_settings_are_stored_and_shown_without_their_keys(provider, store, cli, monkeypatch):
    monkeypatch.setattr(training, "load_plugin", lambda *_: Keyed)
    settings = {"api_key": f"{MARK}key", "judge_url": f"https://ann:{MARK}@judge.test/v1?key={MARK}"}
    team = single([provider.agent("a")], name="t")
    train("keyed", team, tasks=["hi"], **settings)
    with pytest.raises(RuntimeError):
        train("keyed", team, tasks=["hi"], seed=1, **settings)
    shown = cli("versions", "show", "v1", "--json").out
    assert cli("versions", "export", "v1", "exported").code == 0
    assert "judge.test" in shown and "judge.test" in kept("exported") and "No answer from" in kept()
    assert MARK not in shown + kept(".")


def test_the_packages_log_records_are_clean_for_any_handler_and_others_are_left_alone(caplog):
    try:
        raise OSError(DSN)
    except OSError:
        logging.getLogger("mapl_trainers.any").exception("At %s.", DSN)
    assert MARK not in caplog.text and "OSError: postgresql://app:[key]@" in caplog.text
    logging.getLogger("mapl_flow.any").warning("At %s.", "home")
    logging.getLogger("app").warning("At %s.", DSN)
    assert [one.args for one in caplog.records[1:]] == [("home",), (DSN,)]


def test_a_commands_traceback_warnings_and_libraries_logs_are_clean(cli, capsys, caplog, monkeypatch):
    text = f"{DSN} \x1b]0;title\x07"

    def crash():
        logging.getLogger("library").error(text)
        print(warnings.formatwarning(text, UserWarning, "file.py", 1), file=sys.stderr)
        raise KeyError("outer") from ValueError(text)

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(app, "registered_commands", [])
    app.command()(crash)
    with pytest.raises(KeyError) as raised:
        cli("crash")
    sys.excepthook(raised.type, raised.value, raised.tb)
    shown = capsys.readouterr().err + caplog.text
    assert shown.count("app:[key]@db.test/shop \\x1b]0;title\\x07") == 3
