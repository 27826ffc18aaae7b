"""One module per defence. `registries.py` lists them."""

from lorascope.registries import DEFENCES as DEFENCES
