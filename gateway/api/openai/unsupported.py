"""Fields of OpenAI's and vLLM's that would change the output. They are refused by name, never dropped."""

from typing import TYPE_CHECKING, Any

import msgspec

from common.errors import RequestError

# Each field, with the values besides null that ask for nothing, which clients send unbidden.
_HARMLESS: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "add_special_tokens": [],
    "allowed_token_ids": [],
    "audio": [],
    "bad_words": [[]],
    "best_of": [1, 1.0],
    "chat_template": [],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "include_stop_str_in_output": [False],
    "length_penalty": [1, 1.0],
    "min_tokens": [0],
    "modalities": [["text"]],
    "prompt_embeds": [],
    "prompt_logprobs": [],
    "reasoning_effort": ["none"],
    "skip_special_tokens": [True],
    "structured_outputs": [{}],
    "suffix": [""],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "web_search_options": [],
}
_LONGEST_HARMLESS_BYTES = 256

if TYPE_CHECKING:
    _Fields = msgspec.Struct
else:  # left as raw JSON, so that megabytes of them cost nothing to refuse
    _Fields = msgspec.defstruct("_Fields", [(name, msgspec.Raw, None) for name in _HARMLESS], kw_only=True)


class Unsupported(_Fields):
    def refuse_unsupported(self) -> None:
        for name, harmless in _HARMLESS.items():
            if (raw := getattr(self, name)) is not None and not _is_among(raw, [None, *harmless]):
                raise RequestError.unsupported(name)


def _is_among(raw: msgspec.Raw, values: list[Any]) -> bool:
    if len(raw) > _LONGEST_HARMLESS_BYTES:
        return False
    try:
        given = msgspec.json.decode(raw)
    except ValueError:  # a number out of range, or bad UTF-8
        return False
    return any(given == value and type(given) is type(value) for value in values)
