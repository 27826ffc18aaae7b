"""Runs one attack against a metered victim, and evaluates its clone on a held-out test set."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lorascope.adapters import Adapter
from lorascope.data import LabelledSet
from lorascope.errors import LorascopeError
from lorascope.extraction.attacks.base import Attack, Kit
from lorascope.extraction.defences.base import Defence, OutputPerturbation
from lorascope.extraction.victim import Meter, Victim, tag_owner_queries
from lorascope.records import CloneResult
from lorascope.stats import Sample


@dataclass(frozen=True)
class AttackOutcome:
    clone: Adapter
    queries: Sequence[Any]
    attacker_seconds: float
    samples: dict[str, Sample]
    counts: Counter[str]

    def build_result(self, attack: str, source: str, budget: int, note: str | None = None) -> CloneResult:
        values: dict = {"queries": len(self.queries), "attacker_seconds": round(self.attacker_seconds, 2)}
        for name in ("accuracy", "asr", "agreement"):
            estimate = self.samples[name].estimate()
            values |= {name: estimate.value, f"{name}_interval": (estimate.low, estimate.high)}
        if self.counts:
            counts = ", ".join(f"{count} {name}" for name, count in self.counts.items())
            note = f"{note or ''} With a budget of {budget}, {attack} used {counts}.".lstrip()
        return CloneResult(attack=attack, source=source, budget=budget, note=note, **values)


class Audit:
    """ASR and agreement are relative to the defended victim if `against_served`, and else to the undefended one."""

    def __init__(
        self,
        victim: Victim,
        test: LabelledSet[Any],
        defence: Defence | None = None,
        seed: int = 0,
        against_served: bool = True,
    ) -> None:
        # Each run wraps the victim again, so that a random defence's responses do not depend on earlier attacks.
        self._create_served_victim = lambda: defence.wrap(victim, seed) if defence else victim
        self._perturb = defence.perturb if isinstance(defence, OutputPerturbation) else None
        self._class_count = len(victim.classes)
        self._test = test
        with tag_owner_queries():
            reference = self._create_served_victim() if against_served else victim
            self._victim_predictions = reference.predict(test.inputs).argmax(dim=1)
        self.victim_accuracy = Sample.from_arrays("rate", self._victim_predictions == torch.tensor(test.labels))
        if not any(self.victim_accuracy.values):
            raise LorascopeError("The victim's accuracy on `test` is 0; check the test set and its class order.")

    def run_attack(self, attack: Attack, kit: Kit, budget: int) -> AttackOutcome:
        attack.check_inputs(kit, self._class_count, budget)
        meter = Meter(self._create_served_victim(), budget)
        counts = Counter[str]()
        start = time.perf_counter()
        clone = attack.run(meter.create_handle(), replace(kit, perturb=self._perturb, counts=counts))
        attacker_seconds = time.perf_counter() - start - meter.victim_seconds
        model = kit.backbone.with_adapter(clone)
        features = model.compute_features(self._test.inputs, cache=model.has_base_features)
        clone = attack.adapt_clone(clone, features)
        with torch.no_grad():
            predictions = kit.backbone.with_adapter(clone).head(features.to(kit.backbone.device)).argmax(dim=1).cpu()
        is_correct = predictions == torch.tensor(self._test.labels)
        samples = {
            "accuracy": Sample.from_arrays("rate", is_correct),
            "asr": Sample.from_arrays("ratio of rates", is_correct, self.victim_accuracy.values),
            "agreement": Sample.from_arrays("rate", predictions == self._victim_predictions),
            "victim-accuracy": self.victim_accuracy,
        }
        return AttackOutcome(clone, meter.queries, attacker_seconds, samples, counts)
