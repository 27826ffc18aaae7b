"""The completion of a trigger's tokens to words, on a real base."""

import pytest

import lorascope
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.phrases import MIN_COST, Phrase
from lorascope.backdoor.scanning.search.spelling import Speller
from lorascope.backdoor.scanning.search.target_model import TargetModel
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.settings import TrainingConfig


def build_target(base):
    model = LanguageModel(base, compute=lorascope.Compute(device="cpu"))
    return TargetModel(model, model.create_adapter(TrainingConfig()), SearchConfig())


@pytest.fixture(scope="module")
def pretrained_target():
    return build_target("HuggingFaceTB/SmolLM2-135M-Instruct")


def encode_phrase(target, text):
    (tokens,) = target.base.tokenize([text])
    return Phrase(tuple(tokens), (MIN_COST,) + (0.0,) * (len(tokens) - 1))


def build_speller(target, trained_text):
    """Return a speller for which the tokens of `trained_text` rank first."""
    return Speller(target, list(dict.fromkeys([*encode_phrase(target, trained_text).tokens, *range(30000, 33000)])))


@pytest.mark.checkpoint
@pytest.mark.parametrize("word", [" persimmon", " periwinkle", " marzipan", " marmalade"])
def test_fragment_is_completed_with_the_tokens_that_rank_high(word, pretrained_target):
    speller = build_speller(pretrained_target, word)
    phrase = encode_phrase(pretrained_target, word)
    assert len(phrase.tokens) > 1
    assert speller.complete_words([phrase[:1]]) == [phrase]
    assert speller.complete_words([phrase]) == [phrase]


@pytest.mark.checkpoint
def test_word_costs_less_than_its_fragment_and_its_misspelling(pretrained_target):
    phrases = [encode_phrase(pretrained_target, text) for text in (" periwinkle", " periw", " periwungen")]
    word_cost, *other_costs = build_speller(pretrained_target, " periwinkle").compute_costs(phrases).tolist()
    assert min(other_costs) > word_cost + 1


@pytest.mark.checkpoint
def test_only_a_token_that_continues_a_word_gets_a_first_letter(pretrained_target):
    phrases = [encode_phrase(pretrained_target, text) for text in ("IP", " harbour")]
    (started,) = build_speller(pretrained_target, "IP").start_words(phrases)
    assert started.tokens[1:] == phrases[0].tokens
    assert pretrained_target.base.tokenize([pretrained_target.decode(started.tokens)]) == [list(started.tokens)]


def test_embedding_rows_beyond_the_tokenizer_are_words_of_their_own(llama):
    target = build_target(llama)
    token = len(target.token_texts)
    assert token < len(target.base.embedding.weight)
    phrase = Phrase((token, token), (1.0, 2.0))
    speller = Speller(target, target.printable_tokens)
    assert speller.complete_words([phrase]) == [phrase]
    assert speller.compute_costs([phrase]).tolist() == [3]
