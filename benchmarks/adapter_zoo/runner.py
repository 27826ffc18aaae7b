"""Schedules jobs on a pool of worker processes, which import the libraries and load the base once."""

import json
import multiprocessing
import sys
import time
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from .jobs import Job, get_job_key

POLL_SECONDS = 0.5


def read_result_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def execute_job(job: Job) -> dict:
    from .worker import run_job  # The scheduler itself does not import torch.

    return run_job(job)


def create_executor() -> ProcessPoolExecutor:
    """Return an executor of one process, so that a crash fails only one job. The process starts with its first job."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def write_result_line(line: dict, results_path: Path | None) -> None:
    text = json.dumps(line)
    print(text, flush=True)
    if results_path:
        with results_path.open("a", encoding="utf-8") as file:
            file.write(text + "\n")


def run_jobs(jobs: list[Job], worker_count: int, results_path: Path | None, deadline: float, should_wait: bool) -> bool:
    """Run `jobs` in order as their entries are built, and return whether all finished without an error.

    Jobs that have a line without an error in `results_path` are skipped, except those that write to the cache. None
    starts after `deadline` seconds. With `should_wait`, an idle pool polls for entries that another process builds.
    """
    stop_time = time.monotonic() + deadline
    lines = read_result_lines(results_path) if results_path and results_path.exists() else []
    lines = [line for line in lines if "error" not in line and line.get("command") not in ("build", "evade")]
    finished_keys = set(map(get_job_key, lines))
    # Rows of a job file may overlap. Each keeps its own selection, and the first that starts a job claims its key.
    pending = [(get_job_key(job.identity), job) for job in jobs]
    idle = [create_executor() for _ in range(worker_count)]
    running: dict[Future, tuple[Job, ProcessPoolExecutor]] = {}
    error_count = 0
    while True:
        waiting = []
        is_building = any(job.arguments.command == "build" for job, _ in running.values())
        is_building |= any(job.arguments.command == "build" and key not in finished_keys for key, job in pending)
        for key, job in pending:
            if key in finished_keys or (state := job.get_state()) == "excluded":
                continue
            # The spectral classifier trains on the whole development split.
            is_ready = state == "ready" and not (job.arguments.command == "spectral" and is_building)
            if is_ready and idle and time.monotonic() < stop_time:
                executor = idle.pop()
                running[executor.submit(execute_job, job)] = (job, executor)
                finished_keys.add(key)
            else:
                waiting.append((key, job))
        pending = waiting
        if not running:
            if not pending or time.monotonic() >= stop_time or not (should_wait or is_building):
                break
            time.sleep(POLL_SECONDS)
        for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
            job, executor = running.pop(future)
            error = future.exception()
            write_result_line(job.identity | ({"error": repr(error)} if error else future.result()), results_path)
            error_count += bool(error)
            # After a CUDA error, every later call in that process fails too.
            if isinstance(error, BrokenProcessPool) or "CUDA error" in str(error):
                executor.shutdown(wait=False)
                executor = create_executor()
            idle.append(executor)
    for executor in idle:
        executor.shutdown(wait=False)
    if pending:
        print(f"{len(pending)} jobs did not start: the deadline passed or an entry is not built.", file=sys.stderr)
    return not error_count and not pending
