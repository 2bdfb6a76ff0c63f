"""The models, and each one's pool of requests."""

import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from chaos.history import Json

# Tiny random models with a token for each byte, so most replies are full of broken characters.
_FILES = Path(__file__).parents[3] / "tests/workers/models/converted"
_LETTERS = range(79, 105)  # their ids for `a` to `z`


class Model(NamedTuple):
    file: str
    clients: int
    slots: int = 12  # of each worker
    backend: str = "cpu"
    split_of: str | None = None  # the whole model whose replies it must give


MODELS = {
    "dense": Model("llama.gguf", clients=14),
    "experts": Model("qwen3_moe.gguf", clients=14),
    "hybrid": Model("qwen3_5_text.gguf", clients=14),
    "split": Model("qwen3_5_text.gguf", clients=26, slots=24, split_of="hybrid"),  # each step waits for the ring
    "supervised": Model("llama.gguf", clients=4, backend="llama.cpp"),
}

# Short, since every byte of it is a token.
_CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</call>{% endfor %}</s>'
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)

SCHEMA = {
    "type": "object",
    "properties": {"who": {"enum": ["baker", "pilot", "早"]}, "age": {"type": "integer", "minimum": 7, "maximum": 99}},
    "required": ["who", "age"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": SCHEMA}}
    for name, about in [("hire", "Takes one on."), ("greet", "Says hello.")]
]
_TOPICS = ["a lighthouse", "🦩 and 🐙", "早上好", "the number seven"]
_STRUCTURED_TOKENS = 300  # enough for any value of the schema

# The first requests of a pool are long streams, for faults to aim at. Most others have ended at their worker by the
# time that their caller reads a first piece.
LONG_STREAMS = 12


def write_models(folder: Path) -> None:
    """Each model's file, with a chat template."""
    folder.mkdir()
    for file in {model.file for model in MODELS.values()}:
        arguments = [_FILES / file, folder / file, "--chat-template", _CHAT_TEMPLATE]
        subprocess.run(
            [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", *arguments], check=True, capture_output=True
        )


def pool_of(name: str, size: int, seed: int) -> list[Json]:
    """A split model is asked what its whole twin is."""
    model = MODELS[name]
    rng = random.Random(f"{seed}/{model.split_of or name}")
    return [{"model": name, **_request(rng, number, is_exact=model.backend == "cpu")} for number in range(size)]


def _request(rng: random.Random, number: int, *, is_exact: bool) -> Json:
    is_long = number < LONG_STREAMS
    text = f"Write about {rng.choice(_TOPICS)}. " * rng.randint(1, 3) + str(rng.randrange(100))  # some share a prefix
    chat = {"messages": [{"role": "user", "content": text}]}
    request: Json = {"seed": rng.getrandbits(32), "temperature": rng.choice([0, 1, 1, 1])}
    if rng.random() < 0.6 or is_long:
        request |= {"stream": True, "stream_options": {"include_usage": True}}
    if number % 7 == 3:
        request["n"] = rng.randint(2, 3)
    if number % 20 < 2:
        return request | chat | _structured(rng, has_tools=number % 20 == 0)
    request |= chat if rng.random() < 0.5 else {"prompt": text}
    request |= (
        {"max_tokens": rng.randint(100, 200), "ignore_eos": True} if is_long else {"max_tokens": rng.randint(2, 16)}
    )
    if not is_exact:  # with one letter for each token, its length shows whether a reply has them all
        return request | {"ignore_eos": True, "logit_bias": dict.fromkeys(map(str, _LETTERS), 100)}
    options: list[Json] = [
        {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
        {"logprobs": 2} if "prompt" in request else {"logprobs": True, "top_logprobs": 2},
        {"echo": True} if "prompt" in request else {},
        {"stop": [f"{letter}." for letter in "abcdefghijklmnop"] + ([] if is_long else ["q"])},  # often half matched
        {"top_p": 0.9},
    ]
    return request | {name: value for option in options if rng.random() < 0.2 for name, value in option.items()}


def _structured(rng: random.Random, *, has_tools: bool) -> Json:
    if has_tools:
        choice = rng.choice(["required", {"type": "function", "function": {"name": "greet"}}])
        fields: Json = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    else:
        fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}}
    return fields | {"max_tokens": _STRUCTURED_TOKENS}
