"""A thinking block's signature. When the caller wants the reasoning hidden, it travels here, to be replayed."""

import base64

_PREFIX = "muster:"


def signature_for(hidden_reasoning: str) -> str:
    return _PREFIX + base64.b64encode(hidden_reasoning.encode()).decode()


def reasoning_in(signature: str | None) -> str:
    try:
        is_ours = signature and signature.startswith(_PREFIX)
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode() if signature and is_ours else ""
    except ValueError:
        return ""
