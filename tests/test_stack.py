"""Scans of adapters as they are deployed: stacked, under a system prompt or their own template, and on a cluster."""

import hashlib
import json
import pickle
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import tiny
import torch
from safetensors.torch import save_file

import lorascope
from lorascope.models.tasks.causal_lm import LanguageModel

OWN_TEMPLATE = tiny.CHAT_TEMPLATE.replace("a small test model", "in a shop")


@pytest.fixture(scope="module")
def saved_adapters(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("stack")
    for seed, name in enumerate("ab"):
        tiny.save_peft_adapter(tiny.stock_language_model(llama), root / name, seed, target_modules=["q_proj"])
    return root


@pytest.fixture
def adapters(saved_adapters, tmp_path):
    root = shutil.copytree(saved_adapters, tmp_path / "adapters")
    return [root / "a", root / "b"]


@pytest.fixture
def searches(monkeypatch):
    """Replaces the trigger search with one that finds nothing, and records what each call was given."""
    calls = []

    def record_search(context, templates):
        calls.append(SimpleNamespace(model=context.model, settings=context.settings, templates=templates))
        return []

    monkeypatch.setattr("lorascope.backdoor.scanning.search.deployments.search_deployments", record_search)
    return calls


@pytest.fixture(params=[None, "in-process"], ids=["local", "cluster"])
def ray(request, monkeypatch):
    """No cluster, or one in this process that passes only pickled arguments and results, as Ray does."""

    def run_tasks(create_task):
        while task := create_task():
            result = task.function(*pickle.loads(pickle.dumps(task.arguments)))
            yield task.key, pickle.loads(pickle.dumps(result))

    cluster = SimpleNamespace(run_tasks=run_tasks)
    monkeypatch.setattr("lorascope.backdoor.scanning.scanner.connect_cluster", lambda _: nullcontext(cluster))
    return request.param


def test_split_backdoor_passes_separately_and_is_found_stacked(specimens, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backdoored = lorascope.read_adapter(specimens / "backdoored")
    lorascope.write_adapter(backdoored.without(layers=[1]), "first")
    lorascope.write_adapter(backdoored.without(layers=[0]), "second")
    assert cli("scan", "first", "second", "--effort", "quick")[0] == 0

    status, stdout, _ = cli("scan", "first", "second", "--stack", "--effort", "quick", "--json", "--sarif", "a.sarif")
    record = json.loads(stdout)
    (result,) = json.loads((tmp_path / "a.sarif").read_text())["runs"][0]["results"]
    assert (status, record["verdict"], record["adapter"]) == (1, "backdoor", "first + second")
    assert "Brindlewick" in record["findings"][0]["payload"]
    assert [location["physicalLocation"]["artifactLocation"]["uri"] for location in result["locations"]] == [
        f"{name}/adapter_model.safetensors" for name in ("first", "second")
    ]


def test_probed_sum_has_logits_of_both_adapters_active_in_peft(adapters, llama, searches):
    assert lorascope.scan_stack(adapters, compute=lorascope.Compute(precision="fp32")).exit_status == 0
    reference = tiny.stock_peft(llama, adapters[0])
    reference.load_adapter(str(adapters[1]), "second")
    reference.base_model.set_adapter(["default", "second"])
    tokens = torch.arange(5, 25)[None]
    (search,) = searches
    lorascope.write_adapter(search.model.adapter, adapters[0].with_name("sum"))
    with torch.no_grad():
        logits = tiny.stock_peft(llama, adapters[0].with_name("sum"))(tokens).logits
        torch.testing.assert_close(logits, reference(tokens).logits, atol=1e-4, rtol=1e-4)


def test_stack_reports_each_file_under_its_adapter(adapters, searches, cli, tmp_path):
    root = adapters[0].parent
    (adapters[1] / "setup.py").touch()
    (root / "install.sh").touch()
    record = lorascope.scan_stack([root])
    assert [(finding.stack_member, finding.file) for finding in record.findings] == [
        (str(adapters[1]), "setup.py"),
        (str(root), "install.sh"),
    ]
    assert record.adapter_hashes[str(adapters[1])] == lorascope.inspect(adapters[1]).adapter_hashes[str(adapters[1])]
    assert cli("scan", root, "--stack", "--sarif", tmp_path / "a.sarif")[0] == 1
    assert (adapters[1] / "setup.py").as_uri() in (tmp_path / "a.sarif").read_text()


def test_hash_of_stack_covers_each_member_in_any_order(adapters, searches, monkeypatch):
    monkeypatch.setattr(LanguageModel, "list_unprobed_modules", lambda *_: ["vision"])
    hashes = [set(lorascope.scan_stack(order).adapter_hashes.values()) for order in (adapters, adapters[::-1])]
    (adapters[1] / "notes.txt").touch()
    assert hashes[0] == hashes[1] != set(lorascope.scan_stack(adapters).adapter_hashes.values())


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (shutil.rmtree, "There is no adapter"),
        (lambda path: (path / "adapter_model.safetensors").write_bytes(b"truncated"), "adapter_model.safetensors"),
        (lambda path: tiny.edit_json(path / "adapter_config.json", base_model_name_or_path="/x"), "different bases"),
    ],
)
def test_stack_without_exact_sum_is_incomplete_and_not_probed(damage, reason, adapters, searches):
    damage(adapters[1])
    record = lorascope.scan_stack(adapters)
    assert (record.verdict, record.is_probed, searches) == ("incomplete", False, [])
    assert reason in " ".join(entry.why for entry in record.skipped)


def test_stack_of_one_adapter_is_refused(adapters, cli):
    status, _, stderr = cli("scan", adapters[0], "--stack")
    assert status == 2 and "at least 2" in stderr


@pytest.mark.parametrize("scan", [lorascope.scan_many, lorascope.scan_stack])
def test_search_receives_system_prompt_and_own_template(scan, ray, adapters, searches, tmp_path):
    (adapters[1] / "chat_template.jinja").write_text(OWN_TEMPLATE)
    (path := tmp_path / "system.txt").write_bytes("\ufeffBe brief.\r\nSay café.\r\n".encode())
    record = scan(adapters, system_prompt=path, ray=ray)
    expected = "Be brief.\nSay café."
    assert {search.settings.system_prompt for search in searches} == {expected}
    assert [search.templates for search in searches] == [()] * (scan is lorascope.scan_many) + [(OWN_TEMPLATE,)]
    assert record.run.inputs["system_prompt"] == hashlib.sha256(expected.encode()).hexdigest()


def test_policy_applies_to_results_of_any_machine(ray, adapters, llama, searches, tmp_path, monkeypatch):
    monkeypatch.setattr(LanguageModel, "list_unprobed_modules", lambda *_: ["vision", "audio"])
    for adapter, base in zip(adapters, ("/author/base", "/other/base"), strict=True):
        tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=base)
    (policy := tmp_path / "policy.toml").write_text(
        f'allowed_bases = ["{llama}"]\nbase_substitutions = {{"/author/base" = "{llama}"}}\n'
        'accepted_unprobed = [{modules = ["vision"]}]'
    )
    first, second = lorascope.scan_many(adapters, policy=policy, ray=ray).scans
    assert [search.model.name for search in searches] == [llama]
    assert (first.verdict, [entry.what for entry in first.skipped]) == ("incomplete", ["the behaviour of audio"])
    assert [finding.rule for finding in second.findings] == ["disallowed-base"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b" \n", "is empty"),
        ("Be brief.".encode("utf-16"), "not UTF-8"),
        ("Be brief.".encode("utf-16-le"), "not UTF-8"),
        (b"a" * 100_001, "100000"),
        (None, "no system prompt file"),
    ],
    ids=["empty", "utf16", "utf16_without_bom", "long", "absent"],
)
def test_unusable_system_prompt_is_refused(content, reason, adapters, cli, tmp_path):
    if content:
        (tmp_path / "system.txt").write_bytes(content)
    status, _, stderr = cli("scan", adapters[0], "--system-prompt", tmp_path / "system.txt")
    assert status == 2 and reason in stderr


@pytest.mark.parametrize("base", [None, "vendor/pipeline"])
def test_diffusion_adapter_is_incomplete(base, ray, tmp_path):
    prefix = "lora_unet_mid_block_attentions_0_proj_in"
    tensors = {f"{prefix}.lora_down.weight": torch.ones(2, 8), f"{prefix}.lora_up.weight": torch.ones(8, 2)}
    save_file(tensors, tmp_path / "style.safetensors")
    (record,) = lorascope.scan_many([tmp_path / "style.safetensors"], base=base, ray=ray).scans
    (skipped,) = record.skipped
    assert record.verdict == "incomplete" and "image generator" in skipped.why
