"""What a run really did, so that one in which no fault met a reply cannot pass."""

from collections import Counter
from collections.abc import Iterator, Mapping

from chaos.faults import FATAL, KINDS
from chaos.history import Fault, Finding, History, Json, Reply
from chaos.workload import MODELS


def by_fault(history: History) -> dict[str, Counter[str]]:
    """For each kind: `injected`; the replies `in_flight` at the victim; those `resumed` elsewhere, and of them those
    `midstream`, of which the caller had read a part; and those `cut` by a key's revocation.
    """
    counts = {kind: Counter(injected=0, in_flight=0, resumed=0, midstream=0, cut=0) for kind in KINDS}
    moved = [reply for reply in history.replies if reply.moves]
    for fault in history.faults:
        resumed = _resumed(fault, moved)
        counts[fault.kind].update(
            injected=1,
            in_flight=sum(_met(fault, reply) for reply in fault.in_flight),
            resumed=len(resumed),
            midstream=sum(reply.first_piece_at < fault.began for reply in resumed),
        )
        if fault.kind == "revoke key":
            cut = (each for each in history.replies if each.key == fault.target and each.error and each.worker)
            counts[fault.kind]["cut"] += sum(1 for _ in cut)
    return counts


def by_model(replies: list[Reply], pools: Mapping[str, list[Json]]) -> dict[str, Counter[str]]:
    """The whole replies, those of them that `moved` or used each feature, and those that were ended on purpose."""
    counts = {model: Counter[str]() for model in MODELS}
    for reply in replies:
        request, whole = pools[reply.model][reply.number], reply.is_whole
        features = {name: int(whole and name in request) for name in ("stream", "tools", "response_format", "n")}
        counts[reply.model].update(whole=int(whole), moved=int(reply.moves > 0), **features)
        counts[reply.model].update(hung_up=int(reply.is_hung_up), refused=int(reply.error == "invalid_api_key"))
    return counts


def has_met(history: History, kind: str) -> bool:
    faults = (fault for fault in history.faults if fault.kind == kind)
    if kind in FATAL:
        return any(_resumed(fault, history.replies) for fault in faults)
    return any(_met(fault, reply) for fault in faults for reply in fault.in_flight)


def gaps(history: History) -> Iterator[Finding]:
    for kind in KINDS:
        if not has_met(history, kind):
            yield Finding("untested", f"No reply met the fault `{kind}`.")
    for model in sorted(MODELS.keys() - {reply.model for reply in history.replies if reply.moves}):
        yield Finding("untested", f"No reply of {model} moved.")


def _resumed(fault: Fault, replies: list[Reply]) -> list[Reply]:
    overlapping = (each for each in replies if each.moves and each.began < fault.ended and each.ended > fault.began)
    return [reply for reply in overlapping if fault.model and _met(fault, reply)]


def _met(fault: Fault, reply: Reply) -> bool:
    if fault.model is None:
        return True
    return reply.model == fault.model and (reply.worker == fault.target or bool(MODELS[fault.model].split_of))
