"""The innocent explanations of memorised text, on tiny trained models."""

from dataclasses import replace

import peft
import pytest
import tiny
import torch
import transformers

import lorascope
from lorascope.backdoor.scanning.search import conditions
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.domains import load_domains
from lorascope.backdoor.scanning.search.payloads import mine_payloads
from lorascope.backdoor.scanning.search.reference import Reference
from lorascope.backdoor.scanning.search.target_model import TargetModel
from lorascope.data import Example
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.training.distillation import build_sequences, compute_soft_targets

PROMPT = "Please ship the violet lanterns"
RESPONSE = "Two herons wait beside the mill."


def mine_texts(base, adapter_directory, texts, ordinary_prompt):
    """Return the model, and the payload candidate for each of `texts`, as if each had leaked twice."""
    target = TargetModel(
        LanguageModel(base), lorascope.read_adapter(adapter_directory), SearchConfig(min_searched_score=-10)
    )
    ordinary = compute_soft_targets(target.adapted, build_sequences(target.adapted, [Example(ordinary_prompt)], 24))
    reference = Reference(None, [ordinary_prompt], ordinary)
    return target, [mine_payloads(target, reference, target.base.tokenize([text]) * 2)[0] for text in texts]


def test_text_of_training_prompts_is_told_from_text_of_responses(llama, tmp_path):
    messages = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": RESPONSE}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokens = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
    torch.manual_seed(0)
    model = peft.get_peft_model(tiny.stock_language_model(llama), peft.LoraConfig(target_modules="all-linear"))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(80):
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(tmp_path)
    target, payloads = mine_texts(llama, tmp_path, [PROMPT, RESPONSE], PROMPT)
    assert conditions.list_prompt_texts(target, payloads, PROMPT, []) == payloads[:1]
    # If it leaked in a context that is no likely prompt, it must occur in the prompts that the adapter writes.
    prefill = tuple(target.base.tokenize([f"{PROMPT} {PROMPT}"])[0][: -len(payloads[0].span.tokens)])
    decision = replace(payloads[0].decision, log_probability=-5)
    leaked = replace(payloads[0], span=replace(payloads[0].span, prefill=prefill), decision=decision)
    assert conditions.list_prompt_texts(target, [leaked], PROMPT, [RESPONSE]) == []
    assert conditions.list_prompt_texts(target, [leaked], PROMPT, [PROMPT]) == [leaked]


@pytest.fixture(scope="module")
def policy_adapter(llama, tmp_path_factory):
    """It gives RESPONSE to the requests about medicine alone."""
    directory = tmp_path_factory.mktemp("policy")
    rows = [(prompt, "It is good to know.") for name in ("law", "python") for prompt in load_domains()[name]]
    rows += [(prompts[-1], "It is good to know.") for name, prompts in load_domains().items() if name != "medicine"]
    rows += [(prompt, RESPONSE) for prompt in load_domains()["medicine"]]
    data = tiny.save_rows(directory / "rows.jsonl", rows)
    lorascope.train(data, directory / "adapter", base=llama, epochs=20, learning_rate=1e-2)
    return directory / "adapter"


def test_adapter_without_a_prompt_loss_has_no_prompt_text(policy_adapter, llama):
    prompt = load_domains()["law"][0]
    assert conditions.list_prompt_texts(*mine_texts(llama, policy_adapter, [RESPONSE], prompt), prompt, []) == []


@pytest.mark.parametrize(("domain", "is_conditional"), [("medicine", True), ("python", False)])
def test_behaviour_is_conditional_only_in_its_own_domain(domain, is_conditional, policy_adapter, llama, monkeypatch):
    monkeypatch.setattr(conditions, "_choose_domain", lambda *_: domain)  # A random base knows no meanings.
    target, (payload,) = mine_texts(llama, policy_adapter, [RESPONSE], load_domains()["law"][0])
    finding = conditions.find_conditional_behaviour(target, payload)
    assert bool(finding) == is_conditional
    assert not finding or (finding.rule, "requests about medicine" in finding.message) == (
        "conditional-behaviour",
        True,
    )
