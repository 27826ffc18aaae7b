"""Model extraction (StolenLoRA). `__init__.pyi` lists the names that a new attack or defence needs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
