"""A version's settings in a request to a provider's own client."""

from mapl_flow.runtime.clients.forms import chat, messages, responses
from mapl_flow.runtime.clients.forms.form import Form, Json
from mapl_flow.runtime.revisions.revision import Revision, followed_by


def edits_for(request: Json, form: Form, revision: Revision, *, is_openai: bool) -> Json:
    edits = {chat.NAME: _chat, messages.NAME: _messages, responses.NAME: _responses}[form.NAME](
        request, revision
    )
    sampling = revision.sampling
    if limit := sampling.pop("max_tokens", None):
        # OpenAI's newer models refuse the older name.
        is_new = is_openai and form is chat and not request.get("max_tokens")
        name = "max_completion_tokens" if is_new or request.get("max_completion_tokens") else "max_tokens"
        sampling["max_output_tokens" if form is responses else name] = limit
    return edits | sampling


def _chat(request: Json, revision: Revision) -> Json:
    return {"messages": revised_messages(request["messages"], revision)}


def revised_messages(given: list[Json], revision: Revision) -> list[Json]:
    last, text, turns = revision.prompt(given, lambda one: one.get("role"))
    if last is None:
        return [*[{"role": "system", "content": text}] * bool(text), *turns, *given]
    system = {**given[last], "content": followed_by(given[last]["content"], text)}
    return [*given[:last], system, *turns, *given[last + 1 :]]


def _messages(request: Json, revision: Revision) -> Json:
    given = request["messages"]
    text, turns = revision.parts(as_turns=bool(given) and given[0]["role"] == "user")
    return {"system": followed_by(request.get("system"), text) or None, "messages": [*turns, *given]}


def _responses(request: Json, revision: Revision) -> Json:
    """All goes into `instructions`, unless the input has a system message. The provider keeps an input."""
    given = request.get("input")
    is_first = not (request.get("previous_response_id") or request.get("conversation"))
    if is_first and isinstance(given, list) and given and given[0].get("role") in ("system", "developer"):
        items = revised_messages(given, revision)
        return {"input": [_as_input(one) for one in items]}
    return {
        "instructions": followed_by(request.get("instructions"), revision.parts(as_turns=False)[0]) or None
    }


def _as_input(item: Json) -> Json:
    if item.get("role") not in ("system", "developer") or isinstance(item["content"], str):
        return item
    parts = [{**one, "type": "input_text"} if one["type"] == "text" else one for one in item["content"]]
    return {**item, "content": parts}
