"""Short requests that show what an inference server does in silence."""

import json
import random
from contextlib import suppress
from itertools import combinations
from statistics import fmean
from typing import Any

import httpx

from mapl_flow.core.errors import CallError

_HELLO = {"role": "user", "content": "Hello."}
_GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": True, "top_logprobs": 10}
# There are 1,716 ways to halve a round's answers, so chance passes two rounds once in 3 million times.
_EACH, _ROUNDS = 7, 2
# Between two answers that have no likely token in common.
_FAR = 100.0
# More than a template writes around a call and its result.
_WORDS = 256

# By the tokens up to and with it, each likely token's log-probability.
Logprobs = dict[tuple[str, ...], float]


def ask(http: httpx.Client, model: str, **more: Any) -> httpx.Response:
    answer = http.post("chat/completions", json={"model": model, "messages": [_HELLO], **more})
    if answer.is_server_error or answer.status_code == httpx.codes.TOO_MANY_REQUESTS:
        raise CallError(f'The server failed at a trial of "{model}": {reason(answer)}')
    return answer


def reason(answer: httpx.Response) -> str:
    text = answer.text
    with suppress(ValueError, LookupError, TypeError):
        text = str(answer.json()["error"]["message"])
    return f"{' '.join(text.split())[:500]} (status {answer.status_code})."


def differs(http: httpx.Client, model: str, base: str) -> bool | None:
    """Whether their log-probabilities differ by more than other traffic moves them. None if there are none.

    It is a permutation test: no other way to halve the answers may put like ones together as well.
    """
    for _ in range(_ROUNDS):
        order = random.SystemRandom().sample([model, base] * _EACH, 2 * _EACH)
        answers = []
        for name in order:
            if not (found := _logprobs(ask(http, name, **_GREEDY))):
                return None
            answers.append(found)
        if not _is_best_half({i for i, name in enumerate(order) if name == order[0]}, answers):
            return False
    return True


def _is_best_half(half: set[int], answers: list[Logprobs]) -> bool:
    """`half` has the first answer."""
    apart = {(i, j): _distance(one, other) for (i, one), (j, other) in combinations(enumerate(answers), 2)}

    def spread(some: set[int]) -> float:
        return fmean(distance for (i, j), distance in apart.items() if (i in some) == (j in some))

    halves, least = ({0, *rest} for rest in combinations(range(1, len(answers)), len(half) - 1)), spread(half)
    return all(spread(other) > least for other in halves if other != half)


def _distance(one: Logprobs, other: Logprobs) -> float:
    return fmean([abs(one[key] - other[key]) for key in one.keys() & other.keys()] or [_FAR])


def _logprobs(answer: httpx.Response) -> Logprobs:
    found: Logprobs = {}
    before: tuple[str, ...] = ()
    with suppress(ValueError, LookupError, TypeError):
        for drawn in answer.json()["choices"][0]["logprobs"]["content"]:
            for likely in (*(drawn.get("top_logprobs") or ()), drawn):
                found[*before, likely["token"]] = float(likely["logprob"])
            before += (drawn["token"],)
    return found


def left_out_of_prompts(http: httpx.Client, model: str) -> str | None:
    """What does not lengthen a prompt, of the tools and the earlier calls, if the server counts tokens."""

    def length(description: str, *messages: Any) -> int | None:
        schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
        tool = {"name": "look", "description": description, "parameters": schema}
        tools = [{"type": "function", "function": tool}]
        answer = ask(http, model, messages=[_HELLO, *messages], tools=tools, max_tokens=1)
        with suppress(ValueError, LookupError, TypeError):
            return int(answer.json()["usage"]["prompt_tokens"]) or None
        return None

    text = " ".join(["word"] * _WORDS)
    # Mistral takes only ids of nine letters and digits.
    call: dict[str, Any] = {"id": "call00000", "type": "function"}
    call |= {"function": {"name": "look", "arguments": json.dumps({"key": text})}}
    loop = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Done."},
    ]
    if short := length("Look."):
        for what, long in (("the tools", length(text)), ("earlier tool calls", length("Look.", *loop))):
            if long and long - short < 0.9 * _WORDS:
                return what
    return None
