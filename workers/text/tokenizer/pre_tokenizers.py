"""How byte-level BPE cuts text into words, by the names that GGUF's `tokenizer.ggml.pre` gives the rules."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers


class Rules(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    keeps_known_words: bool = False  # a word that is a token is taken whole, whatever the merges say
    adds_start_token: bool = False  # unless the file says otherwise


_ENDING = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _gpt4(number: str, letter: str = r"\p{L}", symbols: str | None = None) -> str:
    symbols = symbols or rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return "|".join([_ENDING, f"{_LEAD}[{letter}]+", number, symbols, _SPACE])


def _by_case(number: str, ending: str = "") -> str:
    """A capital begins a word. As in llama.cpp, only ASCII letters have a case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACE])


_QWEN2, _LLAMA3 = _gpt4(_DIGIT), _gpt4(_DIGITS)
_DEEPSEEK3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACE,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^"  # the letters that have a case, without some rare ones and small Armenian ones
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab6f"
    r"\x{10570}-\x{105bf}\x{10d50}-\x{10d8f}\x{16e40}-\x{1dfff}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)
_HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}\x{2f800}-\x{2fa1f}"
# As in llama.cpp, a capital begins no word here.
_KIMI = "|".join(
    [f"[{_HAN}]+", rf"{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_ENDING}?", _DIGITS, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACE]
)
_EXAONE_MOE = "|".join(
    [
        _ENDING,
        _LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
        _DIGIT,
        r" ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+",
    ]
)
_BLOOM = r" ?[^(\s|.,!?" + "\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_RULES_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert": Rules((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Rules((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Rules((_LLAMA3,), True, True),
    "dbrx smaug-bpe chatglm-bpe": Rules((_LLAMA3,)),
    "glm4 glm5": Rules((_LLAMA3,), True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open megrez kormo grok-2": Rules((_QWEN2,)),
    "qwen35": Rules((_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    "bailingmoe bailingmoe2 llada-moe": Rules((_QWEN2.replace(r"\s*[\r\n]+", r"\s*[\r\n]"),)),
    "exaone-moe": Rules((_EXAONE_MOE,)),
    "seed-coder": Rules((_gpt4(_DIGIT, symbols=r" ?[^\s\p{L}\p{N}]+"),)),
    "minicpm5": Rules((_DIGITS, _gpt4(r"\p{N}+")), True),
    "tekken pixtral": Rules((_by_case(_DIGIT),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": Rules((_by_case(_DIGITS, f"{_ENDING}?"),)),
    "kimi-k2": Rules((_KIMI,)),
    "deepseek-v3 hunyuan-dense joyai-llm": Rules(_DEEPSEEK3),
    "deepseek-llm": Rules(_DEEPSEEK_LLM),
    "deepseek-coder": Rules(_DEEPSEEK_CODER),
    "falcon": Rules((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Rules((_BLOOM,)),
    "viking": Rules((_BLOOM, _DIGIT)),
    "default": Rules((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
RULES = {name: rules for names, rules in _RULES_BY_NAMES.items() for name in names.split()}


def byte_level(rules: Rules, add_prefix_space: bool = False) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space, use_regex=False)])
