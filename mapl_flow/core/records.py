"""The records that pass between running, storing and training."""

import hashlib
import json
import re
import uuid
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeVar

# A chat message in OpenAI's form: `role`, `content`, and perhaps `tool_calls` or `tool_call_id`.
Message = dict[str, Any]
_R = TypeVar("_R", "Run", "Call")

Origin = Literal["live", "rollout", "eval", "counterfactual", "imported"]
# A run is abandoned when its process ends before it does.
Status = Literal["ok", "failed", "cancelled", "interrupted", "blocked", "abandoned"]
# Such a run has gone as far as it can without a person.
FINISHED = ("ok", "interrupted")
# A call is abandoned when its node starts again, after an interrupt or a failure.
CallStatus = Literal["ok", "failed", "cancelled", "abandoned", "blocked"]
Source = Literal["person", "judge", "function"]
Labeller = Literal["person", "model"]
# The lowest and the highest value that a source can give.
Scale = tuple[float, float]

THUMB: Scale = (0.0, 1.0)
STARS: Scale = (1.0, 5.0)
USUAL_SCALES: tuple[Scale, ...] = (THUMB, (-1.0, 1.0), STARS)
# How the id starts that the API makes up for each piece of feedback that does not say whose it is.
UNNAMED = "unnamed-"

BASE = "base"
# In place of a version, for a joined run whose requests were answered by several. It is no plain
# word, as an imported run's version may be one.
MIXED = "(mixed)"
LOCAL = "local/"
# A person's tie is the tag "tie:OTHER:NAME" on both runs, so nothing takes it for a preference or a reward.
TIE = "tie:"
# The name on a correction that `blame` has made.
BLAME = "blame"
# The tag of an imported run whose calls lack part of what the model was sent.
PARTIAL_PROMPTS = "partial-prompts"
# How many runs a job has in progress at once, unless it is told.
CONCURRENCY = 64

# Of a reply of /v1/responses: its run's id, and the start of its call's.
RESPONSE_ID = re.compile(r"resp_([0-9a-f]{32})_([0-9a-f]{12})")
_UUID = re.compile("[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}", re.IGNORECASE)


def new_id() -> str:
    return uuid.uuid4().hex


def plain_id(given: Any) -> Any:
    """A UUID, with or without dashes, as 32 hex digits, and a response's id as its run's. All else stays."""
    if isinstance(given, str) and (response := RESPONSE_ID.fullmatch(given)):
        return response[1]
    is_uuid = isinstance(given, str | uuid.UUID) and _UUID.fullmatch(str(given))
    return str(given).replace("-", "").lower() if is_uuid else given


def now() -> datetime:
    return datetime.now(UTC)


def digest(value: Any, *, sort_keys: bool = True) -> str:
    """A hash of JSON content that is the same in every process and release."""
    return _hashed(json_to_hash(value, sort_keys=sort_keys))


def json_to_hash(value: Any, *, sort_keys: bool = True) -> str:
    return json.dumps(value, sort_keys=sort_keys, separators=(",", ":"), default=str)


def _hashed(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def changed(record: _R, **fields: Any) -> _R:
    """As `dataclasses.replace`, in a tenth of the time, for where an app's request waits."""
    copy = object.__new__(type(record))
    vars(copy).update(vars(record), **fields)
    return copy


def derive_seed(*parts: Any) -> int:
    """A seed of 63 bits, which fits a database integer."""
    return int(digest(parts)[:16], 16) >> 1


def spelled(wanted: str, names: Collection[Any]) -> Any:
    """The one of `names` that is `wanted` but for letter case and outer spaces, or None. Exact wins."""
    if wanted in names:
        return wanted
    folded = wanted.strip().lower()
    return next((name for name in names if str(name).strip().lower() == folded), None)


class _Fields(dict[str, Any]):
    """A column is found in any letter case, and without the spaces that a file has around its name."""

    def __missing__(self, key: str) -> Any:
        if (name := spelled(str(key), self.keys())) is None:
            raise KeyError(key)
        return self[name]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or spelled(str(key), self.keys()) is not None

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


@dataclass(frozen=True)
class Task:
    """What a team is asked: the text, the other columns, and any earlier turns."""

    input: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    messages: tuple[Message, ...] = ()
    # Set on a task from a file or the like. A logged run with the same words is not where it came from.
    is_users_own: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", _Fields(self.fields))

    @cached_property
    def id(self) -> str:
        return self.id_from(json_to_hash(self.messages))

    def id_from(self, messages: str) -> str:
        """Its id, for whoever has the `json_to_hash` of its messages."""
        return _hashed(f"{json_to_hash([self.input, dict(self.fields)])[:-1]},{messages}]")


@dataclass(frozen=True)
class Score:
    """What a reward returns when it has named metrics beside its value."""

    value: float
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Feedback:
    """One reward given to a run. A `value` of None is missing, and `error` may say why.

    In any kind of feedback, `giver` tells people apart where `name` does not. One that is `withdrawn` takes
    back what its giver has said, and is never read from a store: see core/holding.py.
    """

    value: float | None
    source: Source = "person"
    name: str | None = None
    agent: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    created_at: datetime = field(default_factory=now)
    comment: str | None = None
    scale: Scale | None = None
    giver: str | None = None
    withdrawn: bool = False

    def __post_init__(self) -> None:
        # JSON has only lists.
        if self.scale is not None:
            object.__setattr__(self, "scale", tuple(self.scale))

    def side(self, otherwise: Scale = THUMB) -> int:
        """1 above the middle of its scale, -1 below it, and 0 on it."""
        value, middle = self.value, sum(self.scale or otherwise) / 2
        return 0 if value is None else (value > middle) - (value < middle)


def fitting_scale(low: float, high: float) -> Scale:
    """The scale that ratings from `low` to `high` seem to be on."""
    own = (low, high) if low < high else (min(low, 0.0), max(high, 0.0))
    return next((usual for usual in USUAL_SCALES if usual[0] <= low and high <= usual[1]), own)


def deciding(ratings: Sequence[Feedback]) -> Feedback | None:
    """Of several people's ratings, oldest first: the latest on the side that has the most of them."""
    if len(ratings) < 3:
        return ratings[-1] if ratings else None
    bare = [one.value or 0.0 for one in ratings if not one.scale]
    scale = fitting_scale(min(bare, default=0), max(bare, default=1))
    votes = Counter(one.side(scale) for one in ratings)
    return max(reversed(ratings), key=lambda one: votes[one.side(scale)])


@dataclass(frozen=True)
class Preference:
    """One run was judged better than another run of the same task."""

    winner: str
    loser: str
    source: Source = "person"
    name: str | None = None
    created_at: datetime = field(default_factory=now)
    comment: str | None = None
    giver: str | None = None
    withdrawn: bool = False


@dataclass(frozen=True)
class Correction:
    """What an agent should have answered in one call, as a person says or a model has found."""

    call: str
    agent: str
    text: str
    name: str | None = None
    created_at: datetime = field(default_factory=now)
    tool_calls: tuple[dict[str, Any], ...] = ()
    source: Labeller = "person"
    giver: str | None = None
    withdrawn: bool = False


Label = Feedback | Correction | Preference


def voter(label: Label) -> str | None:
    """Feedback with no name may be one person's repeated clicks, so all of it together has one vote."""
    return None if (label.giver or "").startswith(UNNAMED) else label.giver or label.name


@dataclass(frozen=True)
class Finding:
    """What `blame` found in one bad run. With no `agent`, the run is unexplained.

    `gains` has every agent's gain, by the reward that `reward` names. `repair` is the answer that mends the
    run when it is given in `call`, and `replay` is the id of the run that shows it.
    """

    gains: Mapping[str, float]
    reward: str
    agent: str | None = None
    call: str | None = None
    gain: float | None = None
    repair: str | None = None
    replay: str | None = None
    expert: str | None = None
    created_at: datetime = field(default_factory=now)


@dataclass(frozen=True)
class Contribution:
    """One agent's credit for one run: by which rule, against which baseline, and under which reward."""

    agent: str
    value: float
    rule: str
    baseline: str
    reward: str
    created_at: datetime = field(default_factory=now)


@dataclass(frozen=True)
class Call:
    """One use of a model or a tool within a run, or one draw by `choose`."""

    id: str
    agent: str
    address: str
    kind: Literal["model", "tool", "choice"] = "model"
    parents: tuple[str, ...] = ()
    status: CallStatus = "ok"
    error: str | None = None
    # What answered, if the model or the tool did not.
    answered_by: Literal["log", "replacement", "stand-in"] | None = None

    messages: tuple[Message, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    model: str | None = None
    version: str | None = None
    seed: int | None = None

    output: str = ""
    reasoning: str | None = None
    tool_calls: tuple[dict[str, Any], ...] = ()
    finish_reason: str | None = None
    # A field with an underscore is kept in spools and exports under that name, and is in no JSON for users.
    _raw: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    prompt_ids: tuple[int, ...] | None = field(default=None, repr=False)
    completion_ids: tuple[int, ...] | None = field(default=None, repr=False)
    logprobs: tuple[float, ...] | None = field(default=None, repr=False)

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    started_at: datetime = field(default_factory=now)
    latency: float = 0.0

    @property
    def raw(self) -> Mapping[str, Any] | None:
        """Exactly what the graph was handed, for a replay: its "result", "error" or "interrupt"."""
        return self._raw

    @property
    def tool(self) -> str | None:
        """The name of the tool, for a call of that kind."""
        return str(self.tool_calls[0]["function"]["name"]) if self.kind == "tool" else None


@dataclass(frozen=True)
class Run:
    """One pass of a team over a task: one turn of a conversation, with any interrupts within it."""

    id: str
    team: str
    task: Task
    version: str = BASE
    origin: Origin = "live"
    status: Status = "ok"
    error: str | None = None
    output: str = ""
    outputs: Mapping[str, str] = field(default_factory=dict)
    calls: tuple[Call, ...] = ()
    feedback: tuple[Feedback, ...] = ()
    seed: int | None = None
    thread: str | None = None
    training: str | None = None
    tags: tuple[str, ...] = ()
    # For a replay: the run that it replays, and where it differed from that run before any change.
    source: str | None = None
    drift: tuple[str, ...] = ()
    credits: tuple[Contribution, ...] = ()
    corrections: tuple[Correction, ...] = ()
    started_at: datetime = field(default_factory=now)
    latency: float = 0.0
    blame: Finding | None = None
    # The `run_id` that LangChain had for the app's call, and for each that resumed it. Each names the run.
    app_run_ids: tuple[str, ...] = field(default=(), compare=False)
    _start: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    _store: str | None = field(default=None, repr=False, compare=False)

    @property
    def input(self) -> str:
        return self.task.input

    @property
    def start(self) -> Mapping[str, Any] | None:
        """What a replay starts from. runtime/recording/starts.py has its form."""
        return self._start

    @property
    def store(self) -> str | None:
        """The name of the store that it was read from or written to."""
        return self._store

    @property
    def ratings(self) -> list[Feedback]:
        """Each person's latest rating of the team and of each agent, oldest first."""
        own = [one for one in self.feedback if one.source == "person" and one.value is not None]
        latest = {(voter(one), one.agent): place for place, one in enumerate(own)}
        return [own[place] for place in sorted(latest.values())]

    @property
    def reward(self) -> float | None:
        """For the whole team: the rating that most people side with, or else the latest reward."""
        latest = self._latest_feedback()
        return latest.value if latest else None

    @property
    def metrics(self) -> Mapping[str, float]:
        """The named metrics that came with `reward`."""
        latest = self._latest_feedback()
        return latest.metrics if latest else {}

    def _latest_feedback(self) -> Feedback | None:
        given = [f for f in self.feedback if f.agent is None and f.value is not None]
        if len(given) < 2:
            return given[0] if given else None
        return deciding([one for one in self.ratings if one.agent is None]) or given[-1]
