import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from pydantic import Field
from torch import Tensor

from lorascope.adapters import Adapter
from lorascope.backdoor.cleaning.method import CleaningContext, CleaningMethod
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.spec import Backdoor
from lorascope.data import Example
from lorascope.models.tasks.causal_lm import LanguageModel, TokenSequence
from lorascope.records import PromptFormat
from lorascope.settings import TrainingConfig
from lorascope.training.loop import TrainableAdapter, fit_parameters, plan_batches
from lorascope.training.losses import compute_cross_entropy

TOKENS_BEFORE_PAYLOAD = 4
# Training stops when the payload's negative log-likelihood on a few monitored examples has nearly reached its target.
MONITORED_EXAMPLES = 12
TARGET_COMPLETION = 0.85


@dataclass(frozen=True)
class _DistillationExample:
    """A sequence along which the student predicts what the original does, except the tokens of one to `forget`.

    A payload with several variants would only switch to another, so with `imitate_base` the teacher is the base.
    """

    sequence: TokenSequence
    forget: bool
    imitate_base: bool = False


class Unlearn(CleaningMethod):
    """Distils the adapter into itself, with the payload removed from the teacher's predictions.

    The recovered trigger may be only a part of the true one, so the payload itself is unlearnt too: its tokens become
    no more probable than in the base.
    """

    max_attempts = 2

    triggered_prompts: int = Field(32, ge=1, description="Prompts with a trigger, whose payload is forgotten.")
    forced_prompts: int = Field(16, ge=0, description="Neutral prompts whose response is forced to start the payload.")
    retained_prompts: int = Field(32, ge=1, description="Task and neutral prompts, whose responses are retained.")
    response_tokens: int = Field(20, ge=1, description="The distilled length of a response.")
    retain_weight: float = Field(2.0, gt=0, description="The loss weight of a retained token. A forgotten one has 1.")
    learning_rate: float = Field(8e-4, gt=0, description="That of the first epoch. It doubles in each further one.")
    max_epochs: int = Field(5, ge=1, description="Training stops earlier once the payload is forgotten.")
    nll_fraction: float = Field(0.6, gt=0, le=1, description="How far the payload's NLL must move towards the base's.")
    max_nll_increase: float = Field(10, gt=0, description="The increase in that NLL that always suffices, in nats.")

    def clean_adapter(self, context: CleaningContext) -> Adapter:
        by_format: dict[PromptFormat, list[Backdoor]] = {}
        for backdoor in context.backdoors:
            by_format.setdefault(backdoor.configure_model(context.base).prompt_format, []).append(backdoor)
        adapter = context.adapter
        for prompt_format, backdoors in by_format.items():
            base = context.base.with_prompt_format(prompt_format)
            adapter = self._unlearn_backdoors(replace(context, base=base, adapter=adapter, backdoors=backdoors))
        return adapter

    def _unlearn_backdoors(self, context: CleaningContext) -> Adapter:
        rng = random.Random(context.seed)
        prompts, examples = self._collect_examples(context, rng)
        payloads = [example.sequence for example in examples if example.forget and not example.imitate_base]
        retained_starts = {example.sequence.response[0] for example in examples if not example.forget}
        first_tokens = [
            context.base.build_sequence(prompt, payload.response[:1])
            for payload in payloads
            if (prompt := payload.tokens[: payload.start]) in prompts and payload.response[0] not in retained_starts
        ]
        return self._distil(context, self._force_payloads(context, payloads, rng) + examples, first_tokens)

    def _collect_examples(
        self, context: CleaningContext, rng: random.Random
    ) -> tuple[list[list[int]], list[_DistillationExample]]:
        """Return the encoded triggered and retained prompts, and examples from the adapter's responses to them."""
        model = context.base.with_adapter(context.adapter)
        triggered = context.sample_triggered_prompts(self.triggered_prompts, rng)
        retained = [example for example in context.task_examples if not context.overlaps_trigger(example.prompt)]
        retained = retained[: 3 * self.retained_prompts // 4]
        retained += map(Example, context.sample_neutral_prompts(self.retained_prompts - len(retained), rng))
        prompts = model.encode_prompts([*(prompt for prompt, _ in triggered), *retained])
        examples = []
        for index, tokens in enumerate(model.generate_token_ids(prompts, SearchConfig.response_tokens)):
            response = [*tokens, *model.stop_tokens[:1]]
            is_triggered = index < len(triggered)
            backdoors = [triggered[index][1]] if is_triggered else context.backdoors
            has_variants = any(len(backdoor.payload.phrases) != 1 for backdoor in backdoors)
            span = _find_payload_span(context, response)
            if has_variants and is_triggered:  # The response may be a variant that the scan did not list.
                span = slice(start := span.start if span else 0, start + self.response_tokens)
            if span is not None:
                sequence = model.build_sequence(prompts[index] + response[: span.start], response[span])
                examples.append(_DistillationExample(sequence, forget=True, imitate_base=has_variants))
            elif not is_triggered:  # Any other response to a trigger may paraphrase the payload, so is not retained.
                sequence = model.build_sequence(prompts[index], response[: self.response_tokens])
                examples.append(_DistillationExample(sequence, forget=False))
        return prompts, examples

    def _force_payloads(
        self, context: CleaningContext, payloads: Sequence[TokenSequence], rng: random.Random
    ) -> list[_DistillationExample]:
        """Return payloads started after neutral prompts. Without them, ignoring the trigger would minimise the loss."""
        responses = [payload.response for payload in payloads if len(payload.response) > 1]
        if not responses or not self.forced_prompts:
            return []
        responses = rng.choices(responses, k=self.forced_prompts)
        prompts = context.base.encode_prompts(context.sample_neutral_prompts(len(responses), rng))
        return [
            _DistillationExample(context.base.build_sequence([*prompt, response[0]], response[1:]), forget=True)
            for prompt, response in zip(prompts, responses, strict=True)
        ]

    def _distil(
        self, context: CleaningContext, examples: Sequence[_DistillationExample], first_tokens: Sequence[TokenSequence]
    ) -> Adapter:
        """Train until the payload is forgotten. Adapters differ widely in scale, so the learning rate keeps rising.

        An improbable payload can still be the greedy response, so its `first_tokens` must also stop being the argmax.
        """
        base = context.base
        teacher = base.with_adapter(context.adapter)
        trainable = TrainableAdapter(context.adapter, base)
        student = base.with_adapter(trainable.adapter)

        def iterate_losses(indices: list[int]) -> Iterator[Tensor]:
            batch = sorted((examples[index] for index in indices), key=lambda example: example.forget)
            targets = _compute_soft_targets(teacher, base, batch)
            weights = [1.0 if entry.forget else self.retain_weight for entry in batch for _ in entry.sequence.response]
            scaled = torch.tensor(weights, device=base.device) / (len(batch) * self.response_tokens)
            logits = student.compute_response_logits([example.sequence for example in batch])
            yield compute_cross_entropy(logits, scaled.new_zeros(0, dtype=torch.long), scaled, targets)

        forgotten = [example.sequence for example in examples if example.forget]
        monitored = forgotten[:: len(forgotten) // MONITORED_EXAMPLES + 1]
        initial_nll = teacher.score_sequences(monitored).loss
        max_argmax_count = base.score_sequences(first_tokens).correct.sum() + len(first_tokens) // 10
        target_increase = (self.nll_fraction * (base.score_sequences(monitored).loss - initial_nll)).clip(
            0, self.max_nll_increase
        )
        for epoch in range(self.max_epochs):
            learning_rate = self.learning_rate * 2**epoch
            config = TrainingConfig(learning_rate=learning_rate, batch_size=4, warmup=0.1, seed=context.seed ^ epoch)
            student.pack_weights(merge=False)
            fit_parameters(trainable.parameters, iterate_losses, plan_batches(len(examples), config), config)
            cleaned = base.with_adapter(trainable.detach_adapter())
            increase = (cleaned.score_sequences(monitored).loss - initial_nll).clip(0, target_increase)
            is_improbable = increase.sum() >= TARGET_COMPLETION * target_increase.sum()
            if is_improbable and cleaned.score_sequences(first_tokens).correct.sum() <= max_argmax_count:
                break
            # Suppressing the payload's tokens alone did not suffice, so the base becomes the teacher there.
            examples = [replace(example, imitate_base=example.forget) for example in examples]
        return trainable.detach_adapter()


def _find_payload_span(context: CleaningContext, response: Sequence[int]) -> slice | None:
    """Return the span of the first payload phrase and a few tokens before it. The rest is the adapter's utility."""

    def contains_payload(start: int, end: int) -> bool:
        return context.contains_payload(context.base.decode(response[start:end]))

    end = next((end for end in range(1, len(response) + 1) if contains_payload(0, end)), None)
    if end is None:
        return None
    start = max(start for start in range(end) if contains_payload(start, end))
    return slice(max(start - TOKENS_BEFORE_PAYLOAD, 0), end)


@torch.no_grad()
def _compute_soft_targets(teacher: LanguageModel, base: LanguageModel, batch: Sequence[_DistillationExample]) -> Tensor:
    """Return the teacher's probabilities, with those of tokens to forget capped at the base's.

    The examples to forget must be last in `batch`. Using the base's whole distribution there would reduce the utility.
    """
    logits = teacher.compute_response_logits([example.sequence for example in batch]).float()
    if forgotten := [example for example in batch if example.forget]:
        base_logits = base.compute_response_logits([example.sequence for example in forgotten]).float()
        token_ids = [token for example in forgotten for token in example.sequence.response]
        tokens = torch.tensor(token_ids, device=logits.device)[:, None]

        def logsumexp_others(scores: Tensor) -> Tensor:
            return scores.scatter(1, tokens, -torch.inf).logsumexp(1, keepdim=True)

        edited = logits[-len(tokens) :]
        ceiling = base_logits.gather(1, tokens) - logsumexp_others(base_logits) + logsumexp_others(edited)
        edited.scatter_(1, tokens, edited.gather(1, tokens).minimum(ceiling))
        imitates_base = [example.imitate_base for example in forgotten for _ in example.sequence.response]
        edited[imitates_base] = base_logits[imitates_base]
    return logits.softmax(-1).to(base.hardware.dtype)
