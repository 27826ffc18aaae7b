"""Loads the victim and the attacker's kit for extract, defend, serve and verify_watermark."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import Any

from lorascope.adapters import Adapter, locate_weights, read_adapter
from lorascope.adapters.file_names import CONFIG_NAME
from lorascope.api.inputs import Source, TestSet, load_test_set, require_data, require_directories
from lorascope.api.training_overlap import DIGEST_LENGTH, TrainingImages, read_training_images
from lorascope.data import (
    ClassifierInput,
    LabelledSet,
    Modality,
    hash_input,
    read_class_names,
    read_labelled_set,
    read_unlabelled_pool,
)
from lorascope.errors import LorascopeError
from lorascope.extraction.attacks.base import Kit
from lorascope.extraction.client.callables import CallableOracle, PredictFunction
from lorascope.extraction.client.endpoint import Endpoint
from lorascope.extraction.defences.base import MIN_CALIBRATION_IMAGES
from lorascope.extraction.defences.dual_lora import read_second_adapter
from lorascope.extraction.pipeline import AuditTarget
from lorascope.extraction.sources import StoredImages
from lorascope.extraction.victim import Victim, build_victim
from lorascope.models.classifier import ClassifierModel
from lorascope.models.loading import resolve_base
from lorascope.models.task import Columns, find_model_task
from lorascope.models.tasks.image_classification import VisionModel
from lorascope.models.tasks.text_classification import TEXT_CLONE_CONFIG, TextClassifierModel
from lorascope.records import Recorder
from lorascope.runtime.files import hash_file, hash_values
from lorascope.runtime.overlap import check_inputs_unaffected
from lorascope.runtime.urls import is_url
from lorascope.settings import CLONE_CONFIG, Compute, Connection

type VictimSource = Source | Adapter | PredictFunction
MODEL_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


def check_outputs_disjoint(outputs: Sequence[Source | None], inputs: Sequence[object]) -> None:
    """Raise if an output directory overlaps an input or another output. Entries that are no path are ignored."""
    directories = list(filter(None, outputs))
    for directory in directories:
        check_inputs_unaffected(directory, [path for path in inputs if isinstance(path, str | Path)])
    for inner, outer in permutations(directories, 2):
        if Path(inner).expanduser().resolve().is_relative_to(Path(outer).expanduser().resolve()):
            raise LorascopeError(f"The outputs {inner} and {outer} overlap; give each its own directory.")


def format_victim(victim: VictimSource) -> str:
    """Return the name of `victim` for a record. A callable's `repr` is avoided, since it can show bound secrets."""
    return f"the callable {getattr(victim, '__name__', type(victim).__name__)}" if callable(victim) else str(victim)


@dataclass(frozen=True)
class LocalVictim:
    """`base` is the base model's name and revision, or None for a full model. `paths` are the files that it reads."""

    victim: Victim
    model: ClassifierModel[Any]
    base: tuple[str, str | None] | None
    paths: Sequence[Source]


def load_victim(
    source: Source | Adapter, base: str | None, compute: Compute | None, recorder: Recorder, *, cache: bool
) -> LocalVictim:
    """Load an adapter on its base, or the full model in a directory."""
    if not isinstance(source, Adapter) and (weight_files := _list_model_weights(source)):
        if base:
            raise LorascopeError(f"{source} is a full model, so `base` does not apply; omit it.")
        recorder.inputs["victim"] = hash_values(list(map(hash_file, weight_files)))
        model = _load_classifier(str(weight_files[0].parent), None, None, compute, recorder)
        return LocalVictim(build_victim(model, cache=cache), model, None, [source])
    adapter = source if isinstance(source, Adapter) else read_adapter(source)
    location = None if isinstance(source, Adapter) else locate_weights(source)
    recorder.inputs["victim"] = adapter.digest
    if (second_adapter := read_second_adapter(location.directory) if location else None) is not None:
        recorder.inputs["second"] = second_adapter.digest
    resolved_base = resolve_base(adapter, base)
    model = _load_classifier(*resolved_base, adapter, compute, recorder)
    paths: list[Source] = [resolved_base[0], *(location.input_paths if location else ())]
    return LocalVictim(build_victim(model, second_adapter, cache=cache), model, resolved_base, paths)


def _list_model_weights(source: Source) -> list[Path]:
    """Return the weight files if `source` is the directory of a full model, and else an empty list."""
    directory = Path(source).expanduser()
    if not (directory / "config.json").is_file() or (directory / CONFIG_NAME).exists():
        return []
    return sorted(path for pattern in MODEL_WEIGHT_PATTERNS for path in directory.glob(pattern))


def _load_classifier(
    name: str, revision: str | None, adapter: Adapter | None, compute: Compute | None, recorder: Recorder
) -> ClassifierModel[Any]:
    task = find_model_task(name, revision, adapter)
    if not issubclass(task.model_class, ClassifierModel):
        raise LorascopeError(f"Expected an image or text classifier, but {name} is for {task.name}; check `base`.")
    model = task.load_model(name, revision, compute, adapter).with_adapter(adapter)
    recorder.add_model(model)
    return model


def resolve_classes(victim: Victim, classes: Source | None, recorder: Recorder) -> tuple[str, ...]:
    """Return the names in `classes`, or without it the victim's own."""
    names = recorder.add_input(read_class_names(classes)) if classes else victim.classes
    if len(names) != len(victim.classes):
        raise LorascopeError(f"Expected {len(victim.classes)} names in `classes`, one per output, got {len(names)}.")
    return names


def select_held_out(
    calibration: Sequence[ClassifierInput], training_images: TrainingImages, recorder: Recorder
) -> Sequence[ClassifierInput]:
    """Return the calibration inputs that the victim was not trained on, or all if too few would remain."""
    digests = training_images.image_digests
    held_out = [value for value in calibration if hash_input(value)[:DIGEST_LENGTH] not in digests]
    if not MIN_CALIBRATION_IMAGES <= len(held_out) < len(calibration):
        return calibration
    overlap = f"{len(calibration) - len(held_out):,} of the {len(calibration):,}"
    recorder.skip("calibrating on training images", f"The adapter was trained on {overlap} calibration images.")
    return held_out


@dataclass(frozen=True, kw_only=True)
class AuditInputs:
    """The arguments of `extract` and `defend` that name models and data. No `connection` means no endpoint."""

    victim: VictimSource
    test: Source
    images: Source | None
    texts: Source | None
    pool: Source | None
    calibration: Source | None
    columns: Columns
    backbone: str | None
    classes: Source | None
    base: str | None
    compute: Compute | None
    connection: Connection | None = None


@dataclass(frozen=True)
class LoadedAudit:
    """`paths` holds every input, including those that the arguments name only indirectly."""

    target: AuditTarget
    kit: Kit
    base_model: str
    paths: Sequence[object]
    overlap_notes: tuple[str, ...]
    endpoint: Endpoint | None
    client: Endpoint | CallableOracle | None
    test_set: TestSet

    @property
    def assumes_class_order(self) -> bool:
        return self.test_set.assumed_order and (self.client is None or self.client.parser.uses_class_order)


@contextmanager
def open_audit(inputs: AuditInputs, recipe: Mapping[str, Any], recorder: Recorder) -> Iterator[LoadedAudit]:
    """Yield the target and the kit. An endpoint stays open, and keeps its journal, until the block succeeds.

    `recipe` holds the changes to the clones' default training config.
    """
    require_directories(inputs.images)
    for source in filter(None, (inputs.test, inputs.texts, inputs.pool, inputs.calibration)):
        require_data(source)
    local = None
    endpoint = None
    client: Endpoint | CallableOracle | None = None
    with ExitStack() as stack:
        if callable(inputs.victim) or (inputs.connection and is_url(str(inputs.victim))):
            modality: Modality = "image" if Path(inputs.test).expanduser().is_dir() else "text"
            test = _load_black_box_test_set(inputs, modality, recorder)
            names = test.examples.classes
            connection = inputs.connection or Connection()
            if callable(inputs.victim):
                client = CallableOracle(inputs.victim, names, connection.scores)
            else:
                recorder.settings["connection"] = connection
                client = endpoint = stack.enter_context(Endpoint(str(inputs.victim), names, connection))
            victim = Victim(names, client.predict, modality=modality)
        else:
            local = load_victim(inputs.victim, inputs.base, inputs.compute, recorder, cache=True)
            test = load_test_set(local.model, inputs.test, inputs.classes, recorder, inputs.columns)
            victim = replace(local.victim, classes=test.examples.classes)
        kit = _load_kit(inputs, _create_kit(inputs, victim.modality, local, recipe), test.examples, recorder)
        training_images = read_training_images(inputs.victim if local and not callable(inputs.victim) else None)
        if inputs.calibration:
            pool = recorder.add_input(read_unlabelled_pool(victim.modality, inputs.calibration, inputs.columns[0]))
            pool = _exclude_test_inputs(pool, "calibration", test.examples, recorder)
            victim = replace(victim, calibration=select_held_out(pool.inputs, training_images, recorder))

        def check_accuracy(accuracy: float) -> None:
            if audit.assumes_class_order:
                test.check_accuracy(accuracy)

        notes = training_images.describe_overlap("test", test.examples.inputs, recorder.inputs["test"])
        notes += training_images.describe_overlap("calibration", victim.calibration)
        paths = [*vars(inputs).values(), *(local.paths if local else ())]
        target = AuditTarget(victim, test.examples, check_accuracy)
        base_model = local.base[0] if local and local.base else "unknown"
        audit = LoadedAudit(target, kit, base_model, paths, notes, endpoint, client, test)
        yield audit


def _load_black_box_test_set(inputs: AuditInputs, modality: Modality, recorder: Recorder) -> TestSet:
    examples: LabelledSet[Any] = recorder.add_input(read_labelled_set(modality, inputs.test, inputs.columns))
    if inputs.classes:
        examples = examples.reorder_classes(recorder.add_input(read_class_names(inputs.classes)), str(inputs.test))
    recorder.inputs["test"] = examples.compute_digest()
    return TestSet(examples, not inputs.classes and not examples.has_index_classes)


def _create_kit(inputs: AuditInputs, modality: Modality, local: LocalVictim | None, recipe: Mapping[str, Any]) -> Kit:
    if not (backbone := (inputs.backbone, None) if inputs.backbone else local and local.base):
        kind = "A full model" if local else "A callable" if callable(inputs.victim) else "An endpoint"
        raise LorascopeError(f"{kind} does not report its base model; name it with `backbone`.")
    if modality == "image":
        return Kit(VisionModel(*backbone, inputs.compute), CLONE_CONFIG.copy_with(**recipe))
    return Kit(TextClassifierModel(*backbone, inputs.compute), TEXT_CLONE_CONFIG.copy_with(**recipe))


def _load_kit(inputs: AuditInputs, kit: Kit, test: LabelledSet[Any], recorder: Recorder) -> Kit:
    """Return `kit` with the attacker's pool and labelled inputs."""
    recorder.add_model(kit.backbone)
    modality = kit.backbone.modality
    role = f"{modality}s"
    if inputs.texts if modality == "image" else inputs.images:
        raise LorascopeError(f"The victim classifies {role}; pass the attacker's labelled data as `{role}`.")
    if inputs.pool:
        pool = recorder.add_input(read_unlabelled_pool(modality, inputs.pool))
        kit = replace(kit, pool=_exclude_test_inputs(pool, "pool", test, recorder))
    if source := inputs.images or inputs.texts:
        labelled = recorder.add_input(read_labelled_set(modality, source, inputs.columns))
        labelled = _exclude_test_inputs(labelled.reorder_classes(test.classes, str(source)), role, test, recorder)
        kit = replace(kit, images=StoredImages(labelled, kit.config.seed))
    return kit


def _exclude_test_inputs(examples: Any, role: str, test: LabelledSet[Any], recorder: Recorder) -> Any:
    """Return a set or a pool without copies of test inputs, which would leak the test set to a clone or a defence."""
    recorder.inputs[role] = examples.compute_digest()
    test_digests = set(map(hash_input, test.inputs))
    indices = [index for index, value in enumerate(examples.inputs) if hash_input(value) not in test_digests]
    noun = test.modality
    if not indices:
        raise LorascopeError(f"Every {noun} in `{role}` is also in `test`; pass other {noun}s.")
    if len(indices) < len(examples):
        recorder.skip(f"{len(examples) - len(indices)} {noun}s in --{role}", f"They are copies of test {noun}s.")
    return examples.select_indices(indices)
