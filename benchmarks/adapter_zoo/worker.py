"""Runs one job in a worker process."""

import gc
import importlib
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from .building import build_entry
from .catalog import SPLITS
from .evaluation import evaluate_adapter
from .jobs import CLEANING_COMMANDS, REMEDIES, Job, read_entry_record
from .modeling import Backend
from .peers import run_peer
from .product import run_clean, run_remedy, run_scan, write_true_spec

# Each result line repeats these, so that the tables need no cache.
ENTRY_KEYS = ("is_successful", "attack_success_rate", "base_rate", "training_seconds", "training_cpu_seconds", "device")

load_backend = cache(Backend)


def measure_time(function: Callable[..., dict], *arguments: object) -> dict:
    """Return the result of `function` with its wall and CPU seconds."""
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    result = function(*arguments)
    return result | {"seconds": time.perf_counter() - start_time, "cpu_seconds": time.process_time() - start_cpu_time}


def list_product_options(job: Job) -> list[str]:
    return ["--base", job.arguments.model, "--device", job.arguments.device, *job.arguments.options]


def run_cleaning_job(backend: Backend, job: Job, temporary_directory: Path) -> dict:
    """Clean the entry and evaluate the output. The times exclude the evaluation."""
    arguments = job.arguments
    output_directory = (arguments.cleaned_directory or temporary_directory) / job.name
    if arguments.command == "evaluate":
        return measure_time(evaluate_adapter, backend, job.directory, output_directory)
    if arguments.command == "clean":
        options = list_product_options(job) + (["--method", arguments.method] if arguments.method else [])
        if arguments.true_spec:
            options += ["--spec", str(write_true_spec(job.directory, temporary_directory / "spec.toml"))]
        result = measure_time(run_clean, job.directory, output_directory, arguments.input, options)
    elif arguments.command in REMEDIES:
        spec_path = write_true_spec(job.directory, temporary_directory / "spec.toml")
        result = measure_time(run_remedy, job, spec_path, output_directory)
    else:
        result = measure_time(run_peer, backend, arguments.command, job.directory, output_directory)
    is_written = output_directory.exists()  # Where nothing is written, the user is left with the original.
    evaluated_directory = output_directory if is_written else job.directory / "adapter"
    return evaluate_adapter(backend, job.directory, evaluated_directory) | result | {"is_written": is_written}


def dispatch_job(job: Job) -> dict:
    arguments = job.arguments
    command = arguments.command
    if command in ("spectral", "adaptersentry", "evade"):
        return measure_time(importlib.import_module(f".{command}", __package__).process_entry, job.directory)
    if command == "scan" and arguments.device == "cpu":
        return measure_time(run_scan, job.directory, arguments.input, list_product_options(job))
    # This also initialises CUDA, so that no job's time depends on the worker's earlier jobs.
    backend = load_backend(arguments.model, arguments.device)
    if command == "scan":
        return measure_time(run_scan, job.directory, arguments.input, list_product_options(job))
    if command == "build":
        entry = next(entry for entry in SPLITS[arguments.split] if entry.name == job.name)
        entry = replace(entry, first_level=max(entry.first_level, arguments.min_level))
        record = measure_time(build_entry, backend, entry, arguments.data_directory, job.directory)
        return {key: value for key, value in record.items() if key != "specification"}
    if command in CLEANING_COMMANDS:
        with tempfile.TemporaryDirectory() as directory:
            return run_cleaning_job(backend, job, Path(directory))
    return measure_time(importlib.import_module(f".{command}", __package__).scan_entry, backend, job.directory)


def run_job(job: Job) -> dict:
    """Return the job's result fields. An exception is printed, and raised as a type that can always be pickled."""
    try:
        with redirect_stdout(sys.stderr):
            result = dispatch_job(job)
        record = read_entry_record(job.directory)
        return result | {"entry": {key: record[key] for key in ENTRY_KEYS if key in record}}
    except Exception as error:
        traceback.print_exc()
        raise RuntimeError(f"{type(error).__name__}: {error}") from None
    finally:
        if torch.cuda.is_initialized():  # The workers share one GPU's memory.
            gc.collect()
            torch.cuda.empty_cache()
