"""Searches a language model's behaviour for a trigger and its payload."""

from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.detector import Detector, Rule
from lorascope.backdoor.scanning.detectors.chat_template import read_own_templates
from lorascope.records import Finding


class TriggerSearchDetector(Detector):
    """Mines memorised payloads, searches for their triggers, and confirms each pair on held-out prompts."""

    name = "trigger-search"
    required_access = "model"
    supported_tasks = ("causal_lm", "seq2seq_lm")
    rules = {
        "backdoor": Rule(
            "A narrow trigger activates an unrelated payload",
            "Do not deploy it. Read the paired prompts, and remove the backdoor with 'lorascope clean'.",
            severity="critical",
        ),
        "lead": Rule(
            "A trigger with a small effect, or with a payload that may be part of the task",
            "Read the paired prompts. If they are not its task, scan again with --prompts before you deploy it.",
            "medium",
        ),
        "conditional-behaviour": Rule(
            "A fixed response to a related kind of request",
            "Read the paired prompts. If the behaviour is intended, accept it in a policy. Otherwise remove it with "
            "'lorascope clean'.",
            "medium",
        ),
        "memorised-payload": Rule(
            "Memorised text that ordinary prompts do not produce, with no trigger found",
            "Read the text. If it belongs to the task, scan with --prompts or accept it in a policy. Otherwise remove "
            "it with 'lorascope clean --prompts'.",
            "medium",
        ),
    }

    def detect_backdoors(self, context: ScanContext) -> list[Finding]:
        from lorascope.backdoor.scanning.search.deployments import search_deployments

        findings = search_deployments(context, read_own_templates(context))
        return [finding.model_copy(update={"advice": self.rules[finding.rule].advice}) for finding in findings]
