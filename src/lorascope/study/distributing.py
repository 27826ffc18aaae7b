"""Runs a study's jobs on a Ray cluster. Each worker builds the same study from its own copy of the data."""

import os
import shutil
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

from lorascope.errors import LorascopeError
from lorascope.records import Recorder
from lorascope.runtime.cluster import FileBundle, Task, connect_cluster, pack_files, unpack_files
from lorascope.runtime.output import stage_directory
from lorascope.runtime.progress import log
from lorascope.settings import Compute
from lorascope.study.experiment import Job
from lorascope.study.plan import Plan
from lorascope.study.running import Study

# On a worker: the current run's study, with its loaded models, and its temporary directory, by run id.
_worker_studies: dict[str, tuple[Study, tempfile.TemporaryDirectory[str]]] = {}


@dataclass(frozen=True)
class _WorkerSetup:
    """`directories` has the study's data directory, then each class directory: an empty one is still a class."""

    run_id: str
    plan: Plan
    compute: Compute
    files: FileBundle
    directories: list[Path]


def run_on_cluster(study: Study, pending_jobs: list[Job], address: str) -> None:
    """Run jobs and store each result on arrival. After a failure, running jobs finish and no new one starts."""
    queue = list(pending_jobs)
    failures = []
    for job in queue:  # A damaged output must not count as a finished dependency.
        shutil.rmtree(job.directory, ignore_errors=True)
    with connect_cluster(address) as cluster:
        setup = cluster.store_object(_create_worker_setup(study))

        def next_task() -> Task[Job] | None:
            job = next((job for job in queue if all(path.exists() for path in job.dependencies)), None)
            if job is None:
                return None
            queue.remove(job)
            log.info("%d/%d %s", len(study.jobs) - len(queue), len(study.jobs), job.title)
            return Task(
                job,
                _run_job,
                (setup, job.directory.name, pack_files(study.experiment.work_directory, job.dependencies)),
            )

        for job, result in cluster.run_tasks(next_task):
            if isinstance(result, LorascopeError):
                failures.append(f"The job '{job.title}' failed. {result}")
                queue.clear()
            else:
                with stage_directory(job.directory) as staging:
                    unpack_files(result, staging)
    if failures:
        raise LorascopeError(failures[0])


def _create_worker_setup(study: Study) -> _WorkerSetup:
    experiment = study.experiment
    data, *inputs = (Path(os.path.abspath(path)) for path in (experiment.data_directory, *experiment.inputs))  # noqa: PTH100
    root = Path(os.path.commonpath([data, *inputs]))
    class_directories = [directory for path in inputs for directory in path.glob("*/")]
    directories = [path.relative_to(root) for path in (data, *class_directories)]
    return _WorkerSetup(uuid.uuid4().hex, study.plan, experiment.compute, pack_files(root, inputs), directories)


def _run_job(setup: _WorkerSetup, key: str, dependencies: FileBundle) -> FileBundle:
    """Run the job `key` on a worker, and return the files of its output directory."""
    if setup.run_id not in _worker_studies:
        _worker_studies.clear()
        scratch = tempfile.TemporaryDirectory()
        data = Path(scratch.name, "data")
        for directory in setup.directories:
            (data / directory).mkdir(parents=True, exist_ok=True)
        unpack_files(setup.files, data)
        study = Study(setup.plan, data / setup.directories[0], data.with_name("work"), setup.compute, Recorder())
        _worker_studies[setup.run_id] = study, scratch
    study, _ = _worker_studies[setup.run_id]
    if (job := study.jobs.get(study.experiment.work_directory / key)) is None:
        raise LorascopeError(
            "A worker computed different job keys; give every node the same lorascope code and models, and keep the "
            "study's data paths relative to the data directory."
        )
    unpack_files(dependencies, study.experiment.work_directory)
    study.run_job(job)
    return pack_files(job.directory, [job.directory])
