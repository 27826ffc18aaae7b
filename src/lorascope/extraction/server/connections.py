"""Closes connections that wait on their client, so that they cannot exclude other clients."""

import asyncio
import sys
from contextlib import suppress

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_TIMEOUT_SECONDS = 10.0
# Above the listen backlog, so that one burst cannot evict a connection before its headers are read.
MAX_CONNECTIONS = 4096


def raise_descriptor_limit() -> int:
    """Raise the soft limit on open files towards twice MAX_CONNECTIONS, and return the connections that it allows."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    required = 2 * MAX_CONNECTIONS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= required:
        return MAX_CONNECTIONS
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (required if hard < 0 else min(required, hard), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


def create_protocol(max_connections: int, header_timeout: float = HEADER_TIMEOUT_SECONDS) -> type[H11Protocol]:
    """Return uvicorn's HTTP protocol with two additions for connections that have no request in progress.

    One that has not completed its headers, or read its response, within `header_timeout` seconds is aborted. Above
    `max_connections`, the one that has waited longest is aborted.
    """
    waiting: dict[H11Protocol, None] = {}  # An ordered set.

    class TimeoutProtocol(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._update_state()
            if len(self.connections) > max_connections:
                oldest = next(iter(waiting))
                del waiting[oldest]
                oldest.transport.abort()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._stop_waiting()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._update_state()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._stop_waiting()
            self._update_state(is_keep_alive=not self.transport.get_write_buffer_size())

        def pause_writing(self) -> None:
            super().pause_writing()
            self._update_state()

        def resume_writing(self) -> None:
            super().resume_writing()
            self._update_state()

        def _update_state(self, *, is_keep_alive: bool = False) -> None:
            """Start the timer unless it is running, so that a trickle of bytes does not extend it."""
            if self.cycle is not None and not self.cycle.response_complete and not self.flow.write_paused:
                self._stop_waiting()
                return
            waiting.setdefault(self)
            if self._timer is None and not is_keep_alive:  # uvicorn times an idle keep-alive connection.
                self._timer = self.loop.call_later(header_timeout, self.transport.abort)

        def _stop_waiting(self) -> None:
            waiting.pop(self, None)
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None

    return TimeoutProtocol
