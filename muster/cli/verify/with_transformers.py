"""The reference for safetensors: plain transformers in float32 on the CPU, with none of our engine."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from torch.nn.utils import parametrize

from muster.cli.verify import prompts
from muster.cli.verify.cases import LISTED, REPLY_TOKENS, Case, Position, ReferenceRequest, cases_for
from muster.common.errors import SetupError, first_line
from muster.workers import hardware
from muster.workers.backends.memory import spare_bytes
from muster.workers.backends.pooling.config import read_pooling_config
from muster.workers.backends.pooling.inputs import Input
from muster.workers.backends.pooling.model import Encoder
from muster.workers.backends.transformers.checkpoints import load_model, read_config
from muster.workers.backends.transformers.loading import generator_class
from muster.workers.checkpoints.checkpoint import Checkpoint
from muster.workers.text.tokenizer.with_transformers import read_tokenizer

_CHUNK_TOKENS = 512  # a whole prompt's logits would take gigabytes
_UNTIED_CHUNK_TOKENS = 64  # a chunk is run again for each tie in it
_MOST_LEFT_OUT = 0.2  # of a prompt
_CACHE_NAMES = ("cache", "past_key_values")  # the second in a model's own code
_TIE = 1e-5  # of the largest score: what float32 sums in another order may change
_FLOAT32_SHARE = 0.5  # of the free memory


@torch.inference_mode()
def score_with_transformers(order: ReferenceRequest, checkpoint: Checkpoint, cases: list[Case]) -> list[Case]:
    """The cases with their positions."""
    model = _load_gguf(checkpoint) if checkpoint.format == "gguf" else _load(checkpoint, order.trust_remote_code)
    if (cache_name := _cache_name(model)) is None:
        return [replace(case, positions=list(_at_once(model, case.ids))) for case in cases]
    scored = []
    for case in cases:
        first = _in_chunks(model, cache_name, case, leaves_out_ties=order.is_exact and not case.is_chat)
        if first.is_untied and order.as_texts:
            scored.append(_in_chunks(model, cache_name, case, leaves_out_ties=False))
        scored.append(first)
    return scored


def _cache_name(model: Any) -> str | None:
    """None for a model that scores a prompt otherwise in chunks than in one pass."""
    rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    # These change their frequencies with the length; the first kind of Mamba layer starts afresh at each chunk.
    if rope.get("rope_type") in ("longrope", "dynamic") or any(hasattr(part, "dt_proj") for part in model.modules()):
        return None
    return next(filter(inspect.signature(model.forward).parameters.__contains__, _CACHE_NAMES), None)


def _load(checkpoint: Checkpoint, trusted: bool) -> Any:
    """A model that is too large in float32 is kept as it is stored, and each matrix is widened as it is used."""
    config, info = read_config(checkpoint, trust_remote_code=trusted), checkpoint.info()
    is_large = 4 * info.parameters > _FLOAT32_SHARE * hardware.available_memory()
    dtype = {"BF16": "bfloat16", "F16": "float16"}.get(info.quantization, "float32") if is_large else "float32"
    model = load_model(checkpoint, config, generator_class(config), dtype=dtype, trust_remote_code=trusted)
    for module in list(model.modules()) if dtype != "float32" else ():
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
    return model


class _Widened(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def _load_gguf(checkpoint: Checkpoint) -> Any:
    path, parameters = checkpoint.weight_files()[0], checkpoint.info().parameters
    try:
        spare_bytes(f"{checkpoint.name} in float32", hardware.available_memory(), 4 * parameters)
        model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    except Exception as error:  # transformers has no error type of its own
        raise SetupError(
            f"There is no llama-server on PATH, and transformers cannot load {checkpoint.name} "
            f"({first_line(error)[:200]}). Install llama.cpp."
        ) from None
    return model.eval()


class _RouterTies(torch.overrides.TorchFunctionMode):
    """Notes the tokens for which a router's last chosen expert and the next one score the same, within rounding."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tied = torch.zeros(tokens, dtype=torch.bool)
        self.has_router = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk) and args[0].shape[:-1].numel() == len(self.tied):
            scores, chosen = args[0].reshape(len(self.tied), -1), result.values.shape[-1]  # [tokens, experts]
            if chosen < scores.shape[1]:
                self.has_router = True
                best = scores.topk(chosen + 1).values
                self.tied |= best[:, -2] - best[:, -1] < _TIE * best.abs().amax(dim=1)
        return result


def _in_chunks(model: Any, cache_name: str, case: Case, *, leaves_out_ties: bool) -> Case:
    """Scores the prompt, and then the greedy reply.

    Where experts tie, a sound worker may choose the other, and then differs at every later token too, which attends to
    that one. So for an exact comparison such tokens are taken out of the prompt, which is only some text.
    """
    ids, length, positions, cache = list(case.ids), len(case.ids), list[Position](), None
    shortest = max(2, (1 - _MOST_LEFT_OUT) * length)
    last: tuple[torch.Tensor, bool] | None = None  # its position waits until the next token is settled
    done = 0
    while done < length + REPLY_TOKENS - 1:
        may_leave_out = leaves_out_ties and done < length - 1 and length - 1 >= shortest
        chunk = ids[done : done + (_UNTIED_CHUNK_TOKENS if may_leave_out else _CHUNK_TOKENS)]
        before = copy.deepcopy(cache) if may_leave_out else None
        with _RouterTies(len(chunk)) as ties:
            output = model(torch.tensor([chunk]), **{cache_name: cache}, use_cache=True)
        leaves_out_ties &= ties.has_router
        tied = ties.tied.tolist()
        if may_leave_out and any(tied):
            del ids[done + tied.index(True)]
            length, cache = length - 1, before
            continue
        logits, cache = output.logits[0], next(output[name] for name in _CACHE_NAMES if name in output)
        if last:
            positions += _positions(last[0], chunk[:1], [last[1]])
        positions += _positions(logits[:-1], chunk[1:], tied[:-1])
        last, done = (logits[-1:].clone(), tied[-1]), done + len(chunk)
        if done == len(ids):
            ids.append(int(logits[-1].argmax()))
    assert last
    positions += _positions(last[0], ids[-1:], [last[1]])
    return replace(case, ids=ids[:length], positions=positions, is_untied=length < len(case.ids))


def _at_once(model: Any, prompt: list[int]) -> Iterator[Position]:
    """Scores a prompt in one pass."""
    model.generation_config = transformers.GenerationConfig()  # no penalty or end token of the model's own
    ids = torch.tensor([prompt])
    ids = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=REPLY_TOKENS, do_sample=False)
    with _RouterTies(ids.shape[1] - 1) as ties:
        logits = model(ids[:, :-1], use_cache=False).logits[0]
    chunks = (whole.split(_CHUNK_TOKENS) for whole in (logits, ids[0, 1:], ties.tied))
    for rows, following, tied in zip(*chunks, strict=True):
        yield from _positions(rows, following.tolist(), tied.tolist())


def _positions(logits: torch.Tensor, following: list[int], tied: list[bool]) -> Iterator[Position]:
    """`logits` is [tokens, vocabulary]."""
    logprobs = logits.log_softmax(-1)
    listed = torch.cat(
        [logprobs.topk(min(LISTED, logits.shape[1])).indices, torch.tensor(following).long()[:, None]], 1
    )
    for ids, values, is_tied in zip(listed.tolist(), logprobs.gather(1, listed).tolist(), tied, strict=True):
        yield Position(ids[-1], dict(zip(ids, values, strict=True)), is_tied)


@torch.inference_mode()
def encoder_cases(order: ReferenceRequest, checkpoint: Checkpoint) -> list[Case]:
    """One input at a time, unpadded. Pooling is no part of transformers, so that much is the workers' own code."""
    config = read_config(checkpoint, trust_remote_code=order.trust_remote_code)
    tokenizer = read_tokenizer(checkpoint.folder, order.trust_remote_code)
    recipe = read_pooling_config(checkpoint)
    options: dict[str, Any] = {"dtype": "float32", "device": "cpu", "trust_remote_code": order.trust_remote_code}
    encoder = Encoder(checkpoint, config, recipe, tokenizer.model_input_names, **options)

    def input_of(text: str) -> Input:
        document = [] if recipe.pooling else [text.lower() if recipe.lower_case else text]
        first = recipe.text_for(tokenizer, prompts.QUERY if document else text)
        encoding = tokenizer(first, *document, add_special_tokens=not recipe.chat, return_token_type_ids=True)
        return Input(encoding["input_ids"], encoding["token_type_ids"])

    cases = cases_for(order, lambda text: input_of(text).ids, recipe.max_tokens or tokenizer.model_max_length)
    for case in cases:
        case.vector = encoder.encode([input_of(case.text)])[0].tolist()
    return cases
