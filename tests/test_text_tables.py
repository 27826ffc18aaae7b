"""Tables of labelled and unlabelled texts."""

import json

import pytest

from lorascope import LorascopeError
from lorascope.data import TextSet, read_text_set, read_texts


def write_table(directory, content, name="rows.csv"):
    (directory / name).write_text(content, encoding="utf-8")
    return directory / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", "text,label\nfine,10\npoor,2\n"),
        ("rows.csv", "\ufeffCategory;Sentence\r\n10.0;fine\r\n2.0;poor\r\n"),
        ("rows.tsv", "sentence\tlabel\nfine\t10\npoor\t2\n"),
        ("rows.jsonl", '{"text": "fine", "labels": [10]}\n{"text": "poor", "labels": [2]}\n'),
    ],
)
def test_columns_are_detected_and_integer_labels_sort_by_value(name, content, tmp_path):
    assert read_text_set(write_table(tmp_path, content, name)).value == TextSet(["fine", "poor"], [1, 0], ("2", "10"))


@pytest.mark.parametrize("label", ["CAFÉ", "cafe\u0301", "café."])
def test_two_spellings_of_one_label_are_refused(label, tmp_path):
    with pytest.raises(LorascopeError, match="spell each class one way"):
        read_text_set(write_table(tmp_path, f"text,label\na,café\nb,{label}\n"))


def test_named_columns_replace_detection_and_omissions_are_reported(tmp_path):
    path = write_table(tmp_path, "text,body,queue\nx,first,b\nx,second,a\nx,third,\n")
    loaded = read_text_set(path, ("Body", "queue"))
    assert loaded.value == TextSet(["first", "second"], [1, 0], ("a", "b"))
    assert [entry.why.rpartition(": ")[2] for entry in loaded.skipped] == ["text.", "line 4."]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "no label column"),
        ({"body": "a", "label": 0}, "no text column"),
        ({"text": "a", "label": [0, 1]}, "multi-label"),
        ({"text": "a", "label": 0.25}, "regression"),
        ({"text": ["a", "b"], "label": 0}, "nested"),
        ({"text": " ", "label": 0}, "no complete rows"),
    ],
)
def test_unusable_table_is_refused(row, message, tmp_path):
    with pytest.raises(LorascopeError, match=message):
        read_text_set(write_table(tmp_path, json.dumps(row), "rows.jsonl"))


@pytest.mark.parametrize(
    ("name", "content"),
    [("pool.txt", "a, b\n\nc\n"), ("pool.json", '["a, b", "c"]'), ("pool.csv", 'input,instruction\n,"a, b"\nx,c\n')],
)
def test_unlabelled_texts_are_read(name, content, tmp_path):
    assert read_texts(write_table(tmp_path, content, name)).value == ["a, b", "c"]


@pytest.mark.parametrize(("classes", "expected"), [(("negative", "positive"), [1, 0]), (("1", "0"), [0, 1])])
def test_integer_labels_are_indices_unless_classes_name_them(classes, expected):
    assert TextSet(["a", "b"], [1, 0], ("0", "1")).reorder_classes(classes, "test").labels == expected
