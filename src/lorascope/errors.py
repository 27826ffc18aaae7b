"""What the user is told when a job cannot be done."""

import importlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType, ModuleType

_parameter_spellings: ContextVar[Mapping[str, str]] = ContextVar("parameter_spellings", default=MappingProxyType({}))


class LorascopeError(Exception):
    """The job cannot be done, and the command exits with status 2.

    The message gives the cause and the remedy, and names each parameter in backticks.
    """

    def __str__(self) -> str:
        spellings = _parameter_spellings.get()
        return re.sub(r"`([\w.]+)`", lambda match: spellings.get(match[1], match[0]), super().__str__())


@contextmanager
def spell_parameters(spellings: Mapping[str, str]) -> Iterator[None]:
    """Within the block, and in an error that leaves it, name parameters as the caller does: `base` as --base."""
    token = _parameter_spellings.set(spellings)
    try:
        yield
    except LorascopeError as error:
        error.args = (str(error),)
        raise
    finally:
        _parameter_spellings.reset(token)


def summarise_error(error: BaseException) -> str:
    """A library's complaint, cut to fit inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".:") if lines else type(error).__name__


def format_truncated_list(names: Iterable[object], limit: int = 3) -> str:
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LorascopeError(
            f"This needs the {module} package; in your lorascope checkout, run: pip install '.[{extra}]'"
        ) from error
