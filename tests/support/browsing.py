"""The system's Chromium, headless, a load balancer, and a plain client that fills in the pages' forms."""

import os
import shutil
import threading
from contextlib import closing, contextmanager, suppress
from html.parser import HTMLParser
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle

import httpx
import pytest


@contextmanager
def chromium():
    """In CI, a skip would hide that the browser is gone."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        assert "CI" not in os.environ, "CI must install Chromium."
        pytest.skip("Chromium is not installed.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=program) as browser:
        yield browser


@contextmanager
def balancing(shows, takes):
    """One address for two servers. No form goes to the server that made its page."""

    class Relay(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            address = (takes if self.command == "POST" else shows).removeprefix("http://")
            with closing(HTTPConnection(address)) as server, suppress(ConnectionError):
                server.request(self.command, self.path, body, dict(self.headers))
                reply = server.getresponse()
                self.send_response_only(reply.status)
                for header in reply.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.read())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_port}"
        finally:
            relay.shutdown()


class Html(HTMLParser):
    """A response's text as a person reads it, its tags, its links and its hidden fields."""

    def __init__(self, response):
        super().__init__()
        self.status, self.source, self.path = response.status_code, response.text, response.url.path
        self.tags, self._parts = [], []
        self.feed(response.text)
        self.text = " ".join(" ".join(self._parts).split())
        self.links = [given["href"] for tag, given in self.tags if tag == "a"]
        self.hidden = {
            given["name"]: given["value"] for _, given in self.tags if given.get("type") == "hidden"
        }
        self.next = next((given["href"] for _, given in self.tags if given.get("rel") == "next"), None)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self._parts.append(data)

    def with_class(self, name):
        return [given for _, given in self.tags if name in given.get("class", "").split()]


class Reader:
    """One person, with their own cookies. Their requests go to several servers in turn."""

    def __init__(self, *urls):
        # The servers are plain HTTP, and loading certificates takes longer than most tests.
        self._client, self._urls = httpx.Client(follow_redirects=True, timeout=90, verify=False), cycle(urls)

    def get(self, path, **query):
        return Html(self._client.get(next(self._urls) + path, params=query or None))

    def post(self, path, /, **form):
        url = next(self._urls)
        return Html(self._client.post(url + path, data=form, headers={"Origin": url}))

    def label(self, page, verdict):
        return self.post("/ui/label", **page.hidden, verdict=verdict)
