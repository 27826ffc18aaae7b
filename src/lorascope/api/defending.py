from collections.abc import Sequence
from pathlib import Path

from lorascope import defaults
from lorascope.api.victims import AuditInputs, VictimSource, check_outputs_disjoint, format_victim, open_audit
from lorascope.errors import LorascopeError
from lorascope.extraction.attacks.base import Attack
from lorascope.extraction.comparison import recommend_defence
from lorascope.extraction.defences.base import Defence
from lorascope.extraction.defences.chain import get_watermark_directories
from lorascope.extraction.pipeline import ADAPTIVE_ATTACKS, RESPONSE_ONLY_ATTACKS, Attacker, compare_defences
from lorascope.models.task import Columns
from lorascope.records import DefendRecord, Recorder
from lorascope.registries import ATTACKS, DEFENCES
from lorascope.settings import BudgetSchedule, Compute


def defend(
    victim: VictimSource,
    *,
    test: str | Path,
    budget: int,
    images: str | Path | None = None,
    texts: str | Path | None = None,
    pool: str | Path | None = None,
    calibration: str | Path | None = None,
    defences: Sequence[str | Defence] = (),
    attacks: Sequence[str | Attack] = (),
    lora_epochs: int = 0,
    max_loss: float = defaults.MAX_ACCURACY_LOSS,
    steps: int = defaults.DEFENCE_STEPS,
    price: float | None = None,
    columns: Columns = (None, None),
    backbone: str | None = None,
    classes: str | Path | None = None,
    base: str | None = None,
    seed: int = 0,
    compute: Compute | None = None,
) -> DefendRecord:
    """Evaluate defences against adaptive attacks, and recommend one. Arguments not listed are as for `extract`.

    Args:
        victim: An adapter, its path or Hub id, a full model's directory, or a callable.
        defences: Objects or `name:setting=value` strings. The default is all, skipping those that cannot apply.
        attacks: Objects or strings. The default is seven adaptive variants of the auditor, or ten with `texts`.
        lora_epochs: If positive, also train a LoRA clone for this many epochs, on each query source.
        max_loss: The largest accuracy loss for benign users that the recommended defence may cause.
        seed: Seeds the attacks and the defences.

    Returns:
        Each defence's cost to benign users and strongest clone, and the recommendation.
    """
    schedule = BudgetSchedule.from_options(budget, steps, price)
    if lora_epochs < 0:
        raise LorascopeError(f"Expected `lora_epochs` >= 0, got {lora_epochs}.")
    lora_sources = {"knockoff": pool, "stolenlora-rand": images or texts}
    lora_attacks = [name for name, source in lora_sources.items() if source and lora_epochs]
    default_attacks = (*ADAPTIVE_ATTACKS, *(RESPONSE_ONLY_ATTACKS if texts else ()))
    choices = [*(attacks or default_attacks), *lora_attacks]
    selected = {ATTACKS.format_choice(choice): ATTACKS.create(choice) for choice in choices}
    candidates = {DEFENCES.format_choice(choice): DEFENCES.create(choice) for choice in defences or DEFENCES}
    recorder = Recorder(seed=seed, attacks=selected, defences=candidates, max_loss=max_loss, **dict(schedule))
    recorder.settings["lora_epochs"] = lora_epochs
    if not 0 <= max_loss < 1:
        raise LorascopeError(f"Expected 0 <= `max_loss` < 1, got {max_loss}; one percentage point is 0.01.")
    if not (images or texts or pool):
        raise LorascopeError("The attacker has no images or texts to query; pass `pool`, `images` or `texts`.")
    inputs = AuditInputs(
        victim=victim,
        test=test,
        images=images,
        texts=texts,
        pool=pool,
        calibration=calibration,
        columns=columns,
        backbone=backbone,
        classes=classes,
        base=base,
        compute=compute,
    )
    with open_audit(inputs, {"seed": seed, "epochs": lora_epochs or None}, recorder) as audit:
        for defence in candidates.values():
            check_outputs_disjoint(get_watermark_directories(defence), audit.paths)
        attacker = Attacker(selected, audit.kit, schedule)
        results = recorder.add_input(compare_defences(audit.target, attacker, candidates, skip_unusable=not defences))
    recorder.skipped += audit.kit.backbone.list_skipped()
    notes = audit.overlap_notes
    if not (attacks or lora_epochs):
        notes += ("Every clone is a linear head on frozen features; `lora_epochs` adds a LoRA clone.",)
    return DefendRecord(
        victim=format_victim(victim),
        modality=audit.kit.backbone.modality,
        backbone=audit.kit.backbone.name,
        attacker_has_images=bool(images or texts),
        max_loss=max_loss,
        recommended=recommend_defence(results, max_loss).defence,
        results=results,
        notes=notes,
        **recorder.finish(),
    )
