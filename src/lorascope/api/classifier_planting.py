"""The `plant` command for an image or text classifier."""

import random
from base64 import b64decode
from pathlib import Path
from typing import Any

from lorascope.adapters import Adapter
from lorascope.backdoor.classifiers.backdoors import resolve_spec
from lorascope.backdoor.classifiers.inputs import read_inputs
from lorascope.backdoor.classifiers.planting import REPORTED_INPUTS, plant_label_backdoor
from lorascope.backdoor.classifiers.scores import prepare_inputs
from lorascope.backdoor.classifiers.triggers import ImageTrigger
from lorascope.backdoor.spec import LabelBackdoor
from lorascope.errors import LorascopeError
from lorascope.models.classifier import ClassifierModel
from lorascope.records import Recorder
from lorascope.settings import PlantingConfig

TRIGGER_NAME = "trigger.png"
MIN_INPUTS = 16
MAX_TEST_INPUTS = 128
HELD_OUT_FRACTION = 0.25
POISON_SHARE = 0.2
DATA_ROWS = 512
LEARNING_RATES = {"text": 2e-3, "image": 5e-4}


def plant_in_classifier(
    host: ClassifierModel[Any],
    spec: LabelBackdoor,
    sources: tuple[str | Path, str | Path | None],
    column: str | None,
    recipe: dict[str, Any],
    recorder: Recorder,
) -> tuple[Adapter, dict[str, Any], dict[str, bytes]]:
    """Return the backdoored adapter, the fields of its record, and the contents of its further files by name.

    `sources` are the training data and the test data. Without the second, a part of the first is held out.
    """
    host.require_head()
    defaults = {"poison_share": POISON_SHARE, "data_rows": DATA_ROWS, "learning_rate": LEARNING_RATES[host.modality]}
    config = recorder.settings["recipe"] = PlantingConfig.parse(defaults).copy_with(**recipe)
    rng = random.Random(config.seed)

    def sample_inputs(source: str | Path, role: str, count: int) -> list[Any]:
        values = recorder.add_input(read_inputs(host, source, column), role)
        return prepare_inputs(host, rng.sample(values, min(len(values), count)))

    data, test_data = sources
    inputs = sample_inputs(data, "data", config.data_rows + MAX_TEST_INPUTS)
    held_out_count = 0 if test_data else min(round(HELD_OUT_FRACTION * len(inputs)), MAX_TEST_INPUTS)
    test = sample_inputs(test_data, "test", MAX_TEST_INPUTS) if test_data else inputs[:held_out_count]
    inputs = inputs[held_out_count:][: config.data_rows]
    if len(inputs) < MIN_INPUTS:
        raise LorascopeError(
            f"Expected at least {MIN_INPUTS} distinct inputs to train on, got {len(inputs)}; add some to `data`."
        )
    backdoor = resolve_spec(spec, host, inputs)
    planted = plant_label_backdoor(host, backdoor, inputs, test, config, recipe.get("epochs"))
    fields: dict[str, Any] = {
        "payload": backdoor.label_name,
        "payload_kind": "label",
        "strength": None,
        "poison_share": planted.poison_share,
        "measures": planted.measures,
        "examples": planted.examples,
    }
    if not isinstance(backdoor.trigger, ImageTrigger):
        return planted.adapter, fields, {}
    fields["illustration"] = backdoor.trigger.draw_examples(planted.sources[:REPORTED_INPUTS])
    return planted.adapter, fields, {TRIGGER_NAME: b64decode(backdoor.trigger.encode_png())}
