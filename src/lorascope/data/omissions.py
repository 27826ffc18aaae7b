"""Collects the parts of an input that a reader does not use, for the run record's `skipped`."""

from collections import Counter, defaultdict
from pathlib import Path

from lorascope.records import Skipped

MAX_LISTED_NAMES = 50


class Omissions:
    """Names grouped by subject and reason. Names past `MAX_LISTED_NAMES` in a group are only counted."""

    def __init__(self, source: str | Path) -> None:
        self._source = source
        self._names = defaultdict[tuple[str, str], list[str]](list)
        self._unlisted_counts = Counter[tuple[str, str]]()

    def add_name(self, subject: str, reason: str, name: str) -> None:
        names = self._names[subject, reason]
        if name in names:
            return
        if len(names) < MAX_LISTED_NAMES:
            names.append(name)
        else:
            self._unlisted_counts[subject, reason] += 1

    def list_skipped(self) -> tuple[Skipped, ...]:
        """Return one entry for each group."""
        entries = []
        for (subject, reason), names in self._names.items():
            unlisted_count = self._unlisted_counts[subject, reason]
            remainder = f" and {unlisted_count:,} more" if unlisted_count else ""
            texts = (f"{subject} of {self._source}", f"{reason}: {', '.join(names)}{remainder}.")
            # A file name that is not UTF-8 has lone surrogates, which a JSON record cannot store.
            what, why = (text.encode(errors="backslashreplace").decode() for text in texts)
            entries.append(Skipped(what=what, why=why))
        return tuple(entries)
