"""The tokenizer that a GGUF file's metadata describes, giving the ids that llama.cpp gives."""

import logging
import re
from bisect import bisect_right
from itertools import compress
from operator import itemgetter

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from muster.common.errors import SetupError, excerpt, first_line
from muster.workers.checkpoints.files.gguf_vocabulary import TokenType, Vocabulary
from muster.workers.checkpoints.gguf_checkpoint import GgufCheckpoint
from muster.workers.text.tokenizer.config import TokenizerConfig
from muster.workers.text.tokenizer.detokenizer import sentencepiece_decoder
from muster.workers.text.tokenizer.pre_tokenizers import RULES, byte_level

logger = logging.getLogger(__name__)

_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_LONGEST_TOKEN = 256  # that merges are derived for
_PADDING = re.compile(r"\[PAD[0-9]+\]")
_OTHER_TOKENIZER = "Give the original model's tokenizer with --tokenizer-path."
_TEMPLATE_VARIABLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def tokenizer_from_gguf(checkpoint: GgufCheckpoint) -> tuple[Tokenizer, TokenizerConfig]:
    name, metadata, vocabulary = checkpoint.name, checkpoint.metadata, checkpoint.vocabulary
    build = {"gpt2": _byte_level_bpe, "llama": _sentencepiece, "gemma4": _gemma4}.get(vocabulary.model)
    if build is None:
        raise SetupError(f"{name} has the unknown kind of tokenizer {excerpt(vocabulary.model)}. {_OTHER_TOKENIZER}")
    # Without the padding, the vocabulary has the original model's fingerprint, so replies fail over between the two.
    fillers = (TokenType.UNUSED, TokenType.USER_DEFINED)
    ids = {
        token: id
        for id, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
        if token and not (kind in fillers and _PADDING.fullmatch(token))
    }
    try:
        tokenizer, adds_start_token = build(vocabulary, ids)
    except SetupError:
        raise
    except Exception as error:  # the library has no error type of its own
        raise SetupError(
            f"The tokenizer in {name} is not valid ({first_line(error)[:200]}). {_OTHER_TOKENIZER}"
        ) from None
    tokenizer.add_tokens(_added_tokens(vocabulary, ids, str(metadata.get("general.name", ""))))

    named = {
        variable: vocabulary.tokens[id]
        for key, variable in _TEMPLATE_VARIABLES.items()
        if (id := vocabulary.special_id(key)) is not None
    }
    if adds_start_token and (start := vocabulary.special_id("bos")) is not None:
        tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[("start", start)])
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {kind: source for kind, key in keys.items() if isinstance(source := metadata.get(key), str) and source}
    return tokenizer, TokenizerConfig(named, templates)


def _byte_level_bpe(vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    if not (kind := vocabulary.option("pre", "")):
        logger.warning("%s names no pre-tokenizer, so its replies may be poor. Convert it again.", vocabulary.name)
    if (rules := RULES.get(kind or "default")) is None:
        raise SetupError(f"{vocabulary.name} has the unknown pre-tokenizer {excerpt(kind)}. {_OTHER_TOKENIZER}")
    tokenizer = Tokenizer(models.BPE(ids, _listed_merges(vocabulary, ids), ignore_merges=rules.keeps_known_words))
    tokenizer.pre_tokenizer = byte_level(rules)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, vocabulary.option("add_bos_token", rules.adds_start_token)


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    merges = _merges_by_score(vocabulary, ids)
    tokenizer = _with_spaces_spelled(ids, merges, vocabulary.option("add_space_prefix", True))
    return tokenizer, vocabulary.option("add_bos_token", True)


def _merges_by_score(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose token scores best, leftmost first: BPE, with merges by score.

    Gemma's tokens have over a million places to cut, so the loops over them are the interpreter's own.
    """
    types, joinable = vocabulary.types, (TokenType.NORMAL, TokenType.UNUSED)
    tokens = sorted((token for token, id in ids.items() if types[id] in joinable), key=len)
    lengths, scores = list(map(len, tokens)), np.array(vocabulary.scores())[list(map(ids.__getitem__, tokens))]
    merges: list[tuple[str, str]] = []
    merge_scores, end = [scores[:0]], bisect_right(lengths, _LONGEST_TOKEN)
    # Among equal scores, as runs of spaces have, the longer left part was begun further left.
    for cut in reversed(range(1, _LONGEST_TOKEN)):
        longer = slice(bisect_right(lengths, cut), end)
        lefts = list(map(itemgetter(slice(cut)), tokens[longer]))
        has_left = list(map(ids.__contains__, lefts))
        rights = list(map(itemgetter(slice(cut, None)), compress(tokens[longer], has_left)))
        has_both = list(map(ids.__contains__, rights))
        merges += compress(zip(compress(lefts, has_left), rights, strict=True), has_both)
        merge_scores.append(scores[longer][np.array(has_left, bool)][np.array(has_both, bool)])
    return list(map(merges.__getitem__, np.argsort(-np.concatenate(merge_scores), kind="stable").tolist()))


def _gemma4(vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    tokenizer = _with_spaces_spelled(ids, _listed_merges(vocabulary, ids), adds_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return tokenizer, True  # early files say otherwise, wrongly


def _with_spaces_spelled(ids: dict[str, int], merges: list[tuple[str, str]], adds_space: bool) -> Tokenizer:
    """A tokenizer with ▁ for a space, and a token for each byte of a character that the vocabulary lacks."""
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    before = [normalizers.Prepend("▁")] if adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = sentencepiece_decoder(adds_space)
    return tokenizer


def _listed_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """The file's merges, without those that make no token, on which the library would panic."""
    pairs = ((merge[: (space := merge.find(" ", 1))], merge[space + 1 :]) for merge in vocabulary.merges())
    return [pair for pair in pairs if pair[0] + pair[1] in ids]


def _added_tokens(vocabulary: Vocabulary, ids: dict[str, int], model_name: str) -> list[AddedToken]:
    # GGUF has no field for it, so llama.cpp too knows by the model's name that Phi-3's tokens swallow spaces.
    is_phi3 = re.search("phi-?3", model_name.lower()) is not None
    return [
        AddedToken(
            token,
            special=vocabulary.types[id] != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, id in ids.items()
        if vocabulary.types[id] in _ADDED
    ]
