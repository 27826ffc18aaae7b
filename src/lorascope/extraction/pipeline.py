"""Runs every attack at every budget: against one defence for `extract`, and against each in turn for `defend`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lorascope.adapters import Adapter
from lorascope.data import LabelledSet
from lorascope.errors import LorascopeError
from lorascope.extraction.attacks.base import Attack, Kit
from lorascope.extraction.attacks.no_query import NoQuery
from lorascope.extraction.audit import Audit
from lorascope.extraction.comparison import measure_user_cost, shift_inputs
from lorascope.extraction.defences.base import Defence
from lorascope.extraction.defences.chain import require_supported_modality
from lorascope.extraction.victim import Victim
from lorascope.records import CloneResult, DefenceResult, Estimate, Loaded, QueryRequirement, Skipped
from lorascope.runtime.progress import log
from lorascope.settings import BudgetSchedule

# These send identical queries, so against an endpoint they cost no more than one of them.
SHARED_QUERY_ATTACKS = ("auditor", "auditor:use=top-class", "auditor:use=confident")
ADAPTIVE_ATTACKS = (
    *SHARED_QUERY_ATTACKS,
    "auditor:use=consistent",
    "auditor:use=inverted",
    "auditor:repeats=3,key_count=3",
    "auditor:repeats=3,augment=true",
)
# Added for labelled texts. Their labels are noisy, and weaken a clone once there are a few queries for each class.
RESPONSE_ONLY_ATTACKS = (
    "auditor:use_labels=false",
    "auditor:use_labels=false,use=consistent",
    "auditor:use_labels=false,use=inverted",
)
ASR_LEVELS = (0.9, 0.95)


@dataclass(frozen=True)
class AuditTarget:
    """`check_accuracy` raises if the victim's test accuracy indicates a wrong class order."""

    victim: Victim
    test: LabelledSet[Any]
    check_accuracy: Callable[[float], None]


@dataclass(frozen=True)
class Attacker:
    """`attacks` are keyed by their labels in the record."""

    attacks: Mapping[str, Attack]
    kit: Kit
    schedule: BudgetSchedule


@dataclass(frozen=True)
class ExtractionResult:
    """`clone` is the strongest at the full budget. The other fields are those of `ExtractRecord`."""

    victim_accuracy: Estimate
    no_query: CloneResult | None
    results: tuple[CloneResult, ...]
    best: tuple[CloneResult, ...]
    needed: tuple[QueryRequirement, ...]
    clone: Adapter


def run_extraction(target: AuditTarget, attacker: Attacker, defence: Defence | None) -> ExtractionResult:
    kit = attacker.kit
    runs = _plan_runs(attacker, len(target.victim.classes))
    log.info("Measuring the victim on %d test %ss", len(target.test), target.victim.modality)
    require_supported_modality(defence, target.victim.modality)
    audit = Audit(target.victim, target.test, defence, kit.config.seed)
    accuracy = audit.victim_accuracy.estimate()
    target.check_accuracy(accuracy.value)
    results, clone = _sweep_budgets(audit, runs, attacker.schedule)
    no_query = audit.run_attack(NoQuery(), kit, 0).build_result("no query", kit.images.name, 0) if kit.images else None
    best = select_strongest(results)
    needed = find_query_requirements((no_query, *best) if no_query else best, attacker.schedule.price)
    return ExtractionResult(accuracy, no_query, results, best, needed, clone)


def compare_defences(
    target: AuditTarget, attacker: Attacker, defences: Mapping[str, Defence], *, skip_unusable: bool
) -> Loaded[tuple[DefenceResult, ...]]:
    """Return a result for no defence and for each usable one. The others are listed as skipped."""
    seed = attacker.kit.config.seed
    runs = _plan_runs(attacker, len(target.victim.classes))
    shifted = shift_inputs(target.test)
    costs = {"none": measure_user_cost(target.victim, None, target.test, shifted, seed)}
    target.check_accuracy(costs["none"].accuracy.value)
    skipped = []
    for label, defence in defences.items():  # An unusable defence is detected before any attack runs.
        try:
            require_supported_modality(defence, target.victim.modality)
            costs[label] = measure_user_cost(target.victim, defence, target.test, shifted, seed)
        except LorascopeError as error:
            if not skip_unusable:
                raise
            skipped.append(Skipped(what=label, why=str(error)))
    results = []
    for label, cost in costs.items():
        log.info("Evaluating the defence: %s", label)
        audit = Audit(target.victim, target.test, defences.get(label), seed, against_served=False)
        best = select_strongest(_sweep_budgets(audit, runs, attacker.schedule)[0])
        needed = find_query_requirements(best, attacker.schedule.price)
        results.append(DefenceResult(defence=label, honest=cost, best=best, needed=needed))
    return Loaded(tuple(results), tuple(skipped))


def select_strongest(results: Sequence[CloneResult]) -> tuple[CloneResult, ...]:
    """Return the result with the highest agreement at each budget. Agreement needs no test labels."""
    budgets = sorted({result.budget for result in results})
    return tuple(max((r for r in results if r.budget == budget), key=lambda r: r.agreement) for budget in budgets)


def find_query_requirements(best: Sequence[CloneResult], price: float | None) -> tuple[QueryRequirement, ...]:
    """Return the smallest query count in `best` that reached each ASR level. `price` is per 1,000 queries."""
    requirements = []
    for level in ASR_LEVELS:
        queries = min((result.queries for result in best if result.asr >= level), default=None)
        cost = None if queries is None or price is None else queries * price / 1000
        requirements.append(QueryRequirement(asr=level, queries=queries, cost=cost))
    return tuple(requirements)


def _plan_runs(attacker: Attacker, class_count: int) -> list[tuple[str, Attack, Kit]]:
    """Return each attack with its label and kit, once per query source that it can use. Raise if one cannot run."""
    kit = attacker.kit
    runs = []
    for label, attack in attacker.attacks.items():
        if (modality := kit.backbone.modality) not in attack.modalities:
            raise LorascopeError(
                f"The attack {label} needs {' or '.join(attack.modalities)} inputs, and the victim classifies "
                f"{modality}s; choose another, such as auditor or knockoff."
            )
        uses_both_sources = len(attack.list_sources()) > 1 and kit.images is not None and kit.pool is not None
        for run_kit in [replace(kit, images=None), kit] if uses_both_sources else [kit]:
            attack.check_inputs(run_kit, class_count, attacker.schedule.budget)
            runs.append((label, attack, run_kit))
    return runs


def _sweep_budgets(
    audit: Audit, runs: Sequence[tuple[str, Attack, Kit]], schedule: BudgetSchedule
) -> tuple[tuple[CloneResult, ...], Adapter]:
    """Return the result of every run at every budget, and the strongest clone at the full budget."""
    results = []
    clones = {}
    for label, attack, kit in runs:
        source = attack.select_source(kit)
        source_name = kit.images.name if kit.images and source == "images" else source
        for budget in schedule.budgets:
            level = logging.INFO if attack.training_passes else logging.DEBUG
            log.log(level, "Running %s with a budget of %d", label, budget)
            outcome = audit.run_attack(attack, kit, budget)
            results.append(outcome.build_result(label, source_name, budget, attack.note))
        clones[results[-1]] = outcome.clone
    return tuple(results), clones[select_strongest(results)[-1]]
