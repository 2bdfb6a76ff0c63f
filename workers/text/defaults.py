"""A model's own defaults, and filling a request in from them."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from muster.common.errors import SetupError
from muster.common.protocol.generation import Chat, Message, Prompt, Sampling

logger = logging.getLogger(__name__)

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


_UNAPPLIED = {"num_beams": 1, "typical_p": 1} | dict.fromkeys(
    [
        "bad_words_ids",
        "begin_suppress_tokens",
        "frequency_penalty",
        "min_new_tokens",
        "no_repeat_ngram_size",
        "presence_penalty",
        "sequence_bias",
        "stop_strings",
        "suppress_tokens",
    ]
)


class _GenerationConfig(msgspec.Struct):
    do_sample: bool = True
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    top_p: Share = 1.0
    top_k: int = 0
    min_p: Share = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    eos_token_id: int | list[int] = []
    modelfile_system: str = ""
    modelfile_stops: tuple[str, ...] = ()


class ModelDefaults:
    def __init__(self, generation_config: Mapping[str, Any], config: Mapping[str, Any], end_token: int | None) -> None:
        for name, harmless in _UNAPPLIED.items():
            if (generation_config.get(name) or harmless) != harmless:
                logger.warning("`%s` in the model's generation_config.json is not applied.", name)
        self._model = _read(generation_config, "generation config")
        parts = [part for part in (config, config.get("text_config")) if isinstance(part, Mapping)]
        older = [_read({"eos_token_id": part.get("eos_token_id")}, "config.json").eos_token_id for part in parts]
        self.end_tokens: set[int] = set()
        for ids in (self._model.eos_token_id, *older, [] if end_token is None else end_token):
            self.end_tokens.update([ids] if isinstance(ids, int) else ids)

    def resolve(self, asked: Sampling) -> Sampling:
        """Leaves nothing to a worker's own defaults, so that any other would go on alike."""
        model = self._model
        defaults = {
            "temperature": model.temperature if model.do_sample else 0.0,
            "top_p": model.top_p,
            "top_k": max(model.top_k, 0),
            "min_p": model.min_p,
            "repetition_penalty": model.repetition_penalty,
        }
        missing: dict[str, Any] = {name: value for name, value in defaults.items() if getattr(asked, name) is None}
        missing |= {} if asked.stop or asked.ignore_eos else {"stop": model.modelfile_stops}
        stops = {*asked.stop_token_ids, *(() if asked.ignore_eos else self.end_tokens)}
        # The end tokens are now among the stops; `ignore_eos` keeps the next worker from adding its own.
        return msgspec.structs.replace(asked, **missing, stop_token_ids=tuple(sorted(stops)), ignore_eos=True)

    def with_system_message(self, prompt: Prompt) -> Prompt:
        """A chat that does not begin with a system message gets the model's, if it has one."""
        system = self._model.modelfile_system
        if not (system and isinstance(prompt, Chat) and prompt.messages):
            return prompt
        if prompt.messages[0].role in ("system", "developer"):
            return prompt
        return msgspec.structs.replace(prompt, messages=[Message("system", system), *prompt.messages])


def _read(raw: Mapping[str, Any], file: str) -> _GenerationConfig:
    try:
        return msgspec.convert(
            {name: value for name, value in raw.items() if value is not None}, _GenerationConfig, strict=False
        )
    except msgspec.ValidationError as error:
        raise SetupError(f"The model's {file} is not valid: {error}. Correct it.") from None
