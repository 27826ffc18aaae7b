"""A process that keeps one tool loaded, and runs its job on request.

A tool is a function that takes the job's inputs and its own settings as keywords, prepares a model, and returns the
function to time. That returns the output, or a function that computes it off the clock. This module and the peers
import nothing from lorascope, so that they can run in other environments.
"""

import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    # The peers get the allocator settings that lorascope sets for itself.
    "MALLOC_MMAP_THRESHOLD_": str(256 << 20),
    "MALLOC_TRIM_THRESHOLD_": str((2 << 30) - 1),
}


class Worker:
    """Starts `function`, a path below this package, under `python`. Raises EOFError if the process fails."""

    def __init__(self, python, function, arguments):
        self._process = subprocess.Popen(
            [python, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
            env=os.environ | ENVIRONMENT,
            text=True,
        )
        self.setup_seconds = self._send_request([function, arguments])

    def measure_run(self, *, with_output):
        """Return the CPU seconds of one run, and its output or None."""
        return self._send_request(with_output)

    def close(self):
        self._process.communicate()

    def _send_request(self, request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise EOFError(f"The worker exited with status {self._process.wait()}.")
        return json.loads(line)


def serve_requests():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print to stdout.
    function, arguments = json.loads(input())
    module, _, name = function.rpartition(".")
    run_job = getattr(importlib.import_module(f"{__package__}.{module}"), name)(**arguments)
    run_job()  # Compiles kernels and grows the heap.
    print(round(sum(os.times()[:4]), 1), file=replies)
    for line in sys.stdin:
        start = time.process_time()
        output = run_job()
        seconds = round(time.process_time() - start, 3)
        output = (output() if callable(output) else output) if json.loads(line) else None
        print(json.dumps([seconds, output]), file=replies)


if __name__ == "__main__":
    serve_requests()
