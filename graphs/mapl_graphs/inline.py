"""Steps of a graph that cost little."""

from collections.abc import Callable
from typing import Any

from langchain_core.runnables import RunnableConfig, RunnableLambda


class Step(RunnableLambda[Any, Any]):
    """A node's work, as two functions of the state and the config.

    LangGraph tells the callbacks of each node. A `RunnableLambda` would tell them again, and read its
    function's signature on every call, which together take a fifth of a small team's time.
    """

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        work: Any = self.func
        return work(input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        work: Any = self.afunc
        return await work(input, config)


def inline(step: Callable[[Any], Any]) -> RunnableLambda[Any, Any]:
    """Runs on the caller's thread or event loop. An async graph would send a plain function to a thread."""

    async def astep(state: Any) -> Any:
        return step(state)

    return RunnableLambda(step, astep, name=step.__name__)


def inline_node(step: Callable[[Any], Any]) -> Step:
    def run(state: Any, config: RunnableConfig) -> Any:
        return step(state)

    async def arun(state: Any, config: RunnableConfig) -> Any:
        return step(state)

    return Step(run, arun, name=step.__name__)
