"""A conversation that a log holds, in whichever provider's form."""

from collections.abc import Iterable

from mapl_flow.core.messages import without_blocks
from mapl_flow.core.records import Message
from mapl_flow.runtime.clients.forms import messages, responses
from mapl_flow.runtime.clients.forms.form import Json

_OF_RESPONSES = ("input_text", "output_text", "input_image", "input_file")


def plain_messages(items: Iterable[Json]) -> list[Message]:
    """Our messages, from any mix of chat messages, Anthropic's messages and items of OpenAI's responses."""
    plain: list[Message] = []
    for item in items:
        content = item.get("content")
        kinds = [one.get("type") for one in content if isinstance(one, dict)] if type(content) is list else []
        if "role" not in item or any(kind in _OF_RESPONSES for kind in kinds):
            responses.add_item(plain, item)
        elif kinds and item["role"] != "tool" and not item.get("tool_calls"):
            others = {key: value for key, value in item.items() if key not in ("role", "content")}
            plain += (one if one["role"] == "tool" else others | one for one in messages.in_openai_form(item))
        else:
            plain.append(item)
    return list(without_blocks(plain, are_items=True))
