from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorascope import defaults
from lorascope.data import Modality, read_class_names
from lorascope.errors import LorascopeError, spell_parameters
from lorascope.extraction.synthesis.synthesiser import Synthesiser
from lorascope.extraction.synthesis.texts import TextSynthesiser
from lorascope.models.hardware import choose_hardware
from lorascope.models.text_generators import create_text_generator
from lorascope.records import Recorder, SynthRecord, write_record
from lorascope.runtime.overlap import check_inputs_unaffected
from lorascope.settings import Compute, SynthesisConfig


@spell_parameters({"base": "`writer`"})  # The model loader's errors name `base`.
def synth(
    classes: Sequence[str] | str | Path,
    output: str | Path,
    *,
    modality: Modality = "image",
    per_class: int = defaults.IMAGES_PER_CLASS,
    prompts_only: bool = False,
    endpoint: str | None = None,
    compute: Compute | None = None,
    **synthesis: Any,
) -> SynthRecord:
    """Generate images or texts of each class. A second run generates only the missing ones.

    Args:
        classes: The class names, or a file or directory that lists them.
        output: A new directory, or one that an earlier run started.
        modality: "image" writes class directories, and "text" the table metadata.jsonl.
        per_class: The number of inputs per class.
        prompts_only: Stop after metadata.jsonl, so that its prompts can be edited first.
        endpoint: An OpenAI-compatible URL that serves the text generator.
        compute: The device and precision.
        **synthesis: Fields of `Synthesis`.

    Returns:
        The input counts and example prompts.
    """
    config = SynthesisConfig().copy_with(**synthesis)
    compute = compute or Compute()
    recorder = Recorder(seed=config.seed, synthesis=config, per_class=per_class)
    class_source = classes if isinstance(classes, str | Path) else None
    names = recorder.add_input(read_class_names(classes)) if isinstance(classes, str | Path) else tuple(classes)
    if per_class < 1:
        raise LorascopeError(f"Expected `per_class` >= 1, got {per_class}.")
    if modality not in ("image", "text"):
        raise LorascopeError(f"Expected `modality` image or text, got {modality!r}.")
    check_inputs_unaffected(output, [class_source, config.writer, config.pipeline], may_contain=True)
    text_generator = create_text_generator(config.writer, endpoint, compute)
    recorder.settings["writer"] = text_generator.name
    recorder.hardware |= choose_hardware(compute).describe()
    synthesiser = (
        Synthesiser(names, output, config, text_generator, compute, blocking=False)
        if modality == "image"
        else TextSynthesiser(names, output, config, text_generator, blocking=False)
    )
    count = per_class * len(names)
    if prompts_only and modality == "image":
        synthesiser.write_prompts(count)
        recorder.skip("image generation", "Only the prompts were requested.")
    else:
        synthesiser.take(0, count)
    record = SynthRecord(
        output=str(output),
        classes=names,
        pictures=sum(1 for _ in synthesiser.directory.glob("*/*.png"))
        if modality == "image"
        else len(synthesiser.rows),
        modality=modality,
        drawn_now=synthesiser.generated_count,
        example_prompts=tuple(row["text"] for row in synthesiser.rows[:5]),
        **recorder.finish(),
    )
    write_record(record, synthesiser.directory)
    return record
