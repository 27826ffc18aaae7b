"""The interface of an adapter file format."""

from abc import abstractmethod
from pathlib import Path
from typing import ClassVar, Self

from lorascope.adapters.adapter import Adapter
from lorascope.errors import LorascopeError
from lorascope.settings import Settings

# The `task` of an adapter for a diffusion pipeline, whose module paths start with the pipeline's component.
IMAGE_GENERATION_TASK = "IMAGE_GENERATION"
# Starts each module path of a GGUF adapter whose row order or paths depend on a base that is not known. No model has
# such a module, so the adapter can be listed but never run.
UNRESOLVED_PREFIX = "gguf."


class AdapterFormat(Settings):
    """Converts between files and the `Adapter` value, whose module paths are those of transformers.

    Attributes:
        name: Its key in the registry.
        file_patterns: The files that `read_adapter` may open, as globs. A Hub download is limited to them.
        is_for_image_generators: Whether it holds adapters of diffusion pipelines, and no others.
    """

    name: ClassVar[str]
    file_patterns: ClassVar[tuple[str, ...]]
    is_for_image_generators: ClassVar[bool] = False

    @property
    def is_writable(self) -> bool:
        return type(self).write_adapter is not AdapterFormat.write_adapter

    @abstractmethod
    def matches_source(self, path: Path) -> bool:
        """Return True if the file `path` holds weights in this format. It may be untrusted, and of any size."""

    @abstractmethod
    def read_adapter(self, path: Path) -> Adapter:
        """Return the adapter whose weights are in the file `path`. Nothing that it holds may be executed."""

    def write_adapter(self, adapter: Adapter, directory: Path) -> None:
        """Write the files of `adapter` into `directory`, which exists."""
        raise LorascopeError(f"The format '{self.name}' cannot be written; choose another `format`.")

    def bind_source(self, path: Path, base: str | None) -> Self:
        """Return the instance that reads `path` and writes its copies. Override it if that needs the user's `base`."""
        return self

    def read_base_name(self, path: Path) -> tuple[str | None, str | None]:
        """Return the name and the revision of the adapter's base. Override it if that needs no weights."""
        adapter = self.read_adapter(path)
        return adapter.base_model, adapter.revision


def require_resolved_modules(adapter: Adapter) -> None:
    """Raise LorascopeError if `adapter` was read without the base that its tensors' layout depends on."""
    if any(path.startswith(UNRESOLVED_PREFIX) for path in adapter.updates):
        raise LorascopeError(
            "The layout of this GGUF adapter depends on its base's config, and it names no base on the Hub (an Ollama "
            "tag is not one); name the base's Hub id or directory with `base`."
        )


def require_runnable(adapter: Adapter) -> None:
    """Raise LorascopeError if no model task can run `adapter`, whichever base is named."""
    if adapter.task == IMAGE_GENERATION_TASK:
        raise LorascopeError(
            "This kohya or diffusers adapter is for an image generator, which lorascope cannot run, so its behaviour "
            "is unknown; use 'inspect' to check only its files."
        )
    require_resolved_modules(adapter)
