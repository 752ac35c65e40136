"""Only class directories become classes, and each skipped input is reported."""

import json

import numpy as np
import pytest
from helpers import read_all_examples
from image_files import encode_png, write_files

from pguide_jax import PGuideError
from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.data.registry import open_dataset

IMAGE = encode_png(np.zeros((8, 8), np.uint8))
LABELS = ["cat", "dog"] * 4


def list_images(*directories):
    """Return eight paths, divided in order among `directories`."""
    return [f"{directories[i * len(directories) // 8]}/img{i}.png" for i in range(8)]


def open_directory(root, paths, other_files=None, **settings):
    write_files(root, dict.fromkeys(paths, IMAGE) | (other_files or {}))
    return open_dataset(str(root), 8, 1, DecodeSettings(**settings))


def format_rows(header, template, paths, labels=LABELS):
    rows = (
        template.format(path=path, name=path.split("/")[-1], index=index, label=label)
        for index, (path, label) in enumerate(zip(paths, labels, strict=True))
    )
    return header + "\n".join(rows)


SHARDS, YEARS = list_images("00000", "00001"), list_images("2019", "2020")
SPLITS, SINGLE = list_images("train_images", "test_images"), list_images("photos")
LABEL_FILES = {
    "dataset.json": (SHARDS, json.dumps({"labels": list(zip(SHARDS, LABELS, strict=True))})),
    "train.csv": (SPLITS, format_rows("image_id,label\n", "{name},{label}", SPLITS)),
    "breeds.tsv": (SINGLE, format_rows("id\tbreed\n", "img{index}\t{label}", SINGLE)),
    "list.txt": (SINGLE, format_rows("", "{path} {label}", SINGLE)),
    "metadata.jsonl": (YEARS, format_rows("", '{{"file_name":"{path}","label":"{label}"}}', YEARS)),
    "metadata.csv": (list_images("."), format_rows("file_name,label\n", "{name},{label}", YEARS)),
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_label_file_precedes_the_directories(tmp_path, name):
    paths, content = LABEL_FILES[name]
    source = open_directory(tmp_path, paths, {name: content}).train
    assert [source.class_names[label] for label in source.labels] == LABELS[: len(source)]
    assert len(source) == (4 if name == "train.csv" else 8)


def test_label_source_chooses_between_a_file_and_plausible_directories(tmp_path):
    content = format_rows("File;Class\n", "{name};{label}", YEARS)
    with pytest.raises(PGuideError, match=r"label_source=excel\.csv"):
        open_directory(tmp_path, YEARS, {"excel.csv": content})
    for value, expected in {
        "excel.csv": ("cat", "dog"),
        "directories": ("2019", "2020"),
        "unlabeled": ("unlabeled",),
    }.items():
        assert open_directory(tmp_path, [], label_source=value).train.class_names == expected


def test_label_file_in_an_unsupported_format_is_rejected(tmp_path):
    with pytest.raises(PGuideError, match=r"labels\.xlsx"):
        open_directory(tmp_path, SHARDS, {"labels.xlsx": b"PK"})


@pytest.mark.parametrize(
    ("paths", "other_files", "counts"),
    [
        (list_images("."), {}, (8, 0)),
        (list_images("."), {f"img{i}.txt": "img0 is a cat" for i in range(8)}, (8, 0)),
        (list_images("train", "val"), {}, (4, 4)),
        (SHARDS, {"Dataset.JSON": '{"labels": null}'}, (8, 0)),
        ([f"24010{i}-party.png" for i in range(8)], {}, (8, 0)),
    ],
)
def test_unlabeled_images_are_one_class(tmp_path, paths, other_files, counts):
    data = open_directory(tmp_path, paths, other_files)
    assert data.train.class_names == ("unlabeled",)
    assert (len(data.train), len(data.held_out or ())) == counts


@pytest.mark.parametrize(
    ("names", "header", "template"),
    [
        (("00000", "00001"), "Width,ClassId,Path\n", "8,{label},{path}"),
        (("cat", "dog"), "file,label\n", "{name},{label}"),
        (("cat", "dog"), "file,caption\n", "{name},photo {index}"),
        (("photos",), "file,caption\n", "{name},photo {index}"),
        (("cat", "dog"), "id,class\n", "img{index},name {index}"),
        (("photos",), "file_name,text\n", "{name},a photo of style {label}"),
        (("photos",), "file,width,license\n", "{name},{label},{label}"),
        (("000", "001"), "step,loss\n", "{index},0.5"),
    ],
)
def test_other_metadata_is_accepted(tmp_path, names, header, template):
    paths = list_images(*names)
    content = format_rows(header, template, paths, [3] * 4 + [7] * 4)
    assert open_directory(tmp_path, paths, {"info.csv": content}).train.class_names == names


@pytest.mark.parametrize(
    ("directories", "name"),
    [
        (("cat", "dog", "val"), "val"),
        (("cat", "dog", "Test/unknown"), "Test"),
        (("train2017", "val2017", "extra"), "train2017"),
        (("images", "masks"), "images"),
        (("shard_0", "shard_1"), "shard_0"),
        (("cat", "dog", "backup/cat", "backup/dog"), "backup"),
    ],
)
def test_split_or_container_directory_is_rejected(tmp_path, directories, name):
    with pytest.raises(PGuideError, match=f"/{name} .*label_source"):
        open_directory(tmp_path, list_images(*directories))
    assert name in open_directory(tmp_path, [], label_source="directories").train.class_names


@pytest.mark.parametrize(
    "names", [("invalid", "valid"), ("control", "test"), ("device", "testudo")]
)
def test_classes_that_resemble_splits_are_accepted(tmp_path, names):
    assert open_directory(tmp_path, list_images(*names)).train.class_names == names


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sample_submission.csv", "id,label\n0,0.5\n1,0.5\n2,0.5\n3,0.5"),
        ("test.csv", "file,label\n0.png,dog\n1.png,cat\n2.png,dog\n3.png,cat"),
        (
            "labels.csv",
            "path,label\ntrain/cat/0.png,cat\ntrain/cat/1.png,cat\ntrain/dog/2.png,dog\n"
            "test/dog/0.png,dog",
        ),
        (
            "labels.csv",
            "file,label,split\n0.png,cat,train\n1.png,cat,train\n2.png,dog,train\n0.png,dog,test",
        ),
    ],
)
def test_labels_of_other_images_with_the_same_names_are_ignored(tmp_path, name, content):
    paths = ["train/cat/0.png", "train/cat/1.png", "train/dog/2.png", "train/dog/3.png"]
    assert open_directory(tmp_path, paths, {name: content}).train.class_names == ("cat", "dog")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "id,name\n1,rose\n2,tulip"),
        ("labels.txt", "001 rose\n002 tulip"),
        ("id2label.json", '{"001": "rose", "002": "tulip"}'),
    ],
)
def test_table_of_class_names_is_accepted(tmp_path, name, content):
    data = open_directory(tmp_path, list_images("001", "002"), {name: content})
    assert data.train.class_names == ("001", "002")


@pytest.mark.parametrize("prefix", ["", "s"])
def test_numbered_classes_may_have_numbered_subdirectories(tmp_path, prefix):
    names = tuple(f"{prefix}{number}" for number in (1, 2, 3))
    paths = [f"{subject}/{session}/a.png" for subject in names for session in names]
    assert open_directory(tmp_path, paths).train.class_names == names


def test_label_source_accepts_classes_that_are_all_named_like_splits(tmp_path):
    data = open_directory(tmp_path, list_images("train", "test"), label_source="directories")
    assert data.train.class_names == ("test", "train")


def test_classes_named_like_shards_cause_a_warning(tmp_path, capsys):
    assert open_directory(tmp_path, SHARDS).train.class_names == ("00000", "00001")
    assert "like shards" in capsys.readouterr().err


def test_validation_split_beside_classes_is_held_out(tmp_path):
    data = open_directory(tmp_path, ["cat/1.png", "dog/1.png", "val/dog/1.png", "val/dog/2.png"])
    assert (data.train.class_names, data.train.class_counts) == (("cat", "dog"), (1, 1))
    assert data.held_out.class_counts == (0, 2)


def test_skipped_inputs_are_reported(tmp_path, capsys):
    paths = ["train/cat/1.png", "train/cat/.hidden.png", "train/.22/1.png", "stray.png"]
    open_directory(tmp_path, paths, {"train/dog/1.dng": "", "train/birds.zip": ""})
    messages = capsys.readouterr().err
    for name in (".hidden.png", "train/.22", "stray.png", "train/dog", "birds.zip"):
        assert name in messages


def open_labels(directory, labels, held_out=(), **settings):
    """Return the class name of each label, in a file with the classes ant, bee, cow and doe."""
    splits = {"train": labels, "test": held_out}
    arrays = {f"x_{name}": np.zeros((len(y), 8, 8), np.uint8) for name, y in splits.items()}
    arrays |= {f"y_{name}": np.array(y, int) for name, y in splits.items()}
    np.savez(directory / "data.npz", class_names=["ant", "bee", "cow", "doe"], **arrays)
    source = open_dataset(str(directory / "data.npz"), 8, 1, DecodeSettings(**settings)).train
    return [source.class_names[label] for label in read_all_examples(source)["label"]]


def test_one_based_labels_with_an_empty_class(tmp_path, capsys):
    assert open_labels(tmp_path, [1, 2, 4]) == ["ant", "bee", "doe"]
    assert "cow" in capsys.readouterr().err
    assert open_labels(tmp_path, [1, 2, 3], held_out=[4]) == ["ant", "bee", "cow"]
    assert open_labels(tmp_path, [1, 2, 3], held_out=[0]) == ["bee", "cow", "doe"]


def test_labels_that_fit_both_bases_require_first_label(tmp_path):
    with pytest.raises(PGuideError, match="first_label"):
        open_labels(tmp_path, [1, 2, 3])
    assert open_labels(tmp_path, [1, 2, 3], first_label=0) == ["bee", "cow", "doe"]
    assert open_labels(tmp_path, [1, 2, 3], first_label=1) == ["ant", "bee", "cow"]
