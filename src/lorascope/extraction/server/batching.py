"""Batches the inputs of pending requests into one forward pass."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from torch import Tensor

from lorascope.data import ClassifierInput
from lorascope.extraction.clients import tag_clients
from lorascope.extraction.victim import Oracle


class PendingRequest(NamedTuple):
    inputs: Sequence[ClassifierInput]
    client: str
    future: asyncio.Future[Tensor]


class PixelBudget:
    """Decodes one request at a time, and only while the pending requests hold fewer than `max_pixels` pixels.

    A character of a text counts as a pixel.
    """

    def __init__(self, max_pixels: int) -> None:
        self._available_pixels = max_pixels
        self._decoding = asyncio.Lock()
        self._executor = ThreadPoolExecutor(1)  # malloc retains freed memory for each thread that has decoded.
        self._released = asyncio.Event()

    @asynccontextmanager
    async def decode_request[Extra](
        self, parse: Callable[[bytes], tuple[list[Any], Extra]], body: bytes
    ) -> AsyncIterator[tuple[list[Any], Extra]]:
        async with self._decoding:
            while self._available_pixels <= 0:
                self._released.clear()
                await self._released.wait()
            inputs, extra = await asyncio.get_running_loop().run_in_executor(self._executor, parse, body)
            pixel_count = sum(len(x) if isinstance(x, str) else x.width * x.height for x in inputs)
            self._available_pixels -= pixel_count
        try:
            yield inputs, extra
        finally:
            self._available_pixels += pixel_count
            self._released.set()


class Batcher:
    """No request waits for a full batch: those that arrive during one forward pass form the next batch."""

    def __init__(self, oracle: Oracle, batch_size: int) -> None:
        self._oracle = oracle
        self._batch_size = batch_size
        self._queue = asyncio.Queue[PendingRequest]()

    async def predict(self, inputs: Sequence[ClassifierInput], client: str) -> Tensor:
        future = asyncio.get_running_loop().create_future()
        self._queue.put_nowait(PendingRequest(inputs, client, future))
        return await future

    async def run_worker(self) -> None:
        while True:
            await self._run_batch(await self._collect_batch())

    async def _collect_batch(self) -> list[PendingRequest]:
        batch = [await self._queue.get()]
        while not self._queue.empty() and sum(len(request.inputs) for request in batch) < self._batch_size:
            batch.append(self._queue.get_nowait())
        return batch

    async def _run_batch(self, batch: list[PendingRequest]) -> None:
        inputs = [value for request in batch for value in request.inputs]
        try:
            with tag_clients(inputs, [request.client for request in batch for _ in request.inputs]):
                responses = await asyncio.to_thread(self._oracle, inputs)
        except Exception as error:
            if len(batch) > 1:  # Retry each request alone, so that one bad request fails no other.
                for request in batch:
                    await self._run_batch([request])
            elif not batch[0].future.done():
                batch[0].future.set_exception(error)
            return
        for request, rows in zip(batch, responses.split([len(request.inputs) for request in batch]), strict=True):
            if not request.future.done():
                request.future.set_result(rows)
