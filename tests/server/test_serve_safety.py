"""Who may use the server, what it refuses to read, and that no input makes it fail."""

import gzip
import os

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from mapl_flow import Store
from mapl_graphs import sequential
from serving import http, serving, until

TOKEN = "correct-horse-1"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
HELLO = {"model": "t", "messages": [{"role": "user", "content": "Hi"}]}
JSON = {**BEARER, "Content-Type": "application/json"}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    options = {"token": TOKEN, "allowed_hosts": ["agents.test"], "max_body": 2000}
    with Store(tmp_path_factory.mktemp("served") / "store.db") as store, serving(store, **options) as found:
        yield found


@pytest.fixture(scope="module")
def client(url):
    with httpx.Client(base_url=url, timeout=120) as opened:
        yield opened


def test_everything_but_health_needs_the_token(client):
    assert client.get("/healthz").json() == {"status": "ok"}
    for path in ("/v1/models", "/v1/runs", "/metrics", "/openapi.json"):
        assert (
            client.get(path, headers={"Authorization": "Bearer wrong"}).json()["error"]["code"]
            == "invalid_api_key"
        )
        assert client.get(path, headers=BEARER).status_code == 200
    assert client.post("/v1/traces", json={}).status_code == client.get("/ui/runs").status_code == 401


def test_a_browser_signs_in_and_is_sent_only_to_a_page_of_the_server(url):
    with httpx.Client(base_url=url, timeout=120) as browser:
        asked = browser.get('/ui/"><script>')
        assert 'name="token"' in asked.text and "<script>" not in asked.text
        assert browser.post("/sign-in", data={"token": "wröng"}).status_code == 401 and not browser.cookies
        for then, wanted in (("/ui/runs?team=a", "/ui/runs?team=a"), ("//other.test", "/")):
            signed = browser.post("/sign-in", data={"token": TOKEN, "next": then}, headers={"Origin": url})
            assert signed.headers["Location"] == wanted
        cookie = signed.headers["Set-Cookie"]
        assert "HttpOnly" in cookie and "SameSite=strict" in cookie and TOKEN not in cookie
        assert browser.get("/v1/runs").status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("Agents.test", 200),
        ("other.test", 403),
        ("localhost.other.test", 403),
    ],
)
def test_only_known_host_names_are_answered(client, host, status):
    assert client.get("/v1/models", headers={**BEARER, "Host": host}).status_code == status


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_another_sites_page_cannot_post(client, url, headers):
    assert client.post("/v1/traces", json={}, headers=BEARER | headers).status_code == 403
    own = {"Origin": url, "Sec-Fetch-Site": "same-origin"}
    assert client.post("/v1/traces", json={}, headers=BEARER | own).status_code == 200


def test_every_response_has_the_security_headers(client):
    for path, headers in (("/healthz", {}), ("/", {}), ("/nowhere", BEARER), ("/", {"Host": "other.test"})):
        response = client.get(path, headers=headers)
        assert response.headers["Content-Security-Policy"].startswith(
            "default-src 'none'; script-src 'self';"
        )
        assert response.headers["X-Content-Type-Options"] == "nosniff"
    assert client.get("/docs", headers=BEARER).status_code == 404


def test_the_body_limit_holds_however_the_body_is_sent(client):
    def status(content, **headers):
        return client.post("/v1/traces", content=content, headers=JSON | headers).status_code

    for size, wanted in ((2000, 200), (2001, 413)):
        body = b"{}".ljust(size)
        assert status(body) == status(iter([body[:900], body[900:]])) == wanted
        assert status(gzip.compress(body), **{"Content-Encoding": "gzip"}) == wanted
    assert status(gzip.compress(b"{}")[:-3], **{"Content-Encoding": "gzip"}) == 400


@pytest.mark.parametrize(
    "body", [b"", b"{", b'{"run": "a", "value": NaN}', b'"\\ud800"', b"[" * 999, b"\xff"], ids=range(6)
)
def test_what_is_not_json_gets_openais_error(client, body):
    response = client.post("/v1/rewards", content=body, headers=JSON)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_json")


def test_a_store_that_is_down_is_reported_and_stops_no_answer(tmp_path, provider, monkeypatch):
    monkeypatch.setenv("MAPL_FLOW_SPOOL", str(tmp_path / "spool"))
    (tmp_path / "file").write_text("")
    store = Store(tmp_path / "file" / "store.db")
    with serving(store, sequential([provider.agent("a")], name="t")) as url:
        responses = [http.get(f"{url}/healthz"), http.post(f"{url}/v1/traces", json={})]
        responses.append(
            http.post(f"{url}/v1/chat/completions", json=HELLO, headers={"X-Mapl-Flow-Run": "a"})
        )
        until(lambda: "mapl_flow_runs_spooled 1.0" in http.get(f"{url}/metrics").text)
    assert [r.status_code for r in responses] == [503, 503, 200] and str(tmp_path) not in responses[0].text
    (tmp_path / "file").unlink()
    until(lambda: not store.writer._thread)
    assert [run.id for run in store.runs()] == [responses[2].json()["id"]]


def test_schemathesis_finds_no_server_error(store, provider):
    """SERVE_EXAMPLES sets how many requests each route gets."""
    with serving(store, sequential([provider.agent("a"), provider.agent("b")], name="t")) as url:
        runs = [http.post(f"{url}/v1/chat/completions", json=HELLO).json()["id"] for _ in range(2)]
        document = http.get(f"{url}/openapi.json").json()
        # Made-up names would all end at 404.
        real = {"model": ["t", "t/a", "t@base/b"], "run": runs, "winner": runs, "loser": runs}
        for schema in document["components"]["schemas"].values():
            schema["properties"] |= {key: {"enum": real[key]} for key in real.keys() & schema["properties"]}
        operations = [found.ok() for found in schemathesis.openapi.from_dict(document).get_all_operations()]
        assert len(operations) == 13
        examples = int(os.environ.get("SERVE_EXAMPLES", "4"))
        for operation in operations:
            cases = operation.as_strategy() | operation.as_strategy(generation_mode=GenerationMode.NEGATIVE)

            @settings(
                max_examples=examples,
                derandomize=True,
                deadline=None,
                database=None,
                suppress_health_check=list(HealthCheck),
            )
            @given(cases)
            def check(case):
                case.call_and_validate(base_url=url, checks=[not_a_server_error], timeout=120)

            check()
    assert store.writer.lost == 0
