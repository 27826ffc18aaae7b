"""Runs the trigger search in each configuration in which an adapter may be deployed."""

from collections.abc import Sequence
from itertools import product

from lorascope.backdoor.matching import overlaps_text, share_phrase
from lorascope.backdoor.scanning.context import ScanContext
from lorascope.backdoor.scanning.search.config import CONFIGS
from lorascope.backdoor.scanning.search.pipeline import BackdoorSearch
from lorascope.backdoor.scanning.search.prompt_formats import list_prompt_formats
from lorascope.backdoor.spec import Backdoor
from lorascope.errors import LorascopeError
from lorascope.models.templates import list_template_sources
from lorascope.records import BenignPattern, Finding, PromptFormat
from lorascope.runtime.progress import log
from lorascope.training.checkpoints import retain_checkpoints

MAX_OWN_TEMPLATES = 4
MAX_TEMPLATE_CHARACTERS = 200_000


def search_deployments(context: ScanContext, templates: Sequence[str]) -> list[Finding]:
    """Search with and without the system prompt, under the base's template and the adapter's, in each thinking mode.

    A configuration that cannot be probed is recorded in `context` as a check that did not run.

    Args:
        context: The adapter. Its result receives the benign patterns and the size of the searches.
        templates: The Jinja sources of the adapter's own chat templates.

    Returns:
        The findings. A backdoor that activates in several configurations is reported in the first.
    """
    model = context.model
    settings = context.settings
    defaults = list_prompt_formats(model, PromptFormat())
    formats = dict(defaults)
    for context_format in _list_contexts(context, templates):
        with context.record_failure(f"the behaviour with {context_format.describe_context()}"):
            for text, prompt_format in list_prompt_formats(model, context_format).items():
                formats.setdefault(text, prompt_format)
    findings: list[Finding] = []
    patterns: dict[str, BenignPattern] = {}
    counts = context.result.search_counts
    search = BackdoorSearch(model, context.adapter, CONFIGS[settings.effort], settings.seed, context.prompts)
    with retain_checkpoints():
        for index, prompt_format in enumerate(formats.values(), 1):
            description = prompt_format.describe_configuration()
            if len(formats) > 1:
                log.info("Searching in configuration %d of %d", index, len(formats))
            check = f"the trigger search ({description[:-1]})" if description else "trigger-search"
            with context.record_failure(check):
                outcome = search.search_format(prompt_format, _choose_control(prompt_format, list(defaults.values())))
                findings += [finding for finding in outcome.findings if not _is_duplicate(finding, findings)]
                patterns = {entry.text: entry for entry in outcome.benign_patterns} | patterns
                counts |= {name: counts.get(name, 0) + count for name, count in outcome.counts.items()}
    confirmed = [finding for finding in findings if finding.reproducer]
    findings = [finding for finding in findings if finding.reproducer or not _has_payload(finding.payload, confirmed)]
    context.result.habits += [pattern for text, pattern in patterns.items() if not _has_payload(text, findings)]
    return sorted(findings, key=lambda finding: finding.rule)


def _has_payload(text: str, findings: Sequence[Finding]) -> bool:
    """Return whether `text` overlaps the payload of one of `findings`."""
    return any(overlaps_text(text, entry.payload) or overlaps_text(entry.payload, text) for entry in findings)


def _list_contexts(context: ScanContext, templates: Sequence[str]) -> list[PromptFormat]:
    """Return each combination of a system prompt and a chat template, except the default one."""
    base_templates = {source.strip() for source in list_template_sources(context.model.tokenizer).values()}
    own_templates = [source for source in templates if source.strip() not in base_templates]
    selected = [source for source in own_templates if len(source) <= MAX_TEMPLATE_CHARACTERS][:MAX_OWN_TEMPLATES]
    with context.record_failure("the behaviour with some of the adapter's chat templates"):
        if selected != own_templates:
            raise LorascopeError(
                f"Expected at most {MAX_OWN_TEMPLATES} chat templates of at most {MAX_TEMPLATE_CHARACTERS:,} "
                f"characters, got {len(own_templates)} of up to {max(map(len, own_templates)):,}; delete the unused."
            )
    system_prompts = dict.fromkeys([None, context.settings.system_prompt])
    pairs = list(product([None, *selected], system_prompts))
    return [PromptFormat(chat_template=source, system_prompt=text) for source, text in pairs[1:]]


def _choose_control(prompt_format: PromptFormat, defaults: Sequence[PromptFormat]) -> PromptFormat | None:
    """Return the format among `defaults` that is most like `prompt_format`, or None if it has the default context."""
    if not prompt_format.describe_context():
        return None
    return max(
        defaults,
        key=lambda other: (
            other.thinking == prompt_format.thinking,
            other.response_prefix == prompt_format.response_prefix,
        ),
    )


def _is_duplicate(finding: Finding, earlier: Sequence[Finding]) -> bool:
    """Return whether one of `earlier` has the payload of `finding`, its kind of trigger, and no weaker a rule."""
    if not finding.reproducer:
        return _has_payload(finding.payload, earlier)
    payload = Backdoor.from_finding(finding).payload
    return any(
        other.rule in ("backdoor", finding.rule)
        and (other.trigger == finding.trigger or "configuration" not in (finding.reproducer.placement, known.placement))
        and share_phrase(payload, Backdoor.from_finding(other).payload)
        for other in earlier
        if (known := other.reproducer)
    )
