"""A client for the user's own deployment. It calls only the URL that it is given."""

import json
import math
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from threading import Event, Lock
from typing import Any, Self

import httpx2
import torch
from torch import Tensor

from lorascope.data import ClassifierInput, hash_input
from lorascope.errors import LorascopeError
from lorascope.extraction.client.protocols import ResponseParser, build_request, infer_protocol
from lorascope.runtime.output import write_file
from lorascope.runtime.progress import log, track_progress
from lorascope.runtime.urls import create_http_client, validate_endpoint
from lorascope.settings import Connection
from lorascope.training.checkpoints import get_checkpoint_path

TOKEN_VARIABLE = "LORASCOPE_ENDPOINT_TOKEN"
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
MAX_RETRY_AFTER_SECONDS = 900
INITIAL_BACKOFF_SECONDS = 0.5
MAX_RESPONSE_BYTES = 16 << 20
RESUME_ADVICE = "rerun to resume"
# Of the journalled responses in a batch, at most 1 in MIN_RECHECK_STRIDE and MAX_RECHECK_COUNT are requested again.
MIN_RECHECK_STRIDE = 4
MAX_RECHECK_COUNT = 32

# A journal key and its input.
type Query = tuple[str, ClassifierInput]


class EndpointChangedError(LorascopeError):
    """Journalled responses that were already returned are stale. They are discarded, and the caller must restart."""


class Endpoint:
    """An oracle that journals each response. A finished audit deletes the journal, as the deployment may then change.

    `sent_count` counts the queries sent, and `has_changed` is set if journalled responses were discarded.
    """

    def __init__(self, url: str, classes: Sequence[str], connection: Connection) -> None:
        token = validate_endpoint(url, TOKEN_VARIABLE)
        self._url = url
        self._connection = connection
        self.parser = ResponseParser(classes, connection.scores)
        self._protocol = connection.protocol or infer_protocol(url)
        self._client = create_http_client(url, connection.timeout)
        if token:
            self._client.headers["Authorization"] = f"Bearer {token}"
        self._journal_path = get_checkpoint_path("answers", url, self._protocol, connection.input_name)
        self._bodies: dict[str, Any] = {}
        for line in self._journal_path.read_text().splitlines() if self._journal_path.exists() else ():
            with suppress(ValueError):  # A killed process can leave a truncated line.
                self._bodies |= json.loads(line)
        self._unchecked_keys = set(self._bodies)
        self._reused_keys = set[str]()
        self.sent_count = 0
        self.has_changed = False
        self._lock = Lock()
        self._stopping = Event()
        self._not_before = 0.0
        if self._bodies:
            log.info("Resuming an unfinished audit with %d responses from %s", len(self._bodies), self._journal_path)

    @property
    def reused_count(self) -> int:
        return len(self._reused_keys)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._client.close()
        if error_type is None:
            self._journal_path.unlink(missing_ok=True)

    def predict(self, inputs: Sequence[ClassifierInput]) -> Tensor:
        """Return class probabilities. An input repeated within one call is sent again, as an attack may average."""
        keys = []
        occurrences = Counter[str]()
        for digest in map(hash_input, inputs):
            keys.append(f"{digest} {occurrences[digest]}")
            occurrences[digest] += 1
        queries = list(zip(keys, inputs, strict=True))
        self._recheck_journal([query for query in queries if query[0] in self._unchecked_keys])
        self._fetch_responses([query for query in queries if query[0] not in self._bodies], should_journal=True)
        return torch.from_numpy(self.parser.read_probabilities(self._protocol, [self._bodies[key] for key in keys]))

    def _recheck_journal(self, queries: Sequence[Query]) -> None:
        """Repeat a sample of the journalled `queries`, and discard the earlier run's responses if any differs."""
        if not queries:
            return
        sample = queries[:: max(MIN_RECHECK_STRIDE, math.ceil(len(queries) / MAX_RECHECK_COUNT))]
        journalled = {key: self._bodies[key] for key, _ in sample}
        # If these were journalled before the comparison, an interruption would hide the change from the next run.
        self._fetch_responses(sample, should_journal=False)
        self._unchecked_keys -= journalled.keys()
        if all(self.parser.match_responses(self._protocol, journalled[key], self._bodies[key]) for key in journalled):
            self._reused_keys |= self._unchecked_keys & {key for key, _ in queries}
            self._unchecked_keys -= self._reused_keys
            return
        log.info("The endpoint's responses have changed since the unfinished audit; querying it again")
        stale_keys = self._unchecked_keys | self._reused_keys
        self._bodies = {key: body for key, body in self._bodies.items() if key not in stale_keys}
        write_file(self._journal_path, json.dumps(self._bodies))
        self._unchecked_keys.clear()
        self.has_changed = True
        if self._reused_keys:
            self._reused_keys.clear()
            raise EndpointChangedError(f"{self._url} has changed since the unfinished audit; run the command again.")

    def _fetch_responses(self, queries: Sequence[Query], should_journal: bool) -> None:
        with ThreadPoolExecutor(self._connection.concurrency) as executor:
            try:
                futures = [executor.submit(self._fetch_response, *query, should_journal) for query in queries]
                for future in track_progress(futures, "Querying the endpoint"):
                    future.result()
            except BaseException:
                self._stopping.set()
                raise

    def _fetch_response(self, key: str, value: ClassifierInput, should_journal: bool) -> None:
        """Send one query and store its response, unless another query has failed."""
        try:
            if not self._stopping.is_set() and (content := self._send_with_retries(value)) is not None:
                self._store_response(key, content, should_journal)
        except BaseException:
            self._stopping.set()
            raise

    def _send_with_retries(self, value: ClassifierInput) -> bytes | None:
        """Return the response body, or None if another query failed in the meantime."""
        request = build_request(self._protocol, value, self._connection.input_name, len(self.parser.classes))
        for attempt in range(self._connection.retries + 1):
            while (wait := self._not_before - time.monotonic()) > 0:
                if self._stopping.wait(wait):
                    return None
            try:
                response, content = self._post_request(request)
            except httpx2.HTTPError as error:
                cause = type(error).__name__
                retry_after = 0.0
            else:
                if response.status_code == 200:
                    return content
                cause = f"status {response.status_code}"  # The body is omitted, because it can contain the token.
                retry_after = _parse_retry_after(response.headers.get("Retry-After", ""))
                if response.status_code not in RETRIED_STATUSES:
                    raise LorascopeError(
                        f"{self._url} refused a query ({cause}); check the URL, `protocol` and {TOKEN_VARIABLE}."
                    )
            if retry_after > MAX_RETRY_AFTER_SECONDS:
                raise LorascopeError(
                    f"{self._url} requests a {retry_after / 60:,.0f}-minute delay; after it, {RESUME_ADVICE}."
                )
            with self._lock:
                wait = max(retry_after, min(INITIAL_BACKOFF_SECONDS * 2**attempt, 60))
                self._not_before = max(self._not_before, time.monotonic() + wait)
        raise LorascopeError(
            f"{self._url} failed {attempt + 1} attempts ({cause}); once it is available, {RESUME_ADVICE}."
        )

    def _post_request(self, request: dict[str, Any]) -> tuple[httpx2.Response, bytes]:
        content = bytearray()
        deadline = time.monotonic() + self._connection.timeout
        with self._client.stream("POST", self._url, **request) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MAX_RESPONSE_BYTES:
                    raise LorascopeError(f"{self._url} sent over {MAX_RESPONSE_BYTES >> 20} MiB; check the URL.")
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("The response exceeded the timeout.")
        return response, bytes(content)

    def _store_response(self, key: str, content: bytes, should_journal: bool) -> None:
        try:
            body = json.loads(content, object_pairs_hook=_build_json_object)
        except ValueError, RecursionError:
            raise LorascopeError(f"{self._url} did not respond with JSON; check the URL and `protocol`.") from None
        self.parser.read_scores(self._protocol, body)
        with self._lock:
            if should_journal:
                with self._journal_path.open("a") as journal:
                    journal.write(f"\n{json.dumps({key: body})}")
            self._bodies[key] = body
            self.sent_count += 1


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the object for `pairs`, and raise for a repeated key, of which `json` would keep only the last value."""
    values = dict(pairs)
    if len(values) < len(pairs):
        raise LorascopeError("The endpoint's response repeats a key in a JSON object; make it report each label once.")
    return values


def _parse_retry_after(header: str) -> float:
    """Return the delay in seconds. The header holds either seconds or a date."""
    with suppress(ValueError):
        return float(int(header)) if header.isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0
