"""Small GGUF files, written by the `gguf` package, and an Ollama store to keep them in."""

import hashlib
import json
import string

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MERGES = ["Ġ t", "h e", "Ġt he"]
BYTE_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": _CONTROL + sorted(ByteLevel.alphabet()) + [merge.replace(" ", "") for merge in _MERGES],
    "tokenizer.ggml.token_type": [3] * 3 + [1] * 259,
    "tokenizer.ggml.merges": _MERGES,
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": CHATML,
}


def spaced_tokenizer(model):
    """With ▁ for a space and a token for each byte: SentencePiece's `llama`, or `gemma4`."""
    merges = ["▁ t", "h e", "▁t he", "a n", "e r", "▁ a", "▁a n", "▁ ▁", "▁▁ ▁", "▁▁ ▁▁", "\n \n", "0 0"]
    special, letters = ["<unk>", "<s>", "</s>", *_CONTROL], [*"▁\n0123456789", *string.ascii_letters]
    tokens = (
        special + [f"<0x{byte:02X}>" for byte in range(256)] + [merge.replace(" ", "") for merge in merges] + letters
    )
    fields = {"model": model, "tokens": tokens, "scores": [-float(id) for id in range(len(tokens))]}
    fields |= {"token_type": [2] + [3] * 5 + [6] * 256 + [1] * (len(merges) + len(letters))}
    fields |= {"bos_token_id": 1, "eos_token_id": 2} | ({"merges": merges} if model == "gemma4" else {})
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {"tokenizer.chat_template": CHATML}


def write_gguf(path, metadata, tensors=(), architecture="llama", **options):
    """`tensors` maps a name to float32 values, or to (values, format). Integers are written in 32 bits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, values in dict(tensors).items():
        values, format = values if isinstance(values, tuple) else (values, "F32")
        kind = gguf.GGMLQuantizationType[format]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_llama(path, format="F16", *, seed=0, layers=2, hidden=64, metadata=(), tokenizer=BYTE_TOKENIZER, **options):
    """A Llama of random weights, with four heads and two key/value heads."""
    random, vocabulary = np.random.default_rng(seed), len(tokenizer["tokenizer.ggml.tokens"])

    def matrix(rows, columns, gain=1.0):
        return (random.standard_normal((rows, columns)) * gain / columns**0.5).astype(np.float32), format

    def norm():
        return random.uniform(0.5, 1.5, hidden).astype(np.float32)

    tensors = {"token_embd.weight": matrix(vocabulary, hidden, hidden**0.5)}
    shapes = {"attn_q": (1, 1), "attn_k": (0.5, 1), "attn_v": (0.5, 1), "attn_output": (1, 1)}
    shapes |= {"ffn_gate": (2, 1), "ffn_up": (2, 1), "ffn_down": (1, 2)}
    for layer in range(layers):
        tensors |= {f"blk.{layer}.{name}.weight": norm() for name in ("attn_norm", "ffn_norm")}
        for name, (rows, columns) in shapes.items():
            tensors[f"blk.{layer}.{name}.weight"] = matrix(int(rows * hidden), columns * hidden)
    tensors |= {"output_norm.weight": norm(), "output.weight": matrix(vocabulary, hidden, 3.0)}
    sizes = {"block_count": layers, "context_length": 2048, "embedding_length": hidden}
    sizes |= {"feed_forward_length": 2 * hidden, "attention.head_count": 4, "attention.head_count_kv": 2}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 10_000.0, "rope.dimension_count": hidden // 4}
    about = {f"llama.{key}": value for key, value in sizes.items()}
    return write_gguf(path, about | tokenizer | dict(metadata), tensors, **options)


def add_to_ollama(store, name, layers):
    """`name` is host/user/model/tag, and `layers` maps a kind, such as `model` or `config`, to its bytes."""
    listed = {}
    for kind, content in layers.items():
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed[kind] = {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)}
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    config = listed.pop("config", None)
    manifest.write_text(json.dumps({"schemaVersion": 2, "config": config, "layers": list(listed.values())}))
