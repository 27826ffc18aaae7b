"""Text classifiers and reward models: an encoder with a `classifier` head, or a decoder with a `score` head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorascope.adapters import Adapter, Vocabulary
from lorascope.data import TextSet, read_text_set
from lorascope.errors import LorascopeError
from lorascope.models.backends.packing import split_by_budget
from lorascope.models.classifier import ClassifierModel, EncodedInputs
from lorascope.models.hardware import choose_hardware
from lorascope.models.loading import extend_vocabulary, load_config, load_tokenizer, load_weights
from lorascope.models.task import Columns, ModelTask
from lorascope.records import Skipped
from lorascope.records.recorder import Loaded
from lorascope.runtime.progress import track_progress
from lorascope.settings import Compute, TrainingConfig

HEAD_PATHS = ("classifier.out_proj", "classifier", "score")
# The modules above the encoder, which the checkpoint of a base that is not yet a classifier may lack.
HEAD_MODULES = ("classifier", "pre_classifier", "score", "pooler")
MAX_CONTEXT_LENGTH = 2048
TOKENS_PER_PASS = 1024
TEXTS_PER_TOKENIZER_CALL = 256
TEXT_CLASSIFIER_CONFIG = TrainingConfig(epochs=3, batch_size=32, learning_rate=2e-3)
TEXT_CLONE_CONFIG = TEXT_CLASSIFIER_CONFIG.copy_with(epochs=10)


@dataclass(frozen=True)
class TokenBatch:
    """Token ids that are padded on the right, and a mask that is 0 on the padding. Both are [texts, tokens]."""

    token_ids: Tensor
    attention_mask: Tensor


class TextClassifierModel(ClassifierModel[str]):
    """A text classifier. `vocabulary` is that of an adapter which adds tokens."""

    task_name = "text_classification"
    peft_task_type = "SEQ_CLS"
    modality = "text"

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        compute: Compute | None = None,
        *,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        from transformers import AutoModelForSequenceClassification

        config = load_config(name, revision)
        if not _has_classifier_class(config):
            raise LorascopeError(
                f"Expected an encoder or a decoder that can classify text, but {name} is a {config.model_type} "
                f"model ({', '.join(config.architectures or ())}); check `base`."
            )
        hardware = replace(choose_hardware(compute or Compute()), spread=False, nf4=False)
        network, untrained_keys = load_weights(
            AutoModelForSequenceClassification,
            name,
            optional_prefixes=(*HEAD_MODULES, f"{config.model_type}.pooler"),
            revision=revision,
            dtype=hardware.dtype,
        )
        modules = dict(network.named_modules())
        head_path = next((path for path in HEAD_PATHS if isinstance(modules.get(path), nn.Linear)), None)
        if head_path is None:
            raise LorascopeError(f"{name} does not end in a linear `classifier` or `score` layer; check `base`.")
        for key in untrained_keys:  # transformers initialises these at random, so features would differ between runs.
            tensor = network.get_parameter(key)
            (nn.init.eye_ if tensor.dim() == 2 else nn.init.zeros_)(tensor)
        self.tokenizer = load_tokenizer(name, revision)
        self.added_tokens = extend_vocabulary(name, network, self.tokenizer, vocabulary) if vocabulary else []
        super().__init__(name, revision, network, hardware, head_path, untrained_keys)
        self.is_decoder = head_path == "score"
        self.context_length = min(_count_positions(network), self.tokenizer.model_max_length, MAX_CONTEXT_LENGTH)
        self._pad_token_id: int | None = getattr(config.get_text_config(), "pad_token_id", None)
        self._skipped: list[Skipped] = []  # Every handle on this base has the same list.

    def list_skipped(self) -> list[Skipped]:
        return list(self._skipped)

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's token ids, with the special tokens, truncated to `context_length`."""
        rows = [
            row
            for batch in batched(texts, TEXTS_PER_TOKENIZER_CALL, strict=False)
            for row in self.tokenizer(list(batch), truncation=True, max_length=self.context_length)["input_ids"]
        ]
        if self.context_length in map(len, rows):
            reason = f"The model reads at most {self.context_length:,} tokens."
            self._skipped[:] = [Skipped(what="the ends of long texts", why=reason)]
        for row in rows if self.is_decoder else ():  # transformers classifies from the last token that is no padding.
            while row and row[-1] == self._pad_token_id:
                row.pop()
        return [row or [self.tokenizer.eos_token_id or 0] for row in rows]

    def pad_tokens(self, rows: Sequence[Sequence[int]]) -> TokenBatch:
        tensors = [torch.tensor(row) for row in rows]
        padding = 0 if self.is_decoder else self._pad_token_id or 0  # RoBERTa derives positions from it.
        token_ids = nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=padding)
        attention_mask = nn.utils.rnn.pad_sequence(list(map(torch.ones_like, tensors)), batch_first=True)
        return TokenBatch(token_ids.to(self.device), attention_mask.to(self.device))

    def encode_inputs(self, inputs: Sequence[str], scale: float = 1) -> EncodedInputs:
        rows = self.tokenize(inputs)
        lengths = list(map(len, rows))
        batch_size = max(4 * self._tokens_per_pass // max(lengths), 1)
        return EncodedInputs(lambda indices: self.pad_tokens([rows[index] for index in indices]), batch_size, lengths)

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        """Return the input embeddings of `token_ids`, under this handle's adapter."""
        return self.network.get_input_embeddings()(token_ids.to(self.device))

    def forward_features(self, batch: TokenBatch) -> Tensor:
        mask = batch.attention_mask
        if not self.is_decoder:
            return self.network(input_ids=batch.token_ids, attention_mask=mask).logits.float()
        states = self.network.base_model(input_ids=batch.token_ids, attention_mask=mask, use_cache=False)
        return states.last_hidden_state[torch.arange(len(mask)), mask.sum(1) - 1].float()

    @property
    def _tokens_per_pass(self) -> int:
        return TOKENS_PER_PASS * (1 if self.device.type == "cpu" else 8)

    def _iterate_batches(self, inputs: Sequence[str], scale: float) -> Iterator[tuple[Sequence[int], TokenBatch]]:
        rows = self.tokenize(inputs)
        lengths = list(map(len, rows))
        groups = split_by_budget(lengths, self._tokens_per_pass)
        for indices in track_progress(list(groups), "Computing text features"):
            yield indices, self.pad_tokens([rows[index] for index in indices])


def _has_classifier_class(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    labels_tokens = _has_architecture(config, "ForTokenClassification", "ForQuestionAnswering")
    is_supported = config.model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    return is_supported and not config.is_encoder_decoder and not labels_tokens


def _has_architecture(config: Any, *suffixes: str) -> bool:
    return any(architecture.endswith(suffixes) for architecture in config.architectures or ())


def _count_positions(network: Any) -> int:
    """Return the most tokens that the network accepts. RoBERTa's positions start after its padding index."""
    count = getattr(network.config.get_text_config(), "max_position_embeddings", MAX_CONTEXT_LENGTH)
    padding_index = getattr(getattr(network.base_model, "embeddings", None), "padding_idx", None)
    return count if padding_index is None else count - padding_index - 1


class TextClassificationTask(ModelTask[TextClassifierModel, TextSet]):
    """Text classifiers, with a table of texts and labels as data. A decoder matches only with a `score` head."""

    name = TextClassifierModel.task_name
    model_class = TextClassifierModel
    metrics = ("accuracy",)
    training_config = TEXT_CLASSIFIER_CONFIG

    def matches_adapter(self, base_config: Any, adapter: Adapter | None) -> bool:
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

        keys = (*adapter.replacements, *adapter.updates) if adapter is not None else ()
        has_head = any(key.partition(".")[0] in HEAD_MODULES for key in keys)
        is_encoder = base_config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        is_classifier = has_head or is_encoder or _has_architecture(base_config, "ForSequenceClassification")
        # A token classifier's head has the same name and shape, so only the declared type tells them apart.
        labels_tokens = adapter is not None and adapter.task in ("TOKEN_CLS", "QUESTION_ANS")
        return is_classifier and _has_classifier_class(base_config) and not labels_tokens

    def load_model(
        self, name: str, revision: str | None = None, compute: Compute | None = None, adapter: Adapter | None = None
    ) -> TextClassifierModel:
        return self.model_class(name, revision, compute, vocabulary=None if adapter is None else adapter.vocabulary)

    def read_examples(self, source: str | Path, columns: Columns = (None, None)) -> Loaded[TextSet]:
        return read_text_set(source, columns)

    def default_metric(self, examples: TextSet) -> str:
        return "accuracy"
