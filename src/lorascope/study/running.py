"""Runs the jobs of a study, and collects its results."""

import json
import shutil
import time
from itertools import product
from pathlib import Path
from typing import Any

from lorascope.errors import LorascopeError
from lorascope.models.hardware import choose_hardware, measure_matmul_throughput
from lorascope.records import CostEstimate, Recorder
from lorascope.runtime.manifest import is_output_intact
from lorascope.runtime.output import stage_directory
from lorascope.runtime.progress import log
from lorascope.settings import Compute
from lorascope.study.backdoor_experiment import BackdoorExperiment
from lorascope.study.experiment import Experiment, Job
from lorascope.study.extraction_experiment import ExtractionExperiment
from lorascope.study.plan import Fields, Plan, format_fields
from lorascope.study.results import build_table, evaluate_claim, split_measure
from lorascope.training.checkpoints import retain_checkpoints

JOB_NAME = "job.json"
# The fraction of the machine's matmul throughput that jobs reach, for the cost estimate.
MATMUL_EFFICIENCY = 0.4


class Study:
    """The job graph of a study. The constructor validates every cell, so an invalid file fails before any job runs.

    Without `resolves_models`, job keys omit the models' fingerprints, so the jobs can be counted but not run.
    """

    def __init__(
        self, plan: Plan, data: Path, work: Path, compute: Compute, recorder: Recorder, *, resolves_models: bool = True
    ) -> None:
        experiment_class = BackdoorExperiment if plan.audit == "backdoor" else ExtractionExperiment
        self.experiment: Experiment = experiment_class(plan.setup, data, work, compute, recorder)
        self.experiment.resolves_models = resolves_models
        self.experiment.seeds = plan.seeds
        self.plan = plan
        self.jobs: dict[Path, Job] = {}
        self._cells: dict[Path, Fields] = {}
        for table in plan.tables:
            for (_, row_fields), (column_fields, measure) in product(table.expand_rows(), table.expand_columns()):
                self._add_cell(table.cell | row_fields | column_fields, measure)
        for claim in plan.claims:
            for side in (side for _, sides in claim.expand_comparisons() for side in sides):
                if not self._add_cell(*split_measure(side)):
                    raise LorascopeError(f"A claim's measure does not apply ({format_fields(side)}); change it.")

    def _add_cell(self, fields: Fields, measure: str) -> bool:
        """Add a cell's jobs, and return False if `measure` does not apply to it."""
        for seed_fields in self.experiment.expand_seeds(fields):
            if not (jobs := self.experiment.plan_jobs(seed_fields, measure)):
                return False
            self.jobs |= {job.directory: job for job in jobs if job.directory not in self.jobs}
            self._cells.setdefault(jobs[-1].directory, seed_fields)
        return True

    def find_pending_jobs(self) -> list[Job]:
        """Return the jobs whose output is missing or damaged, in dependency order."""
        return [job for job in self.jobs.values() if not is_output_intact(job.directory)]

    def list_unmet_requirements(self, pending_jobs: list[Job]) -> dict[str, str]:
        """Return each distinct reason why this machine cannot run a pending job, by the first such job's title."""
        titles: dict[str, str] = {}
        for job in pending_jobs:
            try:
                if job.check_requirements:
                    job.check_requirements()
            except LorascopeError as error:
                titles.setdefault(str(error), job.title)
        return {title: reason for reason, title in titles.items()}

    def estimate_cost(self, pending_jobs: list[Job]) -> CostEstimate:
        flops = sum(job.flops for job in pending_jobs)
        minutes = flops / (MATMUL_EFFICIENCY * measure_matmul_throughput(choose_hardware(self.experiment.compute))) / 60
        return CostEstimate(jobs=len(self.jobs), jobs_left=len(pending_jobs), teraflops=flops / 1e12, minutes=minutes)

    def run_jobs(self, pending_jobs: list[Job]) -> None:
        for number, job in enumerate(pending_jobs, len(self.jobs) - len(pending_jobs) + 1):
            log.info("%d/%d %s", number, len(self.jobs), job.title)
            self.run_job(job)

    def run_job(self, job: Job) -> None:
        """Write a job's directory atomically, so that a killed study loses only the job in progress."""
        recorder = self.experiment.recorder
        shutil.rmtree(job.directory, ignore_errors=True)
        with retain_checkpoints(), stage_directory(job.directory) as staging:
            start = time.perf_counter()
            cpu_start = time.process_time()
            job.write_output(staging)
            seconds = time.perf_counter() - start
            metadata = {
                "title": job.title,
                "seconds": seconds,
                "cpu_seconds": time.process_time() - cpu_start,
                "models": recorder.models,
                "hardware": recorder.hardware,
            }
            (staging / JOB_NAME).write_text(json.dumps(metadata))

    def collect_results(self) -> dict[str, Any]:
        """Return the results of the finished jobs, as keyword arguments for `StudyRecord`."""
        job_metadata = [json.loads((directory / JOB_NAME).read_text()) for directory in self.jobs]
        for metadata in job_metadata:
            self.experiment.recorder.models |= metadata["models"]
            self.experiment.recorder.hardware |= metadata["hardware"]
        return {
            "compute_minutes": sum(metadata["seconds"] for metadata in job_metadata) / 60,
            "cpu_minutes": sum(metadata["cpu_seconds"] for metadata in job_metadata) / 60,
            "tables": tuple(build_table(table, self.experiment) for table in self.plan.tables),
            "claims": tuple(evaluate_claim(claim, self.experiment) for claim in self.plan.claims),
            "illustrations": tuple(self.experiment.build_illustrations(self._cells)),
        }
