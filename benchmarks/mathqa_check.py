"""Checks our MathQA scoring against lm-eval's own task, on the first questions of a local copy of the test set.

python benchmarks/mathqa_check.py mathqa_test.json [QUESTIONS]
"""

import sys
from pathlib import Path

import lm_eval
import numpy as np
from lm_eval.tasks._yaml_loader import load_yaml

from lorascope import Compute
from lorascope.data import read_examples
from lorascope.evaluation.task_metrics import compute_choice_log_likelihoods, grade_choices
from lorascope.models.tasks.causal_lm import LanguageModel

MODEL = "HuggingFaceTB/SmolLM2-135M"


def main(path, count="40"):
    task = load_yaml(Path(lm_eval.__file__).parent / "tasks/mathqa/mathqa.yaml")
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": path}}}
    task |= {"training_split": None, "validation_split": None}
    reference = lm_eval.simple_evaluate(
        "hf", f"pretrained={MODEL},dtype=float32", [task], limit=int(count), device="cpu"
    )
    samples = reference["samples"]["mathqa"]
    model = LanguageModel(MODEL, compute=Compute(precision="fp32"))
    examples = read_examples(path).value[: int(count)]
    expected = np.concatenate([[likelihood for likelihood, _ in sample["filtered_resps"]] for sample in samples])
    max_difference = np.abs(np.concatenate(compute_choice_log_likelihoods(model, examples)) - expected).max()
    agreement_count = sum(
        is_correct == sample["acc"] for is_correct, sample in zip(grade_choices(model, examples), samples, strict=True)
    )
    print(f"{agreement_count} of {len(samples)} verdicts agree; log-likelihoods differ by at most {max_difference:.1e}")
    return int(agreement_count < len(samples) or max_difference > 1e-2)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
