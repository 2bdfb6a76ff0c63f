"""Where a sequence leaves snapshots, for layers that forget their past.

A full-attention layer can resume at any cached block. A sliding-window or recurrent layer can resume only where its
last window of blocks, or a copy of its state, was kept. A point is a number of leading blocks.
"""

from collections.abc import Iterable

from muster.workers.engine.sequence import Sequence

STRIDE = 128  # blocks between the snapshots that bound the cost of an edit in mid-prompt; they are evicted first
FEWEST_SAVED = 2  # blocks; a snapshot that would save less recomputation is not taken

_GENERATION_PROMPT = 8  # tokens at a prompt's end, such as `<think>`, that a template may drop from the next turn
_LONGEST_GENERATION_PROMPT = 64


def message_ends(sequence: Sequence, block_size: int) -> list[int]:
    """The points at which a later prompt is likely to part from this one.

    Those are the ends of the system text, of the last message, and in a tool loop of the user's last message, after
    which a template may drop the loop's reasoning. A message ends in one of the model's end tokens.
    """
    end_tokens, length = set(sequence.sampling.stop_token_ids), sequence.prompt_length
    ends = [at for at in range(FEWEST_SAVED * block_size, length) if sequence.token_ids[at] in end_tokens]
    turn = [_message_end(ends, sequence.turn_start)] if sequence.turn_start else []
    return [at // block_size for at in (*ends[:1], *turn, _message_end(ends, length))]


def _message_end(ends: list[int], stop: int) -> int:
    """Of the last message in the first `stop` tokens."""
    near = (at for at in ends if stop - _LONGEST_GENERATION_PROMPT <= at < stop)
    return max(near, default=max(0, stop - _GENERATION_PROMPT))


def branch_points(candidates: Iterable[int], resumed_at: int) -> set[int]:
    """Those of the points that are worth a snapshot."""
    points, previous = set(), resumed_at
    for point in sorted(candidates):
        if point - previous >= FEWEST_SAVED:
            points.add(previous := point)
    return points
