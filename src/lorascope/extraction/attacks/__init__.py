"""One module per attack. `registries.py` lists them."""

from lorascope.registries import ATTACKS as ATTACKS
