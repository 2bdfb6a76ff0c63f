"""`muster verify`'s reference on tiny models. tests/e2e runs the command."""

import pytest

from muster.cli.verify.cases import REPLY_TOKENS, Case, ReferenceRequest
from muster.workers.checkpoints.sources import open_checkpoint
from tests.support.families import prompt_of, reference_logits, save_case

pytestmark = pytest.mark.slow

PROMPT = prompt_of(100)


@pytest.fixture
def reference(monkeypatch):
    from muster.cli.verify import with_transformers

    monkeypatch.setattr(with_transformers, "_CHUNK_TOKENS", 33)
    monkeypatch.setattr(with_transformers, "_UNTIED_CHUNK_TOKENS", 16)
    return with_transformers


def scored(reference, folder, *, is_exact=True, as_texts=False):
    order = ReferenceRequest(str(folder), None, False, [len(PROMPT)], False, as_texts, is_exact, "")
    return reference.score_with_transformers(order, open_checkpoint(str(folder)), [Case("long", "", PROMPT)])


def assert_is_what_one_pass_gives(case, model):
    import torch

    ids = [case.ids[0], *(position.token_id for position in case.positions)]
    assert ids[:-REPLY_TOKENS] == case.ids
    rows = torch.from_numpy(reference_logits(model, ids[:-1])).log_softmax(-1)
    assert rows[-REPLY_TOKENS:].argmax(-1).tolist() == ids[-REPLY_TOKENS:]
    for row, position in zip(rows, case.positions, strict=True):
        assert position.logprobs == pytest.approx({id: row[id].item() for id in position.logprobs}, abs=1e-4)


@pytest.mark.parametrize("family", ["smollm3", "gemma3_text", "qwen3_5_text", "lfm2"])
def test_a_long_prompt_is_scored_in_chunks(reference, monkeypatch, tmp_path, family):
    model = save_case(tmp_path, family)
    monkeypatch.delattr(reference, "_at_once")
    (case,) = scored(reference, tmp_path)
    assert case.ids == PROMPT
    assert_is_what_one_pass_gives(case, model)


def test_longrope_is_scored_in_one_pass_since_chunks_would_mix_its_factors(reference, tmp_path):
    model = save_case(tmp_path, "phi3+longrope")
    assert_is_what_one_pass_gives(scored(reference, tmp_path)[0], model)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_moe_text"])
def test_tokens_whose_experts_tie_are_taken_out_for_an_exact_worker(reference, monkeypatch, tmp_path, family):
    model = save_case(tmp_path, family)
    monkeypatch.setattr(reference, "_TIE", 0.005)  # so that a short prompt has ties
    whole, untied = scored(reference, tmp_path, as_texts=True)
    assert whole.ids == PROMPT and not whole.is_untied and any(each.is_tied for each in whole.positions[: len(PROMPT)])
    assert untied.is_untied and 80 <= len(untied.ids) < len(PROMPT)
    assert not any(each.is_tied for each in untied.positions[: len(untied.ids)])
    assert_is_what_one_pass_gives(untied, model)
    assert scored(reference, tmp_path, is_exact=False) == [whole]


def test_most_of_a_prompt_is_kept_even_if_every_token_ties(reference, monkeypatch, tmp_path):
    save_case(tmp_path, "granitemoe")
    monkeypatch.setattr(reference, "_TIE", 10.0)
    assert scored(reference, tmp_path)[0].ids == PROMPT[20:]
