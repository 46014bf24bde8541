"""Steps that never wait."""

from collections.abc import Callable
from typing import Any

from langchain_core.runnables import RunnableLambda


def inline(step: Callable[[Any], Any]) -> RunnableLambda[Any, Any]:
    """Runs on the caller's thread or event loop. An async graph would send a plain function to a thread."""

    async def astep(state: Any) -> Any:
        return step(state)

    return RunnableLambda(step, astep, name=step.__name__)
