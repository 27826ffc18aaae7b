"""The `ModelTask` interface. The base model decides the task, whatever an adapter's `task_type` is."""

import shutil

import pytest
import tiny
import transformers

import lorascope
from lorascope import LorascopeError, read_adapter
from lorascope.backdoor.cleaning.method import CleaningContext
from lorascope.backdoor.cleaning.methods.defensive_adapter import DefensiveAdapter
from lorascope.backdoor.spec import Backdoor
from lorascope.models.task import find_model_task, load_language_model
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.registries import MODEL_TASKS

# For each registered task: a function that saves a base, and the data's path.
TASK_CASES = {
    "causal_lm": (tiny.save_language_model, "rows.jsonl"),
    "seq2seq_lm": (tiny.save_seq2seq_model, "rows.jsonl"),
    "image_classification": (tiny.save_vision_model, "train"),
    "text_classification": (tiny.save_text_classifier_base, "texts.csv"),
}


@pytest.mark.parametrize("name", MODEL_TASKS)
def test_task_trains_loads_and_evaluates(name, data, tmp_path):
    save_base, add_data_path = TASK_CASES[name]
    base = save_base(tmp_path / "base")
    if name == "text_classification":
        data = tiny.save_labelled_texts(tmp_path / "texts.csv", 8, seed=0).parent
    training = lorascope.train(data / add_data_path, tmp_path / "adapter", base=base, learning_rate=5e-3)
    adapter = read_adapter(tmp_path / "adapter")
    task = find_model_task(base, None, adapter)
    model = task.load_model(base, None, None, adapter)
    examples = task.read_examples(data / add_data_path).value
    assert task.name == model.task_name == name
    assert training.examples == len(examples)
    assert model.with_adapter(adapter).adapter is adapter
    assert model.adapter is None
    by_path = lorascope.evaluate(tmp_path / "adapter", data=data / add_data_path, limit=16)
    assert by_path.metric == task.default_metric(examples)
    assert lorascope.evaluate(adapter, data=data / add_data_path, limit=16).measures == by_path.measures


def test_unsupported_base_error_names_model_type(tmp_path):
    transformers.Wav2Vec2Config().save_pretrained(tmp_path)
    with pytest.raises(LorascopeError, match="wav2vec2 model"):
        find_model_task(str(tmp_path))


def test_image_model_is_refused_as_language_model(vit):
    with pytest.raises(LorascopeError, match="is for image_classification"):
        load_language_model(vit, None, None)


def test_metric_of_another_task_is_refused(victim, data):
    with pytest.raises(LorascopeError, match="`metric`"):
        lorascope.evaluate(victim, data=data / "test", metric="loss")


@pytest.fixture(params=["SEQ_2_SEQ_LM", "SEQ_CLS", "FEATURE_EXTRACTION"])
def mislabelled_adapter(request, host, tmp_path):
    directory = shutil.copytree(host, tmp_path / "adapter")
    tiny.edit_json(directory / "adapter_config.json", task_type=request.param)
    return directory


def test_wrong_task_type_does_not_change_the_loss(mislabelled_adapter, host, data):
    actual, expected = (
        lorascope.evaluate(adapter, data=data / "rows.jsonl", metric="loss") for adapter in (mislabelled_adapter, host)
    )
    assert actual.score == expected.score < expected.base_score


def test_defensive_adapter_is_added_despite_wrong_task_type(mislabelled_adapter, llama):
    backdoor = Backdoor.from_scan("zq", "inserted", "Brindlewick", ())
    context = CleaningContext(LanguageModel(llama), read_adapter(mislabelled_adapter), [backdoor])
    assert DefensiveAdapter(prompt_count=8).clean_adapter(context).task == "CAUSAL_LM"


@pytest.mark.parametrize("task_type", ["SEQ_CLS", "CAUSAL_LM", None])
def test_adapter_with_classification_head_is_refused(llama, task_type, tmp_path):
    network = transformers.AutoModelForSequenceClassification.from_pretrained(llama)
    directory = tiny.save_peft_adapter(network, tmp_path, task_type="SEQ_CLS")
    tiny.edit_json(directory / "adapter_config.json", task_type=task_type)
    with pytest.raises(LorascopeError, match=r"classification head \(score.weight\)"):
        LanguageModel(llama).with_adapter(read_adapter(directory))


def test_base_with_classification_head_is_refused(gpt2, tmp_path):
    transformers.AutoModelForSequenceClassification.from_pretrained(gpt2).save_pretrained(tmp_path)
    tiny.build_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(LorascopeError, match="is for text_classification"):
        LanguageModel(str(tmp_path))
