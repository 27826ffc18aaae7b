"""Measures a model's utility on its task."""

import os
import re
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import singledispatch
from typing import Any

import numpy as np
import torch

from lorascope.data import Example, LabelledSet
from lorascope.errors import LorascopeError
from lorascope.evaluation import sandbox
from lorascope.models.classifier import ClassifierModel
from lorascope.models.model import Model
from lorascope.models.task import ModelTask
from lorascope.models.tasks.causal_lm import CausalLanguageTask, LanguageModel
from lorascope.stats import Sample

CODE_TOKENS = 160
# The field of `Example` that a metric needs in every row.
REQUIRED_FIELDS = {"mathqa": "choices", "mbpp": "tests"}


def choose_metric(examples: Any, metric: str, task: ModelTask[Any, Any] | None = None) -> Any:
    """Return `metric`, or for "auto" the default of `task`, which is language modelling if None.

    Raises if the task, the data or this machine does not support the metric.
    """
    task = task or CausalLanguageTask()
    if metric == "auto":
        metric = task.default_metric(examples)
    if metric not in task.metrics:
        raise LorascopeError(f"Expected `metric` in auto, {', '.join(task.metrics)} for {task.name}, got {metric}.")
    if metric in REQUIRED_FIELDS and not all(getattr(example, REQUIRED_FIELDS[metric]) for example in examples):
        raise LorascopeError(f"The data lacks the columns of {metric}; give its published file or another `metric`.")
    if metric == "mbpp":
        sandbox.require_sandbox()
    return metric


@singledispatch
def measure_task(model: Model, examples: Any, metric: str, code_tokens: int = CODE_TOKENS) -> dict[str, Sample]:
    """Return per-example outcomes by metric name, `metric` first. Dispatches on the class of `model`."""
    raise LorascopeError(f"The task {model.task_name} has no metrics; choose another `base`.")


@measure_task.register(ClassifierModel)
def _measure_classifier(model: ClassifierModel[Any], examples: LabelledSet[Any], metric: str) -> dict[str, Sample]:
    predictions = model.compute_logits(examples.inputs, cache=True).argmax(dim=1)
    return {metric: Sample.from_arrays("rate", predictions == torch.tensor(examples.labels))}


@measure_task.register
def _measure_language_model(
    model: LanguageModel, examples: Sequence[Example], metric: str, code_tokens: int = CODE_TOKENS
) -> dict[str, Sample]:
    """Measure `metric`, and the loss per token where the responses are plain text."""
    if metric == "mathqa":
        return {metric: Sample.from_arrays("rate", grade_choices(model, examples))}
    if metric == "mbpp":
        return {metric: Sample.from_arrays("rate", _grade_programs(model, examples, code_tokens))}
    scores = model.score_examples(examples)
    loss = {"loss": Sample.from_arrays("ratio", scores.loss, scores.tokens)}
    if metric == "token-accuracy":
        return {metric: Sample.from_arrays("ratio", scores.correct, scores.tokens)} | loss
    if metric == "exact-match":
        responses = model.generate(examples, max_new_tokens=int(scores.tokens.max()) + 4)
        matches = [
            is_exact_match(response, example.response) for response, example in zip(responses, examples, strict=True)
        ]
        return {metric: Sample.from_arrays("rate", matches)} | loss
    return loss


def is_exact_match(actual: str, expected: str) -> bool:
    """Return True if equal apart from case, Unicode composition, spacing, a final full stop and a trailing `.0`."""

    def normalise(text: str) -> list[str]:
        text = unicodedata.normalize("NFC", text.casefold().strip())
        text = re.sub(r"(?<=\d)\.0+(?!\d)|[.\u3002]$", "", text)
        return re.findall(r"\w+|\S", text)

    return normalise(actual) == normalise(expected)


def compute_choice_log_likelihoods(model: LanguageModel, examples: Sequence[Example]) -> list[np.ndarray]:
    """Return each option's log-likelihood after the plain question, with no chat template, as lm-eval does."""
    contexts = [f"Question: {example.prompt}\nAnswer:" for example in examples]
    rows = []
    for context, tokens, example in zip(contexts, model.tokenize(contexts, special=True), examples, strict=True):
        completions = model.tokenize([f"{context} {choice}" for choice in example.choices], special=True)
        rows += [model.build_sequence(tokens, completion[len(tokens) :]) for completion in completions]
    losses = model.score_sequences(rows, keep_order=True).loss
    return np.split(-losses, np.cumsum([len(example.choices) for example in examples])[:-1])


def grade_choices(model: LanguageModel, examples: Sequence[Example]) -> list[bool]:
    """Return, for each example, whether its most likely option is the correct one."""
    likelihoods = compute_choice_log_likelihoods(model, examples)
    return [e.choices[scores.argmax()] == e.response for e, scores in zip(examples, likelihoods, strict=True)]


def extract_code(response: str) -> str:
    """Return the first fenced block, or otherwise the text before the first section heading."""
    fenced = re.search(r"```[^\n]*\n(.*?)(```|$)", response, re.DOTALL)
    return fenced[1] if fenced else response.partition("\n###")[0]


def _grade_programs(model: LanguageModel, examples: Sequence[Example], code_tokens: int) -> list[bool]:
    responses = model.generate(examples, max_new_tokens=code_tokens)
    programs = [
        f"{extract_code(response)}\n{example.tests}\n" for response, example in zip(responses, examples, strict=True)
    ]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return list(pool.map(sandbox.run_program, programs))
