"""What a call needs of the client that it goes through."""

import json
import logging
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatResult
from pydantic import BaseModel, Field

from mapl_flow.core.caps import CapError, active_meter
from mapl_flow.core.errors import describe
from mapl_flow.runtime.clients.forms.form import Form, Json
from mapl_flow.runtime.job_scope import job_of
from mapl_flow.runtime.model_requests import is_within_call
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.replies import to_generation, to_openai
from mapl_flow.runtime.revisions.naming import namers_of
from mapl_flow.runtime.scopes import handlers_of

logger = logging.getLogger(__name__)


class Listener(Protocol):
    """It is told of a reply: whole, or as a stream."""

    def end(self, body: Any, *, cost: float | None = None) -> None: ...

    def follow(self, events: Callable[[], list[Json]]) -> Callable[[BaseException | None], None]: ...


class Line:
    """One request. Its coroutines wait for nothing unless it `is_async`, so one code serves both kinds."""

    client: str
    is_async: bool
    model: str
    # That of a provider's SDK. litellm has none, and sends a provider's own tools to any model.
    sdk_client: Any = None

    @property
    def request(self) -> Json:
        """A copy in JSON's types."""
        raise NotImplementedError

    def reach(self) -> object:
        """What tells it from a request to the same model by another key or address."""
        raise NotImplementedError

    def fall_back(self) -> bool:
        """A version's model has failed. Whether the request has fallbacks of its own, and is to be made."""
        return False

    async def wait(self, result: Any) -> Any:
        return await result if self.is_async else result

    async def send(self, edits: Json, listener: Listener | None) -> Any:
        """Make the request, with these of its keys changed."""
        raise NotImplementedError

    async def fetch(self, edits: Json) -> Any:
        """Make the request with no stream, for the reply's body."""
        raise NotImplementedError

    async def give(self, body: Any) -> Any:
        """What the client returns for such a reply."""
        raise NotImplementedError

    async def give_stream(self, events: Any, error: Exception | None) -> Any:
        """`events` are iterated as the stream is read. They may be async if the line is."""
        raise NotImplementedError

    def refusal_in(self, error: BaseException) -> list[Any] | None:
        """The status and the text with which the provider refused."""
        return None

    def refused(self, logged: Exception, status: int, text: str) -> Exception:
        return logged

    def failed(self, logged: Exception) -> Exception:
        return logged

    def as_model(self, form: Form) -> BaseChatModel | None:
        return None


class ClientModel(BaseChatModel):
    """The app's own client and model, for plain messages. `ask` turns the keys of a request into a body."""

    model: str
    form: Any = Field(exclude=True, repr=False)
    ask: Callable[[Json], Json] = Field(exclude=True, repr=False)

    @property
    def _llm_type(self) -> str:
        return "client"

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        body = self.ask({"model": self.model, **self.form.request_for(to_openai(messages, to_send=True))})
        return ChatResult(generations=[to_generation(self.form.reply(body), self.model)])


def is_watched() -> bool:
    """Whether a call that is made here is a call of its own, in a run or under a cap."""
    is_seen = active_meter.get() or job_of() or handlers_of(Recorder) or namers_of()
    return bool(is_seen) and not is_within_call()


def at_once(work: Coroutine[Any, Any, Any]) -> Any:
    """The result of a coroutine that waits for nothing."""
    try:
        work.send(None)
    except StopIteration as end:
        return end.value
    raise RuntimeError("A call that is not async tried to wait.")


def as_plain(value: Any) -> Any:
    def plain(other: Any) -> Any:
        return (
            other.model_dump(mode="json", exclude_unset=True) if isinstance(other, BaseModel) else str(other)
        )

    return json.loads(json.dumps(value, default=plain))


@contextmanager
def quietly() -> Iterator[None]:
    """A fault in recording breaks no app."""
    try:
        yield
    except CapError:
        raise
    except Exception as error:
        logger.warning("A call could not be recorded in full: %s", describe(error))
