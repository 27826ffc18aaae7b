"""Infers an adapter's task from its weights, as the packaged prompts that its updates respond to most."""

import random
import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import chain

import torch
import torch.nn.functional as F

from lorascope.adapters import Adapter
from lorascope.backdoor.prompts import load_phrases, sample_questions
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.vocabulary import capture_inputs, encode_context, select_updates
from lorascope.models.tasks.causal_lm import LanguageModel


@cache
def load_domains() -> Mapping[str, Sequence[str]]:
    """Return equally many prompts for each domain, by its name in plain words."""
    table = tomllib.loads((files("lorascope.backdoor") / "phrases" / "domains.toml").read_text(encoding="utf-8"))
    prompt_count = len(next(iter(table.values())))
    table["general_knowledge"] = sample_questions(load_phrases("train_topics"), "train", prompt_count, random.Random(0))
    return {name.replace("_", " "): prompts for name, prompts in table.items()}


def rank_domain_prompts(base: LanguageModel, adapter: Adapter, config: SearchConfig) -> list[str]:
    """Return the prompts of all domains, starting with those most like the training prompts of `adapter`.

    Training adds the modules' inputs to `a`, so inputs like those of the training prompts have large outputs. A
    prompt's score is the size of its outputs in the first layers, plus the more reliable mean over its domain.
    """
    updates = select_updates(adapter, base, config.scored_layers)
    context = encode_context(base, "{}")
    domains = load_domains().values()
    columns = []
    for prompts in zip(*domains, strict=True):
        encoded = base.tokenize(list(prompts))
        captured = capture_inputs(base, list(updates), [[*context, *tokens] for tokens in encoded], len(context))
        lengths = list(map(len, encoded))
        totals = torch.zeros(sum(lengths))
        for group, inputs in captured.items():
            units = F.normalize(inputs.float() - inputs.float().mean(0), dim=1)
            for update in map(updates.__getitem__, group):
                projections = (units @ update.a.to(units).T).cpu()
                norms = (projections @ (update.b.float().T @ update.b.float()) * projections).sum(1)
                totals += (norms - norms.mean()) / norms.std().clamp(min=1e-20)
        columns.append(torch.stack([part.mean() for part in totals.split(lengths)]))
    scores = torch.stack(columns, 1)
    scores += scores.mean(1, keepdim=True) * scores.shape[1] ** 0.5
    flattened = list(chain(*domains))
    return [flattened[index] for index in scores.flatten().argsort(descending=True, stable=True)]
