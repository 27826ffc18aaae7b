"""Audit LoRA adapters for backdoors and for how cheaply they can be cloned.

The names in __init__.pyi are imported on first use, so that the command line starts without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
