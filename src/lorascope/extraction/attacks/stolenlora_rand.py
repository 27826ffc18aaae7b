"""StolenLoRA-Rand (section 3.2.2): query inputs generated from the class names, and distil the responses."""

from lorascope.adapters import Adapter
from lorascope.extraction.attacks.base import Attack, Kit
from lorascope.extraction.victim import MeteredVictim


class StolenLoraRand(Attack):
    sources = ("images",)

    def run(self, victim: MeteredVictim, kit: Kit) -> Adapter:
        inputs = kit.require_images().take(0, victim.budget).inputs
        return kit.distil(kit.blank(victim.classes), inputs, victim.query(inputs))
