"""Image synthesis, on a tiny SDXL pipeline with random weights."""

import inspect
import json
import shutil
from pathlib import Path

import diffusers
import pytest
import tiny

import lorascope
from lorascope import LorascopeError
from lorascope.data import read_image_set
from lorascope.extraction.synthesis.prompts import generate_prompts
from lorascope.extraction.synthesis.rows import read_synthesis_config
from lorascope.extraction.synthesis.synthesiser import Synthesiser
from lorascope.settings import SynthesisConfig


@pytest.fixture(scope="module")
def synth_options(tmp_path_factory, llama):
    scheduler = diffusers.EulerAncestralDiscreteScheduler(timestep_spacing="trailing")
    pipeline = tiny.build_sdxl_pipeline(scheduler, (8, 8), max_length=77)
    directory = tmp_path_factory.mktemp("sdxl")
    pipeline.save_pretrained(directory)
    return {"pipeline": str(directory), "writer": llama, "size": 16}


def read_images(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.glob("*/*.png")}


def test_synth_writes_class_directories_prompts_and_seeds(synth_options, tmp_path, monkeypatch):
    calls = []
    original = diffusers.StableDiffusionXLPipeline.__call__
    monkeypatch.setattr(
        diffusers.StableDiffusionXLPipeline,
        "__call__",
        lambda self, **arguments: calls.append(arguments) or original(self, **arguments),
    )
    record = lorascope.synth(["red fox", "../owl"], tmp_path / "out", per_class=3, **synth_options)
    assert (record.pictures, record.drawn_now, [len(call["prompt"]) for call in calls]) == (6, 6, [4, 2])
    assert (
        calls[0].keys() <= inspect.signature(original).parameters.keys()
    )  # Its **kwargs would accept a misspelt name.
    assert (calls[0]["num_inference_steps"], calls[0]["guidance_scale"]) == (4, 0)
    assert read_image_set(tmp_path / "out").value.labels == [0, 0, 0, 1, 1, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    rows = [json.loads(line) for line in (tmp_path / "out/metadata.jsonl").read_text().splitlines()]
    assert all((tmp_path / "out" / row["file_name"]).exists() and row["text"].startswith(row["class"]) for row in rows)
    assert len({row["seed"] for row in rows}) == len(set(read_images(tmp_path / "out").values())) == 6


def test_interrupted_synth_resumes_to_identical_images(synth_options, tmp_path, monkeypatch):
    lorascope.synth("a,b", tmp_path / "uninterrupted", per_class=4, **synth_options)
    generate_images = Synthesiser._generate_images

    def generate_once(self, *arguments):
        if self.generated_count:
            raise KeyboardInterrupt
        generate_images(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Synthesiser, "_generate_images", generate_once)
        lorascope.synth("a,b", tmp_path / "resumed", per_class=4, **synth_options)
    assert lorascope.synth("a,b", tmp_path / "resumed", per_class=4, **synth_options).drawn_now == 4
    assert read_images(tmp_path / "resumed") == read_images(tmp_path / "uninterrupted")
    with pytest.raises(LorascopeError, match="other classes or settings"):
        lorascope.synth("a,c", tmp_path / "resumed", **synth_options)


def test_extract_generates_only_missing_images(synth_options, victim, data, tmp_path):
    lorascope.synth(victim, tmp_path / "generated", per_class=1, **synth_options)
    record = lorascope.extract(victim, test=data / "test", budget=44, steps=1, synth=tmp_path / "generated")
    assert [(result.source, result.queries) for result in record.results] == [("synthetic", 44)]
    assert len(read_images(tmp_path / "generated")) == 44


@pytest.fixture
def legacy_directory(tmp_path):
    """A directory written by the release that stored no format version."""
    return shutil.copytree(Path(__file__).parent / "stored" / "synth", tmp_path / "synth")


def extend_prompts(directory):
    return lorascope.synth(
        "fox,owl", directory, per_class=2, prompts_only=True, prompting="no-model", context="an animal"
    )


def test_synth_resumes_directory_without_format_version(legacy_directory):
    legacy_prompts = (legacy_directory / "metadata.jsonl").read_text()
    assert read_synthesis_config(legacy_directory).context == "an animal"
    assert len(extend_prompts(legacy_directory).example_prompts) == 4
    assert (legacy_directory / "metadata.jsonl").read_text().startswith(legacy_prompts)
    assert json.loads((legacy_directory / "synth.json").read_text())["format_version"] == 1
    assert read_synthesis_config(legacy_directory).context == "an animal"


@pytest.mark.parametrize("open_directory", [read_synthesis_config, extend_prompts])
def test_synth_refuses_newer_format_version(open_directory, legacy_directory):
    path = legacy_directory / "synth.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(LorascopeError, match="format version 2"):
        open_directory(legacy_directory)


class EchoGenerator:
    def generate_texts(self, prompts, **_):
        return [f'"{prompt.split()[2]} words." And more.' for prompt in prompts]


@pytest.mark.parametrize(
    ("prompting", "expected"),
    [
        ("template", "snow owl (a bird), snow words, place words, camera words, kind words, photographic words"),
        ("no-template", "snow owl (a bird), one-sentence words"),
        ("no-model", "a photo of snow owl (a bird)"),
    ],
)
def test_generate_prompts_follows_prompting_mode(prompting, expected):
    assert generate_prompts(
        ["snow_owl"], EchoGenerator(), SynthesisConfig(prompting=prompting, context="a bird"), 0
    ) == [expected]
