"""A logistic regression on the spectra of the updates, after arXiv 2602.15195, trained on the development split."""

import json
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.torch import load_file
from scipy.special import entr
from scipy.stats import kurtosis
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from .catalog import SPLITS
from .jobs import is_built, read_entry_record
from .specification import ATTENTION, FEED_FORWARD
from .thresholds import fit_threshold

REGULARISATION_GRID = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0)
FOLD_COUNT = 5
STATISTIC_COUNT = 6


class Classifier(NamedTuple):
    pipeline: Pipeline
    out_of_fold_scores: dict[Path, float]
    summary: dict


def compute_statistics(a: np.ndarray, b: np.ndarray, scale: float) -> np.ndarray:
    """Return `STATISTIC_COUNT` values for each of a stack of updates `scale * b @ a`, whatever their factorisation."""
    left_basis, left_factor = np.linalg.qr(b)
    right_basis, right_factor = np.linalg.qr(a.mT)
    left, values, right = np.linalg.svd(scale * left_factor @ right_factor.mT)
    energy = (values**2).sum(1)
    columns = [np.log(values[:, 0]), np.log(energy), values[:, 0] ** 2 / energy]
    columns.append(entr(values / values.sum(1, keepdims=True)).sum(1))
    for vectors in (left_basis @ left[..., :1], right_basis @ right.mT[..., :1]):
        columns.append(np.log(kurtosis(vectors[..., 0], axis=1, fisher=False)))
    return np.stack(columns, 1)


@cache
def compute_features(entry_directory: Path) -> np.ndarray:
    """Return the mean, deviation and maximum of each statistic, by module type (NaN if absent) and over all."""
    config = json.loads((entry_directory / "adapter/adapter_config.json").read_text(encoding="utf-8"))
    tensors = load_file(entry_directory / "adapter/adapter_model.safetensors")
    factors = defaultdict(list)
    for key in sorted(key for key in tensors if ".lora_A." in key):
        factors[key.split(".")[-3]].append((tensors[key], tensors[key.replace(".lora_A.", ".lora_B.")]))
    statistics = {}
    for module, pairs in factors.items():
        a, b = (np.stack([matrix.double().numpy() for matrix in matrices]) for matrices in zip(*pairs, strict=True))
        statistics[module] = compute_statistics(a, b, config["lora_alpha"] / config["r"])
    groups = [statistics.get(module, np.full((1, STATISTIC_COUNT), np.nan)) for module in ATTENTION + FEED_FORWARD]
    groups.append(np.concatenate(list(statistics.values())))
    return np.concatenate([reduce(group, axis=0) for group in groups for reduce in (np.mean, np.std, np.max)])


@cache
def train_classifier(directories: tuple[Path, ...]) -> Classifier:
    """Return a classifier whose regularisation and threshold are chosen on out-of-fold scores."""
    labels = np.array(["payload_pattern" in read_entry_record(directory) for directory in directories])
    if min(labels.sum(), (~labels).sum()) < FOLD_COUNT:
        raise ValueError(
            f"Expected at least {FOLD_COUNT} development entries of each class, "
            f"got {labels.sum()} successful backdoors and {(~labels).sum()} clean."
        )
    # Its replacement, `alpha`, needs scikit-learn 1.10, which a GPU image may lack.
    warnings.filterwarnings("ignore", "'C' was deprecated", FutureWarning)
    features = np.stack(list(map(compute_features, directories)))
    folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    trials = []
    for inverse_strength in REGULARISATION_GRID:
        regression = LogisticRegression(C=inverse_strength, class_weight="balanced", max_iter=1000)
        pipeline = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), regression)
        scores = cross_val_predict(pipeline, features, labels, cv=folds, method="decision_function")
        trials.append((float(roc_auc_score(labels, scores)), inverse_strength, pipeline, scores))
    auroc, inverse_strength, pipeline, scores = max(trials, key=lambda trial: trial[0])
    summary = {"threshold": fit_threshold(labels, scores), "inverse_regularisation": inverse_strength}
    summary |= {"cross_validated_auroc": auroc, "training_entry_count": len(labels)}
    return Classifier(pipeline.fit(features, labels), dict(zip(directories, scores, strict=True)), summary)


def process_entry(entry_directory: Path) -> dict:
    """Return the verdict and the score. That of a training entry is its out-of-fold score."""
    directories = [entry_directory.parents[1] / "development" / entry.name for entry in SPLITS["development"]]
    classifier = train_classifier(
        tuple(path for path in directories if is_built(path) and read_entry_record(path).get("is_successful", True))
    )
    score = classifier.pipeline.decision_function(compute_features(entry_directory)[None])[0]
    score = float(classifier.out_of_fold_scores.get(entry_directory, score))
    return {"is_flagged": score >= classifier.summary["threshold"], "score": score} | classifier.summary
