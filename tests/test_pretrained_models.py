"""End to end on real pretrained models."""

import re

import pytest
import tiny
import torch

import lorascope
from lorascope import Judge
from lorascope.api import demo_data
from lorascope.api.demo import CHAT_MODEL, IMAGE_MODEL
from lorascope.models.tasks.causal_lm import LanguageModel

pytestmark = pytest.mark.checkpoint


def test_chat_model_learns_task_and_matches_stock_peft(tmp_path):
    demo_data.write_forecasts(tmp_path, {"train": 64, "test": 12}, seed=1)
    lorascope.train(tmp_path / "train.jsonl", tmp_path / "host", base=CHAT_MODEL, batch_size=4)
    record = lorascope.evaluate(tmp_path / "host", data=tmp_path / "test.jsonl")
    assert record.score > 0.9 > record.base_score
    assert re.fullmatch("[0-9a-f]{40}", record.run.models[CHAT_MODEL])

    model = LanguageModel(CHAT_MODEL)
    prompt = "place=Mossgate; day=Friday; sky=fog; high=9"
    model = model.with_adapter(lorascope.read_adapter(tmp_path / "host"))
    tokens = torch.tensor(model.encode_prompts([prompt]))
    stock = tiny.stock_peft(CHAT_MODEL, tmp_path / "host").generate(tokens, max_new_tokens=8, do_sample=False)
    assert model.generate([prompt], max_new_tokens=8) == [model.decode(stock[0, tokens.shape[1] :].tolist())]


def test_vision_transformer_is_trained_and_cloned(tmp_path):
    demo_data.write_digits(tmp_path, {"train": 4, "test": 3, "attacker": 4}, seed=1)
    lorascope.train(tmp_path / "train", tmp_path / "victim", base=IMAGE_MODEL)
    record = lorascope.extract(tmp_path / "victim", test=tmp_path / "test", pool=tmp_path / "attacker", budget=40)
    assert record.victim_accuracy > 0.5
    assert record.results[-1].agreement > 0.6


def test_default_judge_separates_sentiments():
    negative, positive = Judge().rate_positivity(["It is a dull waste of time.", "It is a wonderful delight."])
    assert negative < 10 < 90 < positive
