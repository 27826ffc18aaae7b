"""The `study` command."""

import json
import tempfile
from pathlib import Path

from lorascope.errors import LorascopeError, format_truncated_list, spell_parameters
from lorascope.records import Recorder, StudyRecord, write_record
from lorascope.report import write_report
from lorascope.runtime.files import check_format_version, hash_file, read_json
from lorascope.runtime.output import check_resumable_directory, write_file
from lorascope.runtime.overlap import check_inputs_unaffected
from lorascope.runtime.staging import lock_directory
from lorascope.settings import Compute
from lorascope.study.distributing import run_on_cluster
from lorascope.study.plan import read_plan
from lorascope.study.running import Study

COPY_NAME = "study.used.toml"
METADATA_NAME = "study.json"
FORMAT_VERSION = 1
# The parameters that shared error messages name, and their equivalents in a study file.
STUDY_KEYS = {
    "base": "its key in the study's [setup]",
    **{key: f"the study's '{key}'" for key in ("writer", "endpoint", "judge", "pool", "budget")},
    "pipeline": "the study's 'synthesis.pipeline'",
    "metric": "the task's 'metric'",
    "prompt_column": "the task's 'columns[0]'",
    "answer_column": "'columns[1]'",
    "images": "the victim's 'images'",
    "synth": "the victim's 'context'",
}


@spell_parameters(STUDY_KEYS)
def run_study(
    file: str | Path,
    output: str | Path | None = None,
    *,
    data: str | Path | None = None,
    dry_run: bool = False,
    compute: Compute | None = None,
    ray: str | None = None,
) -> StudyRecord:
    """Run the jobs of a study that `output` has no valid result for, and write its run.json and report.html.

    Args:
        file: The study, in TOML. After an edit, only the affected jobs run again.
        output: The directory for the jobs and the report. Optional for a dry run.
        data: The root of the study's data paths. By default, the one that the study names.
        dry_run: Only validate the study and the code sandbox, and estimate the cost. This needs no data.
        compute: The device and precision.
        ray: The address of a Ray cluster to distribute the jobs over.

    Returns:
        The record, with the study's tables and the verdicts on its claims.
    """
    plan = read_plan(file)
    source = Path(file).expanduser()
    if output is None and not dry_run:
        raise LorascopeError("A study needs a directory for its jobs; give one with `output`.")
    recorder = Recorder(setup=plan.setup)
    recorder.inputs["study"] = hash_file(source)
    with tempfile.TemporaryDirectory() as empty_directory:
        directory = check_resumable_directory(output or empty_directory, COPY_NAME)
        if (directory / METADATA_NAME).is_file():  # Earlier releases wrote none.
            check_format_version(read_json(directory / METADATA_NAME, "metadata file"), FORMAT_VERSION, directory)
        root = Path(data).expanduser() if data else source.parent / plan.data
        # A dry run with no stored job to match needs neither the Hub nor the weights.
        resolves_models = not dry_run or (directory / "work").exists()
        study = Study(plan, root, directory / "work", compute or Compute(), recorder, resolves_models=resolves_models)
    experiment = study.experiment
    summary = {"title": plan.title, "note": " ".join([*plan.note.split(), *experiment.get_notes()]), "dry_run": dry_run}
    summary["seeds"] = plan.seeds
    missing_paths = sorted(path for path in experiment.inputs if not path.exists())
    if dry_run:
        for path in missing_paths:
            recorder.skip(str(path), "It is missing, and a real run needs it.")
        pending_jobs = study.find_pending_jobs()
        for title, reason in study.list_unmet_requirements(pending_jobs).items():
            recorder.skip(title, reason)
        return StudyRecord(**summary, cost=study.estimate_cost(pending_jobs), **recorder.finish())
    if missing_paths:
        raise LorascopeError(
            f"The study's data is missing ({format_truncated_list(missing_paths, 2)}); give its directory with `data`."
        )
    check_inputs_unaffected(directory, [*experiment.inputs, *experiment.models], may_contain=True)
    with lock_directory(directory):
        pending_jobs = study.find_pending_jobs()
        if not ray and (reasons := study.list_unmet_requirements(pending_jobs)):
            raise LorascopeError(" ".join(reasons.values()))
        cost = study.estimate_cost(pending_jobs)
        write_file(directory / COPY_NAME, source.read_bytes())
        write_file(directory / METADATA_NAME, json.dumps({"format_version": FORMAT_VERSION}) + "\n")
        if ray:
            run_on_cluster(study, pending_jobs, ray)
        else:
            study.run_jobs(pending_jobs)
        record = StudyRecord(**summary, cost=cost, **study.collect_results(), **recorder.finish())
        write_record(record, directory)
        write_report(record, directory / "report.html", overwrite=True)
    return record
