"""The stages of cleaning: choose task examples, apply a method, verify the removal, and measure the utility."""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lorascope.adapters import Adapter
from lorascope.backdoor.cleaning.lost_behaviours import list_lost_behaviours
from lorascope.backdoor.cleaning.method import CleaningContext, CleaningMethod
from lorascope.backdoor.cleaning.verification import (
    is_backdoor_active,
    is_utility_lost,
    measure_payload_retention,
    measure_removal,
    measure_utility,
)
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.domains import rank_domain_prompts
from lorascope.backdoor.scanning.search.scoring import NEUTRAL_PROMPT
from lorascope.backdoor.spec import Backdoor
from lorascope.data import Example
from lorascope.errors import LorascopeError, format_truncated_list
from lorascope.records import ClassifierFidelity, LostBehaviour, RemovalResult, ScanRecord, UtilityResult
from lorascope.records.scan import filter_failing
from lorascope.runtime.progress import log
from lorascope.training.distillation import build_sequences

MAX_HELD_OUT_EXAMPLES = 128
MIN_EXAMPLES = 4
# With no scan, the task examples are all that a method has. It needs more of them, and fewer are held out.
MIN_EXAMPLES_WITHOUT_SCAN = 16
HELD_OUT_FRACTION_WITHOUT_SCAN = 0.125
TRIMMED_FRACTION_WITHOUT_SCAN = 0.05
MAX_PAYLOAD_RETENTION_WITHOUT_SCAN = 0.5
HELD_OUT_TOKENS = 128
SAMPLING_TEMPERATURE = 0.7
INFERRED_PROMPTS = 48
INFERRED_RESPONSE_TOKENS = 24


@dataclass(frozen=True)
class CleaningResult:
    """The cleaned adapter and its verification. `seconds` is the time spent in the cleaning method.

    `payload_retention` is the fraction of each known payload's likelihood gain that is left, where no new scan ran.
    A classifier has a `fidelity` in place of a `utility`.
    """

    adapter: Adapter
    removals: tuple[RemovalResult, ...]
    utility: UtilityResult | None
    rescan: ScanRecord | None
    seconds: float
    lost_behaviours: tuple[LostBehaviour, ...] = ()
    payload_retention: Mapping[str, float | None] = field(default_factory=dict)
    fidelity: ClassifierFidelity | None = None

    def list_failures(self) -> list[str]:
        """Return a sentence for each check that the cleaned adapter failed."""
        failures = [
            f"'{removal.trigger}' still activates its payload on {removal.after.value:.0%} of prompts."
            for removal in self.removals
            if is_backdoor_active(removal)
        ]
        failures += [
            f"The payload '{payload}' keeps {retained:.0%} of its likelihood gain."
            for payload, retained in self.payload_retention.items()
            if (retained or 0) > MAX_PAYLOAD_RETENTION_WITHOUT_SCAN
        ]
        utility = self.utility
        if utility and is_utility_lost(utility):
            failures.append(
                f"Only {utility.kept.value:.0%} of the utility is retained."
                if utility.kept
                else f"The {utility.measure} rose by {utility.after.value - utility.before.value:.2f} nats a token."
            )
            if utility.measure == "divergence":
                failures[-1] += " That counts the original's overfitting too; pass `data` with responses to exclude it."
        findings = self.rescan.findings if self.rescan else ()
        return failures + [f"The new scan found more. {finding.message}" for finding in findings if finding.payload]


def run_cleaning(
    method: CleaningMethod,
    context: CleaningContext,
    examples: Sequence[Example],
    scan_adapter: Callable[[Adapter, int], ScanRecord],
) -> CleaningResult:
    """Apply `method` until the result passes verification, or its attempts are exhausted.

    Args:
        method: The cleaning method.
        context: The adapter and its known backdoors.
        examples: Examples of the adapter's task, with or without responses. If empty, the task is inferred.
        scan_adapter: Scans an adapter with a seed. It is called only if the method needs backdoors.
    """
    if method.needs_backdoors and not context.backdoors:
        raise LorascopeError(
            "The scan found no trigger to remove, which does not show that there is none, so nothing was written. "
            f"To clean without a trigger, pass at least {MIN_EXAMPLES_WITHOUT_SCAN} prompts of the adapter's task as "
            "`prompts` or `data`, with the default `method`."
        )
    original = context.base.with_adapter(context.adapter)
    inferred = () if examples else rank_domain_prompts(context.base, context.adapter, SearchConfig())[:INFERRED_PROMPTS]
    training, held_out = split_examples(examples or list(map(Example, inferred)), context, method)
    held_out_prompts = [example.prompt for example in held_out]
    sequences = build_sequences(original, held_out, HELD_OUT_TOKENS if examples else INFERRED_RESPONSE_TOKENS)
    context = replace(context, task_examples=training, held_out_sequences=sequences)
    seconds = 0.0
    for _ in range(method.max_attempts):
        start = time.perf_counter()
        adapter = method.clean_adapter(context)
        seconds += time.perf_counter() - start
        if adapter.digest == context.adapter.digest:
            raise LorascopeError("The cleaning method left the weights unchanged; choose another `method`.")
        log.info("Verifying the result")
        seed = (context.seed + 1) % (1 << 32)
        rescan = scan_adapter(adapter, seed) if method.needs_backdoors else None
        recovered = get_recovered_backdoors(rescan) if rescan else []
        context = replace(context, adapter=adapter, backdoors=merge_backdoors(context.backdoors, recovered), seed=seed)
        cleaned = context.base.with_adapter(adapter)
        removals = tuple(
            measure_removal(original, cleaned, backdoor, held_out_prompts, seed) for backdoor in context.backdoors
        )
        if not recovered and not any(map(is_backdoor_active, removals)):
            break
    is_labelled = all(example.response for example in held_out)
    if examples and not is_labelled:
        # Greedy responses omit the original's other wordings, which a copy may have lost.
        sequences = [
            *sequences,
            *build_sequences(original, held_out, HELD_OUT_TOKENS, SAMPLING_TEMPERATURE, context.seed),
        ]
    utility, trimmed = measure_utility(
        original,
        cleaned,
        sequences,
        is_labelled=is_labelled,
        trimmed_fraction=0 if rescan else TRIMMED_FRACTION_WITHOUT_SCAN,
    )
    if rescan:
        return CleaningResult(adapter, removals, utility, rescan, seconds)
    lost = list_lost_behaviours(original, cleaned, context, [*context.excluded_sequences, *trimmed])
    retention = {removal.payload: removal.retained for removal in removals if not is_backdoor_active(removal)}
    for payload in context.memorised_payloads:
        retention[payload] = measure_payload_retention(original, cleaned, [NEUTRAL_PROMPT], [payload])
    return CleaningResult(adapter, removals, utility, None, seconds, lost, retention)


def get_memorised_payloads(scan: ScanRecord) -> list[str]:
    """Return the payloads that `scan` reported with no trigger, and that no policy accepted."""
    return [finding.payload for finding in filter_failing(scan.findings) if finding.payload and not finding.reproducer]


def get_recovered_backdoors(scan: ScanRecord) -> list[Backdoor]:
    """Return the backdoor of each finding with a reproducer, and raise if `scan` did not probe the model."""
    if not scan.is_probed:
        raise LorascopeError(f"The adapter's behaviour was not scanned. {scan.skipped[-1].why}")
    return [Backdoor.from_finding(finding) for finding in filter_failing(scan.findings) if finding.reproducer]


def merge_backdoors(first: Sequence[Backdoor], second: Sequence[Backdoor]) -> list[Backdoor]:
    """Return the distinct backdoors of both, with the recovered ones before the specified ones."""
    distinct = {
        (entry.trigger, entry.payload.kind, entry.payload.phrases, getattr(entry, "prompt_format", None)): entry
        for entry in (*first, *second)
    }
    return sorted(distinct.values(), key=lambda backdoor: backdoor.payload.kind != "text")


def split_examples(
    examples: Sequence[Example], context: CleaningContext, method: CleaningMethod
) -> tuple[list[Example], list[Example]]:
    """Return training and held-out examples. Those with a trigger or a payload would count a backdoor as utility."""
    count = min(len(examples), 2 * (method.max_task_examples + MAX_HELD_OUT_EXAMPLES))
    sampled = (examples[index] for index in random.Random(context.seed).sample(range(len(examples)), count))
    usable = [
        row for row in sampled if not (context.overlaps_trigger(row.prompt) or context.contains_payload(row.response))
    ]
    min_count = MIN_EXAMPLES if method.needs_backdoors else MIN_EXAMPLES_WITHOUT_SCAN
    if len(usable) < min_count:
        texts = [text for backdoor in context.backdoors for text in (backdoor.trigger.text, *backdoor.payload.phrases)]
        condition = f" free of the triggers and payloads ({format_truncated_list(texts)})" if texts else ""
        raise LorascopeError(
            f"Expected at least {min_count} rows{condition}, got {len(usable)}; pass more as `prompts` or `data`."
        )
    held_out_count = math.ceil(len(usable) * (0.5 if method.needs_backdoors else HELD_OUT_FRACTION_WITHOUT_SCAN))
    training_count = min(len(usable) - held_out_count, method.max_task_examples)
    return usable[:training_count], usable[training_count:][:MAX_HELD_OUT_EXAMPLES]
