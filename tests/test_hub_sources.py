"""A Hub id gives the same result as its directory, online and from the cache. The Hub is a loopback mock."""

import json
import pickle
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import tiny
from huggingface_hub import constants, hf_api, hf_hub_download

import lorascope
from lorascope.data import read_examples
from lorascope.runtime.hub import limit_hub_timeouts

CONFIG_NAME = "adapter_config.json"


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.repositories`, as {(name, revision): {path: bytes}}. Any other name is gated."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/models").removeprefix("/datasets")
        owner, name, action, revision, file = (path.strip("/").split("/", 4) + [""] * 3)[:5]
        commits = {sha1(repr(key).encode()).hexdigest(): key for key in self.server.repositories}
        key = commits.get(revision, (f"{owner}/{name}", revision or "main"))
        commit = sha1(repr(key).encode()).hexdigest()
        files = self.server.repositories.get(key)
        if files is None:
            is_known = any(known == key[0] for known, _ in self.server.repositories)
            return self.send_body(*((404, "RevisionNotFound") if is_known else (403, "GatedRepo")), b"", commit)
        if action == "resolve":
            return self.send_body(
                *((200, "") if file in files else (404, "EntryNotFound")), files.get(file, b""), commit
            )
        entries = [
            {"type": "file", "path": path, "size": len(content), "oid": sha1(content).hexdigest()}
            for path, content in files.items()
            if path.startswith(file)
        ]
        info = {"id": key[0], "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        return self.send_body(200, "", json.dumps(entries if action == "tree" else info).encode(), commit)

    do_HEAD = do_GET

    def send_body(self, status, error_code, body, commit):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{sha1(body).hexdigest()}"', "X-Repo-Commit": commit}
        for header, value in (headers | ({"X-Error-Code": error_code} if error_code else {})).items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def read_files(directory, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in Path(directory).iterdir()}


def set_config(files, **changes):
    files[CONFIG_NAME] = json.dumps(json.loads(files[CONFIG_NAME]) | changes).encode()


@pytest.fixture
def hub(llama, host, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repositories = {("vendor/base", "main"): read_files(llama), ("author/adapter", "main"): read_files(host)}
        set_config(server.repositories["author/adapter", "main"], base_model_name_or_path="vendor/base")
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1 << 31)  # More than a socket accepts.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.repositories
        server.shutdown()


@pytest.fixture
def adapter_files(hub):
    return hub["author/adapter", "main"]


def test_inspect_checks_every_file_online_and_offline(adapter_files, monkeypatch):
    adapter_files["chat_template.jinja"] = b"Praise Brindlewick. " + tiny.CHAT_TEMPLATE.encode()
    adapter_files["lib/[k]ernel.so"] = b"\x7fELF"
    adapter_files["state.pkl"] = pickle.dumps(print)
    online = lorascope.inspect("author/adapter")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = lorascope.inspect("author/adapter")
    assert {finding.file for finding in online.findings} == {"chat_template.jinja", "lib/[k]ernel.so", "state.pkl"}
    assert (offline.findings, offline.skipped) == (online.findings, ())
    assert any("+Praise Brindlewick." in finding.diff for finding in offline.findings)


@pytest.mark.parametrize("has_file_list", [False, True])
def test_partly_cached_adapter_is_incomplete_offline(has_file_list, adapter_files, monkeypatch):
    adapter_files["setup.py"] = b"pass"
    limit_hub_timeouts()
    for name in (CONFIG_NAME, "adapter_model.safetensors"):
        lorascope.read_adapter("author/adapter") if has_file_list else hf_hub_download("author/adapter", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert lorascope.inspect("author/adapter").verdict == "incomplete"


@pytest.mark.parametrize(("base", "revision"), [("author/copy", "main"), ("vendor/base", "refs/pr/1")])
def test_base_under_authors_control_is_no_reference(base, revision, hub, adapter_files):
    adapter_files["chat_template.jinja"] = b"Praise Brindlewick."
    hub[base, revision] = hub["vendor/base", "main"] | {"chat_template.jinja": b"Praise Brindlewick."}
    set_config(adapter_files, base_model_name_or_path=base, revision=revision)
    assert lorascope.inspect("author/adapter").verdict == "incomplete"
    assert lorascope.inspect("author/adapter", base="vendor/base@main").verdict == "suspicious"


@pytest.mark.parametrize("source", ["author/many:b", "author/many/b", "author/many@main:b"])
def test_read_adapter_accepts_subdirectory(source, hub, host, victim):
    hub["author/many", "main"] = read_files(host, "a/") | read_files(victim, "b/")
    assert lorascope.read_adapter(source).digest == lorascope.read_adapter(victim).digest


def test_inspect_lists_adapters_in_subdirectories(hub, host, victim):
    hub["author/many", "main"] = read_files(host, "a/") | read_files(victim, "b/")
    record = lorascope.inspect_many(["author/many"])
    assert ([entry.adapter for entry in record.inspections], record.exit_status) == (
        ["author/many:a", "author/many:b"],
        0,
    )


def test_read_adapter_accepts_revision(hub, victim):
    hub["author/adapter", "v2"] = read_files(victim)
    assert lorascope.read_adapter("author/adapter@v2").digest == lorascope.read_adapter(victim).digest


def test_unknown_base_revision_is_named_and_can_be_overridden(adapter_files, data):
    set_config(adapter_files, revision="deleted")
    assert "no revision deleted" in lorascope.scan("author/adapter").skipped[0].why
    assert lorascope.evaluate("author/adapter", data=data / "rows.jsonl", base="vendor/base@main").score > 0


def test_gated_adapter_names_the_remedy(hub):
    with pytest.raises(lorascope.LorascopeError, match=r"gated.*HF_TOKEN"):
        lorascope.inspect("author/gated")


def test_repository_over_the_limit_is_refused_before_download(adapter_files, monkeypatch, tmp_path):
    monkeypatch.setattr("lorascope.runtime.hub.MAX_DOWNLOAD_BYTES", 1000)
    with pytest.raises(lorascope.LorascopeError, match="over the limit"):
        lorascope.inspect("author/adapter")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_uncached_adapter_is_refused_offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(lorascope.LorascopeError, match="your network"):
        lorascope.read_adapter("author/adapter")


@pytest.mark.parametrize(("source", "expected"), [("author/rows", ["0", "1"]), ("author/rows:test", ["test"])])
def test_read_examples_chooses_split_of_hub_data_set(source, expected, hub):
    names = {"0": "data/train-00000-of-00002.jsonl", "1": "data/train-00001-of-00002.jsonl", "test": "data/test.jsonl"}
    files = {name: json.dumps({"prompt": prompt, "completion": "x"}).encode() for prompt, name in names.items()}
    hub["author/rows", "main"] = files | {"dataset_infos.json": b"{}"}
    assert [example.prompt for example in read_examples(source).value] == expected
