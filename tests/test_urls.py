"""Every client validates its URL alike. Constructing a client sends no request."""

import pytest

from lorascope import Connection, LorascopeError
from lorascope.extraction.client.endpoint import Endpoint
from lorascope.models.text_generators import create_text_generator

SECRET = "sesame"
CLIENTS = {
    "LORASCOPE_API_KEY": lambda url: create_text_generator("model", url),
    "LORASCOPE_ENDPOINT_TOKEN": lambda url: Endpoint(url, ("a", "b"), Connection()),
}
pytestmark = pytest.mark.parametrize("token_variable", CLIENTS)


@pytest.mark.parametrize(
    "url",
    [
        f"http://user:{SECRET}@localhost/v1",
        f"http://localhost/v1?key={SECRET}",
        f"http://localhost/v1#{SECRET}",
        f"ftp://localhost/{SECRET}",
        f"localhost/{SECRET}",
        f"http://localhost:{SECRET}/v1",
        "http://localhost:0/v1",
        "http://localhost:65536/v1",
        "http://localhost/v1\n",
        "http://[::1/v1",
        "http:///v1",
    ],
)
def test_client_refuses_invalid_url_without_repeating_it(token_variable, url):
    with pytest.raises(LorascopeError, match="Expected a URL") as raised:
        CLIENTS[token_variable](url)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("url", ["http://a.invalid/v1", "HTTP://localhost.invalid/v1", "http://127.0.0.1.invalid/v1"])
def test_client_refuses_token_over_remote_http(token_variable, url, monkeypatch):
    monkeypatch.setenv(token_variable, SECRET)
    with pytest.raises(LorascopeError, match=f"{token_variable} would be sent unencrypted"):
        CLIENTS[token_variable](url)


@pytest.mark.parametrize(
    ("url", "token"), [("https://a.invalid", SECRET), ("http://[::1]:81", SECRET), ("http://a.invalid", "")]
)
def test_client_accepts_url_that_exposes_no_token(token_variable, url, token, monkeypatch):
    monkeypatch.setenv(token_variable, token)
    assert CLIENTS[token_variable](url)


def test_client_refuses_token_that_is_invalid_in_a_header(token_variable, monkeypatch):
    monkeypatch.setenv(token_variable, f"{SECRET}\nX-Other: 1")
    with pytest.raises(LorascopeError, match="invalid in an HTTP header"):
        CLIENTS[token_variable]("http://localhost/v1")
