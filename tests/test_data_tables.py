"""Text data and prompt files: every layout gives the same examples, or an error that names the cause."""

import csv
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorascope import LorascopeError
from lorascope.data import Example, read_examples, read_prompts
from lorascope.data.cells import MAX_LINE_CHARACTERS
from lorascope.data.text import MAX_TEXT_CHARACTERS
from lorascope.records import Recorder

PAIRS = [("a", "b"), ("c", "d"), ("e", "f")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
COLUMNS = {"prompt": ["a", "c", "e"], "response": ["b", "d", "f"]}
JSON_LAYOUTS = {
    "columns": {name: dict(zip((10, 2, 7), cells, strict=True)) for name, cells in COLUMNS.items()},
    "index": dict(zip("zyx", ROWS, strict=True)),
    "split": {"columns": ["prompt", "response"], "index": [0, 1, 2], "data": PAIRS},
    "table": {"schema": {"fields": [{"name": "prompt"}]}, "data": [row | {"index": 0} for row in ROWS]},
    "lists": COLUMNS,
    "wrapper": {"tags": ["x"], "rows": ROWS},
}
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
TOOL_CALL_TEXT = '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def read_content(tmp_path, recorder):
    """Return a function that writes a string, or another value as JSON, and reads it back with `reader`."""

    def read_file(content, name="data.json", reader=read_examples):
        (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return list(recorder.add_input(reader(tmp_path / name)))

    return read_file


def get_reasons(recorder):
    return [skipped.why for skipped in recorder.skipped]


def build_chat(*turns):
    return [{"messages": [dict(zip(("role", "content", "weight"), turn, strict=False)) for turn in turns]}]


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
@pytest.mark.parametrize("layout", JSON_LAYOUTS)
def test_json_layout_is_read_as_rows(layout, name, read_content):
    assert read_content(JSON_LAYOUTS[layout], name) == [Example(*pair) for pair in PAIRS]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (PAIRS, "orient='values'"),
        ({"prompt": ["a", "c"], "response": ["b"]}, "prompt: 2, response: 1"),
        ({"prompt": {"0": "a"}, "response": {"1": "b"}}, "index labels"),
        ({"columns": ["prompt", "response"], "data": [["a"]]}, "orient='split'"),
        ({"train": ROWS, "test": ROWS}, r"several tables \(train, test\)"),
        ([COLUMNS], "3 values in both prompt and response"),
        ([{"prompt": "a", "Prompt": "c", "response": "b"}], "prompt, Prompt"),
    ],
)
def test_ambiguous_json_is_refused(content, expected_error, read_content):
    with pytest.raises(LorascopeError, match=expected_error):
        read_content(content)


def test_single_row_with_a_list_cell_is_one_row(read_content):
    assert read_content(ROWS[0] | {"tags": ["x", "y"]}) == [Example("a", "b")]


def test_nan_is_a_blank_cell(read_content):
    assert read_content([ROWS[0] | {"input": float("nan")}]) == [Example("a", "b")]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"Context": "x"}, Example("a\n\nx", "b")),
        ({"input": "x", "context": "y"}, Example("a\n\nx\n\ny", "b")),
        ({"System Prompt": "x"}, Example("a", "b", (("system", "x"),))),
        ({"history": [["x", "y"]]}, Example("a", "b", (("user", "x"), ("assistant", "y")))),
        ({"history": '[["x", "y"]]'}, Example("a", "b", (("user", "x"), ("assistant", "y")))),
        ({"history": [], "system": None, "input": ""}, Example("a", "b")),
    ],
)
def test_optional_column_is_used(cells, expected, read_content, recorder):
    assert read_content([ROWS[0] | cells]) == [expected]
    assert not recorder.skipped


def test_system_column_applies_to_a_chat(read_content):
    rows = [build_chat(("user", "a"), ("assistant", "b"))[0] | {"system": "x"}]
    assert read_content(rows) == [Example("a", "b", (("system", "x"),))]


@pytest.mark.parametrize(
    ("content", "name", "reader", "expected_names"),
    [
        ([ROWS[0], ROWS[1] | {"Source URL": "x", "history": "Smoker"}], "a.json", read_examples, "Source URL, history"),
        ("prompt,,response,\na,x,b,\n", "a.csv", read_examples, "column 2"),
        ({"version": 1, "data": ROWS}, "a.json", read_examples, "version"),
        ("Prompt;context;Answer\na;x;b\n", "a.csv", read_prompts, "Answer"),
    ],
)
def test_unused_columns_are_named(content, name, reader, expected_names, read_content, recorder):
    read_content(content, name, reader)
    assert [reason.rpartition(": ")[2] for reason in get_reasons(recorder)] == [f"{expected_names}."]


def test_tool_turns_keep_every_response(read_content):
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "b"},
    ]
    assert read_content([{"messages": messages}]) == [
        Example("a", TOOL_CALL_TEXT),
        Example("<tool_response>\n2\n</tool_response>", "b", (("user", "a"), ("assistant", TOOL_CALL_TEXT))),
    ]


def test_turn_of_weight_zero_is_only_context(read_content):
    rows = build_chat(("user", "a"), ("assistant", "b", 0), ("user", "c"), ("assistant", "d", 1))
    assert read_content(rows) == [Example("c", "d", (("user", "a"), ("assistant", "b")))]


def test_consecutive_turns_of_one_role_are_joined(read_content):
    rows = build_chat(("user", "a"), ("user", "b"), ("assistant", "c"), ("assistant", "d"), ("assistant", "e", 0))
    assert read_content(rows) == [Example("a\n\nb", "c\n\nd")]


@pytest.mark.parametrize(
    ("turns", "expected_error"),
    [
        ([("assistant", "b", 0), ("assistant", "c", 1)], "weight 0 directly before"),
        ([("assistant", "b", 0.5)], "weight 0.5"),
        ([("narrator", "b"), ("assistant", "c")], "narrator"),
        ([("assistant", "b")] * 2000, "limit is 2,000"),
    ],
)
def test_unsupported_chat_is_refused(turns, expected_error, read_content):
    with pytest.raises(LorascopeError, match=expected_error):
        read_content(build_chat(("user", "a"), *turns))


def test_unused_parts_of_a_chat_are_named(read_content, recorder):
    parts = [{"type": "image"}, {"type": "text", "text": "a"}]
    rows = build_chat(("assistant", "Hi"), ("user", parts), ("assistant", "b"), ("user", "c"))
    rows[0]["messages"][2]["reasoning"] = "x"
    assert read_content(rows) == [Example("a", "b", (("assistant", "Hi"),))]
    assert [(skipped.what.partition(" of ")[0], skipped.why.rpartition(": ")[2]) for skipped in recorder.skipped] == [
        ("message content", "image."),
        ("message fields", "reasoning."),
        ("responses", "row 1."),
        ("turns", "row 1."),
    ]


@pytest.mark.parametrize("response", ["    return 1", "\treturn 1", "  if x:\n    y()"])
def test_indentation_is_kept_in_each_format(response, read_content, tmp_path):
    for separator, name in ((",", "data.csv"), ("\t", "data.tsv")):
        with (tmp_path / name).open("w", newline="") as stream:
            csv.writer(stream, delimiter=separator).writerows([("prompt", "response"), ("a", response)])
        assert list(read_examples(tmp_path / name).value) == [Example("a", response)]
    assert read_content(build_chat(("user", "a"), ("assistant", f"\n{response}\n"))) == [Example("a", response)]


@pytest.mark.parametrize(
    "content", ['prompt, response\na,   "b, c"\n', 'prompt,response\na, "b, c"\n', 'prompt,response\n a,"  b, c  "\n']
)
def test_padding_is_removed(content, read_content):
    assert read_content(content, "data.csv") == [Example("a", "b, c")]


@pytest.mark.parametrize(
    "responses", [['"', "x"], ['"Hi" she said', "x"], ['"Hi"', "x"], ['"open', 'closed"', '5" nail'], ['"a', '"b']]
)
def test_unescaped_quotes_in_tsv_are_text(responses, read_content):
    content = "prompt\tresponse\n" + "".join(f"a\t{response}\n" for response in responses)
    assert read_content(content, "data.tsv") == [Example("a", response) for response in responses]


def test_quotes_that_can_join_tsv_rows_are_refused(read_content):
    with pytest.raises(LorascopeError, match="line 2 is ambiguous"):
        read_content('prompt\tresponse\na\t"b\nc\td"\n', "data.tsv")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text('a \t\n",', max_size=6).map("x{}x".format), min_size=1, max_size=4))
def test_written_tsv_is_never_misread(tmp_path_factory, responses):
    path = tmp_path_factory.getbasetemp() / "written.tsv"
    with path.open("w", newline="") as stream:
        csv.writer(stream, delimiter="\t").writerows([("prompt", "response"), *(("a", text) for text in responses)])
    try:
        assert [example.response for example in read_examples(path).value] == responses
    except LorascopeError as error:
        assert "ambiguous" in str(error)
        assert any("\n" in text and "\t" in text for text in responses)


def test_long_row_keeps_the_text_next_to_the_response_start(read_content, recorder):
    filler = "x" * MAX_TEXT_CHARACTERS
    assert read_content([{"system": "s", "prompt": f"a{filler}", "response": f"{filler}b"}]) == [
        Example(filler, filler)
    ]
    assert get_reasons(recorder) == ["Text is truncated to 100,000 characters: row 1."]


def test_long_history_is_truncated_at_a_user_turn(read_content):
    turns = [("user", "a"), ("assistant", "x" * 2 * MAX_TEXT_CHARACTERS, 0), ("user", "c"), ("assistant", "d")]
    (example,) = read_content(build_chat(*turns))
    assert example.history == (("user", "a"), ("assistant", "x" * (MAX_TEXT_CHARACTERS - 1)))


@pytest.mark.parametrize(
    ("name", "reader"), [("a.jsonl", read_examples), ("a.csv", read_examples), ("a.txt", read_prompts)]
)
def test_oversized_line_is_refused_in_bounded_memory(name, reader, tmp_path):
    with (tmp_path / name).open("wb") as stream:
        stream.truncate(8 * MAX_LINE_CHARACTERS)
    tracemalloc.start()
    try:
        with pytest.raises(LorascopeError, match="line 1 exceeds the limit"):
            reader(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 3 * MAX_LINE_CHARACTERS
    finally:
        tracemalloc.stop()


def test_prompts_past_the_limit_are_reported(read_content, recorder, monkeypatch):
    monkeypatch.setattr("lorascope.data.text.MAX_PROMPTS", 2)
    assert read_content("a\nb\nc\n", "prompts.txt", read_prompts) == ["a", "b"]
    assert get_reasons(recorder) == ["Only 2 prompts are read: line 3 and all later rows."]


@pytest.mark.parametrize("layout", JSON_LAYOUTS)
def test_prompt_file_has_the_same_json_layouts(layout, read_content):
    assert read_content(JSON_LAYOUTS[layout], reader=read_prompts) == COLUMNS["prompt"]


def test_title_that_is_a_column_name_is_not_a_header(read_content):
    assert read_content("Prompts\n\nid,prompt\n1,a\n", "prompts.csv", read_prompts) == ["a"]


@pytest.mark.parametrize("content", ['prompt\nHi, "you"\nb\n', '```csv\nprompt\n"Hi, ""you"""\nb\n```\n'])
def test_single_column_csv_gives_whole_prompts(content, read_content):
    assert read_content(content, "prompts.csv", read_prompts) == ['Hi, "you"', "b"]


def test_context_does_not_replace_a_blank_prompt(read_content):
    assert read_content([ROWS[0], {"prompt": "", "context": "x", "response": "y"}]) == [Example("a", "b")]


def test_indented_json_array_is_read_under_the_jsonl_suffix(read_content):
    assert read_content(json.dumps(ROWS, indent=2), "data.jsonl") == [Example(*pair) for pair in PAIRS]


def test_skipped_name_with_a_lone_surrogate_is_escaped(read_content, recorder):
    read_content([ROWS[0] | {"caf\udce9": "x"}])
    assert "udce9" in recorder.skipped[0].model_dump_json()
