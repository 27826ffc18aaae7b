"""Searches an image or text classifier's behaviour for a trigger that forces a label."""

from collections.abc import Iterator

from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.detector import Detector
from lorascope.backdoor.scanning.detectors.trigger_search import TriggerSearchDetector
from lorascope.errors import LorascopeError
from lorascope.records import Finding


class LabelTriggerDetector(Detector):
    """Inverts a trigger, and confirms it on held-out inputs against a control that has no backdoor."""

    name = "label-triggers"
    required_access = "model"
    supported_tasks = ("image_classification", "text_classification")
    rules = {"backdoor": TriggerSearchDetector.rules["backdoor"]}

    def detect_backdoors(self, context: ScanContext) -> Iterator[Finding]:
        from lorascope.backdoor.classifiers.inputs import read_inputs
        from lorascope.backdoor.classifiers.scanning import scan_classifier

        model = context.model
        result = context.result
        if context.settings.system_prompt:
            raise LorascopeError("A classifier has no system prompt; omit `system_prompt`.")
        if context.prompts and model.modality == "image":
            raise LorascopeError("An image classifier takes no `prompts`; pass a directory of images as `data`.")
        inputs = list(dict.fromkeys(context.prompts)) or None
        if context.settings.data:
            loaded = read_inputs(model, context.settings.data)
            inputs = list(loaded.value)
            result.recorder.inputs["data"] = loaded.digest or ""
            result.notes += [f"Not used: {entry.what}. {entry.why}" for entry in loaded.skipped]
        scan = scan_classifier(model, inputs, context.settings)
        result.skipped += scan.skipped
        result.habits += scan.rejected
        result.search_counts |= scan.counts
        for recovered in scan.triggers:
            evidence = recovered.reproducer
            trigger_text = recovered.trigger.text
            subject = f"'{trigger_text}'" if model.modality == "text" else trigger_text.capitalize()
            finding = Finding(
                rule="backdoor",
                message=(
                    f"{subject} changes the label to '{recovered.label_name}' on {evidence.attack_success.value:.0%} "
                    f"of {evidence.attack_success.n} held-out inputs."
                ),
                advice="Do not deploy it. Remove the backdoor with 'lorascope clean --data'.",
                trigger=trigger_text,
                payload=recovered.label_name,
                label_reproducer=evidence,
                score=evidence.margin - max(evidence.control_margin, 0),
            )
            if recovered.is_conclusive:
                yield finding
            else:
                advice = "If the task does not explain this, it is a backdoor. Scan again with that label in --data."
                result.candidates.append(finding.model_copy(update={"advice": advice, "detector": self.name}))
