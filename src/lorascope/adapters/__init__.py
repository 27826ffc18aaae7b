"""An adapter as a value: read, write, add, scale, drop and compress it with no model loaded."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
