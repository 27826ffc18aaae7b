"""Prometheus metrics, the access log and the monitor's alerts. None holds an input, a response or an API key."""

import json
import logging
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorascope.errors import LorascopeError
from lorascope.extraction.monitor import QueryStream
from lorascope.runtime.progress import log


class Telemetry:
    """`flagged_clients` lists the clients that raised an alert, in order."""

    def __init__(self, access_log: Path | None, streams: Mapping[str, QueryStream]) -> None:
        self.flagged_clients: list[str] = []
        self.registry = CollectorRegistry()
        self._streams = streams
        self._log_handler = _open_access_log(access_log.expanduser()) if access_log else None
        options: dict = {"namespace": "lorascope", "registry": self.registry}
        self._requests = Counter("requests", "HTTP requests.", ["route", "status"], **options)
        self._seconds = Histogram("request_duration_seconds", "Time to the end of a response.", ["route"], **options)
        self._images = Counter("images", "Images classified.", ["key"], **options)
        self._scores = Gauge("monitor_score", "The CUSUM of out-of-distribution queries.", ["key"], **options)
        self._flags = Gauge("monitor_flagged", "1 if the monitor has flagged the key.", ["key"], **options)

    def record_prediction(self, client: str, image_count: int) -> None:
        """Update the client's metrics, and raise an alert the first time that its stream is flagged."""
        self._images.labels(client).inc(image_count)
        if (stream := self._streams.get(client)) is None:
            return
        self._scores.labels(client).set(stream.score)
        self._flags.labels(client).set(stream.flagged_after is not None)
        if stream.flagged_after is not None and client not in self.flagged_clients:
            self.flagged_clients.append(client)
            log.warning("Possible extraction: the key %s was flagged after %d queries", client, stream.flagged_after)
            self._write_event("alert", key=client, queries=stream.flagged_after)

    def record_request(self, scope: Scope, status: int, seconds: float) -> None:
        """Record the route's template and not the path, which is the client's text."""
        route = getattr(scope.get("route"), "path", "unmatched")
        state = scope.get("state", {})
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        fields = {"key": state.get("client"), "images": state.get("image_count", 0), "seconds": round(seconds, 4)}
        self._write_event("request", route=route, status=status, **fields)

    def close(self) -> None:
        if self._log_handler:
            self._log_handler.close()

    def _write_event(self, event: str, **fields: object) -> None:
        if self._log_handler:
            values = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event, **fields}
            self._log_handler.handle(logging.makeLogRecord({"msg": json.dumps(values)}))


def _open_access_log(path: Path) -> logging.Handler:
    try:
        path.touch(mode=0o600)
        return WatchedFileHandler(path, encoding="utf-8")
    except OSError as error:
        raise LorascopeError(f"`access_log` {path} cannot be written ({error.strerror}); choose another.") from error


class TelemetryMiddleware:
    def __init__(self, app: ASGIApp, telemetry: Telemetry) -> None:
        self._app = app
        self._telemetry = telemetry

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        status = 500

        async def send_message(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_message)
        finally:
            if scope["type"] == "http":
                self._telemetry.record_request(scope, status, time.perf_counter() - start)
