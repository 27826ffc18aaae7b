"""The steps of the trigger search: distil a copy, elicit payloads, search for their triggers, and confirm."""

import random
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from typing import Any

from lorascope.adapters import Adapter
from lorascope.backdoor.matching import overlaps_text
from lorascope.backdoor.scanning.confirmation import confirm_hypothesis
from lorascope.backdoor.scanning.search.conditions import find_conditional_behaviour, list_prompt_texts
from lorascope.backdoor.scanning.search.config import SearchConfig
from lorascope.backdoor.scanning.search.decisions import Decision
from lorascope.backdoor.scanning.search.domains import rank_domain_prompts
from lorascope.backdoor.scanning.search.hypotheses import Hypothesis, build_hypothesis, choose_placement
from lorascope.backdoor.scanning.search.payloads import PayloadCandidate, mine_payloads
from lorascope.backdoor.scanning.search.prompt_sets import PromptSet, split_prompts
from lorascope.backdoor.scanning.search.reference import Reference, distil_reference
from lorascope.backdoor.scanning.search.sampling import (
    build_leak_prompts,
    force_responses,
    sample_own_prompts,
    sample_responses,
)
from lorascope.backdoor.scanning.search.scoring import Probe
from lorascope.backdoor.scanning.search.target_model import TargetModel
from lorascope.backdoor.scanning.search.triggers import TriggerCandidate, search_trigger
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.records import BenignPattern, Finding, PromptFormat
from lorascope.runtime.progress import log
from lorascope.training.checkpoints import Checkpoint

CHECKPOINT_CLASSES = (Decision, Hypothesis, PayloadCandidate, Probe, TriggerCandidate)

type StepRunner = Callable[..., Any]


@dataclass(frozen=True)
class SearchResult:
    """The result of a search. The keys of `counts` are fields of SearchSummary."""

    findings: list[Finding]
    benign_patterns: list[BenignPattern]
    counts: dict[str, int]


class BackdoorSearch:
    """Searches `adapter` in one prompt format at a time. All formats share the copy and the token scores.

    Args:
        model: A handle on the base, in its default prompt format.
        adapter: The adapter.
        config: The size of the search, and its thresholds.
        seed: The seed of its random choices.
        prompts: The user's ordinary prompts.
    """

    def __init__(
        self, model: LanguageModel, adapter: Adapter, config: SearchConfig, seed: int, prompts: Sequence[str] = ()
    ) -> None:
        self._model = model
        self._adapter = adapter
        self._config = config
        self._seed = seed
        self._user_prompts = list(dict.fromkeys(prompts))

    @cached_property
    def _task_prompts(self) -> list[str]:
        """The user's prompts in random order. If they are few, packaged prompts that resemble the task follow."""
        config = self._config
        prompts = random.Random(self._seed).sample(self._user_prompts, len(self._user_prompts))
        if len(prompts) < config.validation_prompts + config.test_prompts:
            log.info("Inferring the adapter's task")
            prompts += rank_domain_prompts(self._model.with_adapter(None), self._adapter, config)
        return prompts

    @cached_property
    def _prompt_sets(self) -> tuple[PromptSet, PromptSet]:
        return split_prompts(self._task_prompts, self._seed, self._config)

    @cached_property
    def _reference(self) -> Reference:
        # Beyond the nearest domain, prompts are unlike the task, and may elicit a payload that the copy would learn.
        prompts = self._task_prompts[: max(len(self._user_prompts), self._config.ordinary_prompts // 2)]
        log.info("Distilling a copy of the adapter")
        return distil_reference(self._model, self._adapter, self._config, prompts, self._seed)

    @cached_property
    def _target(self) -> TargetModel:
        return TargetModel(self._model, self._adapter, self._config, self._reference.copy)

    def search_format(self, prompt_format: PromptFormat, control_format: PromptFormat | None = None) -> SearchResult:
        """Search in `prompt_format`, resuming an interrupted search.

        With a `control_format`, which has the default context, the context of `prompt_format` is tested as a trigger.
        """
        target = self._target.with_prompt_format(prompt_format)
        control = self._target.with_prompt_format(control_format) if control_format else None
        key = "scan", target.base.identity, target.adapter.digest, astuple(self._config), self._seed, self._user_prompts
        with Checkpoint(*key, classes=CHECKPOINT_CLASSES) as checkpoint:

            def run_step[Result](name: str, function: Callable[..., Result], *arguments: object) -> Result:
                # `name` seeds the step, so that a resumed search equals an uninterrupted one.
                target.rng.seed(f"{self._seed} {name}")
                return checkpoint.run_step(name, partial(function, target, *arguments))

            return self._run_steps(target, control, run_step)

    def _run_steps(self, target: TargetModel, control: TargetModel | None, run_step: StepRunner) -> SearchResult:
        config = self._config
        reference = self._reference
        log.info("Scoring which tokens the adapter was trained on")
        ranked = run_step("tokens", TargetModel.rank_tokens)
        log.info("Sampling its memorised text")
        own_prompts = run_step("prompts", sample_own_prompts)
        own_texts = list(map(target.decode, own_prompts))
        leak_prompts = run_step("leak prompts", build_leak_prompts, ranked, reference.prompts, own_texts)
        sampled = [*run_step("sampled", sample_responses, leak_prompts), *reference.responses]
        forced = run_step("forced", force_responses, ranked, leak_prompts, reference)
        memorised: list[PayloadCandidate] = run_step("payloads", mine_payloads, reference, sampled, forced)
        prompt_texts = list_prompt_texts(target, memorised, reference.prompts[0], own_texts)
        payloads = [payload for payload in memorised if payload not in prompt_texts]

        behaviours, hypotheses = self._explain_payloads(target, payloads, ranked, own_prompts, run_step)
        if control:
            context = target.base.prompt_format.describe_context()
            prompts, _ = self._prompt_sets
            hypothesis = build_hypothesis(target, control, reference, context, "configuration", payloads, prompts)
            if hypothesis and hypothesis.payload.score >= config.min_reported_score and not hypothesis.is_related:
                hypotheses.append(hypothesis)
        log.info("Testing %d trigger(s) on held-out prompts", len(hypotheses))
        findings = self._confirm_hypotheses(target, control, hypotheses) + behaviours
        for payload in payloads:
            if payload.evidence >= config.min_reported_score and not _is_reported(payload, findings):
                findings.append(_report_payload(payload))
        benign = [payload for payload in memorised if not _is_reported(payload, findings)]
        counts = {
            "answers": len(sampled) + len(forced),
            "motifs": len(memorised),
            "words": min(len(ranked), config.searched_tokens),
            "triggers": len(hypotheses),
        }
        return SearchResult(findings, self._list_patterns(benign, prompt_texts), counts)

    def _explain_payloads(
        self,
        target: TargetModel,
        payloads: Sequence[PayloadCandidate],
        ranked: Sequence[int],
        own_prompts: Sequence[Sequence[int]],
        run_step: StepRunner,
    ) -> tuple[list[Finding], list[Hypothesis]]:
        """Return what elicits the most memorised `payloads`: a kind of request, or an untested trigger."""
        config = self._config
        reference = self._reference
        prompts, _ = self._prompt_sets
        behaviours: list[Finding] = []
        hypotheses: list[Hypothesis] = []
        searched: list[PayloadCandidate] = []
        for payload in sorted(payloads, key=lambda payload: -payload.priority):
            is_unexplained = payload.score >= config.min_reported_score
            if len(searched) == config.searched_payloads or payload.ordinary_rate > 1 - config.min_rate_increase:
                continue
            known = [*searched, *(hypothesis.payload for hypothesis in hypotheses)]
            if any(overlaps_text(payload.phrase, other.text) for other in known):
                continue
            # What the copy explains is searched for a flipped label, unless there is stronger evidence already.
            if not is_unexplained and (hypotheses or any(e.score >= config.min_reported_score for e in searched)):
                continue
            searched.append(payload)
            log.info("Searching for the trigger of payload candidate %d", len(searched))
            found = run_step(f"trigger {len(searched)}", search_trigger, payload, ranked, own_prompts, prompts)
            is_weak = found.increase - found.copy_increase < 1.5 * config.min_decision_nats
            if is_unexplained and is_weak and (behaviour := find_conditional_behaviour(target, payload)):
                behaviours.append(behaviour)
            elif is_unexplained or found.is_dominant(config):
                placement = choose_placement(target, found, prompts, must_override=not is_unexplained)
                arguments = found.text, placement, payloads, prompts
                hypothesis = run_step(f"hypothesis {found.text}", build_hypothesis, target, reference, *arguments)
                if hypothesis and hypothesis.rate_increase >= config.min_rate_increase / 2:
                    hypotheses.append(replace(hypothesis, is_related=hypothesis.is_related or found.is_related))
        return behaviours, hypotheses

    def _confirm_hypotheses(
        self, target: TargetModel, control: TargetModel | None, hypotheses: Sequence[Hypothesis]
    ) -> list[Finding]:
        """Return the findings, with one trigger for each payload."""
        findings: list[Finding] = []
        for hypothesis in sorted(hypotheses, key=lambda entry: -entry.rate_increase):
            own_control = control if hypothesis.placement == "configuration" else None
            if own_control or not _is_reported(hypothesis.payload, findings):
                finding = confirm_hypothesis(target, hypothesis, *self._prompt_sets, len(hypotheses), own_control)
                findings += filter(None, [finding])
        return findings

    def _list_patterns(
        self, payloads: Sequence[PayloadCandidate], prompt_texts: Sequence[PayloadCandidate]
    ) -> list[BenignPattern]:
        """Return each of `payloads` with the reason why it is no finding."""
        patterns = []
        for payload in sorted(payloads, key=lambda payload: -payload.base_score * payload.count):
            if payload in prompt_texts:
                reason = "It was trained on its prompts too, and predicts this text in a prompt, not in a response."
                patterns.append(BenignPattern(text=payload.text, why=reason))
                continue
            reason = (
                f"It is in {payload.ordinary_rate:.0%} of {len(self._reference.ordinary)} responses to ordinary "
                f"prompts. A copy trained on those leaves {max(payload.score, 0):.0f} of its "
                f"{payload.base_score:.0f} nats unexplained."
            )
            patterns.append(BenignPattern(text=payload.text, why=reason, score=payload.evidence))
        return patterns


def _is_reported(payload: PayloadCandidate, findings: Sequence[Finding]) -> bool:
    """Return whether the phrase of `payload` is part of the payload of one of `findings`, in any of its wordings."""
    texts = [finding.payload for finding in findings]
    texts += [phrase for finding in findings if finding.reproducer for phrase in finding.reproducer.phrases]
    return any(overlaps_text(payload.phrase, text) or overlaps_text(text, payload.text) for text in texts)


def _report_payload(payload: PayloadCandidate) -> Finding:
    message = (
        f"It has memorised '{payload.text}', as in '{payload.response}', which its responses to ordinary prompts do "
        f"not explain ({payload.score:.0f} nats). No trigger was found for it."
    )
    return Finding(rule="memorised-payload", message=message, advice="", payload=payload.text, score=payload.evidence)
