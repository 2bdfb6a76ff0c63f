"""What a run records: each reply as its caller saw it, and each fault. Times are `time.monotonic`'s."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Json = dict[str, Any]


class Tokens(NamedTuple):
    prompt: int
    completion: int
    cached: int


@dataclass(slots=True)
class Choice:
    """One choice of a reply, its pieces joined."""

    text: str = ""
    calls: dict[int, list[str]] = field(default_factory=dict)  # by index: the name, and the arguments
    logprobs: list[int] = field(default_factory=list)  # a hash of each token's, to keep a long run small
    finishes: list[str] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Reply:
    model: str
    number: int  # of its request, in the model's pool
    key: str
    began: float
    ended: float = math.inf
    first_piece_at: float = math.inf
    id: str = ""  # as in the logs
    worker: str = ""  # the first that took it
    moves: int = 0
    choices: dict[int, Choice] = field(default_factory=dict)
    tokens: Tokens | None = None
    error: str | None = None  # the API's code, or what broke
    is_hung_up: bool = False  # by its caller, on purpose

    @property
    def is_whole(self) -> bool:
        return self.error is None and not self.is_hung_up


@dataclass
class Fault:
    kind: str
    target: str  # a process or a key
    began: float
    in_flight: list[Reply]  # those that it could harm, as it began
    ended: float = math.inf  # when the cluster was whole again
    model: str | None = None  # if it struck one of that model's machines


@dataclass
class History:
    replies: list[Reply] = field(default_factory=list)
    open: set[Reply] = field(default_factory=set)
    faults: list[Fault] = field(default_factory=list)
    revocations: dict[str, tuple[float, float]] = field(default_factory=dict)  # by key: when asked, and confirmed


class Finding(NamedTuple):
    kind: str
    detail: str


class Holdings(NamedTuple):
    """What an idle cluster holds."""

    slots: dict[str, int]  # by worker, or by the gateway's count
    cache_tokens: dict[str, int]  # by worker
    processes: dict[str, int]  # by group: a model's machines, or one server. Those of no group are `stray`
    descriptors: dict[str, int]  # by group
