"""ModelGuard-W (Tang et al., 2024): the most misleading response within an L1 distance that preserves the top class."""

import numpy as np
import torch
from pydantic import Field
from scipy import sparse
from scipy.optimize import linprog
from torch import Tensor

from lorascope.extraction.defences.base import OutputPerturbation

MIN_TOP_MARGIN = 1e-4


class ModelGuard(OutputPerturbation):
    epsilon: float = Field(1.0, gt=0, le=2)

    def perturb(self, probabilities: Tensor) -> Tensor:
        return torch.tensor(np.array([self._solve_row(row) for row in probabilities.double().numpy()])).float()

    def _solve_row(self, original: np.ndarray) -> np.ndarray:
        """Return the response that minimises Σ response · log(original), by a linear program in the mass moved."""
        size = len(original)
        top = int(original.argmax())
        change = sparse.hstack([sparse.eye(size), -sparse.eye(size)], format="csr")
        others = np.delete(np.arange(size), top)
        margins = original[top] - original[others]
        solution = linprog(
            np.log(original.clip(min=1e-30)) @ change,
            A_ub=sparse.vstack([change[others] - change[[top] * len(others)], np.ones((1, 2 * size))]),
            b_ub=[*(margins - margins.clip(max=MIN_TOP_MARGIN)), self.epsilon],
            A_eq=np.ones((1, size)) @ change,
            b_eq=[0],
            bounds=[(0, None)] * size + [(0, probability) for probability in original],
        )
        return (original + change @ solution.x).clip(min=0)
