"""The memory that a training would need, from its models' configs and the lengths in the logs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import func, select

from mapl_flow.models.agent import Agent
from mapl_flow.models.engine import chat_format
from mapl_flow.models.engine.scoring.estimate import Load, need
from mapl_flow.models.engine.weights.loading import in_four_bits, pick_device, pick_dtype, saved_dtype
from mapl_flow.models.engine.weights.memory import free_bytes
from mapl_flow.models.engine.weights.sizes import Shape
from mapl_flow.models.local_call import DEFAULTS
from mapl_flow.store import Store, tables
from mapl_flow.teams.team import Team
from mapl_flow.training.trainer import Trainer

_NEWEST_RUNS = 2000
_USUAL_PROMPT = 512


@dataclass(frozen=True)
class Memory:
    """In GB. `prompt_tokens` is the longest prompt in the logs, unless it is `assumed`."""

    device: str
    usual: float
    least: float
    free: float
    prompt_tokens: int
    assumed: bool

    def __str__(self) -> str:
        prompts = f"prompts of {self.prompt_tokens:,} tokens{', which is a guess' * self.assumed}"
        free = f"The {self.device} has {self.free:.1f} GB free."
        said = f"A step needs about {self.usual:.1f} GB with {prompts}. {free}"
        if self.least > self.free:
            return (
                f"{said} That is too little, as even the slowest way takes {self.least:.1f} GB. "
                "Set MAPL_FLOW_DTYPE=4bit, lower --micro-batch-tokens, or choose a smaller model."
            )
        slower = f" It should still run, more slowly, in {self.least:.1f} GB."
        return said + slower * (self.usual > self.free)


def memory_for(trainer: Trainer, team: Team, store: Store) -> Memory:
    """For the agents alone: a reward model, a critic or a local judge comes on top."""
    by_model: dict[str, list[Agent]] = defaultdict(list)
    for agent in (agent for agent in team.agents.values() if agent.is_local):
        by_model[agent.model].append(agent)
    device, logged = pick_device(), _longest_prompt(team, store)
    free, prompt_tokens = free_bytes(device), logged or _USUAL_PROMPT
    loads = [_load(trainer, agents, prompt_tokens) for agents in by_model.values()]
    needs = [need(load, device.type, free) for load in loads]
    # The models are all loaded, and work one at a time.
    held = sum(one.held for one in needs) / 1e9
    return Memory(
        "machine" if device.type == "cpu" else "GPU",
        round(held + max(one.usual for one in needs) / 1e9, 1),
        round(held + max(one.least for one in needs) / 1e9, 1),
        round(free / 1e9, 1),
        prompt_tokens,
        assumed=not logged,
    )


def _load(trainer: Trainer, agents: Sequence[Agent], prompt_tokens: int) -> Load:
    settings, config = trainer.model_dump(), chat_format(agents[0].model).config
    samples = settings.get("samples") or 1
    samples_in_training = trainer.learns_from not in ("good answers", "rated answers")
    return Load(
        Shape.of(config),
        pick_dtype(pick_device(), saved_dtype(config)).itemsize,
        prompt_tokens,
        answer_tokens=max(agent.max_tokens or int(DEFAULTS["max_tokens"]) for agent in agents),
        learners=len({agent.adapter or agent.name for agent in agents if agent.trainable}),
        samples=samples,
        sampled=samples_in_training * samples * (settings.get("batch_size") or 1) * len(agents),
        rank=None if settings.get("full") else settings.get("lora_rank") or 16,
        four_bit=in_four_bits(),
        micro_batch_tokens=settings.get("micro_batch_tokens"),
    )


def _longest_prompt(team: Team, store: Store) -> int | None:
    runs = store.runs(team=team.name, calls=False, newest_first=True, limit=_NEWEST_RUNS)
    calls, names = tables.calls.c, [name for name, agent in team.agents.items() if agent.trainable]
    query = select(func.max(calls.input_tokens)).where(
        calls.run.in_([r.id for r in runs]), calls.agent.in_(names)
    )
    with store.database.transaction() as connection:
        longest: int | None = connection.scalar(query)
    return longest
