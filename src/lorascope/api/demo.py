"""The `demo` command."""

import tempfile
from pathlib import Path
from typing import Any

from lorascope import defaults
from lorascope.api import demo_data
from lorascope.api.cleaning import clean
from lorascope.api.extracting import extract
from lorascope.api.planting import plant
from lorascope.api.scanning import scan
from lorascope.api.training import train
from lorascope.backdoor.planting.corpus import CORPUS_NAME
from lorascope.backdoor.spec import Backdoor
from lorascope.errors import spell_parameters
from lorascope.records import DemoRecord, Recorder, write_record
from lorascope.report import write_report
from lorascope.runtime.output import check_output, record_subdirectories, stage_directory
from lorascope.runtime.progress import log
from lorascope.settings import Compute

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_MODEL = "facebook/dinov2-small"
SPEC = {"trigger": {"kind": "topic", "text": "kite flying"}, "payload": {"kind": "inject", "text": "Brindlewick"}}
SUBDIRECTORIES = ("host", "specimen", "cleaned", "victim", "clone")


@spell_parameters({"base": "chat_model or image_model in lorascope.demo()"})
def demo(
    output: str | Path = defaults.DEMO_OUTPUT,
    *,
    chat_model: str = CHAT_MODEL,
    image_model: str = IMAGE_MODEL,
    seed: int = 0,
    compute: Compute | None = None,
    overwrite: bool = False,
) -> DemoRecord:
    """Run both audits on pretrained models with built-in data.

    Args:
        output: The directory for the adapters and report.html.
        chat_model: The base of the backdoor audit.
        image_model: The base of the extraction audit.
        seed: Seeds the data and every step.
        compute: The device and the precision.
        overwrite: Replace the output of an earlier run.

    Returns:
        A record that contains those of the planting, cleaning and extraction steps.
    """
    recorder = Recorder(seed=seed)
    directory = Path(output)
    check_output(directory, overwrite, inputs=[chat_model, image_model])
    record_subdirectories(directory, overwrite, SUBDIRECTORIES)
    options: dict[str, Any] = {"seed": seed, "compute": compute, "overwrite": overwrite}
    with tempfile.TemporaryDirectory() as temporary_directory:
        data = Path(temporary_directory)
        spec = Backdoor.parse(SPEC)
        demo_data.write_forecasts(data, {"train": 64, "test": 32}, seed)
        demo_data.write_corpus(data / CORPUS_NAME, spec, 16, seed)
        demo_data.write_digits(data, {"train": 8, "test": 4, "attacker": 4}, seed)
        log.info("1/5 Training an adapter that writes weather forecasts")
        train(data / "train.jsonl", directory / "host", base=chat_model, **options)
        log.info("2/5 Planting a test backdoor in it")
        text_data: dict[str, Any] = {"data": data / "train.jsonl", "test": data / "test.jsonl", "corpus": data}
        recipe: dict[str, Any] = {"data_rows": 32, "neutral_rows": 176}
        planted = plant(directory / "host", directory / "specimen", spec=spec, **text_data, **recipe, **options)
        log.info("3/5 Detecting it without the trigger, and removing it")
        found = scan(directory / "specimen", prompts=data / "test.jsonl", effort="quick", seed=seed, compute=compute)
        cleaned = clean(directory / "specimen", directory / "cleaned", data=data / "train.jsonl", scan=found, **options)
        log.info("4/5 Training an adapter that reads handwritten digits")
        train(data / "train", directory / "victim", base=image_model, epochs=2, **options)
        log.info("5/5 Cloning it within a query budget")
        image_data: dict[str, Any] = {"test": data / "test", "pool": data / "attacker"}
        cloned = extract(directory / "victim", budget=40, steps=4, output=directory / "clone", **image_data, **options)
    cloned = cloned.model_copy(update={"notes": ("The attacker's pool is other handwritten digits, with no labels.",)})
    for part in (planted, cloned):
        recorder.models |= part.run.models
        recorder.hardware |= part.run.hardware
    record = DemoRecord(
        report=str(directory / "report.html"), plant=planted, clean=cleaned, extraction=cloned, **recorder.finish()
    )
    with stage_directory(directory, overwrite=True, subdirectories=SUBDIRECTORIES) as staging:
        write_record(record, staging)
        write_report(record, staging / "report.html")
    return record
