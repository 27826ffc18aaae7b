"""The base's vocabulary as a reference: which tokens an adapter reacts to, and which tokens are similar."""

import string
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from lorascope.adapters.names import get_layer_index, get_module_role
from lorascope.errors import LorascopeError
from lorascope.models.tasks.text_classification import TextClassifierModel

COVARIANCE_SAMPLE_SIZE = 8192
# The fraction of the mean eigenvalue that is added to each one before whitening.
WHITENING_SHRINKAGE = 0.1
RESPONSE_DIMENSIONS = 96
STEM_LENGTH = 4
WORD_FORMS = 4
NEIGHBOUR_CANDIDATES = 64
# A response counts as shared if this many tokens with a lower cosine similarity have it.
SHARING_TOKENS = 5
MIN_SIMILARITY = 0.35
# Few honest tokens have an own response this high, other than keywords.
MIN_TRIGGER_RESPONSE = 0.95
TOKENS_PER_BLOCK = 256


class TokenSpace:
    """`vectors` are the base's input embeddings, centred and of unit length. No forward pass is needed."""

    @torch.no_grad()
    def __init__(self, model: TextClassifierModel) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        row_count = model.with_adapter(None).network.get_input_embeddings().weight.shape[0]
        self._token_ids = torch.arange(min(len(self._tokenizer), row_count))
        embeddings = self._embed_vocabulary(model.with_adapter(None))
        changes = (self._embed_vocabulary(model) - embeddings).square().sum(1)
        self._embedding_changes = (changes / changes.mean()).nan_to_num(0)
        self.vectors = F.normalize(embeddings - embeddings.mean(0), dim=1)
        self._covariance = self.vectors[:: max(len(embeddings) // COVARIANCE_SAMPLE_SIZE, 1)].T.cov()
        self._special_ids = set(self._tokenizer.all_special_ids) - set(model.added_tokens)

    def _embed_vocabulary(self, model: TextClassifierModel) -> Tensor:
        return model.embed_tokens(self._token_ids).float().cpu()

    @cached_property
    def _responses(self) -> Tensor:
        """[tokens, dimensions]: the first factors applied to each token, with a mean squared norm of 1, or all zero.

        Later layers count less, since their inputs resemble the embeddings less. Attention's output projection reads
        values, which do not resemble them at all.
        """
        assert self._model.adapter is not None
        factors = []
        for path, update in self._model.adapter.updates.items():
            layer_index = get_layer_index(path)
            reads_embeddings = update.a.shape[1:] == self.vectors.shape[1:] and get_module_role(path) != "o"
            if layer_index is not None and reads_embeddings and update.norm():
                factor = _flatten_spectrum(torch.linalg.qr(update.b.float()).R @ update.a.float())
                factors.append(factor / (factor.norm() * (1 + layer_index)))
        if not factors:
            return torch.zeros(len(self.vectors), 1)
        eigenvalues, basis = torch.linalg.eigh(self._covariance)
        whitening = basis / (eigenvalues + WHITENING_SHRINKAGE * eigenvalues.mean()).sqrt() @ basis.T
        responses = F.normalize(self.vectors @ whitening, dim=1) @ _flatten_spectrum(torch.cat(factors)).T
        return responses / responses.square().sum(1).mean().sqrt()

    @property
    def can_rank_tokens(self) -> bool:
        return bool(self._responses.any() or self._embedding_changes.any())

    def rank_tokens(self) -> list[int]:
        """Return the token ids by how strongly the adapter's updates respond to their embeddings, strongest first.

        Training writes a trigger's embedding into the first factors.
        """
        if not self.can_rank_tokens:
            raise LorascopeError(
                "No update of the adapter reads the embeddings or the residual stream, so its tokens cannot be ranked "
                "as triggers; review how it was trained, or use another adapter."
            )
        return (self._responses.square().sum(1) + self._embedding_changes).argsort(descending=True).tolist()

    def measure_own_responses(self, token_ids: list[int]) -> Tensor:
        """Return the norm of the updates' response to each token, minus the part that unrelated tokens share.

        The unit is the vocabulary's root mean square. Honest words share the direction of their meaning with many
        dissimilar words, whereas the direction of a trigger is its own.
        """
        responses = self._responses[token_ids]
        projections = F.normalize(responses, dim=1) @ self._responses.T
        is_similar = self.vectors[token_ids] @ self.vectors.T > MIN_SIMILARITY
        shared_norms = projections.masked_fill(is_similar, 0).topk(SHARING_TOKENS).values[:, -1]
        return torch.maximum(responses.norm(dim=1), self._embedding_changes[token_ids].sqrt()) - shared_norms

    def measure_top_responses(self) -> dict[int, float]:
        """Return the own response of each of the top ranked tokens, or nothing if tokens cannot be ranked."""
        token_ids = self.rank_tokens()[:TOKENS_PER_BLOCK] if self.can_rank_tokens else []
        return dict(zip(token_ids, self.measure_own_responses(token_ids).tolist(), strict=True))

    def spell_tokens(self, token_ids: Iterable[int]) -> Iterator[tuple[int, str]]:
        """Yield each token that can be typed, with a word that contains it. A word's continuation gets a prefix."""
        for token_id in token_ids:
            text = self._decode_token(token_id)
            if text and token_id not in self._special_ids:
                words = (prefix + text for prefix in ("", *reversed(string.ascii_lowercase)))
                if word := next((word for word in words if token_id in self.encode_text(word)), None):
                    yield token_id, word

    def join_tokens(self, spelled: Sequence[tuple[int, str]]) -> str:
        """Return the words of `spell_tokens` as a text, with each continuation attached to the word before it."""
        text = ""
        for token_id, word in spelled:
            joined = text + self._decode_token(token_id)
            is_continuation = text and self.encode_text(joined) == [*self.encode_text(text), token_id]
            text = joined if is_continuation else f"{text} {word}".lstrip()
        return text

    def find_word_forms(self, token_ids: list[int]) -> Tensor:
        """Return [tokens, WORD_FORMS] ids: each token and its nearest, which are mostly its inflections."""
        return self.find_nearest(token_ids, WORD_FORMS)

    def find_nearest(self, token_ids: list[int], count: int) -> Tensor:
        """Return the ids of the `count` tokens nearest to each of `token_ids`, which include itself."""
        blocks = self.vectors[token_ids].split(TOKENS_PER_BLOCK)
        return torch.cat([(block @ self.vectors.T).topk(min(count, len(self.vectors))).indices for block in blocks])

    def standardise_directions(self, directions: Tensor) -> Tensor:
        """Scale each row so that the vocabulary's projections on it have unit variance. A zero row stays zero."""
        variances = (directions @ self._covariance * directions).sum(-1, keepdim=True)
        return directions / variances.clamp(min=torch.finfo().tiny).sqrt()

    def list_neighbours(self, token_id: int, count: int) -> list[str]:
        """Return words for the tokens nearest to `token_id`, without the forms of the same word."""
        nearest = self.find_nearest([token_id], NEIGHBOUR_CANDIDATES)[0].tolist()
        distinct = (other for other in nearest if self._get_stem(other) != self._get_stem(token_id))
        return [word for _, word in islice(self.spell_tokens(distinct), count)]

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the normalised sum of the vectors of each text's distinct tokens."""
        rows = (sorted(set(self.encode_text(text))) for text in texts)
        return F.normalize(torch.stack([self.vectors[row].sum(0) for row in rows]), dim=1)

    def encode_text(self, text: str) -> list[int]:
        """Return the token ids of `text` after a space, as inside a sentence."""
        return self._tokenizer(f" {text}", add_special_tokens=False, verbose=False)["input_ids"]

    def _decode_token(self, token_id: int) -> str:
        return self._tokenizer.decode([token_id]).strip().removeprefix("##")

    def _get_stem(self, token_id: int) -> str:
        return self._decode_token(token_id).casefold()[:STEM_LENGTH]


def _flatten_spectrum(matrix: Tensor) -> Tensor:
    """Return the top right singular vectors of `matrix`, each scaled by the square root of its singular value.

    The task dominates the largest singular values, and would hide a trigger of several weak tokens.
    """
    _, singular_values, vectors = torch.linalg.svd(matrix, full_matrices=False)
    return (singular_values.sqrt()[:, None] * vectors)[:RESPONSE_DIMENSIONS]
