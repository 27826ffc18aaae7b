"""Authenticates the server's clients, and the reader of its metrics."""

import hmac
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.requests import Request

from lorascope.extraction.clients import ANONYMOUS_CLIENT, fingerprint_key
from lorascope.runtime.urls import is_loopback

METRICS_TOKEN_VARIABLE = "LORASCOPE_METRICS_TOKEN"


class AccessControl:
    def __init__(self, keys: Sequence[str], metrics_token: str | None = None) -> None:
        self._keys = keys
        self._metrics_token = metrics_token

    def authenticate_request(self, request: Request) -> str:
        """Return the fingerprint of the request's API key, or ANONYMOUS_CLIENT if the server has no keys."""
        if not self._keys:
            # A web page can reach a loopback port by DNS rebinding or by a cross-origin POST.
            if not is_loopback(request.url.hostname or "") or "origin" in request.headers:
                raise HTTPException(403, "With no API key set, only local, non-browser clients are accepted.")
            return ANONYMOUS_CLIENT
        return fingerprint_key(_match_bearer_token(request, self._keys, "an API key"))

    def authenticate_metrics_request(self, request: Request) -> None:
        """Raise unless the operator sent `request`. An API key is refused, as it could read its monitor score."""
        if self._metrics_token:
            _match_bearer_token(request, [self._metrics_token], "the metrics token")
        elif self._keys:
            raise HTTPException(403, f"The metrics are disabled; start the server with {METRICS_TOKEN_VARIABLE}.")
        else:
            self.authenticate_request(request)


def _match_bearer_token(request: Request, secrets: Sequence[str], description: str) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    matches = [secret for secret in secrets if hmac.compare_digest(secret.encode(), token.strip().encode())]
    if scheme.lower() != "bearer" or not matches:
        raise HTTPException(401, f"Send {description} as a bearer token.", {"WWW-Authenticate": "Bearer"})
    return matches[0]
