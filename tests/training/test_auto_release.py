"""auto-train for a team on API models that has thumbs and no reward."""

from pathlib import Path

import pytest
import yaml

from judges import answers_in, reworded, to_reword, verdict
from mapl_flow import InputError, load_team, record
from mapl_flow.training.hooks import auto_promote
from mapl_flow.training.hooks.auto_train_process import improve
from mapl_flow.training.hooks.auto_train_schedule import Rounds
from serving import until

pytest.importorskip("gepa")

FILE = Path("team.yaml")


def answers(request):
    system = request["messages"][0]["content"]
    if to_reword(request):
        return reworded(request)
    if shown := answers_in(request):
        return verdict(request, "tie" if shown[0] == shown[1] else "AB"[shown[1] == "kind"])
    if system.startswith("You improve"):
        return "<instructions>Be kind.</instructions>"
    return "kind" if request["model"] == "expert" or "Be kind." in system else "rude"


def write_team(provider, hook):
    agents = {"writer": {"system": "Answer.", "api_base": provider.url}}
    FILE.write_text(yaml.dump({"name": "t", "model": "openai/small", "agents": agents, "hooks": [hook]}))
    return load_team(FILE)


def rate(team, store, count):
    with record(store) as recording:
        team.batch(
            [f"q{n}" for n in range(count)], [{"configurable": {"thread_id": n}} for n in range(count)]
        )
    for run in store.by_id(recording.run_ids, calls=False).values():
        store.add_reward(run.id, float(run.output == "kind"))


def test_a_round_releases_to_a_share_and_the_next_waits_until_thumbs_have_decided(
    provider, store, monkeypatch
):
    monkeypatch.setattr(auto_promote, "_MOST_REST", 0.05)
    provider.answer, rounds = answers, Rounds(store, "t")
    team = write_team(provider, {"auto-train": {"algorithm": "prompts", "share": 0.5, "every": 1000}})
    rate(team, store, 9)
    job = {"algorithm": "prompts", "tasks": None, "reward": None, "agent": None}
    expert = {"expert": {"model": "openai/expert", "api_base": provider.url}, "progress": False}
    with pytest.raises(InputError, match='give the hook a "share"'):
        improve(FILE, store, settings=expert, **job)
    # With no expert and no good run, there is nothing to learn from.
    assert not improve(FILE, store, settings={"progress": False}, share=0.5, **job)
    assert rounds.is_due(1) and not store.versions("t")

    assert improve(FILE, store, settings=expert, share=0.5, **job)
    release = store.releases.traffic("t").release
    assert (release.version, release.share, release.risk) == ("v1", 0.5, 0.01) and not rounds.is_due(1)
    rate(team, store, 24)
    until(lambda: store.releases.live("t") == "v1")
    assert rounds.is_due(1)


def test_a_share_that_is_no_share_is_refused_with_its_line(provider):
    with pytest.raises(InputError, match=r"(?s)line \d.*A share is above 0"):
        write_team(provider, {"auto-train": {"algorithm": "prompts", "share": 10}})
