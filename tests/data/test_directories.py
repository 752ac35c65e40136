"""Directories with one subdirectory of images for each class."""

import os
import shutil
import sys
import unicodedata
import unittest.mock

import numpy as np
import pytest
from helpers import read_all_examples
from PIL import Image

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.data import decoding, validation
from pguide_jax.data.registry import open_dataset
from pguide_jax.main import main
from pguide_jax.storage.workdir_records import Run


@pytest.fixture
def image_directory(tmp_path):
    return tmp_path / "my images [1]"


@pytest.fixture
def add_images_and_open(image_directory):
    """Add uniform images of mixed sizes, image i with the pixel value 10·i, and open them."""

    def add_images_and_open(*names):
        for i, name in enumerate(names):
            (image_directory / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (9 + i, 20), 10 * i).save(image_directory / name)
        return open_dataset(str(image_directory), 8, 1)

    return add_images_and_open


def read_classes_and_pixels(source):
    batch = read_all_examples(source)
    names = [source.class_names[label] for label in batch["label"]]
    return list(zip(names, batch["image"][:, 0, 0, 0].tolist(), strict=True))


def record_decode_calls(monkeypatch, module):
    mock = unittest.mock.Mock(wraps=module.decode_image)
    monkeypatch.setattr(module, "decode_image", mock)
    return mock.call_args_list


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("", None),
        ("unzipped/", None),
        ("train/", None),
        ("train/", "val/"),
        ("Training/", "Testing/"),
        ("TrainSet/", "TestSet/"),
        ("trainingData/", "eval/"),
        ("data/train/", "data/validation/"),
        ("seg_train/seg_train/", "seg_test/seg_test/"),
    ],
)
def test_splits_and_classes_are_detected(add_images_and_open, train, held_out):
    names = [f"{train}dog/b.PNG", f"{train}dog/a é.JPEG", f"{train}cat/old/1.tif"]
    data = add_images_and_open(*names, *([f"{held_out}dog/1.png"] if held_out else []))
    assert read_classes_and_pixels(data.train) == [("cat", 20), ("dog", 10), ("dog", 0)]
    assert data.train.class_counts == (1, 2)
    if held_out is None:
        assert data.held_out is None
    else:
        assert read_classes_and_pixels(data.held_out) == [("dog", 30)]


def test_train_may_be_a_class_and_val_precedes_test(add_images_and_open, image_directory):
    assert add_images_and_open("bus/1.png", "train/1.png").train.class_names == ("bus", "train")
    shutil.rmtree(image_directory)
    data = add_images_and_open("train/a/1.png", "test/a/1.png", "val/a/1.png", "val/unknown/1.png")
    assert read_classes_and_pixels(data.held_out) == [("a", 20)]


def test_system_and_unrelated_files_are_skipped(add_images_and_open, image_directory):
    expected = add_images_and_open("a/1.png", "b/1.png").train
    for name in (
        ".DS_Store",
        "a/Thumbs.db",
        "a/._1.png",
        "a/notes.txt",
        "docs/README",
        "labels.csv",
    ):
        (image_directory / name).parent.mkdir(exist_ok=True)
        (image_directory / name).write_text("text")
    for name in (".ipynb_checkpoints", "a/.ipynb_checkpoints", "__MACOSX/a", "b/@eaDir"):
        shutil.copytree(
            image_directory / "b", image_directory / name, ignore=shutil.ignore_patterns("@*")
        )
    shutil.copy(image_directory / "a/1.png", image_directory / "cover.png")
    (image_directory / "empty").mkdir()
    (image_directory / "a/loop").symlink_to(image_directory)
    actual = add_images_and_open().train
    assert (actual.class_names, actual.fingerprint) == (("a", "b"), expected.fingerprint)


def test_workdir_inside_the_data_is_skipped(add_images_and_open, image_directory, workdir):
    expected = add_images_and_open("a/1.png", "b/1.png").train
    shutil.copytree(workdir, image_directory / "runs/tiny")
    (image_directory / "a/run.json").write_text("another program's")
    assert add_images_and_open().train.fingerprint == expected.fingerprint


def test_numbered_classes_are_in_numeric_order(add_images_and_open):
    assert add_images_and_open("10/a.png", "9/a.png").train.class_names == ("9", "10")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_non_utf8_name_is_escaped(add_images_and_open):
    assert add_images_and_open(os.fsdecode(b"caf\xe9/\xe9.png")).train.class_names == ("caf\\xe9",)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png", "2.png", "thumbs/1.png"], "not sorted into classes"),
        (["val/1.png", "test/1.png"], "not sorted into classes"),
        (["a/1.pdf"], r"no images \(only 1 × .pdf"),
        (["bus/1.png", "train/steam/1.png"], "train .*beside bus"),
        (
            ["data/train/a/1.png", "data/val/a/1.png", "figures/1.png"],
            "data contains a training split",
        ),
        (["train.X1/a/1.png", "train.X2/b/1.png", "val.X/a/1.png"], r"train.X1, train.X2"),
        ([f"{name}/images/1.png" for name in ("bullet train", "test tube", "cat")], "beside cat"),
    ],
)
def test_ambiguous_layout_is_rejected(add_images_and_open, names, message):
    with pytest.raises(PGuideError, match=message):
        add_images_and_open(*names)


def test_corrupt_files_are_reported_and_validation_is_cached(
    add_images_and_open, image_directory, monkeypatch
):
    calls = record_decode_calls(monkeypatch, validation)
    first_fingerprint = add_images_and_open("a/1.png", "a/2.jpg", "b/3.png").train.fingerprint
    assert (add_images_and_open().train.fingerprint, len(calls)) == (first_fingerprint, 3)

    Image.effect_noise((200, 200), 50).save(image_directory / "a/2.jpg")
    os.truncate(image_directory / "a/2.jpg", 9000)
    (image_directory / "b/empty.png").touch()
    (image_directory / "b/dangling.png").symlink_to("nowhere")
    Image.new("L", (8, 8)).save(image_directory / "b/new.png")
    with pytest.raises(PGuideError, match=r"3 of 6.*2.jpg .*dangling.png.*empty.png"):
        add_images_and_open()
    for name in ("a/2.jpg", "b/empty.png", "b/dangling.png"):
        (image_directory / name).unlink()
    calls.clear()
    assert add_images_and_open().train.fingerprint != first_fingerprint
    assert not calls


def test_fingerprint_depends_on_content_and_not_on_path(
    add_images_and_open, image_directory, tmp_path
):
    original_fingerprint = add_images_and_open("a/1.bmp", "b/1.bmp").train.fingerprint
    copy = shutil.copytree(image_directory, tmp_path / "copy")
    assert open_dataset(str(copy), 8, 1).train.fingerprint == original_fingerprint
    Image.new("L", (9, 20), 99).save(image_directory / "a/1.bmp")
    assert add_images_and_open().train.fingerprint != original_fingerprint


def test_cached_images_are_decoded_once(add_images_and_open, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_CACHE_BYTES", 2 * 64)
    source = add_images_and_open("a/1.png", "a/2.png", "a/3.png").train
    calls = record_decode_calls(monkeypatch, decoding)
    assert (
        read_classes_and_pixels(source)
        == read_classes_and_pixels(source)
        == [("a", 0), ("a", 10), ("a", 20)]
    )
    assert len(calls) == 4


def test_unusual_reference_images_load(reference_data):
    for channels in (1, 3):
        data = open_dataset(str(reference_data / "odd_images"), 24, channels)
        assert read_all_examples(data.train)["image"].shape == (33, 24, 24, channels)


@pytest.mark.slow
def test_folder_config_preserves_class_names(
    add_images_and_open, image_directory, tmp_path, monkeypatch, assert_rejected
):
    monkeypatch.chdir(tmp_path)
    assert_rejected(["train", "--config=folder"], "--config.data.source")
    nfd_name = unicodedata.normalize("NFD", "café")
    add_images_and_open(f"{nfd_name}/1.png", "tench, a fish/1.png")
    overrides = ("data.image_size=8", "model.width=8", "train.steps=2", "train.batch_size=2")
    flags = [
        f"--config.{flag}"
        for flag in (*overrides, "model.multipliers=1", f"data.source={image_directory}")
    ]
    assert main(["train", "--config=folder", "--config.model.attention_at=", *flags]) == 0

    model = pguide_jax.load("runs/folder")
    assert not Run.read_json(tmp_path / "runs/folder").settings.data.flip
    assert model.class_names == ["café", "tench, a fish"]
    np.testing.assert_array_equal(model.prior(["café", nfd_name]), model.prior([0, 0]))
    assert main(["sample", "--model=runs/folder", "--labels=tench, a fish", "--out=a.npz"]) == 0
    assert (np.load("a.npz")["arr_1"] == 1).all()
