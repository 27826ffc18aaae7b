"""The `train` command."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lorascope.adapters import write_adapter_files
from lorascope.api.inputs import require_data, sample_examples
from lorascope.api.training_overlap import DIGEST_LENGTH
from lorascope.data import ImageSet, LabelledSet, hash_image
from lorascope.errors import LorascopeError
from lorascope.extraction.defences.dual_lora import SECOND_DIRECTORY, train_dual
from lorascope.models.classifier import ClassifierModel
from lorascope.models.task import Columns, find_model_task
from lorascope.records import Recorder, TrainRecord, write_record
from lorascope.registries import MODEL_TASKS
from lorascope.runtime.hub import split_revision
from lorascope.runtime.output import check_output, stage_directory
from lorascope.settings import DUAL_LORA_CONFIG, Compute
from lorascope.training.checkpoints import retain_checkpoints
from lorascope.training.trainers import train_adapter


@retain_checkpoints()
def train(
    data: str | Path,
    output: str | Path,
    *,
    base: str,
    task: str | None = None,
    limit: int | None = None,
    columns: Columns = (None, None),
    dual: float | None = None,
    compute: Compute | None = None,
    overwrite: bool = False,
    **recipe: Any,
) -> TrainRecord:
    """Train an adapter and write it to `output`.

    Args:
        data: A table file, a Hub data set, or for an image classifier a directory of class directories.
        output: The output directory.
        base: The base model, which determines the task if `task` is None.
        task: A key of `MODEL_TASKS`, such as "text_classification" to give a decoder a classifier head.
        limit: Train on a seeded sample of at most this many examples.
        columns: The names of the prompt and response columns, or text and label columns, if they are not detected.
        dual: The λ of a dual-LoRA pair, whose second adapter is written to a subdirectory.
        compute: The device and the precision.
        overwrite: Replace the output of an earlier run.
        **recipe: Fields of `TrainingConfig`, or for images of `ImageTrainingConfig`.

    Returns:
        The run's record, with the loss of each step.
    """
    recorder = Recorder(limit=limit, columns=columns, dual=dual)
    require_data(data)
    check_output(output, overwrite, inputs=[data, base])
    name, revision = split_revision(base)
    if task is not None and task not in MODEL_TASKS:
        raise LorascopeError(f"Expected `task` in {', '.join(MODEL_TASKS)}, got {task!r}.")
    model_task = MODEL_TASKS[task]() if task else find_model_task(name, revision)
    if dual is not None and not (issubclass(model_task.model_class, ClassifierModel) and 0 <= dual < 100):
        raise LorascopeError(f"Expected `dual` from 0 to 100 and a classifier as `base`, got {dual} and {name}.")
    is_image_pair = dual is not None and model_task.model_class.modality == "image"
    config = (DUAL_LORA_CONFIG if is_image_pair else model_task.training_config).copy_with(**recipe)
    recorder.seed = config.seed
    recorder.settings["recipe"] = config
    examples = sample_examples(recorder.add_input(model_task.read_examples(data, columns), "data"), limit, config.seed)
    image_digests: tuple[str, ...] = ()
    if isinstance(examples, LabelledSet):  # Later audits report test inputs that were trained on.
        recorder.inputs["data"] = examples.compute_digest()
    if isinstance(examples, ImageSet):
        image_digests = tuple(hash_image(image)[:DIGEST_LENGTH] for image in examples.pictures)
    model = model_task.load_model(name, revision, compute)
    recorder.add_model(model)
    second_adapter = None
    if dual is None:
        adapter, losses = train_adapter(model, examples, config)
    else:
        (adapter, second_adapter), losses = train_dual(model, examples, config, dual)
    recorder.skipped += model.list_skipped()
    with stage_directory(output, overwrite) as directory:
        write_adapter_files(replace(adapter, revision=revision), directory)
        if second_adapter is not None:
            write_adapter_files(replace(second_adapter, revision=revision), directory / SECOND_DIRECTORY)
        record = TrainRecord(
            output=str(output),
            base_model=base,
            examples=len(examples),
            classes=adapter.classes,
            losses=tuple(losses),
            image_digests=image_digests,
            modality=examples.modality if isinstance(examples, LabelledSet) else "text",
            **recorder.finish(),
        )
        write_record(record, directory)
    return record
