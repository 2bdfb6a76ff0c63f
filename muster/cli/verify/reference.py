"""The reference's process: llama.cpp for a GGUF file, if it is installed, and otherwise transformers."""

import asyncio
import shutil
from pathlib import Path

import msgspec
from msgspec.structs import replace

from muster.cli.verify.cases import REPLY_TOKENS, Case, Reference, ReferenceRequest, Written, cases_for
from muster.cli.verify.with_llama_cpp import PROGRAM, score_with_llama_cpp
from muster.common.errors import SetupError
from muster.common.process.children import SendEvent
from muster.common.protocol.generation import Text
from muster.workers.backends.pooling.config import is_encoder
from muster.workers.checkpoints.checkpoint import Checkpoint
from muster.workers.checkpoints.gguf_checkpoint import GgufCheckpoint
from muster.workers.checkpoints.sizes import stated_sizes
from muster.workers.checkpoints.sources import open_model
from muster.workers.settings import ModelSettings
from muster.workers.text.defaults import ModelDefaults
from muster.workers.text.tokenizer.loading import load_tokenizer

_ANY_LENGTH = 1 << 31


def main(order: ReferenceRequest, send_event: SendEvent) -> None:
    trusted = order.trust_remote_code
    checkpoint = open_model(
        ModelSettings(model_path=order.model_path, revision=order.revision, trust_remote_code=trusted)
    )
    if is_encoder(checkpoint):
        from muster.cli.verify.with_transformers import encoder_cases

        reference = Reference(encoder_cases(order, checkpoint))
    else:
        reference = _generate(order, checkpoint)
    Path(order.result_file).write_bytes(msgspec.msgpack.encode(reference))
    send_event(Written())


def _generate(order: ReferenceRequest, checkpoint: Checkpoint) -> Reference:
    tokenizer = load_tokenizer(checkpoint, trust_remote_code=order.trust_remote_code)
    _, context = stated_sizes(checkpoint.config)
    room = context and context - REPLY_TOKENS - 1

    def chat_ids(text: str) -> list[int]:
        return tokenizer.encode_chat([{"role": "user", "content": text}], add_generation_prompt=True)

    cases = cases_for(order, lambda text: tokenizer.encode(Text(text), _ANY_LENGTH), room)
    if order.as_chats and tokenizer.chat_template:
        cases += (replace(case, is_chat=True) for case in cases_for(order, chat_ids, room))
    cases = _scored(order, checkpoint, cases)
    listed = (id for case in cases for position in case.positions[-REPLY_TOKENS:] for id in position.logprobs)
    defaults = ModelDefaults(checkpoint.generation_config, checkpoint.config, tokenizer.end_token_id)
    tensors = checkpoint.headers().tensors
    return Reference(
        cases,
        spellings={id: tokenizer.token_bytes.spelled(id) for id in listed},
        end_tokens=sorted(defaults.end_tokens),
        gguf_formats={tensor.format for tensor in tensors.values() if checkpoint.format == "gguf"},
    )


def _scored(order: ReferenceRequest, checkpoint: Checkpoint, cases: list[Case]) -> list[Case]:
    if isinstance(checkpoint, GgufCheckpoint) and checkpoint.is_ollamas_own:
        raise SetupError(
            f"No reference reads Ollama's layout of {checkpoint.name}. Name the original model with --model-path."
        )
    if checkpoint.format == "gguf" and shutil.which(PROGRAM):
        asyncio.run(score_with_llama_cpp(checkpoint.weight_files()[0], cases))
        return cases
    from muster.cli.verify.with_transformers import score_with_transformers  # seconds of imports

    return score_with_transformers(order, checkpoint, cases)
