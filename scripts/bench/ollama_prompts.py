#!/usr/bin/env python3
"""Whether the chat templates that stand in for Ollama's write what the makers' templates and Ollama's renderers do.

    ollama_prompts.py LLAMA_CPP_SOURCE [--ollama PROGRAM]

The makers' templates are those in llama.cpp's models/templates. Each built-in one must also round-trip its calls, as
in templates.py. Then `ollama create` makes a model for each renderer, and one with a Go template, a SYSTEM and
parameters, and Muster opens them by their names.
"""

import argparse
import asyncio
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from ollama_store import Ollama, ollama
from templates import Trial

sys.path.append(str(Path(__file__).parents[2]))

from muster.common.protocol.generation import Chat, Message, Request, Sampling, Tool, ToolCall, Tools
from muster.workers.checkpoints.sources import open_checkpoint
from muster.workers.text.defaults import ModelDefaults
from muster.workers.text.frontend import TextFrontend
from muster.workers.text.tokenizer.built_in_templates import built_in_template
from muster.workers.text.tokenizer.loading import load_tokenizer
from tests.support.gguf_files import BYTE_TOKENIZER, write_llama

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "days": {"type": "array", "items": {"type": "integer"}},
    },
    "required": ["city"],
}
TOOLS = Tools((Tool("get_weather", "The forecast", json.dumps(SCHEMA)),))
CALL = ToolCall("abcdefghi", "get_weather", '{"city": "São Paulo", "days": [1, 2]}')
SYSTEM, ASKED, ANSWER = Message("system", "Be brief."), Message("user", "Rain?"), Message("assistant", "No.")
EXCHANGE = [
    Message("assistant", "", tool_calls=(CALL,), reasoning="Look."),
    Message("tool", "Dry", tool_call_id=CALL.id),
]
TALK = [SYSTEM, ASKED, ANSWER, ASKED]
CHATS = {
    "one turn": Chat([ASKED]),
    "two turns": Chat(TALK),
    "thinking": Chat(TALK, effort="high"),
    "not thinking": Chat(TALK, effort="none"),
    "a call": Chat([SYSTEM, ASKED, *EXCHANGE]),
    "an earlier call": Chat([SYSTEM, ASKED, *EXCHANGE, ANSWER, ASKED]),
    "tools": Chat([SYSTEM, ASKED], TOOLS),
    "tools later": Chat([SYSTEM, ASKED, ANSWER, Message("user", "Snow?"), *EXCHANGE], TOOLS),
}
# A built-in template: the maker's, and the chats that differ by design.
MAKERS = {
    "gemma3": ("google-gemma-2-2b-it", set()),  # Gemma 3 has the same turns
    "gemma4": ("google-gemma-4-31B-it", set()),
    "gpt_oss": ("openai-gpt-oss-120b", set()),
    "lfm2": ("LFM2.5-Instruct", set()),
    "mistral": ("mistralai-Ministral-3-14B-Reasoning-2512", {"one turn"}),  # its default system message
    "mistral_call_id": ("Mistral-Small-3.2-24B-Instruct-2506", {"one turn"}),
    "mistral_list": ("mistralai-Mistral-Nemo-Instruct-2407", set()),  # Small 3.1's own template has no tools
    "qwen3_5": ("Qwen3.5-4B", {"tools"}),  # Muster's words describe them
    "qwen3_coder": ("Qwen3-Coder", {"tools"}),
    "chatml": ("Qwen-Qwen2.5-7B-Instruct", {"one turn", "tools"}),
    "llama3": ("meta-llama-Llama-3.1-8B-Instruct", {"one turn", "a call", "an earlier call", "tools"}),
}
LLAMA_DATES = re.compile(r"Cutting Knowledge Date: .*\nToday Date: .*\n\n")  # since Llama 3.1
RENDERERS = ("gemma4-large", "lfm2", "qwen3.5", "qwen3-coder")
MODELFILE = '''TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
SYSTEM You are a parrot.
PARAMETER temperature 0.25
PARAMETER stop <|im_start|>
PARAMETER stop Polly'''


def against_makers(folder: Path) -> Iterator[str]:
    for name, (file, by_design) in MAKERS.items():
        ours = Trial(built_in_template(name))
        theirs = Trial((folder / f"{file}.jinja").read_text(encoding="utf-8").replace("eos_token", "'</s>'"))
        yield from (f"{name}: {fault}" for fault in ours.faults())
        compared = [chat for chat in CHATS if chat not in by_design and chat.removesuffix(" later") not in by_design]
        for chat in compared:
            asked = CHATS[chat]
            if "Nemo" in file:  # it is older than [SYSTEM_PROMPT]
                asked = replace(asked, messages=[message for message in asked.messages if message != SYSTEM])
            expected = LLAMA_DATES.sub("", theirs.processor.as_text(asked) or "")
            if (own := ours.processor.as_text(asked)) != expected:
                yield f"{name}, {chat}:\n  ours   {own!r}\n  theirs {expected!r}"
        print(f"{name}: compared with {file} on {len(compared)} chats")


def prepared(name: str, chat: Chat) -> tuple[str, Sampling]:
    checkpoint = open_checkpoint(name)
    tokenizer = load_tokenizer(checkpoint)
    frontend = TextFrontend(tokenizer, ModelDefaults(checkpoint.generation_config, checkpoint.config, None), 262, 2048)
    request: Any = asyncio.run(frontend.prepare(Request("id", name, [chat], Sampling(seed=0))))
    return tokenizer.decode(request.prompts[0].ids), request.sampling


def against_ollama(server: Ollama, scratch: Path) -> Iterator[str]:
    tokenizer = {key: value for key, value in BYTE_TOKENIZER.items() if not key.endswith(("template", "bos_token_id"))}
    file = write_llama(scratch / "tiny.gguf", tokenizer=tokenizer)
    for name, lines in ({name: f"RENDERER {name}" for name in RENDERERS} | {"parrot": MODELFILE}).items():
        if complaint := server.create(f"{name}:tiny", file, lines):
            sys.exit(complaint)
        for chat in (Chat([ASKED], effort="none"), CHATS["not thinking"]):
            messages = [{"role": message.role, "content": message.content} for message in chat.messages]
            options = {"stream": False, "think": False, "_debug_render_only": True, "options": {"num_thread": 1}}
            reply = server.post("/api/chat", model=f"{name}:tiny", messages=messages, **options)
            # This model has no start token.
            expected = reply["_debug_info"]["rendered_template"].removeprefix("<bos>").removeprefix("<|startoftext|>")
            if (own := prepared(f"{name}:tiny", chat)[0]) != expected:
                yield f"{name}:\n  ours     {own!r}\n  Ollama's {expected!r}"
        print(f"{name}:tiny: compared with Ollama's prompts")
    if ((sampling := prepared("parrot:tiny", CHATS["one turn"])[1]).temperature, sampling.stop) != (0.25, ("Polly",)):
        yield f"parrot:tiny has {sampling}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("--ollama", default="ollama", metavar="PROGRAM")
    arguments = parser.parse_args()
    faults = list(against_makers(arguments.llama_cpp / "models/templates"))
    with tempfile.TemporaryDirectory() as scratch, ollama(arguments.ollama, Path(scratch)) as server:
        faults += against_ollama(server, Path(scratch))
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
