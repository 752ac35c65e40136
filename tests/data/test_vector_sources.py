"""Reading a vector for each image from every format that can hold one."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dataset_files import EXPECTED, IMAGES, LABELS, PNGS, open_data, read_labels, write_tar
from helpers import read_all_examples
from image_files import write_files

from pguide_jax import PGuideError
from pguide_jax.config.vector_space import VectorSpace
from pguide_jax.data.vectors import check_vector_space, get_vector_size

VECTORS = np.array([[index + 0.5, -index] for index in range(8)], np.float32)
ROWS = [(f"{index}.png", *VECTORS[index].tolist()) for index in reversed(range(8))]


def assert_has_vectors(source, expected=VECTORS):
    batch = read_all_examples(source)
    np.testing.assert_array_equal(batch["vector"], expected[batch["image"][:, 0, 0, 0] // 10])
    assert len(source) == len(expected)


def write_npz(directory, **arrays):
    np.savez(directory / "data.npz", **{"x_train": IMAGES, "c_train": VECTORS} | arrays)
    return directory / "data.npz"


def write_table(directory, text, name="metadata.csv"):
    write_files(directory, {f"{i}.png": png for i, png in enumerate(PNGS)} | {name: text.encode()})
    return directory


def write_csv(directory, header="file_name,age,tilt", rows=ROWS):
    return write_table(directory, "\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def write_parquet(directory, **columns):
    table = pa.table({"image": PNGS} | columns)
    for index in range(2):
        pq.write_table(table[4 * index : 4 * index + 4], directory / f"train-{index}.parquet")
    return directory


def write_spreadsheet(directory):
    lines = [f"{n};{name};{a};{b}".replace(".5", ",5") for n, (name, a, b) in enumerate(ROWS)]
    return write_table(directory, "\r\n".join(["\ufeffID;File;Age;Tilt", *lines, ";;;"]), "a.csv")


def write_json_lines(directory):
    lines = [json.dumps({"file_name": name, "text": name[0] * 9, "clip": v}) for name, *v in ROWS]
    return write_table(directory, "\n".join(lines), "metadata.jsonl")


def write_webdataset(directory):
    members = {}
    for index, vector in enumerate(VECTORS.tolist()):
        members |= {f"{index}.png": PNGS[index], f"{index}.json": json.dumps({"clip": vector})}
    return write_tar(directory / "a.tar", members)


FIXED_SIZE_LISTS = pa.FixedSizeListArray.from_arrays(VECTORS.ravel().astype(np.float16), 2)
SOURCES = {
    "npz": write_npz,
    "csv": write_csv,
    "spreadsheet": write_spreadsheet,
    "json lines": write_json_lines,
    "webdataset": write_webdataset,
    "parquet": lambda path: write_parquet(path, embedding=VECTORS.tolist(), ids=[[7, 9]] * 8),
    "parquet of fixed size": lambda path: write_parquet(path, clip=FIXED_SIZE_LISTS),
    "parquet with boxes": lambda path: write_parquet(
        path, age=VECTORS[:, 0], tilt=VECTORS[:, 1], bbox=[[1, 2, 3, 4]] * 8
    ),
    "arrays": lambda _: (np.array(IMAGES), VECTORS),
    "pairs": lambda _: list(zip(IMAGES, VECTORS.tolist(), strict=True)),
    "dictionaries": lambda _: [{"image": x, "e": v} for x, v in zip(IMAGES, VECTORS, strict=True)],
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_image_has_its_vector(tmp_path, name):
    source = SOURCES[name](tmp_path)
    for _ in range(2):  # The second time uses any cached index.
        assert_has_vectors(open_data(source).train)


def test_labels_are_kept_beside_vectors_and_can_replace_them(tmp_path):
    path = write_npz(tmp_path, y_train=LABELS)
    assert_has_vectors(open_data(path).train)
    classes = open_data(path, condition_columns="").train
    assert read_labels(open_data(path).train) == read_labels(classes) == EXPECTED
    assert get_vector_size(classes) == 0


def test_a_vector_after_the_label_of_a_tuple_is_reported_as_unused(capsys):
    source = open_data(list(zip(IMAGES, LABELS, VECTORS, strict=True))).train
    assert (read_labels(source), get_vector_size(source)) == (EXPECTED, 0)
    assert "(image, vector)" in capsys.readouterr().err


def test_the_fingerprint_depends_on_the_vectors(tmp_path):
    sources = (open_data(write_npz(tmp_path, c_train=VECTORS + shift)) for shift in (0, 0, 1))
    first, same, other = (data.train.fingerprint for data in sources)
    assert first == same != other


def test_columns_beside_labels_are_read_on_request_and_in_that_order(tmp_path):
    rows = [(*row, label) for row, label in zip(ROWS, reversed(LABELS), strict=True)]
    write_csv(tmp_path, "file_name,age,tilt,label", rows)
    assert get_vector_size(open_data(tmp_path).train) == 0
    source = open_data(tmp_path, condition_columns="Tilt,a*").train
    assert_has_vectors(source, VECTORS[:, ::-1])
    assert read_labels(source) == EXPECTED


def test_flags_are_several_labels_at_once(tmp_path):
    flags = np.column_stack([np.arange(8) % 2, np.arange(8) > 2])
    rows = [(f"{i}.png", *(["FALSE", "TRUE"][flag] for flag in flags[i])) for i in range(8)]
    assert_has_vectors(open_data(write_csv(tmp_path, rows=rows)).train, flags)


@pytest.mark.parametrize(
    ("columns", "settings", "class_count"),
    [
        ({"species": LABELS, "bbox": VECTORS.tolist()}, {}, 2),
        ({"species": LABELS, "position": VECTORS.tolist()}, {}, 2),
        ({"grade": [0.5, 1.5] * 4}, {}, 2),
        ({"attention_mask": [[1, 0]] * 8, "labels": [[3, 4]] * 8}, {}, 1),
        ({"aesthetic_score": VECTORS[:, 0]}, {}, 1),
        ({"embedding": [[0.5], [1.5]] * 4}, {"condition_columns": ""}, 1),
    ],
)
def test_other_numbers_are_not_vectors(tmp_path, columns, settings, class_count):
    source = open_data(write_parquet(tmp_path, **columns), **settings).train
    assert (get_vector_size(source), len(source.class_names), len(source)) == (0, class_count, 8)


def test_a_width_without_a_height_is_an_attribute(tmp_path):
    assert_has_vectors(open_data(write_csv(tmp_path, "file_name,slant,width")).train)


def test_columns_in_another_order_than_the_models_are_rejected(tmp_path):
    space = VectorSpace.from_vectors(VECTORS, (), columns=("tilt", "age"))
    with pytest.raises(PGuideError, match="condition_columns=tilt,age"):
        check_vector_space(open_data(write_csv(tmp_path)).train, space, "data")
    check_vector_space(open_data(tmp_path, condition_columns="tilt,age").train, space, "data")


def test_the_held_out_split_has_its_own_vectors(tmp_path):
    data = open_data(write_npz(tmp_path, x_test=IMAGES[:3], c_test=-VECTORS[:3], y_train=LABELS))
    assert_has_vectors(data.held_out, -VECTORS[:3])


INVALID_SOURCES = {
    "row 2 of c_train": lambda p: write_npz(p, c_train=np.where(VECTORS == -2, np.nan, VECTORS)),
    r"shape \(7, 2\)": lambda p: write_npz(p, c_train=VECTORS[1:]),
    "8,193 elements": lambda p: write_npz(p, c_train=np.zeros((8, 8193))),
    "one length": lambda p: write_npz(p, x_test=IMAGES, c_test=VECTORS[:, :1]),
    r"7\.png is missing": lambda p: write_csv(p, rows=[("7.png", "", 1), *ROWS[1:]]),
    "several vectors": lambda p: write_csv(p, rows=[("7.png", 0.1, 1), *ROWS]),
    "lengths 1, 2": lambda p: write_parquet(p, e=[[0.5], *VECTORS[1:].tolist()]),
    "row 0 of .* is missing": lambda p: write_parquet(p, e=[None, *VECTORS[1:].tolist()]),
    "condition_columns=embedding": lambda p: write_parquet(p, label=LABELS, embedding=[[0.5]] * 8),
    "condition_columns=a": lambda p: write_parquet(p, a=[[0.5]] * 8, b=[[0.5]] * 8),
    "item 0 of dataset": lambda _: (np.array(IMAGES), np.full((8, 2), np.inf)),
}


@pytest.mark.parametrize("message", INVALID_SOURCES)
def test_invalid_or_ambiguous_vectors_are_rejected(tmp_path, message):
    with pytest.raises(PGuideError, match=message):
        open_data(INVALID_SOURCES[message](tmp_path))


@pytest.mark.parametrize(
    ("cell", "columns", "message"),
    [("old", "age", "'age'"), ('"1,234"', "age", "thousands"), (1, "size", "condition_columns")],
)
def test_a_selected_column_must_hold_numbers(tmp_path, cell, columns, message):
    write_csv(tmp_path, rows=[("7.png", cell, 1), *ROWS[1:]])
    with pytest.raises(PGuideError, match=message):
        open_data(tmp_path, condition_columns=columns)
