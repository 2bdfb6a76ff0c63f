"""One worker's answers to one case, against the reference's."""

import math
import re
import statistics
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from muster.cli.verify.cases import COMPARED, LISTED, REPLY_TOKENS, Case, Position, Reference
from muster.cli.verify.prompts import QUERY
from muster.client import Json
from muster.common.errors import Problem, RequestError

Post = Callable[[str, Json], Awaitable[Json]]
Key = TypeVar("Key")

_FOR_TEACHER_FORCING = {"token_ids", "logprobs", "logprob_ids", "echo", "ignore_eos"}


@dataclass(frozen=True)
class Tolerance:
    """The allowed differences: in log probability, in nats; and a vector's distance, over its length."""

    mean: float
    largest: float
    distance: float


# docs/performance.md has the differences that sound workers show. An attached server states no precision.
TOLERANCES = {
    "float32": Tolerance(0.001, 0.01, 0.001),
    "float16": Tolerance(0.03, 0.5, 0.02),
    "bfloat16": Tolerance(0.2, 2.5, 0.05),
    "int8": Tolerance(0.3, 3.0, 0.1),
    "int4": Tolerance(1.5, 12.0, 0.5),
}


def takes_ids(features: Iterable[str]) -> bool:
    return _FOR_TEACHER_FORCING.issubset(features)


def tolerance_for(precision: str, reference: Reference) -> Tolerance:
    """The tolerance for a worker.

    With a GGUF, both sides round their activations, though their weights are the same.
    """
    is_close = precision in ("Q8_0", *reference.gguf_formats) or (reference.gguf_formats and "float" in precision)
    return TOLERANCES.get("int8" if is_close else precision) or TOLERANCES["int4"]  # the other quantisations


@dataclass(frozen=True)
class Differences:
    mean: float
    largest: float


@dataclass
class Finding:
    """What could not be measured on this worker is None."""

    case: str
    prompt_tokens: int
    passed: bool = False
    same_tokens: int | None = None  # of the greedy reply, before it parts from the reference's
    reply_tokens: int | None = None
    prompt_logprobs: Differences | None = None
    reply_logprobs: Differences | None = None
    margin: float = 0.0  # by how much the reference prefers its own token where they part
    distance: float | None = None
    error: str | None = None


class Checker:
    def __init__(self, post: Post, features: list[str], tolerance: Tolerance, reference: Reference) -> None:
        self._post = post
        self._features = set(features)
        self._tolerance = tolerance
        self._reference = reference

    async def check(self, case: Case) -> Finding:
        finding, tolerance = Finding(case.name, len(case.ids)), self._tolerance
        if case.vector:
            finding.distance = await self._distance(case)
            finding.passed = finding.distance <= tolerance.distance
            return finding
        await (self._by_ids if takes_ids(self._features) else self._by_text)(case, finding)
        measured = filter(None, (finding.prompt_logprobs, finding.reply_logprobs))
        is_close = all(each.mean <= tolerance.mean and each.largest <= tolerance.largest for each in measured)
        finding.passed = is_close and finding.margin <= tolerance.largest / 2
        return finding

    async def _distance(self, case: Case) -> float:
        if len(case.vector) == 1:  # a score, which may lie near 0
            ranked = await self._post("/v1/rerank", {"query": QUERY, "documents": [case.text]})
            vector, length = [ranked["results"][0]["relevance_score"]], max(abs(case.vector[0]), 1)
        else:
            vector = (await self._post("/v1/embeddings", {"input": case.text}))["data"][0]["embedding"]
            length = math.hypot(*case.vector)
        return (
            math.inf if len(vector) != len(case.vector) or None in vector else math.dist(vector, case.vector) / length
        )

    async def _by_ids(self, case: Case, finding: Finding) -> None:
        """Where its reply parts from the reference's, it is put back on that one, so every position is compared."""
        forced = [case.ids[0], *(position.token_id for position in case.positions)]
        gaps: list[list[float]] = []  # for each position
        finding.same_tokens = finding.reply_tokens = REPLY_TOKENS
        while len(gaps) < len(case.positions):
            given = max(len(case.ids), len(gaps) + 1)
            options = {"echo": not gaps, "return_tokens_as_token_ids": True, "ignore_eos": True, "logprobs": COMPARED}
            choice = await self._greedy(
                "/v1/completions", prompt=forced[:given], max_tokens=len(forced) - given, **options
            )
            logprobs = choice["logprobs"]
            scored = list(zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True))[0 if gaps else 1 :]
            if not scored:
                raise RequestError(Problem(502, "no_tokens", "It generated nothing."))
            for (token, top), position in zip(scored, case.positions[len(gaps) :], strict=False):
                theirs = {_id_of(name): value for name, value in top.items()}
                gaps.append([] if position.is_tied else _gaps(theirs, position.logprobs))
                if _id_of(token) != position.token_id:
                    finding.same_tokens = min(finding.same_tokens, len(gaps) - len(case.ids))
                    finding.margin = max(finding.margin, _margin(position, [_id_of(token)]))
                    break
        finding.prompt_logprobs = _summary(gaps[: len(case.ids) - 1])
        finding.reply_logprobs = _summary(gaps[len(case.ids) - 1 :])

    async def _by_text(self, case: Case, finding: Finding) -> None:
        """An attached server takes and gives only text, so its reply is followed as far as it is the reference's."""
        spellings, ends = self._reference.spellings, self._reference.end_tokens
        text, tops = await self._reply_to(case)
        rest, gaps = text.encode(), []
        finding.same_tokens, finding.reply_tokens, is_aligned = 0, REPLY_TOKENS, True

        def fits(token_id: int) -> bool:
            spelling = spellings[token_id]
            if token_id in ends:
                return not rest
            # The reply's last character may be cut off, or replaced.
            return rest.startswith(spelling) or (not spelling.isascii() and not rest.strip("\ufffd".encode()))

        for index, position in enumerate(case.positions[-REPLY_TOKENS:]):
            if index < len(tops) and is_aligned:
                ours = {spellings[id].decode(errors="replace"): value for id, value in position.logprobs.items()}
                gaps.append(_gaps({name: value for name, value in tops[index].items() if _is_plain(name)}, ours))
            if not fits(position.token_id):
                finding.margin = _margin(position, list(filter(fits, position.logprobs)))
                break
            finding.same_tokens += 1
            is_aligned &= spellings[position.token_id].isascii()  # llama.cpp scores a character's tokens as one
            if position.token_id in ends or not rest.startswith(spellings[position.token_id]):
                finding.reply_tokens = finding.same_tokens
                break
            rest = rest.removeprefix(spellings[position.token_id])
        finding.reply_logprobs = _summary(gaps)

    async def _reply_to(self, case: Case) -> tuple[str, list[dict[str, float]]]:
        """The text, and the likeliest tokens at each position."""
        options = {"max_tokens": REPLY_TOKENS, "logprobs": COMPARED if "logprobs" in self._features else None}
        if not case.is_chat:
            choice = await self._greedy("/v1/completions", prompt=case.text, **options)
            return choice["text"], (choice["logprobs"] or {}).get("top_logprobs") or []
        choice = await self._greedy(
            "/v1/chat/completions", messages=[{"role": "user", "content": case.text}], **options
        )
        scored = (choice["logprobs"] or {}).get("content") or []
        tops = [{top["token"]: top["logprob"] for top in token["top_logprobs"]} for token in scored]
        if reasoning := choice["message"].get("reasoning"):  # the server has taken its markers out
            spelled = (self._reference.spellings[position.token_id] for position in case.positions[-REPLY_TOKENS:])
            said = b"".join(spelled).decode(errors="ignore")
            opening = re.match(r"\s*(<think>\s*)?", said)
            return f"{opening and opening[0]}{reasoning.lstrip()}", []
        return choice["message"]["content"] or "", tops

    async def _greedy(self, route: str, **fields: object) -> Json:
        choice: Json = (await self._post(route, {"temperature": 0, "repetition_penalty": 1, **fields}))["choices"][0]
        return choice


def _id_of(token: str) -> int:
    return int(token.removeprefix("token_id:"))


def _is_plain(token: str) -> bool:
    """Servers spell control tokens, and parts of characters, each in its own way."""
    return bool(token) and token.isascii() and not token.startswith("bytes:")


def _gaps(theirs: Mapping[Key, float], ours: Mapping[Key, float]) -> list[float]:
    """A token that the reference does not list counts by the least that it can differ."""
    if not ours:
        return []
    lowest_listed = sorted(ours.values(), reverse=True)[:LISTED][-1]
    return [abs(value - ours[key]) if key in ours else max(0, value - lowest_listed) for key, value in theirs.items()]


def _margin(position: Position, candidates: list[int]) -> float:
    if position.is_tied:
        return 0.0
    best = max((position.logprobs.get(id, -math.inf) for id in candidates), default=-math.inf)
    return position.logprobs[position.token_id] - best


def _summary(gaps: list[list[float]]) -> Differences | None:
    every = [gap for position in gaps for gap in position]
    return Differences(statistics.fmean(every), max(every)) if every else None
