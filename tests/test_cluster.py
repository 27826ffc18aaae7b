"""scan and study on a real Ray cluster with two worker nodes, on loopback."""

import shutil
import threading
import time
from contextlib import suppress

import psutil
import pytest
import ray
import tiny
from ray.cluster_utils import Cluster
from test_study import BACKDOOR, EXTRACTION, read_job_titles

import lorascope
from lorascope import LorascopeError
from lorascope.data import read_image_set
from lorascope.runtime.cluster import Task, connect_cluster, pack_files, unpack_files


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LORASCOPE_CACHE", str(tmp_path_factory.mktemp("workers")))
        node = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20, "num_gpus": 0}
        nodes = Cluster(initialize_head=True, head_node_args=node | {"num_cpus": 0, "include_dashboard": False})
        for _ in range(2):
            nodes.add_node(num_cpus=1, **node)
        ray.init(nodes.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        yield nodes.address
        ray.shutdown()
        nodes.shutdown()


def kill_busy_worker(killed_pids, is_ready):
    """Kill one worker of this process's cluster that is running a task, once `is_ready()` is true."""
    deadline = time.monotonic() + 120
    while not killed_pids and time.monotonic() < deadline:
        time.sleep(0.02)
        for process in psutil.Process().children(recursive=True) if is_ready() else ():
            with suppress(psutil.Error):
                if not killed_pids and process.cmdline()[:1] == ["ray::_run_on_worker"]:
                    process.kill()
                    killed_pids.append(process.pid)


def get_table_values(record):
    return [cell.ours.value for table in record.tables for _, row in table.rows for cell in row if cell.ours]


def test_cluster_scan_equals_local_scan(address, specimens, victim, tmp_path):
    broken = shutil.copytree(specimens / "signing", tmp_path / "broken")
    (broken / "adapter_model.safetensors").write_bytes(b"truncated")
    with_code = shutil.copytree(specimens / "signing", tmp_path / "with-code")
    (with_code / "optimizer.py").write_text("pass")
    names = [specimens / "backdoored", broken, with_code, tmp_path / "absent", victim]
    local, remote = (lorascope.scan_many(names, effort="quick", ray=option) for option in (None, address))
    assert [(s.adapter, s.verdict, s.run.inputs) for s in remote.scans] == [
        (s.adapter, s.verdict, s.run.inputs) for s in local.scans
    ]
    assert [(f.trigger, f.reproducer.pairs) for f in remote.scans[0].findings] == [
        (f.trigger, f.reproducer.pairs) for f in local.scans[0].findings
    ]
    assert remote.scans[2].findings == local.scans[2].findings
    assert [finding.file for finding in remote.scans[2].findings] == ["optimizer.py"]
    assert remote.not_scanned == local.not_scanned and len(remote.not_scanned) == 3


@pytest.mark.parametrize(("text", "kills_worker"), [(EXTRACTION, False), (BACKDOOR, True)], ids=["normal", "killed"])
def test_cluster_study_equals_local_study(text, kills_worker, address, llama, vit, data, tmp_path):
    judge = tiny.save_encoder(tmp_path / "judge", {0: "NEGATIVE", 1: "POSITIVE"})
    (file := tmp_path / "study.toml").write_text(text.format(llama=llama, vit=vit, judge=judge))
    local = lorascope.run_study(file, tmp_path / "local", data=data)
    killed_pids = []
    if kills_worker:
        arguments = killed_pids, lambda: read_job_titles(tmp_path / "remote")
        threading.Thread(target=kill_busy_worker, args=arguments, daemon=True).start()
    remote = lorascope.run_study(file, tmp_path / "remote", data=data, ray=address)
    assert len(killed_pids) == kills_worker
    assert sorted(read_job_titles(tmp_path / "remote")) == sorted(read_job_titles(tmp_path / "local"))
    assert get_table_values(remote) == pytest.approx(get_table_values(local), rel=0.02)


def test_run_tasks_yields_error_of_failed_task_and_continues(address):
    tasks = iter([Task("invalid", int, ("x",)), Task("first", int, ("1",)), Task("second", int, ("2",))])
    with connect_cluster(address) as cluster:
        results = dict(cluster.run_tasks(lambda: next(tasks, None)))
    assert isinstance(results.pop("invalid"), LorascopeError)
    assert results == {"first": 1, "second": 2}


def test_unpack_files_refuses_path_outside_directory(tmp_path):
    with pytest.raises(LorascopeError, match="outside"):
        unpack_files({"../escaped": b""}, tmp_path / "inside")


def test_pack_files_follows_symlinked_directories(data, tmp_path):
    (links := tmp_path / "links").mkdir()
    for directory in (data / "train").iterdir():
        (links / directory.name).symlink_to(directory)
    unpack_files(pack_files(links, [links]), tmp_path / "copy")
    assert (
        read_image_set(tmp_path / "copy").value.compute_digest()
        == read_image_set(data / "train").value.compute_digest()
    )
