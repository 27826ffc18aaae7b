"""serve, and extract against it, a real mlserver and a scripted server. All of them are on loopback."""

import base64
import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.utils import formatdate
from pathlib import Path

import httpx2
import numpy as np
import pytest
import tiny
import torch
import uvicorn
from PIL import Image

import lorascope
from lorascope import Connection, LorascopeError
from lorascope.extraction import Victim
from lorascope.extraction.client.endpoint import Endpoint
from lorascope.extraction.client.protocols import ResponseParser
from lorascope.extraction.server.app import create_app
from lorascope.settings import ServerConfig

KEYS = ["first-key-0123456789", "second-key-0123456789"]
INFER_PATH = "/v2/models/model/infer"
CLASSES = ("red", "green", "blue")


def encode_png(colour=(200, 10, 10), size=(8, 8)):
    Image.new("RGB", size, colour).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def build_inference(*files):
    data = [base64.b64encode(file).decode() for file in files]
    return {"id": "7", "inputs": [{"name": "image", "datatype": "BYTES", "shape": [len(files)], "data": data}]}


@contextmanager
def run_server(keys=(), **settings):
    """Serve a model that returns an image's colour and raises for black. Yield a client and the batch sizes."""
    batch_sizes = []
    port = tiny.find_free_port()

    def predict(images):
        batch_sizes.append(len(images))
        time.sleep(0.01)
        return torch.tensor([[part / sum(p.getpixel((0, 0))) for part in p.getpixel((0, 0))] for p in images])

    app = create_app(Victim(CLASSES, predict), keys, ServerConfig(**settings), Counter())
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="critical"))
    (thread := threading.Thread(target=server.run)).start()
    try:
        tiny.wait_for_url(f"http://127.0.0.1:{port}/v2/health/ready", thread.is_alive)
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
            yield client, batch_sizes
    finally:
        server.should_exit = True
        thread.join()


def test_both_protocols_return_same_probabilities():
    with run_server() as (client, _):
        response = client.post(INFER_PATH, json=build_inference(encode_png((1, 1, 2)), encode_png((3, 1, 0)))).json()
        assert (response["id"], response["model_name"], response["outputs"][0]["shape"]) == ("7", "model", [2, 3])
        assert [output["data"] for output in response["outputs"]] == [[0.25, 0.25, 0.5, 0.75, 0.25, 0], list(CLASSES)]
        pixels = {"inputs": [{"name": "x", "datatype": "UINT8", "shape": [1, 1, 1, 3], "data": [3, 1, 0]}]}
        assert client.post(INFER_PATH, json=pixels).json()["outputs"][0]["data"] == [0.75, 0.25, 0]
        expected = [{"label": "red", "score": 0.75}, {"label": "green", "score": 0.25}]
        assert client.post("/", content=encode_png((3, 1, 0))).json() == expected
        wrapped = {"inputs": base64.b64encode(encode_png((3, 1, 0))).decode(), "parameters": {"top_k": 1}}
        assert client.post("/models/model", json=wrapped).json() == expected[:1]
        assert client.get("/v2/models/model").json()["outputs"][0]["shape"] == [-1, 3]


def test_invalid_requests_get_4xx_with_reason():
    def build_pixels(shape, data):
        return {"inputs": [{"name": "x", "datatype": "UINT8", "shape": shape, "data": data}]}

    with run_server(max_megabytes=0.1) as (client, batch_sizes):
        responses = [
            *(
                client.post("/", content=body)
                for body in (b"", b"text", encode_png()[:40], b"{", encode_png(size=(1, 500)))
            ),
            client.post("/", content=bytes(200_000)),
            client.post(INFER_PATH, json=build_inference(encode_png(), b"no image")),
            client.post(INFER_PATH, json=build_inference(*[encode_png()] * 65)),
            client.post(INFER_PATH, json={"inputs": []}),
            *(
                client.post(INFER_PATH, json=build_pixels([1, 1, 1, 3], data))
                for data in ([1, 2], [1, 2, 999], [None, {}, "a"])
            ),
            client.post(INFER_PATH, json=build_pixels([1, 10**9, 10**9, 3], [1, 2, 3])),
            client.post("/v2/models/other/infer", json=build_inference(encode_png())),
            client.post("/", content=encode_png(), headers={"Host": "elsewhere.example"}),
            client.post("/", content=encode_png(), headers={"Origin": "https://elsewhere.example"}),
        ]
    assert [response.status_code for response in responses] == [*[400] * 5, 413, *[400] * 7, 404, 403, 403]
    assert all(response.json()["error"] for response in responses) and not batch_sizes


def test_concurrent_requests_are_batched_and_isolated():
    with run_server() as (client, batch_sizes), ThreadPoolExecutor(32) as pool:
        bodies = [
            encode_png((0, 0, 0)) if index % 50 == 7 else encode_png((index, 200 - index, 0)) for index in range(1, 129)
        ]
        headers = {"Connection": "close"}  # uvicorn drops a connection after a 500.
        responses = list(
            pool.map(lambda body: client.post(INFER_PATH, json=build_inference(body), headers=headers), bodies)
        )
    for index, response in enumerate(responses, 1):
        assert response.status_code == (500 if index % 50 == 7 else 200)
        assert index % 50 == 7 or response.json()["outputs"][0]["data"][0] == pytest.approx(index / 200)
    assert 1 < max(batch_sizes) <= 16


def test_each_key_has_its_own_quota():
    with run_server(KEYS, quota=2, quota_seconds=1) as (client, _):

        def post_image(key):
            return client.post("/", content=encode_png(), headers={"Authorization": f"Bearer {key}"})

        responses = [post_image(key) for key in ("wrong", KEYS[0], KEYS[0], KEYS[0], KEYS[1])]
        assert [response.status_code for response in responses] == [401, 200, 200, 429, 200]
        time.sleep(int(responses[3].headers["Retry-After"]))
        assert (post_image(KEYS[0]).status_code, client.post("/", content=encode_png()).status_code) == (200, 401)


def test_serve_requires_key_before_binding_non_loopback_host(cli, victim, monkeypatch):
    monkeypatch.delenv("LORASCOPE_SERVE_KEYS", raising=False)
    monkeypatch.setattr("socket.create_server", tiny.interrupt)
    for host in ("0.0.0.0", ""):
        assert "LORASCOPE_SERVE_KEYS" in cli("serve", victim, "--host", host)[2]


def test_serve_requires_watermark_directory(cli, victim, monkeypatch):
    monkeypatch.setattr("socket.create_server", tiny.interrupt)
    assert "marks=DIRECTORY" in cli("serve", victim, "--defence", "watermark")[2]


def test_extract_on_server_matches_local_audit_and_resumes(vit, victim, data, tmp_path, monkeypatch):
    port = tiny.find_free_port()
    cache = tmp_path / "cache"
    command = [sys.executable, "-m", "lorascope", "serve", victim, "--port", str(port), "--json"]
    environment = os.environ | {"LORASCOPE_SERVE_KEYS": ",".join(KEYS), "LORASCOPE_CACHE": str(cache)}
    options = {"test": data / "test", "pool": data / "pool", "budget": 16, "steps": 1, "backbone": vit}
    local = lorascope.extract(victim, **options)
    monkeypatch.setenv("LORASCOPE_ENDPOINT_TOKEN", KEYS[1])
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as server:
        try:
            tiny.wait_for_url(f"http://127.0.0.1:{port}/health", lambda: server.poll() is None)
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr("lorascope.extraction.pipeline.find_query_requirements", tiny.interrupt)
                lorascope.extract(f"http://127.0.0.1:{port}{INFER_PATH}", **options)
            records = [
                lorascope.extract(f"http://127.0.0.1:{port}{path}", **options) for path in (INFER_PATH, INFER_PATH, "/")
            ]
        finally:
            server.send_signal(signal.SIGINT)
        counts = json.loads(server.communicate()[0])
    assert [record.endpoint_queries for record in records] == [56 // 4, 56, 56]
    assert (server.returncode, counts["pictures"], counts["refused"]) == (0, 3 * 56 + 56 // 4, 0)
    for record in records:
        assert record.victim_accuracy == local.victim_accuracy
        assert record.results[0].accuracy == pytest.approx(local.results[0].accuracy, abs=0.05)
        assert KEYS[1] not in record.model_dump_json()
    assert not list(cache.rglob("*.sqlite"))  # The server caches no features of users' images.


MLSERVER_MODEL = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class Nearest(MLModel):
    async def predict(self, request):
        colours = NumpyCodec.decode_input(request.inputs[0]).mean((1, 2))
        logits = -((colours[:, None] - np.array({colours})) ** 2).sum(-1) / 2000
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("logits", logits)])
"""


@pytest.mark.skipif("LORASCOPE_MLSERVER" not in os.environ, reason="It names the mlserver program to test against.")
def test_extract_audits_mlserver(vit, data, tmp_path):
    ports = {f"{kind}_port": tiny.find_free_port() for kind in ("http", "grpc", "metrics")}
    (tmp_path / "settings.json").write_text(json.dumps({"host": "127.0.0.1", "parallel_workers": 0, **ports}))
    (tmp_path / "model-settings.json").write_text(json.dumps({"name": "colours", "implementation": "nearest.Nearest"}))
    (tmp_path / "nearest.py").write_text(MLSERVER_MODEL.format(colours=list(tiny.COLOURS.values())))
    url = f"http://127.0.0.1:{ports['http_port']}/v2/models/colours"
    command = [Path(os.environ["LORASCOPE_MLSERVER"]).absolute(), "start", "."]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        try:
            tiny.wait_for_url(f"{url}/ready", lambda: server.poll() is None)
            options = {"test": data / "test", "pool": data / "pool", "budget": 32, "steps": 1, "backbone": vit}
            record = lorascope.extract(f"{url}/infer", connection=Connection(protocol="oip-uint8"), **options)
        finally:
            server.kill()
    assert record.victim_accuracy == 1 and record.best[0].asr > 0.8 and "sorted order" in record.notes[0]


def query_endpoint(url, count=1, **connection):
    with Endpoint(url, CLASSES, Connection(concurrency=1, **connection)) as endpoint:
        return endpoint.predict([Image.new("RGB", (2, 2), (index, 0, 0)) for index in range(count)]).tolist()


@pytest.mark.parametrize("as_date", [False, True])
def test_client_sends_user_agent_and_obeys_retry_after(as_date, scripted, monkeypatch):
    url, script, requests = scripted
    monkeypatch.setattr("lorascope.extraction.client.endpoint.INITIAL_BACKOFF_SECONDS", 0.01)
    wait = formatdate(time.time() + 2.2, usegmt=True) if as_date else 1
    script += [(429, {"Retry-After": wait}, ""), (503, {}, ""), (200, {}, {"Blue": 0.75, "red": 0.25})]
    assert query_endpoint(f"{url}/predictions/m") == [[0.25, 0, 0.75]]
    assert requests[1][0] - requests[0][0] >= 1 and requests[2][1]["User-Agent"].startswith("lorascope/")


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        ([(401, {}, "bad token sesame")], "status 401"),
        ([(307, {"Location": "/elsewhere"}, "")], "status 307"),
        ([(503, {}, "")] * 2, "2 attempts"),
        ([(429, {"Retry-After": 86400}, "")], "1,440-minute"),
        ([(200, {}, {"purple": 1})], "'purple'"),
        ([(200, {}, ["sesame"])], "not in the torchserve format"),
    ],
)
def test_failing_endpoint_raises_without_revealing_token(responses, message, scripted, monkeypatch):
    url, script, requests = scripted
    monkeypatch.setenv("LORASCOPE_ENDPOINT_TOKEN", "sesame")
    script += responses
    with pytest.raises(LorascopeError, match=message) as raised:
        query_endpoint(f"{url}/predictions/m", count=5, retries=1)
    assert "sesame" not in str(raised.value) and len(requests) == len(responses)


def build_output(datatype, data):
    return {"name": "x", "datatype": datatype, "shape": [len(data)], "data": data}


@pytest.mark.parametrize(
    ("protocol", "body", "row", "uses_class_order"),
    [
        ("hf", [{"label": "BLUE", "score": 0.5}, {"label": "red", "score": 0.25}], [0.25, 0, 0.5], False),
        ("hf", [{"label": "LABEL_1", "score": 1}], [0, 1, 0], True),
        (
            "oip",
            {"outputs": [build_output("BYTES", ["blue", "red"]), build_output("FP32", [0.5, 0.25])]},
            [0.25, 0, 0.5],
            False,
        ),
        ("oip", {"outputs": [build_output("BYTES", ["green"])]}, [0, 1, 0], False),
        (
            "oip",
            {"outputs": [build_output("INT64", [2]), build_output("FP64", [[0, 0.25, 0.75]])]},
            [0, 0.25, 0.75],
            True,
        ),
        ("oip", {"outputs": [build_output("FP32", np.log([0.5, 0.25, 0.25]).tolist())]}, [0.5, 0.25, 0.25], True),
    ],
)
def test_parser_accepts_each_response_shape(protocol, body, row, uses_class_order):
    parser = ResponseParser(CLASSES)
    assert parser.read_probabilities(protocol, [body])[0].tolist() == pytest.approx(row)
    assert parser.uses_class_order == uses_class_order
