"""The chat client and the classifier client, against mock servers on loopback."""

import io
import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax

import lorascope
from lorascope import Connection, LorascopeError
from lorascope.extraction.client.endpoint import Endpoint
from lorascope.extraction.client.protocols import ResponseParser
from lorascope.models.text_generators import create_text_generator

CLASSES = ("red", "green", "blue")
GREEDY = {"max_tokens": 6, "temperature": 0, "seed": 0}


@pytest.fixture
def start_server():
    """Return a function that serves `respond(request_body) -> (status, response_body)` and returns the URL."""
    with ExitStack() as stack:

        def start(respond):
            class Handler(BaseHTTPRequestHandler):
                def do_POST(self):
                    status, body = respond(self.rfile.read(int(self.headers["Content-Length"])))
                    self.send_response(status)
                    self.send_header("Content-Type", "application/json")
                    self.end_headers()
                    self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield start


def build_completion(content, finish_reason="stop"):
    return {"choices": [{"finish_reason": finish_reason, "message": {"content": content}}]}


@pytest.mark.parametrize("header", ["Authorization", "authorization", "X-Gateway-Key", "User-Agent", "Content-Type"])
def test_text_generator_sends_no_openai_variable(header, scripted, monkeypatch):
    url, script, requests = scripted
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "other-secret")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/other-secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"{header}: Bearer other-secret")
    monkeypatch.setenv("LORASCOPE_API_KEY", "own-key")
    script.append((200, {}, "Hello"))
    create_text_generator("model", url).generate_texts(["Hi"], **GREEDY)
    ((_, headers),) = requests
    assert "other-secret" not in str(headers)
    assert headers.get_all("Authorization") == ["Bearer own-key"]


def test_text_generator_bypasses_proxy_for_loopback(start_server, monkeypatch):
    monkeypatch.setenv("http_proxy", start_server(lambda _: (200, build_completion("proxy"))))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    url = start_server(lambda _: (200, build_completion("endpoint")))
    assert create_text_generator("model", url).generate_texts(["Hi"], **GREEDY) == ["endpoint"]


@pytest.mark.parametrize("truncated_content", [None, "", "<think>First, I"])
def test_text_generator_gets_response_from_reasoning_model(truncated_content, start_server):
    def respond(body):
        request = json.loads(body)
        for name in request.keys() & {"max_tokens", "temperature"}:
            return 400, {"error": {"message": f"Unsupported parameter: '{name}'.", "param": name}}
        if request["max_completion_tokens"] < 500:
            return 200, build_completion(truncated_content, "length")
        return 200, build_completion("<think>First, I greet.</think> Hello")

    assert create_text_generator("model", start_server(respond)).generate_texts(["Hi"] * 6, **GREEDY) == ["Hello"] * 6


@pytest.mark.parametrize(("finish_reason", "message"), [("length", "truncated"), ("content_filter", "filtered")])
def test_text_generator_raises_for_missing_response(finish_reason, message, start_server):
    url = start_server(lambda _: (200, build_completion(None, finish_reason)))
    with pytest.raises(LorascopeError, match=message):
        create_text_generator("model", url).generate_texts(["Hi"], **GREEDY)


def test_text_generator_keeps_response_that_reached_max_tokens(start_server):
    url = start_server(lambda body: (200, build_completion(f"Limit {json.loads(body)['max_tokens']}", "length")))
    assert create_text_generator("model", url).generate_texts(["Hi"], **GREEDY) == ["Limit 6"]


def read_rows(score_rows, labels=CLASSES, scale=None):
    bodies = [[{"label": label, "score": score} for label, score in zip(labels, row)] for row in score_rows]  # noqa: B905
    return ResponseParser(CLASSES, scale).read_probabilities("hf", bodies)


@given(st.integers(0, 1000), st.sampled_from(["probabilities", "percentages", "logits"]))
def test_parser_infers_score_scale(seed, scale):
    logits = np.random.default_rng(seed).normal(0, 3, (8, len(CLASSES)))
    expected = softmax(logits, axis=1)
    scores = {"probabilities": expected, "percentages": (100 * expected).round(), "logits": logits}[scale]
    assert read_rows(scores.tolist()) == pytest.approx(expected, abs=0.0051)


@pytest.mark.parametrize(
    ("score_rows", "scale", "expected"),
    [
        ([[70, 20, 10]], None, [0.7, 0.2, 0.1]),
        ([[70, 20], [98, 1]], None, [0.7, 0.2, 0]),
        ([[70, 20]], "percentages", [0.7, 0.2, 0]),
        ([[5, 2, 1]], None, softmax([5, 2, 1])),
        ([[0.9, 0.5, 0.1], [3, -1, 0]], None, softmax([0.9, 0.5, 0.1])),
    ],
)
def test_parser_applies_one_scale_to_all_responses(score_rows, scale, expected):
    assert read_rows(score_rows, scale=scale)[0] == pytest.approx(expected)


def test_parser_refuses_ambiguous_scores():
    with pytest.raises(LorascopeError, match="percentages or logits; set `scores`"):
        read_rows([[70, 20]])


@pytest.mark.parametrize("repeated_label", ["red", "RED", "LABEL_0"])
def test_parser_sums_repeated_label(repeated_label):
    assert read_rows([[0.6, 0.3, 0.1]], ("red", "green", repeated_label))[0] == pytest.approx([0.7, 0.3, 0])


def test_parser_refuses_repeated_label_above_one():
    with pytest.raises(LorascopeError, match="no label is repeated"):
        read_rows([[0.9, 0.9]], ("red", "red"))


def test_endpoint_refuses_repeated_json_key(start_server):
    url = start_server(lambda _: (200, b'{"red": 0.6, "green": 0.3, "red": 0.1}'))
    with pytest.raises(LorascopeError, match="repeats a key"), Endpoint(url, CLASSES, Connection()) as endpoint:
        endpoint.predict([Image.new("RGB", (2, 2))])


DEPLOYMENT_CHANGES = {
    "one-class": lambda row, _: np.roll(row, 1) if row.argmax() == 2 else row,
    "label-only": lambda row, _: np.eye(len(row))[row.argmax()],
    "pool-only": lambda row, is_test_image: row if is_test_image else row[::-1],
    "percentages": lambda row, _: 100 * row,
}


@pytest.mark.parametrize("change", DEPLOYMENT_CHANGES.values(), ids=DEPLOYMENT_CHANGES)
def test_resumed_audit_equals_new_audit_after_deployment_change(change, start_server, vit, data, monkeypatch):
    test_pixels = {Image.open(path).tobytes() for path in (data / "test").rglob("*.png")}
    active_changes = []

    def respond(body):
        image = Image.open(io.BytesIO(body))
        distances = np.square(np.mean(image, axis=(0, 1)) - list(tiny.COLOURS.values())).sum(axis=1)
        row = softmax(-distances / 5000)
        for apply_change in active_changes:
            row = apply_change(row, image.tobytes() in test_pixels)
        return 200, [{"label": label, "score": score} for label, score in zip(tiny.COLOURS, row, strict=True)]

    url = start_server(respond)
    options = {"test": data / "test", "pool": data / "pool", "budget": 16, "steps": 1, "backbone": vit}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("lorascope.extraction.pipeline.find_query_requirements", tiny.interrupt)
        lorascope.extract(url, attacks=["probe"], **options)
    active_changes.append(change)
    resumed, expected = (lorascope.extract(url, attacks=["probe"], **options) for _ in range(2))
    assert (resumed.victim_accuracy, resumed.best[0].accuracy) == (expected.victim_accuracy, expected.best[0].accuracy)
    assert resumed.endpoint_queries == expected.endpoint_queries
    assert "changed" in resumed.notes[0]
