"""Applies several defences in order."""

import hmac
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import SerializeAsAny

from lorascope.data import Modality
from lorascope.errors import LorascopeError
from lorascope.extraction.defences.base import Defence, OutputPerturbation, get_key
from lorascope.extraction.defences.dual_lora import DualLora
from lorascope.extraction.defences.label_only import LabelOnly
from lorascope.extraction.defences.watermark import Watermark
from lorascope.extraction.victim import Victim, tag_owner_queries
from lorascope.registries import DEFENCES

DefenceChoices = str | Defence | Sequence[str | Defence] | None


class DefenceChain(Defence):
    """Each defence receives the responses of the one before it."""

    defences: tuple[SerializeAsAny[Defence], ...]

    def wrap(self, victim: Victim, seed: int) -> Victim:
        key = get_key(victim, seed)
        for index, defence in enumerate(self.defences):
            # Stages that shared a key would sample the same random numbers for an input.
            stage_key = hmac.digest(key, f"stage {index}".encode(), "sha256") if index else key
            with tag_owner_queries():  # Calibration queries the earlier stages.
                victim = defence.wrap(replace(victim, key=stage_key), seed)
        return victim


def chain_defences(choices: DefenceChoices) -> tuple[Defence | None, str | None]:
    """Return the defence that applies `choices` in order and its label, or (None, None) for no choices."""
    if not choices:
        return None, None
    choices = [choices] if isinstance(choices, str | Defence) else choices
    defences = tuple(map(DEFENCES.create, choices))
    label = " then ".join(map(DEFENCES.format_choice, choices))
    if any(isinstance(defence, DualLora) for defence in defences[1:]):
        raise LorascopeError(f"dual-lora selects the adapter that responds, so it must be first; got '{label}'.")
    if any(isinstance(defence, LabelOnly) for defence in defences) and any(
        isinstance(defence, Watermark) and not defence.rate for defence in defences
    ):
        raise LorascopeError(
            f"label-only removes the watermark's signal, got '{label}'; use watermark:amplitude=0,rate=0.005."
        )
    return defences[0] if len(defences) == 1 else DefenceChain(defences=defences), label


def get_stages(defence: Defence | None) -> tuple[Defence, ...]:
    if isinstance(defence, DefenceChain):
        return defence.defences
    return (defence,) if defence else ()


def get_watermark_directories(defence: Defence | None) -> list[Path | None]:
    """Return the `marks` setting of each watermark in `defence`."""
    return [stage.marks for stage in get_stages(defence) if isinstance(stage, Watermark)]


def require_supported_modality(defence: Defence | None, modality: Modality) -> None:
    if modality != "image" and get_watermark_directories(defence):
        raise LorascopeError("The watermark stores its evidence as images, so it cannot protect a text classifier.")


def requires_key(defence: Defence | None) -> bool:
    return not all(isinstance(stage, OutputPerturbation) for stage in get_stages(defence))
