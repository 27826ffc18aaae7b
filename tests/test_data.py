"""Reading text data sets and image directories in their common layouts."""

import csv
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lorascope import LorascopeError
from lorascope.data import Example, ImageSet, open_picture, read_class_names, read_examples, read_image_set, read_pool
from lorascope.records import Recorder

PAIRS = [("Hi, you", "Hello"), ("Café?", "Oui; 007")]
ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
CHATS = [{"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": a}]} for p, a in PAIRS]
FILES = {
    "plain.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "gaps.JSONL": "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)),
    "alpaca.json": json.dumps([{"Instruction": p, "Input": "", "Output": a} for p, a in PAIRS]),
    "chat.json": json.dumps(CHATS),
    "trl.json": json.dumps([{"prompt": c["messages"][:1], "completion": c["messages"][1:]} for c in CHATS]),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": a}]} for p, a in PAIRS]
    ),
    "plain.csv": 'prompt,completion\n"Hi, you",Hello\nCafé?,Oui; 007\n',
    "excel.csv": '\ufeffMy data;;\r\n;;\r\nQUESTION ; Answer;\r\nHi, you;Hello;\r\n;;\r\nCafé?;"Oui; 007";\r\n',
    "tabs.tsv": "id\tprompt\tresponse\n1\tHi, you\tHello\n2\tCafé?\tOui; 007",
}


@pytest.mark.parametrize("name", FILES)
def test_read_examples_gives_same_examples_for_each_layout(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert list(read_examples(tmp_path / name).value) == [Example(*pair) for pair in PAIRS]


def test_read_examples_uses_named_parquet_columns(tmp_path):
    pq.write_table(pa.table({"Ask": [p for p, _ in PAIRS], "Say": [a for _, a in PAIRS]}), tmp_path / "a.parquet")
    examples = read_examples(tmp_path / "a.parquet", prompt_column="ask", answer_column="Say").value
    assert list(examples) == [Example(*pair) for pair in PAIRS]


CELL_TEXTS = st.text(st.sampled_from(list('ab ,;"\n|é')), min_size=1, max_size=12).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(CELL_TEXTS, CELL_TEXTS), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_read_examples_round_trips_csv_writer_output(tmp_path_factory, pairs, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=separator).writerows([("prompt", "completion"), *pairs])
    assert [(example.prompt, example.response) for example in read_examples(path).value] == pairs


def test_chat_gives_one_example_per_assistant_turn(tmp_path):
    turns = [("system", "Be brief."), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}))
    assert list(read_examples(tmp_path / "chat.jsonl").value) == [
        Example("a", "b", tuple(turns[:1])),
        Example("c", "d", tuple(turns[:3])),
    ]


def test_blank_rows_are_reported_as_skipped(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\na,b\nc,\n")
    recorder = Recorder()
    assert len(recorder.add_input(read_examples(tmp_path / "a.csv"))) == 1
    assert "line 3" in recorder.skipped[0].why


def test_rows_are_not_held_in_memory(tmp_path):
    (tmp_path / "big.jsonl").write_text((json.dumps({"prompt": "p" * 1000, "completion": "c" * 1000}) + "\n") * 5000)
    tracemalloc.start()
    examples = read_examples(tmp_path / "big.jsonl").value
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(examples), examples[-1].response) == (5000, "c" * 1000)
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("a.json", b"[]", "no complete rows"),
        ("a.csv", b"", "no complete rows"),
        ("a.csv", b"foo,bar\n1,2\n", "`prompt_column`"),
        ("a.csv", b"prompt,completion\na,b,c\n", "line 2"),
        ("a.csv", b'prompt,completion\n"a,b\nc,d\n', "quotes"),
        ("a.csv", b"prompt,completion,Prompt\na,b,c\n", "two columns"),
        ("a.csv", "prompt,completion\né,b\n".encode("cp1252"), "UTF-8"),
        ("a.jsonl", b'{"prompt": "a", "completion": "b"}\n{"prompt": ', "line 2"),
        ("a.json", b'[{"foo": 1}]', "foo"),
        ("a.json", b'["text"]', "named fields"),
        ("a.xlsx", b"PK", "convert"),
    ],
)
def test_invalid_file_error_names_cause(name, content, expected_error, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LorascopeError, match=expected_error):
        read_examples(tmp_path / name)


def test_read_image_set_accepts_nested_and_hidden_files(tmp_path):
    for name in ("Zèbre/a.JPG", "Zèbre/more/b.png", "snow_owl/c.jpeg", "snow_owl/._c.jpeg", ".cache/d.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    (tmp_path / "snow_owl/Thumbs.db").touch()
    images = read_image_set(tmp_path).value
    assert (images.classes, images.labels) == (("Zèbre", "snow_owl"), [0, 0, 1])


def test_reorder_classes_matches_normalised_names():
    images = ImageSet([None] * 3, [0, 0, 1], ("Zèbre", "snow_owl"))
    assert images.reorder_classes(["Snow Owl", "yak", "ze\u0300bre"], "it").labels == [2, 2, 0]
    with pytest.raises(LorascopeError, match="Zèbre"):
        images.reorder_classes(["snow_owl", "yak"], "it")


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (4, 4), 100), "a.png", (100, 100, 100)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.tiff", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "a.png", (255, 255, 255)),
        (Image.fromarray(np.full((4, 4), 100 << 8, np.uint16)), "a.png", (100, 100, 100)),
    ],
)
def test_colour_mode_is_converted_to_rgb(image, name, colour, tmp_path):
    image.save(tmp_path / name)
    assert open_picture(tmp_path / name).getpixel((0, 0)) == colour


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    assert open_picture(tmp_path / "a.jpg").size == (4, 8)


def test_truncated_image_error_names_file(tmp_path):
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:100])
    with pytest.raises(LorascopeError, match=r"truncated\.jpg"):
        open_picture(tmp_path / "truncated.jpg")


def test_image_over_pixel_limit_is_refused(tmp_path, monkeypatch):
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg")
    monkeypatch.setattr("lorascope.data.images.MAX_PIXELS", 10)
    with pytest.raises(LorascopeError, match="over 10 pixels"):
        open_picture(tmp_path / "a.jpg")


def test_read_pool_matches_captions_to_images(data):
    pool = read_pool(data / "pool").value
    assert dict(zip((image.name for image in pool.pictures), pool.captions, strict=True))["8.png"] == "chess"


def test_read_class_names_accepts_each_source(tmp_path, data):
    (tmp_path / "a.txt").write_text("\ufeffred fox\r\n\r\n owl \r\n")
    (tmp_path / "a.json").write_text('["red fox", "owl"]')
    for source in (tmp_path / "a.txt", tmp_path / "a.json", "red fox, owl"):
        assert read_class_names(source).value == ("red fox", "owl")
    assert read_class_names(data / "test").value == ("blue", "green", "red", "yellow")


def test_duplicate_class_name_is_refused():
    with pytest.raises(LorascopeError, match="twice"):
        read_class_names("owl,Owl")


def test_symlinked_directory_is_read_once_in_a_cycle(data, tmp_path):
    for name, target in (("red", data / "train/red"), ("same", data / "train/red"), ("loop", tmp_path)):
        (tmp_path / name).symlink_to(target)
    assert [image.parent.name for image in read_pool(tmp_path).value.pictures] == ["red"] * 12
