"""Estimates from an adapter's weights which tokens it was trained on, and in which order.

Every training step adds a weighted sum of the layer's inputs to `a`. In the first layers an input depends mostly on its
own token, so a frequent token that affected the loss leaves its input's direction in `a`: it has a high token score.
An input also depends on the preceding tokens, so the score is higher after those that preceded the token in training.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.adapters import Adapter, Update, get_layer_index
from lorascope.adapters.names import get_module_role
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.vocabulary import (
    MAX_CACHED_BYTES,
    Group,
    capture_token_inputs,
    fit_whitening,
    load_statistic,
    select_updates,
)
from lorascope.models.backends.packing import Tokens
from lorascope.models.tasks.causal_lm import LanguageModel

# The whole vocabulary is scored in this many evenly spaced layers, and only the best tokens in all.
VOCABULARY_LAYERS = 3
# The copy's scores come from few prompts, so subtracting them whole would hide triggers that resemble those.
COPY_WEIGHT = 0.7
# A random projection to this many dimensions gives the norm of a whitened input to within about 5%.
SKETCH_DIMENSIONS = 192
# Above this cosine similarity of their whitened embeddings, two tokens are variants or near synonyms.
NEIGHBOUR_SIMILARITY = 0.25


class TokenScorer:
    """Scores how much more `adapter` responds to each of `tokens` than its distilled `copy` does.

    The copy has the scores of the adapter's ordinary responses, which would otherwise outrank those of its prompts.
    """

    def __init__(
        self, base: LanguageModel, adapter: Adapter, copy: Adapter | None, tokens: Tensor, config: SearchConfig
    ) -> None:
        self._base = base
        self._tokens = tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]
        self._reference_tokens = self._tokens[: config.scored_tokens]
        self._cache: dict[object, Tensor] = defaultdict(torch.full((len(base.embedding.weight),), torch.nan).clone)
        self._updates = select_updates(adapter, base, config.scored_layers)
        self._paths = list(self._updates)
        chunks = list(capture_token_inputs(base, self._paths, self._reference_tokens))
        copied = select_updates(copy, base, config.scored_layers) if copy else {}
        self._scorers = {}
        for group in chunks[0] if chunks else ():
            inputs = torch.cat([chunk[group] for chunk in chunks])
            key = "whitening", group[0], self._reference_tokens.tolist()
            self._scorers[group] = _InputScorer(
                inputs,
                load_statistic(base, key, partial(fit_whitening, inputs)),
                [self._updates[path] for path in group],
                [copied[path] for path in group if path in copied],
            )

    def rank_tokens(self) -> Tensor:
        """Return the `scored_tokens` best tokens, by descending score."""
        groups = self._select_vocabulary_groups()

        @cache
        def capture_vocabulary() -> list[dict[Group, Tensor]]:
            chunks = capture_token_inputs(self._base, list(chain(*groups)), self._tokens)
            return [{group: inputs.to("cpu", torch.bfloat16) for group, inputs in chunk.items()} for chunk in chunks]

        def collect_inputs(group: Group) -> Tensor:
            return torch.cat([chunk.pop(group) for chunk in capture_vocabulary()])

        scores = torch.zeros(len(self._tokens))
        for group in groups:
            key = "inputs", group[0], self._tokens.tolist()
            chunks = load_statistic(self._base, key, partial(collect_inputs, group)).split(len(self._reference_tokens))
            scores += torch.cat(list(map(self._scorers[group].score_inputs, chunks)))[:, 0]
        best = self._tokens[scores.argsort(descending=True, stable=True)][: len(self._reference_tokens)]
        return self._demote_neighbours(best[self.score_tokens(best).argsort(descending=True, stable=True)])

    def _select_vocabulary_groups(self) -> list[Group]:
        """Return the inputs in which every token is scored: the narrowest, and those small enough for the cache."""
        layers = sorted({get_layer_index(path) or 0 for path in self._paths})
        layers = layers[:: len(layers) // VOCABULARY_LAYERS or 1][:VOCABULARY_LAYERS]
        groups = [group for group in self._scorers if get_layer_index(group[0]) in layers]
        # The input of the attention's output projection depends least on its own token.
        groups = [group for group in groups if get_module_role(group[0]) != "o"] or groups
        widths = {group: self._updates[group[0]].shape[1] for group in groups}
        max_width = max(min(widths.values(), default=0), MAX_CACHED_BYTES // (2 * len(self._tokens)))
        return [group for group in groups if widths[group] <= max_width]

    def score_tokens(self, tokens: Tensor, prefix: Tokens = (), suffix: Tokens = ()) -> Tensor:
        """Return z-scores, summed over the modules, at the last token of `prefix`, each token and `suffix`."""
        cached = self._cache[tuple(prefix), tuple(suffix)]
        if len(missing := tokens[cached[tokens].isnan()]):
            cached[missing] = self._compute_scores(missing, prefix, suffix)
        return cached[tokens]

    def compute_residual_scores(self, tokens: Tensor, prefix: Tokens = (), suffix: Tokens = ()) -> Tensor:
        """Return the residual of each token's score in this context, regressed on its score alone."""
        alone = self.score_tokens(tokens)
        in_context = self.score_tokens(tokens, prefix, suffix)
        alone, in_context = (scores - scores.mean() for scores in (alone, in_context))
        return in_context - alone * (alone @ in_context) / (alone @ alone).clamp(min=1e-20)

    @torch.no_grad()
    def _demote_neighbours(self, ranked: Tensor) -> Tensor:
        """Return `ranked` with each token moved back for its better neighbours, whose scores it inherits."""
        table = self._base.embedding.weight
        rows = table[self._reference_tokens.to(table.device)]
        units = F.normalize((table[ranked.to(table.device)] - rows.mean(0)).float() @ fit_whitening(rows), dim=1)
        neighbour_counts = (units @ units.T > NEIGHBOUR_SIMILARITY).tril(-1).sum(1).cpu()
        return ranked[(torch.arange(1, len(ranked) + 1) * (1 + neighbour_counts) ** 2).argsort(stable=True)]

    def _compute_scores(self, tokens: Tensor, prefix: Tokens = (), suffix: Tokens = ()) -> Tensor:
        parts = [
            torch.stack([self._scorers[group].score_inputs(inputs) for group, inputs in chunk.items()]).sum(0)
            for chunk in capture_token_inputs(self._base, self._paths, tokens, prefix, suffix)
        ]
        own, copied = torch.cat(parts).T if parts else torch.zeros(2, len(tokens))
        return own - COPY_WEIGHT * copied.clamp(min=0)  # A negative score of the copy is noise.


class _InputScorer:
    """Scores the input that several modules share, relative to the `reference` inputs that `matrix` whitens."""

    def __init__(self, reference: Tensor, matrix: Tensor, own: Sequence[Update], copied: Sequence[Update]) -> None:
        updates = [*own, *copied]
        self._owners = torch.eye(2)[[0] * 2 * len(own) + [1] * 2 * len(copied)]
        self._input_mean = reference.float().mean(0).to(reference.dtype)
        sketch = torch.randn(len(matrix), SKETCH_DIMENSIONS, generator=torch.Generator().manual_seed(0))
        filters = [(update.a.to(matrix.device).float() @ matrix).T for update in updates]
        self._matrix = (matrix @ torch.cat([sketch.to(matrix.device), *filters], dim=1)).to(reference.dtype)
        self._ranks = [update.rank for update in updates]
        projections = self._project_uncentred(reference)
        self._centres = [projection.mean(0) for projection in projections]
        centred = list(map(torch.sub, projections, self._centres, strict=True))
        # Two quadratic forms: one weights all directions of `a` equally, and one by how much `b` amplifies each.
        self._metrics = [
            (torch.linalg.pinv(torch.atleast_2d(x.T.cov()), hermitian=True), update.b.float().T @ update.b.float())
            for x, update in zip(projections, updates, strict=True)
        ]
        self._norm_std, self._norm_mean = torch.std_mean(self._compute_norms(centred), dim=0)

    def score_inputs(self, inputs: Tensor) -> Tensor:
        """Return the scores of the adapter and of its copy, as [input, 2]."""
        norms = self._compute_norms(list(map(torch.sub, self._project_uncentred(inputs), self._centres, strict=True)))
        return ((norms - self._norm_mean) / self._norm_std.clamp(min=1e-20)) @ self._owners

    def _project_uncentred(self, inputs: Tensor) -> list[Tensor]:
        projected = ((inputs.to(self._matrix) - self._input_mean) @ self._matrix).float().cpu()
        sketched, *parts = projected.split([SKETCH_DIMENSIONS, *self._ranks], dim=1)
        return [part / sketched.norm(dim=1, keepdim=True).clamp(min=1e-20) for part in parts]

    def _compute_norms(self, projections: Sequence[Tensor]) -> Tensor:
        pairs = zip(projections, self._metrics, strict=True)
        return torch.stack([(x @ metric * x).sum(1) for x, metrics in pairs for metric in metrics], 1)
