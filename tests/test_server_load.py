"""The server's connection and body limits, quotas across a restart, the stream monitor, metrics and the access log."""

import asyncio
import json
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

import httpx2
import pytest
import tiny
import torch
import uvicorn
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.testclient import TestClient
from test_serving import CLASSES, INFER_PATH, KEYS, build_inference, encode_png

import lorascope
from lorascope import LorascopeError
from lorascope.data import open_picture
from lorascope.extraction import Victim
from lorascope.extraction.clients import fingerprint_key
from lorascope.extraction.server import admission
from lorascope.extraction.server.app import create_app
from lorascope.extraction.server.connections import create_protocol
from lorascope.extraction.server.requests import parse_classification
from lorascope.extraction.watermarking.evidence import read_evidence
from lorascope.settings import ServerConfig

METRICS_TOKEN = "metrics-token-0123456789"
BENIGN_COLOURS = [(200, green, blue) for green in range(0, 60, 10) for blue in range(0, 60, 10)]
OUTLIER_COLOURS = [(120, green, 255) for green in range(20)]


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def embed_colours(images):
    return torch.tensor([open_picture(image).getpixel((0, 0)) for image in images]).float()


def build_app(keys=KEYS, metrics_token=None, **settings):
    calibration = [Image.new("RGB", (1, 1), colour) for colour in BENIGN_COLOURS]
    victim = Victim(CLASSES, lambda images: (embed_colours(images) / 50).softmax(1), None, embed_colours, calibration)
    return create_app(victim, keys, ServerConfig(**settings), Counter(), metrics_token)


def open_client(app):
    return TestClient(app, base_url="http://127.0.0.1")


def build_headers(token):
    return {"Authorization": f"Bearer {token}"}


def post_colours(client, key, colours):
    return client.post(INFER_PATH, json=build_inference(*map(encode_png, colours)), headers=build_headers(key))


@contextmanager
def run_protocol(max_connections, header_timeout):
    port = tiny.find_free_port()
    protocol = create_protocol(max_connections, header_timeout)
    server = uvicorn.Server(uvicorn.Config(build_app(), port=port, http=protocol, log_level="critical"))
    (thread := threading.Thread(target=server.run)).start()
    try:
        tiny.wait_for_url(f"http://127.0.0.1:{port}/health", thread.is_alive)
        yield ("127.0.0.1", port)
    finally:
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize(
    "prefix",
    [
        b"GET /health HTTP/1.1\r\nX-Slow: ",
        b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET /health HTTP/1.1\r\nX-Slow: ",
        b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 100000\r\n\r\n",
    ],
    ids=["first-request", "second-request", "body-after-401"],
)
def test_trickling_connection_times_out(prefix):
    with run_protocol(100, 0.3) as address, socket.create_connection(address) as connection:
        connection.sendall(prefix)
        with pytest.raises(ConnectionError):
            for _ in range(400):
                connection.sendall(b"a")
                time.sleep(0.05)


def test_header_timeout_spares_slow_body_and_idle_keep_alive():
    body = encode_png()
    head = f"POST / HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEYS[0]}\r\nContent-Length: {len(body)}\r\n\r\n"
    with run_protocol(100, 0.3) as address, socket.create_connection(address, timeout=30) as connection:
        for _ in range(2):
            connection.sendall(head.encode())
            time.sleep(0.5)
            connection.sendall(body)
            time.sleep(0.5)
            response = b""
            while not response.endswith(b"]"):
                chunk = connection.recv(4096)
                assert chunk
                response += chunk
            assert response.startswith(b"HTTP/1.1 200")


def test_stalled_connections_are_evicted_for_new_clients():
    with run_protocol(8, 600) as address, ExitStack() as stack:
        stalled = [stack.enter_context(socket.create_connection(address, timeout=30)) for _ in range(20)]
        url = f"http://127.0.0.1:{address[1]}/"
        assert httpx2.post(url, content=encode_png(), headers=build_headers(KEYS[0]), trust_env=False).is_success
        assert stalled[0].recv(1) == b""


def test_body_budget_limits_each_client_and_the_total(monkeypatch):
    monkeypatch.setattr(admission, "MAX_PENDING_PER_CLIENT", 5)

    async def count_admitted_requests(clients):
        budget = admission.BodyBudget(1)
        outcomes = Counter()
        can_finish = asyncio.Event()

        async def receive():
            return {"type": "http.request", "body": b""}

        async def send_request(client):
            request = Request({"type": "http", "headers": [(b"content-length", b"1048576")]}, receive)
            try:
                async with budget.read_body(request, client):
                    outcomes[client] += 1
                    await can_finish.wait()
            except HTTPException as error:
                outcomes[error.status_code] += 1

        async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
            for client in clients:
                tasks.create_task(send_request(client))
            await asyncio.sleep(0.05)
            admitted = outcomes.copy()
            can_finish.set()
        assert outcomes.total() == len(clients)
        return admitted

    assert asyncio.run(count_admitted_requests("aaaaaab")) == {"a": admission.CLIENT_BODY_COUNT, "b": 1, 429: 1}
    assert asyncio.run(count_admitted_requests("abcdefghij" * 2)).total() == admission.TOTAL_BODY_COUNT


def test_chunked_body_over_the_limit_is_refused():
    with open_client(build_app(max_megabytes=0.01)) as client:
        assert client.post("/", content=iter([bytes(8000)] * 2), headers=build_headers(KEYS[0])).status_code == 413


@pytest.mark.parametrize(("size", "expected_size"), [((2048, 2048), (2048, 2048)), ((4000, 1200), (2000, 600))])
def test_large_image_is_downscaled_after_decoding(size, expected_size):
    (image,), _ = parse_classification(encode_png(size=size))
    assert image.size == expected_size


def test_quota_survives_restart_and_key_reordering(state_directory):
    with open_client(build_app(quota=3)) as client:
        assert post_colours(client, KEYS[0], BENIGN_COLOURS[:2]).status_code == 200
    with open_client(build_app(KEYS[::-1], quota=3)) as client:
        assert [post_colours(client, key, BENIGN_COLOURS[:2]).status_code for key in KEYS] == [429, 200]
    assert KEYS[0].encode() not in b"".join(path.read_bytes() for path in state_directory.rglob("*.sqlite*"))


def test_quota_is_enforced_without_a_state_directory(state_directory):
    state_directory.write_text("a file")
    with open_client(build_app(quota=1)) as client:
        assert [post_colours(client, KEYS[0], BENIGN_COLOURS[:1]).status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize(("throttle", "expected_status"), [(None, 200), (0, 429), (21, 200), (20, 429)])
def test_monitor_flags_and_throttles_only_the_outlying_key(throttle, expected_status):
    with open_client(app := build_app(throttle=throttle)) as client:
        assert post_colours(client, KEYS[0], OUTLIER_COLOURS).status_code == (429 if throttle == 0 else 200)
        assert post_colours(client, KEYS[1], BENIGN_COLOURS).status_code == 200
        assert [post_colours(client, key, BENIGN_COLOURS[:1]).status_code for key in KEYS] == [expected_status, 200]
    assert app.state.flagged_clients == [fingerprint_key(KEYS[0])]


@pytest.mark.parametrize(
    ("keys", "configured_token", "headers", "expected_status"),
    [
        (KEYS, METRICS_TOKEN, build_headers(METRICS_TOKEN), 200),
        (KEYS, METRICS_TOKEN, build_headers(KEYS[0]), 401),
        (KEYS, None, build_headers(KEYS[0]), 403),
        (KEYS, None, {}, 403),
        ((), METRICS_TOKEN, {}, 401),
        ((), None, {}, 200),
        ((), None, {"Origin": "https://elsewhere.example"}, 403),
    ],
)
def test_only_the_operator_reads_metrics(keys, configured_token, headers, expected_status):
    with open_client(build_app(keys, configured_token)) as client:
        assert client.get("/metrics", headers=headers).status_code == expected_status


def test_metrics_and_access_log_hold_counts_but_no_client_text(tmp_path):
    with open_client(build_app(metrics_token=METRICS_TOKEN, access_log=tmp_path / "access.jsonl")) as client:
        post_colours(client, KEYS[0], OUTLIER_COLOURS)
        post_colours(client, METRICS_TOKEN, OUTLIER_COLOURS)
        client.get("/private-path?private-query")
        metrics = client.get("/metrics", headers=build_headers(METRICS_TOKEN)).text
    families = text_string_to_metric_families(metrics)
    values = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    key = fingerprint_key(KEYS[0])
    assert (values["lorascope_images_total", key], values["lorascope_monitor_flagged", key]) == (20, 1)
    assert values["lorascope_requests_total", "/v2/models/{name}/infer", "401"] == 1
    log_text = (tmp_path / "access.jsonl").read_text()
    events = list(map(json.loads, log_text.splitlines()))
    assert [(event["event"], event["key"], event.get("status"), event.get("images")) for event in events] == [
        ("alert", key, None, None),
        ("request", key, 200, 20),
        ("request", None, 401, 0),
        ("request", None, 404, 0),
        ("request", None, 200, 0),
    ]
    assert not any(text in metrics + log_text for text in ("private", KEYS[0], METRICS_TOKEN))


def test_serve_stores_evidence_by_fingerprint(victim, data, tmp_path, monkeypatch):
    def run_requests(server, sockets):
        with open_client(server.config.app) as client:
            responses.extend(post_colours(client, key, OUTLIER_COLOURS).json() for key in KEYS)

    responses = []
    monkeypatch.setenv("LORASCOPE_SERVE_KEYS", ",".join(KEYS))
    monkeypatch.setattr("uvicorn.Server.run", run_requests)
    options = {"calibration": data / "outside", "access_log": tmp_path / "access.jsonl", "port": 0}
    record = lorascope.serve(victim, defence=f"watermark:marks={tmp_path / 'marks'}", **options)
    assert responses[0] != responses[1]
    fingerprints = set(map(fingerprint_key, KEYS))
    assert {client for client, _ in read_evidence(tmp_path / "marks").signal_seeds} == fingerprints
    assert set(record.flagged_keys) == fingerprints
    stored = b"".join(bytes(path) + path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(key.encode() in stored + record.model_dump_json().encode() for key in KEYS)


def test_serve_refuses_throttle_without_calibration(cli, victim):
    status, _, error = cli("serve", victim, "--throttle", 0, "--port", 0)
    assert status == 2
    assert "--calibration" in error


@pytest.mark.parametrize("token", ["short", KEYS[0]])
def test_serve_refuses_weak_metrics_token(token, victim, monkeypatch):
    monkeypatch.setenv("LORASCOPE_SERVE_KEYS", KEYS[0])
    monkeypatch.setenv("LORASCOPE_METRICS_TOKEN", token)
    with pytest.raises(LorascopeError, match="LORASCOPE_METRICS_TOKEN"):
        lorascope.serve(victim, port=0)
