"""Memory and availability of a local `serve` under load, on Linux: python benchmarks/server_load.py ADAPTER"""

import argparse
import io
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2
from PIL import Image

from lorascope.defaults import SERVER_MAX_MEGABYTES
from lorascope.extraction.server.connections import HEADER_TIMEOUT_SECONDS, raise_descriptor_limit

REQUEST_COUNT = 32
STALLED_COUNT = 2000
MAX_BYTES = int(SERVER_MAX_MEGABYTES * (1 << 20))


def encode_png(mode, side):
    Image.new(mode, (side, side)).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def build_requests():
    """Return the path and body of requests that are at both the byte limit and, for PNG, the pixel limit."""
    side = int((MAX_BYTES / 6) ** 0.5) - 1
    tensor = {"name": "image", "datatype": "UINT8", "shape": [1, side, side, 3], "data": [0] * (3 * side**2)}
    pixels = json.dumps({"inputs": [tensor]}, separators=(",", ":"))
    return {
        "JSON pixels": ("/v2/models/model/infer", pixels.encode()),
        "7000 x 7000 RGBA PNG": ("/", encode_png("RGBA", 7000).ljust(MAX_BYTES, b"\0")),
    }


def read_memory_mib(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


def post_request(client, key, path, body):
    return client.post(path, content=body, headers={"Authorization": f"Bearer {key}"}).status_code


def measure_memory(client, keys, pid):
    idle_mib = read_memory_mib(pid, "VmRSS")
    for title, request in build_requests().items():
        with ThreadPoolExecutor(len(keys)) as executor:
            statuses = Counter(executor.map(lambda key, request=request: post_request(client, key, *request), keys))
        growth_mib = read_memory_mib(pid, "VmHWM") - idle_mib
        print(f"{title}: {dict(statuses)}; the peak so far is {growth_mib} MiB above {idle_mib} idle", flush=True)


def measure_availability(client, keys):
    body = encode_png("RGB", 224)
    with ExitStack() as stack:
        address = (client.base_url.host, client.base_url.port)
        stalled = [stack.enter_context(socket.create_connection(address)) for _ in range(STALLED_COUNT)]
        for connection in stalled:
            connection.sendall(b"POST / HTTP/1.1\r\nHost: a\r\n")
        start = time.perf_counter()
        statuses = Counter(
            status
            for key in keys[:10]
            for status in (client.get("/health").status_code, post_request(client, key, "/", body))
        )
        print(f"With {STALLED_COUNT} stalled: {dict(statuses)} in {time.perf_counter() - start:.1f} s")
        for connection in stalled:
            connection.settimeout(2 * HEADER_TIMEOUT_SECONDS)
            assert connection.recv(1) == b""
        print(f"The server closed all of them within {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter")
    options = parser.parse_args()
    raise_descriptor_limit()
    keys = [secrets.token_hex() for _ in range(REQUEST_COUNT)]
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"LORASCOPE_SERVE_KEYS": ",".join(keys), "XDG_STATE_HOME": directory}
        command = [sys.executable, "-m", "lorascope", "serve", options.adapter, "--port", "0"]
        command += ["--defence", f"watermark:marks={directory}/marks"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
            try:
                url = next(match[0] for line in server.stderr if (match := re.search(r"http://[\d.:]+", line)))
                headers = {"Connection": "close"}  # Each request needs a new connection.
                with httpx2.Client(base_url=url, timeout=600, trust_env=False, headers=headers) as client:
                    post_request(client, keys[0], "/", encode_png("RGB", 224))
                    measure_availability(client, keys)
                    measure_memory(client, keys, server.pid)
            finally:
                server.send_signal(signal.SIGINT)
