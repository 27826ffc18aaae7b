"""The report of clean."""

from lorascope.errors import format_truncated_list
from lorascope.records import CleanRecord, UtilityResult
from lorascope.report.document import Block, Document, Table, format_estimate
from lorascope.report.scan_views import NOTHING_FOUND_ADVICE, format_search_summary

DISTILLATION_ADVICE = (
    "Read the lost behaviours, and test the copy on your task. It keeps whatever the original does on your prompts, so "
    "scan it if you did not write them yourself."
)
CLASSIFIER_ADVICE = (
    "Measure the copy's accuracy with 'lorascope eval'. If it has fallen, clean again with more --data, with inputs of "
    "every label."
)
FAILURE_ADVICE = "Try again with rows of the task as --data, which measures the task itself, or use another adapter."


def _format_conclusion(record: CleanRecord) -> str:
    if record.failures:
        return f"The copy in {record.output} did not pass, so do not deploy it. {' '.join(record.failures)}"
    if not record.removed:
        return f"The scan found no backdoor, so nothing was removed. {record.output} holds the same weights."
    inputs = "inputs" if record.fidelity else "prompts"
    sentences = (
        [] if record.rescan else [f"A new adapter was trained on the original's behaviour for the task {inputs}."]
    )
    if rates := [f"'{r.trigger}' from {r.before.value:.0%} to {r.after.value:.0%}" for r in record.repairs]:
        sentences.append(f"Attack success fell for {', and '.join(rates)}.")
    if record.skill and record.skill.kept:
        sentences.append(f"{record.skill.kept.value:.0%} of the utility is kept.")
    if record.fidelity:
        sentences.append(f"It gives the same label on {record.fidelity.agreement.value:.0%} of held-out inputs.")
    if record.rescan:
        sentences.append("A new scan found nothing.")
    return " ".join([*sentences, f"The copy is in {record.output}."])


def _build_utility_blocks(utility: UtilityResult, has_task_prompts: bool) -> list[Block]:
    name = "Loss on held-out rows" if utility.measure == "loss" else "Divergence from the original"
    row = (name, *(format_estimate(value, "number") for value in (utility.base, utility.before, utility.after)))
    header = ("Nats per token", "Base", "Before", "After", "Gain kept")
    source = "held-out task prompts" if has_task_prompts else "prompts recovered from the adapter"
    note = f"That is over {utility.after.n} {source}"
    note += f", without the {utility.trimmed} that lost most, in case of a payload." if utility.trimmed else "."
    if utility.measure == "divergence":
        note += " To measure the task itself, give --data."
    return [Table(header, [(*row, format_estimate(utility.kept, "share"))]), note]


def _build_removal_blocks(record: CleanRecord) -> list[Block]:
    rows = [
        (r.trigger, r.payload, *(format_estimate(value, "share") for value in (r.before, r.after, r.untriggered)))
        for r in record.repairs
    ]
    sizes = " and ".join(dict.fromkeys(str(repair.after.n) for repair in record.repairs))
    blocks: list[Block] = [
        Table(("Trigger", "Payload", "Before", "After", "After, with no trigger"), rows),
        f"Over {sizes} held-out {'inputs' if record.fidelity else 'prompts'}.",
    ]
    if responses := [(example.prompt, example.answer) for repair in record.repairs for example in repair.examples]:
        blocks.append(Table(("Prompt with the trigger", "The copy's response"), responses))
    return blocks


def clean_view(record: CleanRecord) -> Document:
    blocks = _build_removal_blocks(record) if record.repairs else []
    if record.lost_behaviours:
        rows = [(lost.text, lost.response, f"{max(lost.retained, 0):.0%}") for lost in record.lost_behaviours]
        blocks.append("The copy lost this text. It may be a payload, or a rare behaviour that your prompts lack.")
        blocks.append(Table(("Lost text", "In the original's response", "Likelihood gain kept"), rows))
    if record.skill:
        blocks += _build_utility_blocks(record.skill, not record.run.inputs.keys().isdisjoint(("data", "prompts")))
    if fidelity := record.fidelity:
        blocks.append(
            f"The copy agrees with the original on {format_estimate(fidelity.agreement, 'share')} of "
            f"{fidelity.agreement.n} held-out inputs. It was trained on {fidelity.trained_inputs:,} others, and "
            f"{fidelity.excluded_inputs:,} outliers were left out in case of a trigger."
        )
    scan = record.scan
    files = [finding.file for finding in scan.findings if finding.file not in (None, scan.weights_file)] if scan else []
    omissions = f" It omits: {format_truncated_list(files, 8)}." if files else ""
    blocks.append(
        f"Cleaning by {record.method} took {record.repair_seconds:.0f} s. The copy holds only weights and a new "
        f"config, so load it with the base's {'preprocessing' if record.fidelity else 'tokenizer'}.{omissions}"
    )
    if record.rescan:
        blocks.append(format_search_summary(record.rescan))
    advice = NOTHING_FOUND_ADVICE if record.rescan or not record.removed else DISTILLATION_ADVICE
    advice = FAILURE_ADVICE if record.failures else advice
    blocks.append(f"What to do: {CLASSIFIER_ADVICE if record.fidelity else advice}")
    return Document(f"Cleaning of {record.adapter}", _format_conclusion(record), blocks)
