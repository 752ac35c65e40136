"""Directories whose labels are in a file."""

import json

import pytest
from dataset_files import EXPECTED, INDICES, LABELS, PNGS, open_data, read_labels
from image_files import write_files

from pguide_jax import PGuideError

IMAGE_FILES = {f"images/{index}.png": png for index, png in enumerate(PNGS)}


def format_csv(header="file,label", template="images/{index}.png,{label}", separator="\n"):
    rows = [template.format(index=index, label=label) for index, label in enumerate(LABELS)]
    return separator.join([header, *rows]) + separator


def open_csv(root, content, **settings):
    return open_data(write_files(root, IMAGE_FILES | {"labels.csv": content}), **settings)


VARIANTS = {
    "byte-order mark": format_csv().encode("utf-8-sig"),
    "semicolons": format_csv("file;label", "images/{index}.png;{label}", "\r\n"),
    "UTF-16": format_csv("file\tlabel", "{index}.png\t{label}").encode("utf-16"),
    "Windows-1252": format_csv("año,file,label", "é,{index}.png,{label}").encode("cp1252"),
    "separator directive": format_csv("sep=;\r\nfile;label", "{index}.png;{label}"),
    "letter case": format_csv("File Name, LABEL ", "IMAGES/{index}.PNG, {label} "),
    "relative Windows paths": format_csv(template=".\\images\\{index}.png,{label}"),
    "absolute Windows paths": format_csv(template="C:\\Users\\me\\old\\{index}.png,{label}"),
    "empty rows and columns": format_csv("\n,,\nfile,label,", "{index}.png,{label},", "\n,,\n\n"),
    "carriage returns": format_csv(separator="\r"),
    "quotes": format_csv('"note, long";"file";"label"', '"a\n{index};";"{index}.png";"{label}"'),
    "no header": format_csv(header=""),
    "no extension": format_csv("id,label", "{index},{label}"),
    "row numbers": format_csv(",file,label", "{index},{index}.png,{label}"),
    "repeated and reordered rows": format_csv("file,label\nimages/7.png,dog"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_csv_variant_equals_the_clean_file(tmp_path, name):
    expected = open_csv(tmp_path / "clean", format_csv()).train
    actual = open_csv(tmp_path / "variant", VARIANTS[name]).train
    assert read_labels(actual) == EXPECTED
    assert actual.fingerprint == expected.fingerprint


def test_changed_label_changes_the_fingerprint(tmp_path):
    fingerprint = open_csv(tmp_path, format_csv()).train.fingerprint
    (tmp_path / "labels.csv").write_text(format_csv().replace("0.png,dog", "0.png,cat"))
    source = open_data(tmp_path).train
    assert read_labels(source)[0] == "cat"
    assert source.fingerprint != fingerprint


def test_integer_labels_are_sorted_by_value(tmp_path):
    content = format_csv().replace("cat", "10.0").replace("dog", "9")
    assert open_csv(tmp_path, content).train.class_names == ("9", "10")


@pytest.mark.parametrize(
    ("header", "template", "setting", "names"),
    [
        ("file,label,class", "{index}.png,x,{label}", "label_column", "label, class"),
        ("file,site,class_", "{index}.png,a{label},{label}", "label_column", "site, class_"),
        ("mask,photo,label", "7.png,{index}.png,{label}", None, ""),
        ("copy,photo,label", "{index}.png,{index}.png,{label}", "image_column", "copy, photo"),
    ],
)
def test_ambiguous_columns_need_a_setting(tmp_path, header, template, setting, names):
    content, settings = format_csv(header, template), {}
    if setting:
        with pytest.raises(PGuideError, match=f"{names}.*{setting}"):
            open_csv(tmp_path, content)
        settings = {setting: names.split()[-1].upper()}
    assert read_labels(open_csv(tmp_path, content, **settings).train) == EXPECTED


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (format_csv() + "images/0.png,cat", {}, "0.png"),
        (format_csv(template="other{index}.png,{label}"), {}, "labels.csv"),
        (format_csv(template="{index}.png,[{index}]"), {}, "label_column"),
        (format_csv(), {"label_column": "breed"}, "label_column"),
        (format_csv(), {"label_source": "absent.csv"}, "absent.csv"),
        (format_csv(), {"label_source": "../labels.csv"}, "label_source"),
    ],
)
def test_invalid_labels_are_rejected(tmp_path, content, settings, message):
    with pytest.raises(PGuideError, match=message):
        open_csv(tmp_path, content, **settings)


def test_name_that_several_images_share_is_rejected(tmp_path):
    write_files(tmp_path, {"images/more/0.png": PNGS[1]})
    with pytest.raises(PGuideError, match=r"'0\.png'"):
        open_csv(tmp_path, format_csv(template="{index}.png,{label}"))


def test_unmatched_rows_and_images_are_reported(tmp_path, capsys):
    write_files(tmp_path, {"outside.png": PNGS[0]})
    content = format_csv().replace("images/0.png", "../outside.png").replace("1.png,cat", "1.png,")
    source = open_csv(tmp_path / "data", content).train
    assert read_labels(source) == {index: LABELS[index] for index in range(2, 8)}
    messages = capsys.readouterr().err
    for name in ("../outside.png", "images/0.png", "images/1.png"):
        assert name in messages


def format_jsonl(indices):
    rows = (
        {"file_name": f"{i % 4}.png", "text": f"photo {i}", "label": LABELS[i]} for i in indices
    )
    return "\n".join(map(json.dumps, rows))


def format_split_csv(indices, suffix=""):
    return "\n".join(f"{index % 4},{LABELS[index]}{suffix}" for index in indices) + "\n"


TRAIN, TEST = range(4), range(4, 8)
SPLIT_LAYOUTS = {
    "metadata": {
        "train/metadata.jsonl": format_jsonl(TRAIN),
        "test/metadata.jsonl": format_jsonl(TEST),
    },
    "file names": {
        "train.csv": "id,label\n" + format_split_csv(TRAIN),
        "test.csv": "id,label\n" + format_split_csv(TEST),
        "sample_submission.csv": "id,label\n0,cat\n1,dog",
    },
    "column": {
        "labels.csv": "id,label,Data Set\n"
        + format_split_csv(TRAIN, ",Train")
        + format_split_csv(TEST, ",test")
    },
}


@pytest.mark.parametrize("name", SPLIT_LAYOUTS)
def test_splits_may_reuse_file_names(tmp_path, name):
    images = {f"{'train' if i in TRAIN else 'test'}/{i % 4}.png": PNGS[i] for i in range(8)}
    data = open_data(write_files(tmp_path, images | SPLIT_LAYOUTS[name]))
    assert read_labels(data.train) == {index: LABELS[index] for index in TRAIN}
    assert read_labels(data.held_out) == {index: LABELS[index] for index in TEST}


def test_stylegan_labels_and_a_label_file_as_the_source(tmp_path):
    images = {f"{index // 3:05d}/img{index:08d}.png": png for index, png in enumerate(PNGS)}
    content = json.dumps({"labels": list(zip(images, INDICES, strict=True))})
    write_files(tmp_path, images | {"dataset.json": content})
    for source in (tmp_path, tmp_path / "dataset.json"):
        assert read_labels(open_data(source).train) == dict(enumerate(map(str, INDICES)))
