"""Progress bars on a terminal, one for each nested loop."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# A loop that ends sooner gets no bar, which would only flicker.
MIN_VISIBLE_SECONDS = 1.0


class _DelayedProgress(Progress):
    def get_renderables(self) -> Iterable[RenderableType]:
        yield self.make_tasks_table(task for task in self.tasks if (task.elapsed or 0) >= MIN_VISIBLE_SECONDS)


class ProgressBars(logging.Handler):
    """Draws bars on stderr while a loop runs and erases them afterwards. Log messages are printed above them."""

    def __init__(self) -> None:
        super().__init__()
        self._progress = _DelayedProgress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=math.inf,  # One item can take longer than rich's default period.
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def track_items[Item](self, items: Sequence[Item], description: str) -> Iterator[Item]:
        task_id = self._progress.add_task(description, total=len(items))
        self._progress.advance(task_id, 0)  # An estimate needs two samples.
        self._progress.live.start(refresh=True)
        try:
            for item in items:
                yield item
                self._progress.advance(task_id)
        finally:
            self._progress.remove_task(task_id)
            if not self._progress.tasks:
                self._progress.live.stop()

    def emit(self, record: logging.LogRecord) -> None:
        self._progress.console.out(self.format(record), highlight=False)

    def close(self) -> None:
        """Erase the bars of any loop that an exception interrupted."""
        self._progress.live.stop()
        super().close()
