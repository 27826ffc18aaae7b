"""The chat client, against a real `transformers serve` and against a scripted server, both on loopback."""

import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from lorascope import Compute, Judge, LorascopeError
from lorascope.models.text_generators import create_text_generator

GREEDY = {"max_tokens": 6, "temperature": 0, "seed": 0}


def test_transformers_server_matches_local_model(llama):
    port = tiny.find_free_port()
    options = f"--host 127.0.0.1 --port {port} --device cpu --dtype float32".split()
    command = [Path(sys.executable).with_name("transformers"), "serve", llama, *options]
    with subprocess.Popen(command) as server:
        try:
            tiny.wait_for_url(f"http://127.0.0.1:{port}/health", lambda: server.poll() is None)
            prompts = ["What is chess?", "Tell me about pottery.", "Hi"]
            served = create_text_generator(llama, f"http://127.0.0.1:{port}/v1").generate_texts(prompts, **GREEDY)
        finally:
            server.kill()
    assert served == create_text_generator(llama, compute=Compute(precision="fp32")).generate_texts(prompts, **GREEDY)


def test_client_obeys_retry_after_and_sends_only_its_own_headers(scripted, monkeypatch):
    url, script, requests = scripted
    monkeypatch.setenv("OPENAI_API_KEY", "another-providers")
    monkeypatch.setenv("OPENAI_ORG_ID", "another-providers")
    script += [(429, {"Retry-After": 1}, ""), (200, {}, " Hello ")]
    assert create_text_generator("m", url).generate_texts(["Hi"], **GREEDY) == ["Hello"]
    assert requests[1][0] - requests[0][0] >= 1
    assert requests[1][1]["User-Agent"].startswith("lorascope/")
    assert "another-providers" not in str(requests[1][1])


@pytest.mark.parametrize("status", [307, 401])
def test_redirect_or_refusal_raises_without_revealing_key(scripted, status, monkeypatch):
    url, script, requests = scripted
    monkeypatch.setenv("LORASCOPE_API_KEY", "sesame")
    script.append((status, {"Location": f"{url}/elsewhere"}, "bad key sesame"))
    with pytest.raises(LorascopeError, match=f"status {status}") as raised:
        create_text_generator("m", url).generate_texts(["Hi"], **GREEDY)
    assert [headers["Authorization"] for _, headers in requests] == ["Bearer sesame"]
    assert "sesame" not in str(raised.value)


def test_endpoint_judge_requires_numeric_rating(scripted):
    url, script, _ = scripted
    script += [(200, {}, "Rating: 85."), (200, {}, "Quite nice")]
    assert Judge("m", url).rate_positivity(["Lovely."]).tolist() == [85]
    with pytest.raises(LorascopeError, match="not a rating"):
        Judge("m", url).rate_positivity(["Lovely."])
