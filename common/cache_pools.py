"""How large the paged cache's pools must be. A worker sizes its cache by this, and the placer its reservation."""

BLOCK_SIZE = 16  # tokens
DEFAULT_PREFILL_TOKENS = 512  # in one step
LEAST_CACHE_TOKENS = 2048  # that a placed model gets, if no context was asked for
FEWEST_STATE_SLOTS = 2  # a sequence's own, and the snapshot that it starts from

_WINDOW_SHARE = 0.25  # of the tokens, for which the sliding-window pool has room
_FEWEST_WINDOWS = 4  # a running sequence's, and those of its snapshots


def pool_blocks(tokens: int, window: int | None, max_prefill_tokens: int) -> tuple[int, int]:
    """The full-attention blocks and the sliding-window blocks with which one sequence of `tokens` fits."""
    blocks = -(-tokens // BLOCK_SIZE)
    if not window:
        return blocks, 0
    window_tokens = max(_FEWEST_WINDOWS * (window + BLOCK_SIZE) + max_prefill_tokens, _WINDOW_SHARE * tokens)
    return blocks, 1 + min(blocks, int(window_tokens) // BLOCK_SIZE)
