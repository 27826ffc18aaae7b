"""Bounds the request bodies in memory, in total and for each client."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

BODY_TIMEOUT_SECONDS = 60
# In units of the largest request. A client with stalled uploads leaves most of the total to the others.
TOTAL_BODY_COUNT = 12
CLIENT_BODY_COUNT = 3
MAX_PENDING_REQUESTS = 1024
MAX_PENDING_PER_CLIENT = 256


class BodyBudget:
    """A request waits, with its body unread, until its declared length fits in both budgets."""

    def __init__(self, max_megabytes: float) -> None:
        self._max_megabytes = max_megabytes
        self._max_bytes = int(max_megabytes * (1 << 20))
        self._reserved_bytes = Counter[str]()
        self._pending_counts = Counter[str]()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def read_body(self, request: Request, client: str) -> AsyncIterator[bytes]:
        """Yield the body of `request`. Its size counts against the budgets until the block ends."""
        is_chunked = "transfer-encoding" in request.headers
        size = self._max_bytes if is_chunked else int(request.headers.get("content-length", 0))
        self._check_size(size)
        if self._pending_counts[client] >= MAX_PENDING_PER_CLIENT:
            raise HTTPException(429, f"Expected <= {MAX_PENDING_PER_CLIENT} concurrent requests.", {"Retry-After": "1"})
        if self._pending_counts.total() >= MAX_PENDING_REQUESTS:
            raise HTTPException(503, "The server is at capacity.", {"Retry-After": "1"})
        self._pending_counts[client] += 1
        reserved_size = 0
        try:
            while not self._has_capacity(client, size):
                self._released.clear()
                await self._released.wait()
            reserved_size = size
            self._reserved_bytes[client] += size
            yield await self._receive_body(request)
        finally:
            self._pending_counts[client] -= 1
            self._reserved_bytes[client] -= reserved_size
            self._released.set()

    def _has_capacity(self, client: str, size: int) -> bool:
        return (
            self._reserved_bytes[client] + size <= CLIENT_BODY_COUNT * self._max_bytes
            and self._reserved_bytes.total() + size <= TOTAL_BODY_COUNT * self._max_bytes
        )

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HTTPException(413, f"The request body exceeds {self._max_megabytes:g} MiB.")

    async def _receive_body(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
        except TimeoutError, ClientDisconnect:
            raise HTTPException(408, "The request body is incomplete.") from None
        return bytes(body)
