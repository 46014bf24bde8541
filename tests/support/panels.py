"""A mixture of agents whose answers say who gave them."""

import re

from mapl_graphs import mmoa


def speaker(request):
    return request["messages"][0]["content"]


def shown(request):
    """The answers in a prompt, in their order."""
    return re.findall(r"(?:Your answer|Answer from \w+).*:\n(.*)", request["messages"][-1]["content"])


def panel(provider, names, structure=mmoa, **options):
    """Each proposer says its name, and the aggregator repeats the first answer that it is shown."""
    provider.answer = lambda request: shown(request)[0] if speaker(request) == "last" else speaker(request)
    agents = [provider.agent(name, system=name, max_retries=0) for name in (*names, "last")]
    return structure(agents, name="panel", **options)


def draws(run):
    return [call for call in run.calls if call.kind == "choice"]
