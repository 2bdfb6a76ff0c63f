"""The formats in which a tensor's values are stored, by the names that GGUF and safetensors give them."""

from typing import NamedTuple


class Format(NamedTuple):
    """A tensor's storage format. A row is a whole number of blocks."""

    block_size: int  # in values
    block_bytes: int
    ggml_type: int | None = None  # its number in a GGUF file


FORMATS = {
    "F32": Format(1, 4, 0),
    "F16": Format(1, 2, 1),
    "BF16": Format(1, 2, 30),
    "Q4_0": Format(32, 18, 2),
    "Q4_1": Format(32, 20, 3),
    "Q5_0": Format(32, 22, 6),
    "Q5_1": Format(32, 24, 7),
    "Q8_0": Format(32, 34, 8),
    "Q2_K": Format(256, 84, 10),
    "Q3_K": Format(256, 110, 11),
    "Q4_K": Format(256, 144, 12),
    "Q5_K": Format(256, 176, 13),
    "Q6_K": Format(256, 210, 14),
    "IQ2_XXS": Format(256, 66, 16),
    "IQ2_XS": Format(256, 74, 17),
    "IQ3_XXS": Format(256, 98, 18),
    "IQ1_S": Format(256, 50, 19),
    "IQ4_NL": Format(32, 18, 20),
    "IQ3_S": Format(256, 110, 21),
    "IQ2_S": Format(256, 82, 22),
    "IQ4_XS": Format(256, 136, 23),
    "IQ1_M": Format(256, 56, 29),
    "MXFP4": Format(32, 17, 39),
    # Of Ollama's first gpt-oss files: MXFP4 with neighbours in a byte. It is repacked as it is read.
    "MXFP4_PAIRS": Format(32, 17, 4),
    # Only the sizes of the rest are known here, which is enough to copy such a file or hand it to another engine.
    "Q8_1": Format(32, 36, 9),
    "Q8_K": Format(256, 292, 15),
    "TQ1_0": Format(256, 54, 34),
    "TQ2_0": Format(256, 66, 35),
    "NVFP4": Format(64, 36, 40),
    "Q1_0": Format(128, 18, 41),
    "Q2_0": Format(64, 18, 42),
    "F8_E4M3": Format(1, 1, 43),
    "F8_E5M2": Format(1, 1),
    "F8_E8M0": Format(1, 1),
    "F64": Format(1, 8, 28),
    "I8": Format(1, 1, 24),
    "I16": Format(1, 2, 25),
    "I32": Format(1, 4, 26),
    "I64": Format(1, 8, 27),
    "U8": Format(1, 1),
    "U16": Format(1, 2),
    "U32": Format(1, 4),
    "U64": Format(1, 8),
    "BOOL": Format(1, 1),
}

FLOATS = ("F32", "F16", "BF16")
# Those whose values Muster can compute with.
DECODED = tuple(FORMATS)[: tuple(FORMATS).index("MXFP4") + 1]


def byte_size(format: str, values: int) -> int:
    """The bytes that hold this many values, which must fill whole blocks."""
    return values // FORMATS[format].block_size * FORMATS[format].block_bytes
