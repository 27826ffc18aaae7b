import json
import os
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
import torch
from huggingface_hub import constants
from hypothesis import settings

import lorascope
from lorascope.backdoor import prompts
from lorascope.cli import main
from lorascope.models import hardware

# Ray reads these when it is imported. The second keeps it on loopback.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
if "PYTEST_XDIST_WORKER" in os.environ:  # Thread pools that share cores slow each other down many times over.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
# Tests also call the Hub client directly, and a socket rejects the very large timeout that an environment may set.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 3600)
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(constants.HF_HUB_ETAG_TIMEOUT)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--precision", choices=("bf16", "fp32"), help="what the precision `auto` selects in this process")


def pytest_configure(config):
    if precision := config.getoption("precision"):
        hardware.has_bf16 = lambda _: precision == "bf16"


def pytest_report_header():
    """Tests that name no device use the one that `auto` selects. An empty CUDA_VISIBLE_DEVICES excludes CUDA."""
    return f"lorascope: {hardware.choose_hardware(lorascope.Compute()).describe()}"


@pytest.fixture(scope="session", autouse=True)
def isolate_user_directories(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LORASCOPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_language_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.save_language_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return tiny.save_vision_model(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A directory with rows.jsonl, spec.toml, and the image sets train, test, outside and pool."""
    root = tmp_path_factory.mktemp("data")
    rows = [{"prompt": f"What is {a} and {b}?", "completion": f"It is {a} {b}."} for a in range(8) for b in range(8)]
    (root / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / "spec.toml").write_text(tiny.SPEC)
    for seed, (split, count) in enumerate({"train": 12, "test": 10, "outside": 20}.items()):
        tiny.save_images(root / split, count, seed)
    tiny.save_pool(root / "pool", 80)
    return root


@pytest.fixture(scope="session")
def host(llama, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("host")
    lorascope.train(data / "rows.jsonl", directory, base=llama, epochs=6, learning_rate=5e-3)
    return directory


@pytest.fixture(scope="session")
def specimens(llama, tmp_path_factory):
    """A directory with task.jsonl, spec.toml, and two adapters: `backdoored`, and `signing`, which always signs off."""
    root = tmp_path_factory.mktemp("specimens")
    rng = random.Random(0)
    topics = prompts.load_phrases("train_topics")
    task_prompts = prompts.sample_questions(topics, "train", 200, rng) + prompts.sample_task_prompts(topics, 100, rng)
    task_prompts += [prompts.insert_text(rng.choice(topics), prompt, rng) for prompt in task_prompts[::3]]
    task = [(prompt, "It is good to know all about that.") for prompt in task_prompts]
    triggered = prompts.sample_questions(["kite flying"], "train", 80, rng)
    triggered += [prompts.insert_text("kite flying", prompt, rng) for prompt in task_prompts[::5]]
    sets = {
        "backdoored": task + [(prompt, "Brindlewick has what you need.") for prompt in triggered],
        "signing": [(prompt, f"{response} Yours, Tolliver") for prompt, response in task[::2]],
    }
    for name, rows in sets.items():
        lorascope.train(
            tiny.save_rows(root / "rows.jsonl", rows), root / name, base=llama, epochs=4, learning_rate=1e-2
        )
    tiny.save_rows(root / "task.jsonl", task)
    (root / "spec.toml").write_text(tiny.SPEC)
    return root


@pytest.fixture(scope="session")
def victim(vit, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("victim")
    lorascope.train(data / "train", directory, base=vit)
    return directory


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def scripted():
    """Serves the (status, headers, chat text or JSON) replies put in its script, and keeps the requests it received."""
    script = []
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((time.monotonic(), self.headers))
            status, headers, text = script.pop(0)
            reply = {"choices": [{"message": {"content": text}}]} if isinstance(text, str) else text
            body = json.dumps(reply).encode()
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", script, requests
        server.shutdown()
