"""Source is parsed by one thread at a time, as Python 3.11 needs."""

import ast
from concurrent.futures import ThreadPoolExecutor

from langchain_core.tools import tool
from langgraph.prebuilt import ToolRuntime

from mapl_flow.core.process import code_text
from mapl_flow.runtime.sandbox.known_tools import reads_state


def test_a_tools_source_is_parsed_under_the_lock(monkeypatch):
    @tool
    def whose(runtime: ToolRuntime) -> str:
        """Say whose run it is."""
        return runtime.context

    parse, was_free = ast.parse, []

    def watched(*arguments, **options):
        with ThreadPoolExecutor(1) as other:
            was_free.append(other.submit(is_free).result())
        return parse(*arguments, **options)

    def is_free():
        if is_taken := code_text._parsing.acquire(blocking=False):
            code_text._parsing.release()
        return is_taken

    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", watched)
        found = reads_state(whose)
    assert (found, set(was_free)) == (False, {False})
