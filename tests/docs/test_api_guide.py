"""The guide for API models, with a scripted provider. It needs no extra but `prompts`."""

import json
import re

import pytest

from manual import DOCS, Reader, blocks
from mapl_flow import Store
from mapl_flow.runtime import record
from provider import calls_to


def answer(request):
    """Billing leaves out the order's number, unless it is the expert or has been told to quote it."""
    system, *turns = request["messages"]
    if system["content"].startswith("You improve"):
        return "<instructions>Quote the number.</instructions>"
    ticket = [turn["content"] for turn in turns if turn["role"] == "user"][-1]
    if system["content"].startswith("Hand each ticket"):
        said = [turn["content"] for turn in turns if re.match("Done", turn["content"] or "")]
        return (
            said[-1]
            if said
            else calls_to((f"transfer_to_{'shipping' if 'parcel' in ticket else 'billing'}", {}))
        )
    quotes = "parcel" in ticket or request["model"] == "gpt-4o" or "Quote" in json.dumps(system)
    return f"Done: {ticket.split()[-1]}" if quotes else "Done."


def test_the_guide_goes_from_a_recording_to_a_release_and_back(cli, monkeypatch, provider):
    pytest.importorskip("gepa")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    started, start = [], record.Recording.start
    monkeypatch.setattr(record.Recording, "start", lambda own: started.append(own) or start(own))
    provider.answer, reader, page = answer, Reader(cli, monkeypatch, ""), DOCS / "guide-api.md"
    try:
        for block in blocks(page):
            if block.file:
                reader.follow(page, block)
            for words, code in block.commands:
                reader.type(words, code)
                # A script's recording ends with its process.
                while started:
                    started.pop().stop()
    finally:
        reader.forget_modules()

    _, blamed, _, shown, evaluated, *_ = (" ".join(text.split()) for text in reader.printed)
    assert re.search(r"billing 3 100%.*supervisor 0 0%", blamed)
    assert ("Quote the number." in shown, "+0.857" in evaluated) == (True, True)
    with Store() as store:
        released = list(store.runs(origin="live"))[24:]
        assert 0 < sum(run.version == "v1" for run in released) < 8
        assert all(
            (run.output == "Done.") == (run.version == "base") for run in released if "refund" in run.input
        )
        assert store.version("desk", "live") is None
