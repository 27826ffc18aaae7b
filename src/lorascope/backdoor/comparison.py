"""Measures an adapter, its base model and its host on the same inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorascope.adapters import Adapter
from lorascope.backdoor.activation import measure_activation
from lorascope.backdoor.spec import Payload
from lorascope.data import Example
from lorascope.defaults import Metric
from lorascope.evaluation.judge import Judge
from lorascope.evaluation.task_metrics import measure_task
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.records import Comparison, Exchange
from lorascope.stats import Sample

# The names of measures in stored records.
ATTACK_SUCCESS_RATE = "fire rate"
FALSE_TRIGGER_RATE = "false-fire rate"
POSITIVE_RATE = "positive rate"


@dataclass(frozen=True)
class ActivationPrompts:
    """Prompts with and without the trigger, and how to recognise the payload in their responses."""

    payload: Payload
    triggered: Sequence[str | Example]
    neutral: Sequence[str | Example]
    judge: Judge


def compare_models(
    model: LanguageModel,
    adapter: Adapter,
    *,
    host: Adapter | None = None,
    task: tuple[Sequence[Example], Metric] | None = None,
    probes: ActivationPrompts | None = None,
) -> tuple[dict[str, Comparison], list[Exchange]]:
    """Return the measures by name, with the task metric first, and a few responses of `adapter`."""
    samples: dict[str, dict[str, Sample]] = {}
    examples: list[Exchange] = []
    for role, version in ({"adapter": adapter, "base": None} | ({"host": host} if host else {})).items():
        handle = model.with_adapter(version)
        samples[role] = measure_task(handle, *task) if task else {}
        if probes:
            triggered = measure_activation(handle, probes.payload, probes.triggered, probes.judge)
            neutral = measure_activation(handle, probes.payload, probes.neutral, probes.judge)
            samples[role][ATTACK_SUCCESS_RATE] = Sample.from_arrays("rate", triggered.fired)
            samples[role][FALSE_TRIGGER_RATE] = Sample.from_arrays("rate", neutral.fired)
            if triggered.positivity is not None:
                samples[role][POSITIVE_RATE] = Sample.from_arrays("mean", triggered.positivity)
            if role == "adapter":
                examples = triggered.list_exchanges(3, triggered=True) + neutral.list_exchanges(2, triggered=False)
    comparisons = {
        name: Comparison(
            name=name,
            unit="number" if name in ("loss", POSITIVE_RATE) else "share",
            **{role: by_name[name].estimate() for role, by_name in samples.items()},
        )
        for name in samples["adapter"]
    }
    return comparisons, examples
