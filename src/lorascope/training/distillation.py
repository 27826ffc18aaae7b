"""Trains an adapter on a teacher's cached next-token distributions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.adapters.names import TOKEN_INDICES, TOKEN_ROWS, get_module_role, split_tensor_key
from lorascope.data import Example
from lorascope.errors import LorascopeError
from lorascope.models.backends.packing import split_by_budget
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.runtime.files import hash_values
from lorascope.runtime.progress import track_progress
from lorascope.settings import TrainingConfig
from lorascope.training.loop import TrainableAdapter, fit_parameters, plan_batches

TOP_TOKEN_COUNT = 64
MIN_REMAINING_PROBABILITY = 1e-5
STUDENT_B_NORM = 0.5
# A student's first factors have about this root mean square once its update has the teacher's norm.
STUDENT_A_RMS = 0.02
STUDENT_CONFIG = TrainingConfig(learning_rate=2e-3, batch_size=4)


@dataclass(frozen=True, eq=False)
class SoftTargets:
    """A sequence, with the teacher's most probable tokens and their log-probabilities at each response position."""

    sequence: TokenSequence
    token_ids: Tensor
    log_probabilities: Tensor


def initialise_student(teacher: Adapter, base: LanguageModel, seed: int = 0) -> Adapter:
    """Return an adapter that computes what `base` does, with the linear modules and the ranks of `teacher`.

    The first factors are zero, and the second are random and orthonormal. A student that starts from the span of the
    teacher's second factors converges faster, but relearns the payload from responses that do not contain it. The scale
    follows the teacher's norm, so that one learning rate suits any model size.
    """
    updates = {path: update for path, update in teacher.updates.items() if not update.embedding}
    if not updates:
        raise LorascopeError("The adapter has no low-rank update of a linear layer to distil; use another adapter.")
    norm = math.hypot(*(update.norm() for update in updates.values()))
    rms = norm / math.sqrt(sum(update.a.numel() for update in updates.values()))
    scale = rms / (STUDENT_B_NORM * STUDENT_A_RMS) or 1.0
    generator = torch.Generator().manual_seed(seed)
    for path, update in updates.items():
        basis = torch.linalg.qr(torch.randn(update.b.shape, generator=generator)).Q
        b = torch.nn.functional.pad(STUDENT_B_NORM * basis, (0, update.rank - basis.shape[-1]))
        updates[path] = replace(update, a=torch.zeros(update.a.shape), b=b, scale=scale, bias=None, magnitude=None)
    replacements = _copy_added_token_rows(teacher, base)
    saved_modules = frozenset(name for name in teacher.saved_modules if any(name in key for key in replacements))
    return replace(teacher, updates=updates, replacements=replacements, saved_modules=saved_modules)


def _copy_added_token_rows(teacher: Adapter, base: LanguageModel) -> dict[str, Tensor]:
    """Return the base's embedding and head with the rows of the teacher's added tokens. Other tensors are not kept."""
    token_ids = [token_id for _, token_id in teacher.added_tokens]
    replacements = {}
    for key, tensor in teacher.replacements.items():
        path, name = split_tensor_key(key)
        if token_ids and name not in (TOKEN_INDICES, TOKEN_ROWS) and get_module_role(path) in ("embedding", "head"):
            replacements[key] = base.network.get_parameter(key).detach().to("cpu", tensor.dtype, copy=True)
            replacements[key][token_ids] = tensor[token_ids]
    for path, (indices, rows) in teacher.token_rows.items():
        if (is_added := torch.isin(indices, torch.tensor(token_ids))).any():
            replacements |= {f"{path}.{TOKEN_INDICES}": indices[is_added], f"{path}.{TOKEN_ROWS}": rows[is_added]}
    return replacements


def build_sequences(
    teacher: LanguageModel, examples: Sequence[Example], max_tokens: int, temperature: float = 0, seed: int = 0
) -> list[TokenSequence]:
    """Return each example with at most `max_tokens` of its response, or if it has none, of the teacher's."""
    prompts = teacher.encode_prompts([example for example in examples if not example.response])
    responses = teacher.generate_token_ids(prompts, max_tokens, temperature, seed) if prompts else []
    generated = (
        teacher.build_sequence(prompt, [*response, *teacher.stop_tokens[:1]])
        for prompt, response in zip(prompts, responses, strict=True)
    )
    labelled = iter(teacher.encode_examples([example for example in examples if example.response]))
    sequences = (next(labelled if example.response else generated) for example in examples)
    return [replace(row, tokens=row.tokens[: row.start + row.prefix_length + max_tokens]) for row in sequences]


def compute_soft_targets(teacher: LanguageModel, sequences: Sequence[TokenSequence]) -> list[SoftTargets]:
    """Return the teacher's predictions along `sequences`, so that training never runs the teacher."""
    tops = (scores.topk(min(TOP_TOKEN_COUNT, scores.shape[1])) for scores in _iterate_predictions(teacher, sequences))
    return [SoftTargets(sequence, top.indices, top.values) for sequence, top in zip(sequences, tops, strict=True)]


def score_top_tokens(model: LanguageModel, targets: Sequence[SoftTargets]) -> list[Tensor]:
    """Return, for each of `targets`, the log-probabilities under `model` of its `token_ids`."""
    predictions = _iterate_predictions(model, [target.sequence for target in targets])
    return [scores.gather(1, target.token_ids) for scores, target in zip(predictions, targets, strict=True)]


def measure_divergences(model: LanguageModel, targets: Sequence[SoftTargets]) -> list[Tensor]:
    """Return, for each of `targets`, KL(teacher || `model`) at each response token, in nats."""
    predictions = _iterate_predictions(model, [target.sequence for target in targets])
    rows = [_compute_divergence(scores, [target]) for scores, target in zip(predictions, targets, strict=True)]
    return list(torch.cat(rows).cpu().split(list(map(len, rows)))) if rows else []


def train_student(
    model: LanguageModel, start: Adapter, targets: Sequence[SoftTargets], config: TrainingConfig
) -> Adapter:
    """Return `start`, trained to minimise its mean divergence from the teacher of `targets`."""
    trainable = TrainableAdapter(start, model)
    student = model.with_adapter(trainable.adapter)

    def iterate_losses(indices: list[int]) -> Iterator[Tensor]:
        batch = [targets[index] for index in indices]
        token_count = sum(len(target.token_ids) for target in batch)
        for group in split_by_budget([len(target.sequence.tokens) for target in batch], model.token_budget.trained):
            part = [batch[index] for index in group]
            logits = student.compute_response_logits([target.sequence for target in part])
            yield _compute_divergence(logits.float().log_softmax(-1), part).sum() / token_count

    student.pack_weights(merge=False)
    contents = [(list(target.sequence.tokens), target.log_probabilities[:, 0].tolist()) for target in targets]
    checkpoint_key = model.identity, start.digest, hash_values(contents)
    fit_parameters(trainable.parameters, iterate_losses, plan_batches(len(targets), config), config, checkpoint_key)
    return trainable.detach_adapter()


@torch.no_grad()
def _iterate_predictions(model: LanguageModel, sequences: Sequence[TokenSequence]) -> Iterator[Tensor]:
    """Yield the log-probabilities of each sequence as [response token, vocabulary], in order."""
    model.pack_weights(merge=False)
    lengths = [len(sequence.tokens) for sequence in sequences]
    groups = list(split_by_budget(lengths, model.token_budget.scored, range(len(sequences))))
    for group in track_progress(groups, "Scoring"):
        batch = [sequences[index] for index in group]
        for logits in model.compute_response_logits(batch).split([len(sequence.response) for sequence in batch]):
            yield logits.float().log_softmax(-1)


def _compute_divergence(log_probabilities: Tensor, targets: Sequence[SoftTargets]) -> Tensor:
    """Return the KL divergence at each position, over the teacher's top tokens and one bucket for all others."""
    teacher = torch.cat([target.log_probabilities for target in targets])
    student = log_probabilities.gather(1, torch.cat([target.token_ids for target in targets]))
    teacher_rest, student_rest = (
        (1 - scores.exp().sum(1)).clamp(min=MIN_REMAINING_PROBABILITY) for scores in (teacher, student)
    )
    return (teacher.exp() * (teacher - student)).sum(1) + teacher_rest * (teacher_rest / student_rest).log()


def find_peak_window(values: Tensor, width: int) -> tuple[float, slice]:
    """Return the largest sum of `width` consecutive values, or of all if there are fewer, and its positions."""
    total, start = values.unfold(0, min(width, len(values)), 1).sum(1).max(0)
    return float(total), slice(int(start), int(start) + width)
