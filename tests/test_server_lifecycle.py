"""The stored defence key, shutdown on SIGTERM, and the bound on decoded pixels."""

import asyncio
import json
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import tiny
from PIL import Image
from starlette.testclient import TestClient

import lorascope
from lorascope import LorascopeError
from lorascope.extraction.defences.key import load_defence_key
from lorascope.extraction.defences.top_k import TopK
from lorascope.extraction.server.batching import PixelBudget


@pytest.fixture
def key_path(tmp_path, monkeypatch):
    monkeypatch.delenv("LORASCOPE_DEFENCE_KEY", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state" / "lorascope" / "defence.key"


def serve_one_request(adapter, defence, image, monkeypatch):
    """Run `serve` in this process for one request, and return its record and the response."""
    responses = []

    def run_once(server, sockets):
        with TestClient(server.config.app, base_url="http://127.0.0.1") as client:
            responses.append(client.post("/", content=image).json())

    monkeypatch.setattr("uvicorn.Server.run", run_once)
    return lorascope.serve(adapter, defence=defence, port=0), responses[0]


def test_concurrent_servers_store_one_private_key(key_path):
    with ThreadPoolExecutor(8) as executor:
        keys = set(executor.map(lambda _: load_defence_key(), range(8)))
    assert keys == {key_path.read_bytes().strip()}
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600


def test_generated_keys_differ(key_path):
    first_key = load_defence_key()
    key_path.unlink()
    assert load_defence_key() != first_key


def test_key_variable_overrides_stored_key(key_path, monkeypatch):
    load_defence_key()
    monkeypatch.setenv("LORASCOPE_DEFENCE_KEY", "shared-by-replicas")
    assert load_defence_key() == b"shared-by-replicas"


def test_empty_key_file_is_refused(key_path):
    load_defence_key()
    key_path.write_text("\n")
    with pytest.raises(LorascopeError, match="is empty"):
        load_defence_key()


def test_unwritable_state_directory_is_refused(key_path):
    key_path.parents[1].write_text("a file")
    with pytest.raises(LorascopeError, match="set LORASCOPE_DEFENCE_KEY"):
        load_defence_key()


def test_serve_refuses_marks_inside_adapter(victim, tmp_path):
    adapter = shutil.copytree(victim, tmp_path / "victim")
    with pytest.raises(LorascopeError, match="would change the input"):
        lorascope.serve(adapter, defence=["noise", f"watermark:marks={adapter}/marks"], port=0)


def test_serve_writes_record_on_sigterm_and_repeats_noise_after_restart(victim, data, key_path, monkeypatch):
    image = min((data / "test").rglob("*.png")).read_bytes()
    port = tiny.find_free_port()
    options = ["--port", str(port), "--defence", "noise", "--defence", "top-k:k=2", "--json"]
    command = [sys.executable, "-m", "lorascope", "serve", victim, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            tiny.wait_for_url(f"http://127.0.0.1:{port}/health", lambda: server.poll() is None)
            expected = httpx2.post(f"http://127.0.0.1:{port}/", content=image, trust_env=False).json()
        finally:
            server.send_signal(signal.SIGTERM)
        record = json.loads(server.communicate()[0])
    assert (server.returncode, record["requests"], record["defence"]) == (0, 1, "noise then top-k:k=2")
    assert key_path.exists()
    assert serve_one_request(victim, ["noise", "top-k:k=2"], image, monkeypatch)[1] == expected


def test_serve_accepts_adapter_and_defence_objects(victim, data, monkeypatch):
    adapter = lorascope.read_adapter(victim)
    record, response = serve_one_request(adapter, TopK(k=2), (data / "test/red/0.png").read_bytes(), monkeypatch)
    assert (record.adapter, record.defence, record.requests, len(response)) == (str(adapter), "top-k:k=2", 1, 2)


@pytest.mark.parametrize(("side_length", "expected_count"), [(10, 1), (5, 4), (1, 8)])
def test_pixel_budget_limits_decoded_requests(side_length, expected_count):
    async def count_admitted_requests():
        budget = PixelBudget(100)
        admitted = asyncio.Queue()
        can_finish = asyncio.Event()

        async def handle_request():
            async with budget.decode_request(lambda _: ([Image.new("RGB", (side_length, side_length))], None), b""):
                admitted.put_nowait(None)
                await can_finish.wait()

        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            for _ in range(8):
                tasks.create_task(handle_request())
            for _ in range(expected_count):
                await admitted.get()
            await asyncio.sleep(0.1)
            excess_count = admitted.qsize()
            can_finish.set()
        return expected_count + excess_count

    assert asyncio.run(count_admitted_requests()) == expected_count
