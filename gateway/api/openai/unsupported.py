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
_HARMLESS_IN_ENCODING: dict[str, list[Any]] = {
    "add_special_tokens": [True],
    "embed_dtype": ["float32"],
    "endianness": ["little", "native"],
    "instruction": [""],
    "max_tokens_per_doc": [0],
    "max_tokens_per_query": [0],
    "normalize": [True],
    "use_activation": [True],
}
_LONGEST_HARMLESS_BYTES = 256


def _refusing(harmless: dict[str, list[Any]]) -> Any:
    """A base for a body. These fields are left as raw JSON, so that megabytes of them cost nothing to refuse."""

    def refuse_unsupported(body: msgspec.Struct) -> None:
        for name, values in harmless.items():
            if (raw := getattr(body, name)) is not None and not _is_among(raw, [None, *values]):
                raise RequestError.unsupported(name)

    fields = [(name, msgspec.Raw, None) for name in harmless]
    return msgspec.defstruct("Unsupported", fields, namespace={"refuse_unsupported": refuse_unsupported}, kw_only=True)


if TYPE_CHECKING:

    class Unsupported(msgspec.Struct):
        def refuse_unsupported(self) -> None: ...

    UnsupportedInEncoding = Unsupported
else:
    Unsupported, UnsupportedInEncoding = _refusing(_HARMLESS), _refusing(_HARMLESS_IN_ENCODING)


def _is_among(raw: msgspec.Raw, values: list[Any]) -> bool:
    if len(raw) > _LONGEST_HARMLESS_BYTES:
        return False
    try:
        given = msgspec.json.decode(raw)
    except ValueError:  # a number out of range, or bad UTF-8
        return False
    return any(given == value and type(given) is type(value) for value in values)
