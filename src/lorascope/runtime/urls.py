"""URL validation and the HTTP client for every endpoint that the user names."""

import ipaddress
import os
from importlib.metadata import version

import httpx2

from lorascope.errors import LorascopeError

USER_AGENT = f"lorascope/{version('lorascope')}"


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def validate_endpoint(url: str, token_variable: str) -> str:
    """Return the bearer token that may be sent to `url`, or "" if the environment variable `token_variable` is unset.

    No error message repeats the URL or the token, because either may contain a secret.
    """
    try:
        parts = httpx2.URL(url)
        has_address = is_url(url) and bool(parts.host) and (parts.port is None or 0 < parts.port < 1 << 16)
        is_valid = has_address and not (parts.userinfo or parts.query or parts.fragment)
    except httpx2.InvalidURL, ValueError:
        is_valid = False
    if not is_valid:
        raise LorascopeError(
            f"Expected a URL like https://host/path, with no password, query or fragment; put keys in {token_variable}."
        )
    token = os.environ.get(token_variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise LorascopeError(f"{token_variable} contains characters that are invalid in an HTTP header; set it again.")
    if token and parts.scheme == "http" and not is_loopback(parts.host):
        raise LorascopeError(
            f"{token_variable} would be sent unencrypted to {parts.host}; use https or a tunnel to localhost, "
            "or unset the variable."
        )
    return token


def create_http_client(url: str, timeout: float) -> httpx2.Client:
    """Return a client for a validated `url`. It follows no redirect, and uses no proxy for a loopback host."""
    # An explicit transport disables the proxy variables and still honours SSL_CERT_FILE.
    transport = httpx2.HTTPTransport() if is_loopback(httpx2.URL(url).host) else None
    return httpx2.Client(headers={"User-Agent": USER_AGENT}, timeout=timeout, transport=transport)
