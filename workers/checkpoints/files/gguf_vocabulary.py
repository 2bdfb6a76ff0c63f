"""The `tokenizer.ggml.*` keys of a GGUF file, checked."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, TypeVar

from muster.common.errors import SetupError
from muster.workers.checkpoints.files.gguf import LazyArray
from muster.workers.checkpoints.files.header import damaged

Option = TypeVar("Option", str, bool)

# A file names one end token or two, and a model's other ones are known by their text.
_END_TOKENS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>"}
    | {"<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}
    | {"[EOT]", "[EOS]", "[e~[", "<\uff5cend▁of▁sentence\uff5c>"}
)
_GEMMA_TURNS = ("<start_of_turn>", "<end_of_turn>")  # Ollama's first Gemma 3 files call them ordinary text
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    def __init__(self, name: str, metadata: Mapping[str, Any]) -> None:
        self.name = name
        self._metadata = metadata
        self.model = self.option("model", "")
        self.tokens: list[str] = self._array("tokens", str)
        if not self.tokens:
            raise SetupError(f"{name} holds no tokenizer. Give the original model's with --tokenizer-path.")
        self.types: list[int] = self._for_each_token("token_type", int, TokenType.NORMAL)
        if metadata.get("general.architecture") == "gemma3":
            for token in filter(self.tokens.__contains__, _GEMMA_TURNS):
                self.types[self.tokens.index(token)] = TokenType.CONTROL

    def option(self, key: str, default: Option) -> Option:
        if not isinstance(value := self._metadata.get(f"tokenizer.ggml.{key}", default), type(default)):
            raise self._wrong(key)
        return value

    def special_id(self, kind: str) -> int | None:
        """The id of `bos`, `eos`, `eot`, `padding` and so on. Converters write -1 or a number past the end for none."""
        default = _SENTENCEPIECE_IDS.get(kind) if self.model == "llama" else None
        id = self._metadata.get(f"tokenizer.ggml.{kind}_token_id", default)
        return id if isinstance(id, int) and 0 <= id < len(self.tokens) else None

    def scores(self) -> list[float]:
        return self._for_each_token("scores", (float, int), 0.0)

    def merges(self) -> list[str]:
        if not (merges := self._array("merges", str)):
            raise damaged(self.name, "its tokenizer has no merges")
        return merges

    def end_ids(self) -> list[int]:
        known = {
            token: id
            for id, token in enumerate(self.tokens)
            if (token in _END_TOKENS and self.types[id] in (TokenType.CONTROL, TokenType.USER_DEFINED))
            or (token == "</s>" and self.types[id] == TokenType.CONTROL)  # elsewhere it is an HTML tag
        }
        ids = {*known.values(), *map(self.special_id, ("eos", "eot", "eom")), *self._array("eos_token_ids", int)}
        if "<|return|>" in known:  # in gpt-oss's format, <|end|> ends one message of a reply
            ids.discard(known.get("<|end|>"))
        return sorted(id for id in ids if id is not None and 0 <= id < len(self.tokens))

    def _for_each_token(self, key: str, kind: type | tuple[type, ...], default: object) -> list[Any]:
        values = self._array(key, kind) or [default] * len(self.tokens)
        if len(values) < len(self.tokens):
            raise self._wrong(key)
        return values[: len(self.tokens)]

    def _array(self, key: str, kind: type | tuple[type, ...]) -> list[Any]:
        if (array := self._metadata.get(f"tokenizer.ggml.{key}")) is None:
            return []
        if not isinstance(array, LazyArray) or ((values := array.values()) and not isinstance(values[0], kind)):
            raise self._wrong(key)
        return values

    def _wrong(self, key: str) -> SetupError:
        return damaged(self.name, f"its `tokenizer.ggml.{key}` has the wrong type or length")
