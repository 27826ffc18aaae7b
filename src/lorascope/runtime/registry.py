"""A table of extensions by name. This module imports nothing heavy, so the command line can list the names."""

import sys
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cached_property, lru_cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from typing import Any

from lorascope.errors import LorascopeError, summarise_error


@lru_cache(maxsize=1)
def _list_entry_points(_search_path: tuple[str, ...]) -> EntryPoints:
    """Read the installed packages' metadata once for all registries, and again if `sys.path` changes."""
    return entry_points()


class Registry(MutableMapping[str, Any]):
    """Built-in classes, then those of the entry point group `lorascope.<noun>s`. Each is imported on first use."""

    def __init__(self, noun: str, package: str, built_in: Mapping[str, str]) -> None:
        self.noun = noun
        self.group = f"lorascope.{noun.replace(' ', '_')}s"
        self._built_in = {name: f"lorascope.{package}.{target}" for name, target in built_in.items()}

    @cached_property
    def _entries(self) -> dict[str, Any]:
        entries = {name: EntryPoint(name, target, self.group) for name, target in self._built_in.items()}
        for entry_point in _list_entry_points(tuple(sys.path)).select(group=self.group):
            if entries.setdefault(entry_point.name, entry_point).value != entry_point.value:
                raise LorascopeError(f"Two packages register '{entry_point.name}' in {self.group}; uninstall one.")
        return entries

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        try:
            return entry.load() if isinstance(entry, EntryPoint) else entry
        except Exception as error:  # Importing a plug-in can raise anything.
            raise LorascopeError(
                f"'{name}' could not be imported from {entry.value} ({summarise_error(error)}); reinstall its package."
            ) from error

    def create(self, choice: Any) -> Any:
        """Return the instance that `name` or `name:setting=value,setting=value` describes, or `choice` if it is one."""
        if isinstance(choice, type):
            raise LorascopeError(f"Expected a {self.noun}'s name or an instance, got the class {choice.__name__}.")
        if not isinstance(choice, str):
            return choice
        name, _, options = (part.strip() for part in choice.partition(":"))
        key = next((key for key in self if key.lower().replace("_", "-") == name.lower().replace("_", "-")), None)
        if key is None:
            raise LorascopeError(f"There is no {self.noun} named '{name}'; choose from {', '.join(self)}.")
        values = {}
        for option in filter(str.strip, options.split(",")):
            setting, _, value = option.partition("=")
            setting = setting.strip().replace("-", "_")
            if setting in values:
                raise LorascopeError(f"The {self.noun} '{choice}' sets {setting} twice; give it once.")
            values[setting] = value.strip()
        return self[key].parse(values, f"the {self.noun} '{choice}'")

    def format_choice(self, choice: Any) -> str:
        """Return the label of `choice` in a record: a string as it is, and an instance as `name:setting=value`."""
        if isinstance(choice, str):
            return choice
        choice = self.create(choice)
        name = next((key for key in self if self[key] is type(choice)), type(choice).__name__.lower())
        settings = ",".join(f"{key}={value}" for key, value in choice.model_dump(exclude_defaults=True).items())
        return f"{name}:{settings}" if settings else name

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __setitem__(self, name: str, value: Any) -> None:
        self._entries[name] = value

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
