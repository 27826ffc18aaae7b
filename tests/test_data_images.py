"""Image directories, pixel formats, captions and class lists."""

import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import lorascope
from lorascope import LorascopeError
from lorascope.data import open_picture, read_class_names, read_image_set, read_pool
from lorascope.records import Recorder

GRADIENT = np.arange(256).reshape(16, 16)


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def get_skipped_names(recorder):
    return {name for skipped in recorder.skipped for name in skipped.why.rpartition(": ")[2][:-1].split(", ")}


def test_heic_is_read_upright(tmp_path):
    (tmp_path / "red").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 32), "red").save(tmp_path / "red/a.HEIC", exif=exif.tobytes())
    (path,) = read_image_set(tmp_path).value.pictures
    image = open_picture(path)
    assert image.size == (32, 64)
    assert image.getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=4)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("int32.tif", np.int32(GRADIENT)),
        ("int32-16-bit.tif", np.int32(GRADIENT * 257)),
        ("8-bit.png", np.uint16(GRADIENT)),
        ("12-bit.png", np.uint16(GRADIENT * 4095 // 255)),
        ("16-bit.png", np.uint16(GRADIENT << 8)),
        ("unit.tif", np.float32(GRADIENT / 255)),
        ("float.tif", np.float32(GRADIENT)),
    ],
)
def test_greyscale_range_is_scaled_to_8_bits(name, pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / name)
    assert np.array_equal(np.asarray(open_picture(tmp_path / name))[..., 0], GRADIENT)


def test_dark_image_widened_to_16_bits_stays_dark(tmp_path):
    Image.fromarray(np.uint16(GRADIENT // 32 * 257)).save(tmp_path / "a.png")
    assert np.array_equal(np.asarray(open_picture(tmp_path / "a.png"))[..., 0], GRADIENT // 32)


@pytest.mark.parametrize("pixels", [np.int32(GRADIENT - 1), np.int32(GRADIENT << 16), np.float32(GRADIENT * np.nan)])
def test_values_in_no_standard_range_are_refused(pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    with pytest.raises(LorascopeError, match=r"a\.tif.*no standard range"):
        open_picture(tmp_path / "a.tif")


def write_16_bit_colour_png(path, value):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(struct.pack(">B3H", 0, value, value, value)),
        b"IEND",
    ]
    encoded = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))
    return path


def test_16_bit_colour_is_refused_only_if_it_decodes_as_black(tmp_path):
    assert open_picture(write_16_bit_colour_png(tmp_path / "a.png", 100 << 8)).getpixel((0, 0)) == (100, 100, 100)
    with pytest.raises(LorascopeError, match="at most 12 bits"):
        open_picture(write_16_bit_colour_png(tmp_path / "b.png", 4000))


def test_image_set_names_every_unused_file(tmp_path):
    create_files(tmp_path, "cat/a.png", "cat/b.CR2", "cat/.c.png", "unused.png", ".git/x/y")
    (tmp_path / "cat/link.png").symlink_to("missing.png")
    recorder = Recorder()
    assert len(recorder.add_input(read_image_set(tmp_path))) == 1
    assert get_skipped_names(recorder) == {"cat/b.CR2", "cat/.c.png", "unused.png", ".git", "cat/link.png"}


def test_many_files_of_one_suffix_do_not_hide_another(tmp_path):
    create_files(tmp_path, "a.png", "z.dng", *(f"{index}.txt" for index in range(60)))
    recorder = Recorder()
    recorder.add_input(read_pool(tmp_path))
    assert recorder.skipped[0].why.endswith(" and 10 more.")
    assert "z.dng" in get_skipped_names(recorder)


def test_split_directories_are_not_classes(tmp_path):
    create_files(tmp_path, "train/cat/a.png", "val/cat/b.png")
    with pytest.raises(LorascopeError, match="splits"):
        read_image_set(tmp_path)


@pytest.mark.parametrize("file_name", ["SUB/CAFÉ.PNG", "sub/cafe\u0301.png", ".\\sub\\café.png"])
def test_caption_matches_path_in_another_case_or_form(file_name, tmp_path):
    create_files(tmp_path, "sub/café.png")
    (tmp_path / "metadata.csv").write_text(f"File Name,Caption\n{file_name},a cup\n", encoding="utf-8")
    recorder = Recorder()
    assert recorder.add_input(read_pool(tmp_path)).captions == ["a cup"]
    assert not recorder.skipped


def test_caption_matches_a_file_name_with_a_no_break_space(tmp_path):
    create_files(tmp_path, "9.41\u202fAM.png")
    (tmp_path / "metadata.csv").write_text("file_name,text\n9.41 AM.png,a screen\n")
    assert read_pool(tmp_path).value.captions == ["a screen"]


def test_unused_metadata_is_named(tmp_path):
    create_files(tmp_path, "a.png", "b.png", "metadata.jsonl")
    (tmp_path / "metadata.csv").write_text("file_name,text,author\na.png,x,y\nmissing.png,x,y\n")
    recorder = Recorder()
    assert recorder.add_input(read_pool(tmp_path)).captions == ["x", ""]
    assert get_skipped_names(recorder) == {"metadata.jsonl", "author", "missing.png", "b.png"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,name\n0,red fox\n1,owl\n"),
        ("a.csv", "Classes\n\nClass Name;ID\nowl;2\n;\nred fox;1\n"),
        ("a.csv", "label,class\n1,owl\n0,red fox\n"),
        ("a.csv", ",name\n0,red fox\n1,owl\n"),
        ("a.csv", "Name\nred fox\nowl\n"),
        ("a.csv", '"red fox",\n"owl",\n'),
        ("a.csv", "red fox,owl\n"),
        ("a.csv", "1,owl\n0,red fox\n"),
        ("a.txt", "id,name\n0,red fox\n1,owl\n"),
        ("a.txt", "0: red fox\n1: owl\n"),
        ("a.json", '{"1": "owl", "0": "red fox"}'),
        ("a.json", '{"owl": 1, "red fox": 0}'),
        ("a.json", '[{"id": 0, "name": "red fox"}, {"id": 1, "name": "owl"}]'),
    ],
)
def test_class_list_gives_names_in_index_order(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    assert read_class_names(tmp_path / name).value == ("red fox", "owl")


@pytest.mark.parametrize(
    "names", [("tench, Tinca tinca", "label"), ("0", "1", "2"), ("3 wood", "7 iron"), ("bag", "tag, label", "pen")]
)
def test_text_class_list_is_literal(names, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(names))
    assert read_class_names(tmp_path / "a.txt").value == names


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("a.txt", "1 star\n2 stars\n", "either indices or parts of the names"),
        ("a.txt", "label\nfox\nowl\n", "either a header or a class"),
        ("a.csv", "fox\nlabel\nowl\nyak\n", "either a header or a class"),
        ("a.csv", "wnid,words\nn01,fox\nn02,owl\n", "several columns"),
        ("a.csv", "id\n0\n1\n", "only the column 'id'"),
        ("a.csv", "id,name\n0,fox\n0,owl\n", "give no order"),
    ],
)
def test_ambiguous_class_list_is_refused(name, content, expected_error, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(LorascopeError, match=expected_error):
        read_class_names(tmp_path / name)


def test_unused_class_column_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("id,name,habitat\n0,fox,den\n1,owl,tree\n")
    recorder = Recorder()
    recorder.add_input(read_class_names(tmp_path / "a.csv"))
    assert get_skipped_names(recorder) == {"habitat"}


def test_train_record_names_unused_file(vit, data, tmp_path):
    directory = shutil.copytree(data / "train", tmp_path / "images")
    create_files(directory, "red/notes.txt")
    record = lorascope.train(directory, tmp_path / "adapter", base=str(vit), epochs=1)
    assert "red/notes.txt" in get_skipped_names(record)
