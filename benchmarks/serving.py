"""Throughput of serve with 32 clients, and of the model in process: python benchmarks/serving.py ADAPTER IMAGES"""

import argparse
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2

from lorascope import read_adapter
from lorascope.data import read_pool
from lorascope.models.loading import resolve_base
from lorascope.models.tasks.image_classification import VisionModel

CLIENT_COUNT = 32

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter")
    parser.add_argument("images")
    parser.add_argument("--count", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    images = read_pool(options.images).value.pictures[: options.count]
    adapter = read_adapter(options.adapter)
    model = VisionModel(*resolve_base(adapter)).with_adapter(adapter)
    model.pack_weights(merge=True)
    model.compute_logits(images[:4])
    command = [sys.executable, "-m", "lorascope", "serve", options.adapter, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://[\d.:]+", line)))
            with httpx2.Client(timeout=600, trust_env=False) as client, ThreadPoolExecutor(CLIENT_COUNT) as clients:
                client.post(url, content=images[0].read_bytes()).raise_for_status()
                for _ in range(options.rounds):
                    start = time.perf_counter()
                    expected = model.compute_logits(images).softmax(1).amax(1).tolist()
                    middle = time.perf_counter()
                    responses = list(clients.map(lambda file: client.post(url, content=file.read_bytes()), images))
                    served = time.perf_counter() - middle
                    local = middle - start
                    correct_count = sum(
                        response.is_success and abs(response.json()[0]["score"] - score) < 0.02
                        for response, score in zip(responses, expected, strict=True)
                    )
                    rates = f"{len(images) / local:.2f} in process, {len(images) / served:.2f} served"
                    print(
                        f"Images per second: {rates} ({local / served:.0%}). Correct: {correct_count} of {len(images)}"
                    )
        finally:
            server.send_signal(signal.SIGINT)
