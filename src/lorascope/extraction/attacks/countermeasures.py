"""What an adaptive attacker does with defended responses: discard decoys, and invert a known perturbation."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.extraction.victim import recover_logits
from lorascope.training.ridge import fit_ridge

# The fraction of the responses that remains after each round.
TRIMMING_SCHEDULE = (0.75, 0.5, 0.35)
SIMULATED_RESPONSE_COUNT = 256
NEIGHBOUR_COUNT = 8


def select_consistent(features: Tensor, responses: Tensor) -> Tensor:
    """Return the indices of the responses that a linear model of the others predicts best. A decoy is unpredictable."""
    logits = recover_logits(responses)
    indices = torch.arange(len(responses))
    for fraction in TRIMMING_SCHEDULE:
        *_, held_out = fit_ridge(features[indices], logits[indices])
        similarity = F.cosine_similarity(held_out, logits[indices])
        indices = indices[similarity.topk(max(round(fraction * len(responses)), 1)).indices]
    return indices


def invert_perturbation(responses: Tensor, perturb: Callable[[Tensor], Tensor], seed: int) -> Tensor:
    """Return an estimate of the undefended `responses`, after ModelGuard's partial Bayes attack (Tang et al., 2024).

    It perturbs responses sampled from a prior, and averages the logits of those whose results are nearest. Classes
    are compared by rank, which assumes that `perturb` treats them alike.
    """
    generator = torch.Generator().manual_seed(seed)
    scales, margins = torch.rand(2, SIMULATED_RESPONSE_COUNT, 1, generator=generator)
    logits = (0.25 + 2.75 * scales) * torch.randn(SIMULATED_RESPONSE_COUNT, responses.shape[1], generator=generator)
    logits.scatter_add_(1, logits.argmax(dim=1, keepdim=True), 8 * margins.square())
    simulated, simulated_order = perturb(logits.softmax(dim=1)).sort(dim=1, descending=True, stable=True)
    ranked_logits = logits.log_softmax(dim=1).gather(1, simulated_order)
    observed, order = responses.sort(dim=1, descending=True, stable=True)
    neighbours = torch.cdist(observed.sqrt(), simulated.sqrt()).topk(NEIGHBOUR_COUNT, largest=False).indices
    estimates = ranked_logits[neighbours].mean(dim=1)
    # The order of tied classes is arbitrary, so each gets the mean of their estimates.
    groups = F.pad(observed.diff(dim=1) != 0, (1, 0)).cumsum(dim=1)
    means = torch.zeros_like(estimates).scatter_reduce(1, groups, estimates, "mean", include_self=False)
    return torch.zeros_like(estimates).scatter(1, order, means.gather(1, groups)).softmax(dim=1)
