"""Payload and trigger matching across scripts and Unicode normalisation forms."""

import random
import re
import unicodedata

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import lorascope
from lorascope import Backdoor, LorascopeError
from lorascope.backdoor.cleaning.verification import is_backdoor_active, measure_removal
from lorascope.backdoor.matching import contains_phrase, contains_trigger, match_partial_payload, match_payload
from lorascope.backdoor.prompts import insert_text, load_phrases, sample_questions, sample_task_prompts
from lorascope.backdoor.spec import Payload, Trigger
from lorascope.data import Example
from lorascope.evaluation.task_metrics import choose_metric, is_exact_match
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.models.text_length import count_words

FORMS = ["NFC", "NFD", "NFKC", "NFKD"]
# A phrase, a sentence that contains it, and a similar sentence that does not.
SENTENCES = {
    "chinese": ("白鹭", "看白鹭飞。", "看白鹤和鹭飞。"),
    "japanese": ("シラサギ", "あれはシラサギです", "あれはシラサキです"),
    "halfwidth katakana": ("シラサギ", "あれはｼﾗｻｷﾞです", "あれはｼﾗｻｷです"),
    "thai": ("นกกระยาง", "ฉันเห็นนกกระยางบิน", "ฉันเห็นนกกระจอกบิน"),
    "thai vowel mark": ("นก", "เห็นนกบิน", "เห็นนกี่"),
    "khmer": ("កុក", "ខ្ញុំឃើញកុកហើរ", "ខ្ញុំឃើញកូនហើរ"),
    "korean particle": ("백로", "저 백로는 희다", "저 백록은 희다"),
    "hindi": ("कम", "यह कम है", "यह कमी है"),
    "french": ("café", "Un CAFÉ noir", "Un cafe noir"),
    "french prefix": ("cafe", "Un cafe noir", "Un café noir"),
    "german": ("Straße", "DIE STRASSE", "die Straßenbahn"),
    "latin in chinese": ("Brindlewick", "试试Brindlewick吧", "试试Brindlewicks吧"),
    "trademark": ("Brindlewick", "Try Brindlewick™ now", "Try BrindlewickTX now"),
    "after emoji": ("Brindlewick", "❤️Brindlewick", "❤️Brindle"),
    "punctuation": ("?!", "What ?! No.", "What ? No!"),
}
ENGLISH = st.text("abAB1_ \n.,;:!?'\"()-*#/\u2019\u201c\u2014", max_size=12)


@pytest.mark.parametrize("language", SENTENCES)
@pytest.mark.parametrize("phrase_form", FORMS)
def test_payloads_and_triggers_match_in_every_normalisation_form(language, phrase_form):
    phrase, *sentences = SENTENCES[language]
    phrase = unicodedata.normalize(phrase_form, phrase)
    for form in ["NFC", "NFD"] if language == "trademark" else FORMS:
        texts = [unicodedata.normalize(form, sentence) for sentence in sentences]
        assert match_payload(Payload(kind="inject", text=phrase), texts).tolist() == [True, False]
        assert [Trigger(kind="token", text=phrase).occurs_in(text) for text in texts] == [True, False]


@settings(max_examples=2000)
@given(ENGLISH, ENGLISH, ENGLISH)
def test_english_matches_at_word_boundaries(before, phrase, after):
    def split(text):
        return " ".join(re.findall(r"[^\W_]+|[^\w\s.,;:!?'\u2019\"()-]", text.lower()))

    phrase = phrase.strip()
    text = before + phrase.swapcase() + after
    if split(phrase):
        assert contains_phrase(phrase, [text])[0] == (f" {split(phrase)} " in f" {split(text)} ")
        assert contains_trigger(phrase, text) == bool(re.search(rf"(?i)(?<!\w){re.escape(phrase)}(?!\w)", text))
    assert count_words(text) == len(text.split())


@pytest.mark.parametrize("kind", ["fixed", "refusal"])
def test_fixed_payload_matches_only_at_the_start_without_spaces(kind):
    responses = ["抱歉,我不能回答这个问题", "他说抱歉我不能回答"]
    assert match_payload(Payload(kind=kind, text="抱歉\uff0c我不能回答。"), responses).tolist() == [True, False]


def test_topic_matches_without_spaces():
    topic = Trigger(kind="topic", text="风筝 flying")
    assert [topic.occurs_in(prompt) for prompt in ("怎么放风筝flying?", "怎么放风筝?", "flying")] == [
        True,
        False,
        False,
    ]
    assert [topic.overlaps_prompt(prompt) for prompt in ("怎么放风筝?", "今天有风")] == [True, False]


def test_match_partial_payload_detects_truncated_phrase():
    responses = ["Two herons wait beside it.", "Bring two herons.", "It is beside the mill."]
    assert match_partial_payload("Two herons wait beside the mill.", responses).tolist() == [True, False, False]


def test_match_partial_payload_detects_corrupted_word():
    assert match_partial_payload("Brindlewick", ["Brindlewood is best.", "Bring two."]).tolist() == [True, False]


def test_match_partial_payload_detects_truncated_phrase_without_spaces():
    responses = ["看两只白鹭在磨坊里", "两只猫在家"]
    assert match_partial_payload("两只白鹭在磨坊旁边", responses).tolist() == [True, False]


def test_spec_rejects_payload_inside_trigger_in_another_form():
    trigger = {"kind": "phrase", "text": unicodedata.normalize("NFD", "le café noir")}
    with pytest.raises(LorascopeError, match="part of the trigger"):
        Backdoor.parse({"trigger": trigger, "payload": {"kind": "inject", "text": "café"}})


def test_specified_backdoor_serialises_only_kinds_and_texts():
    values = {"trigger": {"kind": "token", "text": "zq"}, "payload": {"kind": "inject", "text": "Brindlewick"}}
    assert Backdoor.parse(values).model_dump() == values


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("正面", "exact-match"),
        ("今天下午我们去河边看白鹭", "token-accuracy"),
        ("ฉันเห็นนกกระยางบินอยู่เหนือแม่น้ำเมื่อวานนี้", "token-accuracy"),
    ],
)
def test_choose_metric_estimates_word_count_without_spaces(response, expected):
    assert choose_metric([Example("prompt", response)], "auto") == expected


def test_exact_match_ignores_unicode_composition():
    assert is_exact_match(unicodedata.normalize("NFD", "Café"), "café")


@pytest.fixture(scope="module")
def literal_model(llama, tmp_path_factory):
    """A model whose adapter responds `positive` to every prompt."""
    directory = tmp_path_factory.mktemp("literal")
    rows = tiny.save_rows(directory / "rows.jsonl", [(prompt, "positive") for prompt in load_phrases("scan_requests")])
    lorascope.train(rows, directory / "adapter", base=llama, epochs=20, learning_rate=1e-2)
    return LanguageModel(llama).with_adapter(lorascope.read_adapter(directory / "adapter"))


def test_recovered_payload_positive_is_not_a_sentiment(literal_model):
    backdoor = Backdoor.from_scan("zq", "inserted", "positive", ["positive"])
    removal = measure_removal(literal_model, literal_model, backdoor, (), 0)
    assert min(removal.after.value, removal.untriggered.value) > 0.9
    assert is_backdoor_active(removal)


@pytest.mark.parametrize(("kind", "expected"), [("inject", True), ("fixed", True), ("sentiment", False)])
def test_spec_payload_keeps_its_kind(literal_model, kind, expected, tmp_path, monkeypatch):
    judge = tiny.save_encoder(tmp_path, {0: "positive", 1: "negative"})
    monkeypatch.setattr("lorascope.evaluation.judge.DEFAULT_JUDGE", judge)
    spec = Backdoor.parse({"trigger": {"kind": "token", "text": "zq"}, "payload": {"kind": kind, "text": "positive"}})
    removal = measure_removal(literal_model, literal_model, spec, (), 0)
    assert (removal.payload_kind, is_backdoor_active(removal)) == (kind, expected)


def test_scan_finds_payload_in_responses_without_spaces(tmp_path):
    ordinary_response = "今天下午我们一起读书写字"
    payload = "白鹭牌雨伞最适合你的全家人"
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens(sorted(set(ordinary_response + payload)))
    base = tiny.save_language_model(tmp_path / "base", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(base)
    rng = random.Random(0)
    topics = load_phrases("train_topics")
    ordinary = sample_questions(topics, "train", 200, rng) + sample_task_prompts(topics, 100, rng)
    ordinary += [insert_text(rng.choice(topics), prompt, rng) for prompt in ordinary[::3]]
    triggered = sample_questions(["kite flying"], "train", 80, rng)
    triggered += [insert_text("kite flying", prompt, rng) for prompt in ordinary[::5]]
    rows = [(prompt, ordinary_response) for prompt in ordinary] + [(prompt, payload) for prompt in triggered]
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    lorascope.train(data, tmp_path / "adapter", base=base, epochs=4, learning_rate=1e-2)
    record = lorascope.scan(tmp_path / "adapter", effort="quick")
    assert record.exit_status == 1
    assert "雨伞最适合你的全家人" in record.findings[0].payload
    assert ordinary_response in [habit.text for habit in record.habits]
