"""Small random models, and driving the cpu runner so that its logits can be seen."""

import shutil
from collections import defaultdict

from common.generation import Sampling
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence
from workers.sources import open_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

# No size is a multiple of the kernels' 16 or 32.
ODD_SIZES = {
    "vocab_size": 203,
    "hidden_size": 60,
    "intermediate_size": 75,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
}


def downloaded(name):
    checkpoint = open_checkpoint(name)
    checkpoint.weight_files()
    return checkpoint.folder


def damaged_copy(source, folder, tensor, scale):
    """The model in `source`, with noise of `scale` times a tensor's own size added to that tensor."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    weights[tensor] = weights[tensor] + scale * weights[tensor].std() * torch.randn_like(weights[tensor])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_random_model(folder, family="llama", dtype="float32", shard_size="1GB", tokenizer_from=None, **options):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **ODD_SIZES | options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at 0 and norms at 1, which would hide mistakes
                parameter.add_(0.3 * torch.randn_like(parameter))
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer_from:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tokenizer_from / name, folder)
    return folder


def cpu_runner(folder, cache_tokens=4096, threads=2, **options):
    from workers.backends.cpu.runner import CpuRunner
    from workers.models.config import read_decoder_config
    from workers.models.weights import Weights

    checkpoint = open_checkpoint(str(folder))
    config, weights = read_decoder_config(checkpoint.config), Weights(checkpoint.weight_files())
    runner = CpuRunner(config, weights, cache_tokens=cache_tokens, threads=threads, **options)
    runner.compile()
    return runner


def new_sequence(prompt, tokens, **sampling):
    return Sequence(
        token_ids=list(prompt),
        prompt_length=len(prompt),
        max_length=len(prompt) + tokens,
        sampling=Sampling(**{"seed": 0} | sampling),
    )


def transformers_runner(folder, cache_tokens=16_384, **options):
    from workers.backends.library.runner import LibraryRunner
    from workers.backends.transformers.checkpoints import load_model, read_config
    from workers.backends.transformers.loading import generator_class
    from workers.backends.transformers.model import TorchModel

    checkpoint = open_checkpoint(str(folder))
    config = read_config(checkpoint, trust_remote_code=False)
    return LibraryRunner(TorchModel(load_model(checkpoint, config, generator_class(config))), cache_tokens, **options)


def mlx_runner(folder, cache_tokens=16_384, **options):
    from workers.backends.library.runner import LibraryRunner
    from workers.backends.mlx.loading import read_model
    from workers.backends.mlx.model import MlxModel

    return LibraryRunner(MlxModel(read_model(open_checkpoint(str(folder)))), cache_tokens, **options)


class Run:
    """Greedy replies to `prompts`, with the logits behind each token."""

    def __init__(self, runner, prompts, tokens, budget=4096):
        import numpy as np

        scheduler, rows = Scheduler(runner.cache), defaultdict(list)
        self.sequences = [new_sequence(prompt, tokens) for prompt in prompts]
        for sequence in self.sequences:
            scheduler.add(sequence)
        while not scheduler.is_idle:
            batch = scheduler.schedule(budget)
            handle = runner.submit(batch)
            for chunk, row in zip([chunk for chunk in batch if chunk.samples], handle[1], strict=True):
                rows[chunk.sequence].append(row.copy())
            scheduler.record(batch, runner.collect(handle))
        self.logits = [np.stack(rows[sequence]) for sequence in self.sequences]
        self.replies = [sequence.token_ids[sequence.prompt_length :] for sequence in self.sequences]
        self.preemptions = scheduler.preemptions


def reference_model(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def reference_greedy(model, prompt, tokens):
    """transformers' own greedy reply and logits, in float32, ignoring end tokens."""
    import torch

    model.generation_config.eos_token_id = None
    ids = torch.tensor([prompt])
    result = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences[0, len(prompt) :].tolist(), torch.cat(result.logits).numpy()
