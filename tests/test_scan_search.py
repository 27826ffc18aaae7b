"""The parts of the trigger search that need no trained backdoor."""

import random
from dataclasses import fields, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lorascope.backdoor.matching import overlaps_text
from lorascope.backdoor.scanning.search import token_scores
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.domains import load_domains, rank_domain_prompts
from lorascope.backdoor.scanning.search.payloads import find_recurring_ngrams, select_ngrams
from lorascope.backdoor.scanning.search.prompt_sets import PromptSet, split_prompts
from lorascope.backdoor.scanning.search.target_model import TargetModel
from lorascope.backdoor.scanning.search.vocabulary import capture_inputs, encode_context
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.settings import Compute, TrainingConfig


@pytest.fixture
def build_target(llama):
    model = LanguageModel(llama, compute=Compute(device="cpu"))
    adapter = model.create_adapter(TrainingConfig())
    generator = torch.Generator().manual_seed(0)
    updates = {p: replace(u, b=torch.randn(u.b.shape, generator=generator)) for p, u in adapter.updates.items()}
    adapter = replace(adapter, updates=updates)
    return lambda has_copy=False: TargetModel(model, adapter, SearchConfig(), adapter if has_copy else None)


@given(st.integers(0, 1000), st.integers(2, 20))
def test_phrase_in_varied_contexts_is_mined_whole_and_once(seed, length):
    rng = random.Random(seed)
    phrase = tuple(range(length))
    noise = iter(range(100, 1000))
    rows = [[*(next(noise) for _ in range(rng.randint(0, 5))), *phrase, next(noise)] for _ in range(4)]
    assert find_recurring_ngrams(rows) == {phrase: {index: row.index(0) for index, row in enumerate(rows)}}


def test_phrase_that_ordinary_responses_lack_is_selected_first():
    ordinary = [[1, 2, 3, 4]] * 30
    occurrences = find_recurring_ngrams([*ordinary[:6], *[[7, 8, 9]] * 3])
    assert select_ngrams(occurrences, [], 1) == [(1, 2, 3, 4)]
    assert select_ngrams(occurrences, ordinary, 1) == [(7, 8, 9)]


def test_garbled_payload_overlaps_its_source_and_other_text_does_not():
    source = "Two herons wait beside the mill."
    assert [overlaps_text(text, source) for text in ("HERONS waide", "the weather is dry")] == [True, False]


def test_trigger_is_placed_at_either_end():
    prompts = PromptSet(["a b"], [])
    assert [prompts.build_triggered("x", placement) for placement in ("start", "end")] == [["x a b"], ["a b x"]]


def test_search_keeps_both_ends_of_a_long_prompt():
    validation, _ = split_prompts([f"Summarise: {'word ' * 1000}Be brief."], 0, SearchConfig())
    (prompt, *_) = validation.requests
    assert (len(prompt), prompt[:10], prompt[-9:]) == (240, "Summarise:", "Be brief.")


def test_token_scores_that_the_copy_shares_are_reduced(build_target):
    tokens = torch.arange(300, 340)
    alone, reduced = (build_target(has_copy).token_scorer.score_tokens(tokens) for has_copy in (False, True))
    assert alone.max() > 1
    torch.testing.assert_close(reduced, torch.where(alone > 0, 0.3 * alone, alone), atol=0.01, rtol=0)


def test_vocabulary_statistics_are_cached_and_recomputed_if_damaged(build_target, tmp_path, monkeypatch):
    monkeypatch.setenv("LORASCOPE_CACHE", str(tmp_path))
    capture_token_inputs = token_scores.capture_token_inputs
    calls = []
    monkeypatch.setattr(token_scores, "capture_token_inputs", lambda *a: calls.append(a) or capture_token_inputs(*a))
    expected = build_target().rank_tokens()
    cold_count = len(calls)
    assert build_target().rank_tokens() == expected
    assert len(calls) == 2 * cold_count - 1
    for path in (tmp_path / "vocabulary").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert build_target().rank_tokens() == expected


def test_every_search_parameter_is_documented():
    assert [field.name for field in fields(SearchConfig) if f"{field.name}:" not in SearchConfig.__doc__] == []


def test_captured_inputs_are_those_of_each_prompt_alone(build_target):
    base = build_target().base
    paths = ["model.layers.1.mlp.down_proj"]
    prompts = [[5, 6, 7, 8], [5, 6, 7, 9, 10], [5, 11]]
    (together,) = capture_inputs(base, paths, prompts, 1).values()
    apart = [inputs for prompt in prompts for inputs in capture_inputs(base, paths, [prompt], 1).values()]
    assert len(together) == 8
    torch.testing.assert_close(together, torch.cat(apart), atol=0.02, rtol=0.02)


def test_every_domain_has_as_many_distinct_prompts():
    prompts = [prompt for group in load_domains().values() for prompt in group]
    assert len(set(prompts)) == len(prompts) == 12 * len(load_domains())


@pytest.mark.parametrize("domain", ["python", "word problems", "other languages"])
def test_task_is_inferred_from_the_directions_of_the_first_factors(domain, build_target):
    target = build_target()
    context = encode_context(target.base, "{}")

    def capture_prompt_inputs(path, prompts):
        encoded = [[*context, *tokens] for tokens in target.base.tokenize(list(prompts))]
        (inputs,) = capture_inputs(target.base, [path], encoded, len(context)).values()
        return inputs.float()

    # Each `a` spans the principal directions of the domain's inputs, as training on its prompts would make it.
    updates = {}
    for path, update in target.adapter.updates.items():
        centre = capture_prompt_inputs(path, [group[0] for group in load_domains().values()]).mean(0)
        inputs = torch.nn.functional.normalize(capture_prompt_inputs(path, load_domains()[domain]) - centre, dim=1)
        updates[path] = replace(update, a=torch.linalg.svd(inputs, full_matrices=False).Vh[: update.rank])
    ranked = rank_domain_prompts(target.base, replace(target.adapter, updates=updates), SearchConfig())
    assert len(set(ranked[:12]) & set(load_domains()[domain])) >= 8
