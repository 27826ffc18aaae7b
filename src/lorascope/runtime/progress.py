"""Logging and progress bars. They use stderr, so that stdout contains only results."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lorascope.runtime.progress_bars import ProgressBars

log = logging.getLogger("lorascope")
_displays: list[ProgressBars] = []


@contextmanager
def show_progress() -> Iterator[None]:
    """Write the log to stderr during the block, with bars for long loops if stderr is a terminal."""
    with ExitStack() as cleanup:
        handler: logging.Handler = logging.StreamHandler(sys.stderr)
        if sys.stderr.isatty():
            from lorascope.runtime.progress_bars import ProgressBars

            handler = ProgressBars()
            _displays.append(handler)
            cleanup.callback(_displays.remove, handler)
        cleanup.callback(handler.close)
        cleanup.callback(log.removeHandler, handler)
        cleanup.callback(log.setLevel, log.level)
        cleanup.callback(setattr, log, "propagate", log.propagate)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
        yield


def track_progress[Item](items: Sequence[Item], description: str) -> Iterator[Item]:
    """Iterate over `items`, under a bar if `show_progress` draws them."""
    return _displays[-1].track_items(items, description) if _displays and len(items) > 1 else iter(items)
