"""Choosing among the workers that have a free slot."""

import random
from collections.abc import Sequence
from enum import StrEnum

from gateway.fleet import Worker


class DispatchMethod(StrEnum):
    LEAST_LOADED = "least_loaded"
    SHORTEST_QUEUE = "shortest_queue"
    LOTTERY = "lottery"


def choose(method: DispatchMethod, workers: Sequence[Worker], rng: random.Random) -> Worker:
    match method:
        case DispatchMethod.LEAST_LOADED:
            return min(workers, key=lambda worker: (worker.in_flight / worker.status.limit, -_speed(worker)))
        case DispatchMethod.SHORTEST_QUEUE:
            fewest = min(worker.in_flight for worker in workers)
            return rng.choice([worker for worker in workers if worker.in_flight == fewest])
        case DispatchMethod.LOTTERY:
            fastest = max(map(_speed, workers)) or 1.0
            return rng.choices(workers, [_speed(worker) or fastest for worker in workers])[0]


def _speed(worker: Worker) -> float:
    """0 for a worker that has measured none."""
    return worker.status.activity.decode_tokens_per_s or 0.0
