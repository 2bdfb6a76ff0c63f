"""Judges a history. It only reads, so that tests can hand it one."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import jsonschema_rs

from chaos.history import Choice, Finding, History, Holdings, Json, Reply
from chaos.workload import MODELS, SCHEMA, TOOLS

REVOCATION_SECONDS = 2  # within which every gateway refuses a revoked key

_COUNTS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens")
_SCHEMA = jsonschema_rs.validator_for(SCHEMA)
# A restart that no SIGKILL or revocation explains is a crash of the product's own, which failover would hide.
_TROUBLE = re.compile(
    r"^(?!.*(?:SIGKILL|status 137|revoked)).*(?:Traceback|failed with \w+:|starting it again).*$", re.M
)


class Checker:
    def __init__(self, pools: Mapping[str, list[Json]], undisturbed: Mapping[str, Mapping[int, Reply]]) -> None:
        self._pools = pools
        self._undisturbed = undisturbed

    def replies(self, replies: Iterable[Reply], revocations: Mapping[str, tuple[float, float]]) -> Iterator[Finding]:
        for reply in replies:
            if finding := self._judge(reply, revocations.get(reply.key)):
                about = f"Request {reply.id} ({reply.model} #{reply.number}, by {reply.key}, {reply.moves} moves)"
                yield Finding(finding.kind, f"{about}: {finding.detail}")

    def usage(self, history: History, rows: Iterable[Json]) -> Iterator[Finding]:
        """The stored usage equals what callers were told. One that left early was told nothing, and sets bounds."""
        least, most, stored = (defaultdict[tuple[str, str], Counter[str]](Counter) for _ in range(3))
        for reply in history.replies:
            for sums, counts in zip((least, most), self._bounds(reply), strict=True):
                sums[reply.key, reply.model].update(dict(zip(_COUNTS, counts, strict=True)))
        for row in rows:
            if row["key"]:  # the admin's probes have none
                stored[row["key"], row["model"]].update({name: row[name] for name in _COUNTS})
        for at in sorted(most.keys() | stored.keys()):
            for name in _COUNTS:
                low, high = least[at][name], most[at][name]
                if not low <= stored[at][name] <= high:
                    due = low if low == high else f"{low} to {high}"
                    yield Finding("usage", f"{at[0]} has {stored[at][name]} {name} of {at[1]}, not {due}.")

    def _judge(self, reply: Reply, revocation: tuple[float, float] | None) -> Finding | None:
        is_refused = reply.error == "invalid_api_key"
        if reply.error and not (is_refused and revocation and reply.ended > revocation[0]):
            return Finding("lost", reply.error)
        if revocation and reply.began > revocation[1] + REVOCATION_SECONDS and (reply.choices or not is_refused):
            return Finding("revoked key served", f"{reply.began - revocation[1]:.1f} s after its revocation")
        request, expected = self._pools[reply.model][reply.number], self._expected(reply)
        is_exact = MODELS[reply.model].backend == "cpu"
        if not reply.is_whole:
            is_right = not is_exact or all(_begins(expected.choices.get(at), own) for at, own in reply.choices.items())
        elif flaw := _flaw(request, reply):
            return Finding("malformed", f"{flaw}: {reply.choices}, {reply.tokens}")
        elif is_exact:
            is_right = reply.choices == expected.choices and _counted(reply) == _counted(expected)
        else:
            is_right = _counted(reply)[0] == _counted(expected)[0]
        if is_right:
            return None
        return Finding(
            "altered", f"{reply.choices}, {reply.tokens}; undisturbed: {expected.choices}, {expected.tokens}"
        )

    def _expected(self, reply: Reply) -> Reply:
        return self._undisturbed[MODELS[reply.model].split_of or reply.model][reply.number]

    def _bounds(self, reply: Reply) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if reply.tokens:
            return (1, *reply.tokens), (1, *reply.tokens)
        request, (prompt, completion) = self._pools[reply.model][reply.number], _counted(self._expected(reply))
        if MODELS[reply.model].backend != "cpu":
            completion = request["max_tokens"] * request.get("n", 1)
        # Until a worker has accepted the request, which only a piece proves, its prompt counts by an estimate.
        return (1, prompt if reply.choices else 1, 0, 0) if reply.worker else (0, 0, 0, 0), (
            1,
            prompt,
            completion,
            prompt,
        )


def leaks(before: Holdings, after: Holdings) -> Iterator[Finding]:
    for kind, held in (("slots", after.slots), ("cache tokens", after.cache_tokens)):
        yield from (Finding("leak", f"{name} holds {count} {kind}.") for name, count in held.items() if count)
    for kind in ("processes", "descriptors"):
        for group, count in getattr(after, kind).items():
            if count > (at_first := getattr(before, kind).get(group, 0)):
                yield Finding("leak", f"{group} has {count} {kind}, and had {at_first}.")


def troubles(name: str, log: str) -> Iterator[Finding]:
    for line, count in Counter(_TROUBLE.findall(log)).items():
        yield Finding("log", f"{name}, {count} times: {line}")


def _counted(reply: Reply) -> tuple[int, int]:
    """Not the cached tokens, which depend on what came before."""
    return (reply.tokens.prompt, reply.tokens.completion) if reply.tokens else (0, 0)


def _begins(whole: Choice | None, part: Choice) -> bool:
    if whole is None or not whole.text.startswith(part.text) or whole.logprobs[: len(part.logprobs)] != part.logprobs:
        return False
    return all("".join(whole.calls.get(at, ())).startswith("".join(call)) for at, call in part.calls.items())


def _flaw(request: Json, reply: Reply) -> str | None:
    """What is wrong with a whole reply on its face. That is all there is to go by for a server's own arithmetic."""
    choices = reply.choices.values()
    if sorted(reply.choices) != list(range(request.get("n", 1))) or any(len(each.finishes) != 1 for each in choices):
        return "not every choice ends once"
    if reply.tokens is None:
        return "it has no usage"
    if "tools" in request:
        names = {tool["function"]["name"] for tool in TOOLS}
        if not all(
            list(each.calls) == [0] and each.calls[0][0] in names and _fits(each.calls[0][1]) for each in choices
        ):
            return "a call breaks its schema"
    elif "response_format" in request:
        if not all(_fits(each.text) for each in choices):
            return "it breaks its schema"
    elif "logit_bias" in request:
        length = request["max_tokens"]
        if any(len(each.text) != length for each in choices) or reply.tokens.completion != length * len(choices):
            return f"it has not {length} letters and tokens in each choice"
    return None


def _fits(text: str) -> bool:
    try:
        return _SCHEMA.is_valid(json.loads(text))
    except ValueError:
        return False
