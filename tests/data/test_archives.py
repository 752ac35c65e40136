"""Zip archives, WebDataset shards, Parquet files, and a mock of the Hugging Face Hub."""

import json
import os
import zipfile
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from dataset_files import (
    EXPECTED,
    INDICES,
    LABELS,
    PNGS,
    open_data,
    read_labels,
    write_parquet,
    write_tar,
    write_zip,
)
from image_files import encode_png, write_files

from pguide_jax import PGuideError
from pguide_jax.data import file_stores
from pguide_jax.data.sources import webdataset
from pguide_jax.storage.data_locations import find_location

CLASS_FILES = {f"{LABELS[index]}/{index}.png": png for index, png in enumerate(PNGS)}
FLAT_FILES = {f"{index}.png": png for index, png in enumerate(PNGS)}
CSV = "file_name,label\n" + "".join(f"{i}.png,{label}\n" for i, label in enumerate(LABELS))


@pytest.fixture
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
    return directory


def count_copied_bytes(cache_directory):
    return sum(path.stat().st_size for path in cache_directory.rglob("*.bin"))


@pytest.mark.parametrize("prefix", ["", "pets/", "pets\\"])
@pytest.mark.parametrize("files", [CLASS_FILES, FLAT_FILES, FLAT_FILES | {"metadata.csv": CSV}])
def test_zip_equals_its_directory(tmp_path, files, prefix):
    expected = open_data(write_files(tmp_path / "pets", files)).train
    members = {prefix + name: content for name, content in reversed(files.items())}
    path = write_zip(tmp_path / "pets.zip", members | {"__MACOSX/._0.png": "", "empty/": ""})
    actual = open_data(path).train
    assert read_labels(actual) == read_labels(expected)
    assert actual.fingerprint == expected.fingerprint


def test_zip_names_in_utf_8_need_no_flag(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"cafXX/1.png": PNGS[0], "tea/1.png": PNGS[1]})
    path.write_bytes(path.read_bytes().replace(b"cafXX", "café".encode()))
    assert open_data(path).train.class_names == ("café", "tea")


@pytest.mark.parametrize("name", ["../a.png", "/a.png", "cat\\..\\..\\a.png", "C:/a.png"])
def test_zip_member_outside_the_archive_is_rejected(tmp_path, name):
    with pytest.raises(PGuideError, match=r"a\.png"):
        open_data(write_zip(tmp_path / "a.zip", CLASS_FILES | {name: PNGS[0]}))
    assert [path.name for path in tmp_path.iterdir()] == ["a.zip"]


def test_decompression_bombs_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(file_stores, "_MIN_BOMB_BYTES", 2**18)
    noise = np.random.default_rng(0).bytes(2**16)
    paths = [
        write_zip(tmp_path / "member.zip", {"a/1.png": bytes(2**20), "a/2.png": noise}),
        write_zip(tmp_path / "total.zip", {f"a/{i}.png": bytes(2**17) for i in range(8)}),
        write_parquet(tmp_path / "pages.parquet", [bytes(2**20)] * 8, compression="zstd"),
        write_parquet(tmp_path / "dictionary.parquet", [noise] * 200, {}),
    ]
    for path in paths:
        with pytest.raises(PGuideError, match="bomb"):
            open_data(path)


def test_corrupt_zip_member_is_named(tmp_path):
    path = write_zip(tmp_path / "a.zip", CLASS_FILES, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(PNGS[3], bytes(len(PNGS[3]))))
    with pytest.raises(PGuideError, match=r"a\.zip/dog/3\.png"):
        open_data(path)


def test_zip_member_is_not_expanded_past_its_declared_size(tmp_path):
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("1.png", PNGS[0] + bytes(2**20))
        archive.getinfo("1.png").file_size = len(PNGS[0])
    with pytest.raises(PGuideError, match=r"1\.png"):
        open_data(path)


def test_other_zip_compression_is_rejected(tmp_path):
    with pytest.raises(PGuideError, match="compression"):
        open_data(write_zip(tmp_path / "a.zip", CLASS_FILES, zipfile.ZIP_BZIP2))


def list_members(indices, field="cls"):
    members = {}
    for index in indices:
        label = str(INDICES[index]) if field == "cls" else json.dumps({"label": LABELS[index]})
        members |= {f"{index}.png": PNGS[index], f"{index}.{field}": label, f"{index}.txt": "a pet"}
    return members


def test_webdataset_shards_are_read_in_place(tmp_path, cache_directory, monkeypatch):
    write_tar(tmp_path / "pets-train-00.tar", list_members(range(3), "json"))
    write_tar(tmp_path / "pets-train-01.tar", list_members(range(3, 6), "json"))
    write_tar(tmp_path / "pets-val-00.tar", list_members(range(6, 8), "json"))
    data = open_data(tmp_path)
    assert read_labels(data.train) | read_labels(data.held_out) == EXPECTED
    assert (len(data.held_out), count_copied_bytes(cache_directory)) == (2, 0)

    monkeypatch.setattr(webdataset, "_index_shard", mock.Mock(side_effect=AssertionError))
    pattern = tmp_path / "pets-train-{00..01}.tar"
    assert open_data(pattern).train.fingerprint == data.train.fingerprint
    assert find_location([pattern]) == str(pattern)
    with pytest.raises(PGuideError, match="train-02"):
        open_data(tmp_path / "pets-train-{00..99999999}.tar")


def test_directory_is_read_as_shards_only_without_images(tmp_path):
    write_tar(tmp_path / "data/a.tar", list_members(range(2)))
    previews = {f"run/previews/{index}.png": PNGS[0] for index in range(20)}
    write_files(tmp_path / "data", previews | {"run/run.json": "", "run/logs/flow": ""})
    assert len(open_data(tmp_path / "data").train) == 2
    (tmp_path / "data/cat").symlink_to("run/previews")
    assert open_data(tmp_path / "data").train.class_counts == (20,)


def test_rewritten_shard_is_indexed_again(tmp_path):
    assert len(open_data(write_tar(tmp_path / "a.tar", list_members(range(2)))).train) == 2
    source = open_data(write_tar(tmp_path / "a.tar", list_members(range(7, -1, -1)))).train
    assert read_labels(source) == dict(enumerate(map(str, INDICES)))


def test_incomplete_webdataset_examples_are_reported(tmp_path, capsys):
    members = list_members(range(8))
    del members["0.png"], members["1.cls"]
    assert read_labels(open_data(write_tar(tmp_path / "a.tar", members)).train).keys() == set(
        range(2, 8)
    )
    messages = capsys.readouterr().err
    assert "no image: 0" in messages
    assert "1.png" in messages


def test_several_image_fields_need_image_column(tmp_path):
    masks = {f"{index}.mask.png": PNGS[0] for index in range(8)}
    path = write_tar(tmp_path / "a.tar", list_members(range(8), "json") | masks)
    with pytest.raises(PGuideError, match="image_column"):
        open_data(path)
    assert read_labels(open_data(path, image_column="png").train) == EXPECTED


@pytest.mark.parametrize("byte_count", [3072, 3072 + 100, 3072 + 520])
def test_truncated_shard_is_rejected(tmp_path, byte_count):
    path = write_tar(tmp_path / "a.tar", list_members(range(8)))
    os.truncate(path, byte_count)
    with pytest.raises(PGuideError, match=r"a\.tar"):
        open_data(path)


def test_tar_of_class_directories_is_not_read_as_unlabeled(tmp_path):
    with pytest.raises(PGuideError, match=r"pets\.tar"):
        open_data(write_tar(tmp_path / "pets.tar", CLASS_FILES))


@pytest.mark.parametrize("use_dictionary", [False, True])
@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_parquet_is_copied_only_if_compressed(
    tmp_path, cache_directory, compression, use_dictionary
):
    options = {"compression": compression, "use_dictionary": use_dictionary, "row_group_size": 3}
    path = write_parquet(tmp_path / "data/train-00000-of-00001.parquet", **options)
    assert read_labels(open_data(tmp_path).train) == EXPECTED
    expected_bytes = 0 if compression == "none" else sum(map(len, PNGS))
    assert count_copied_bytes(cache_directory) == expected_bytes
    next(cache_directory.rglob("*.bin")).unlink()
    assert read_labels(open_data(path).train) == EXPECTED


def test_parquet_with_repeated_images_and_many_pages(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(20, 8, 8, 3), dtype=np.uint8)[rng.integers(20, size=200)]
    options = {"data_page_size": 1000, "write_batch_size": 4, "dictionary_pagesize_limit": 2000}
    pngs = list(map(encode_png, images))
    path = write_parquet(tmp_path / "a.parquet", pngs, {}, compression="none", **options)
    source = open_data(path).train
    np.testing.assert_array_equal([source[index]["image"] for index in range(200)], images)


def test_parquet_keeps_class_order_and_splits(tmp_path):
    names, labels = ("dog", "emu", "cat"), [0 if label == "dog" else 2 for label in LABELS]
    write_parquet(tmp_path / "train-0.parquet", PNGS[:6], {"label": labels[:6]}, names)
    write_parquet(tmp_path / "test-0.parquet", PNGS[:2], {"label": [-1, -1]}, names)
    assert open_data(tmp_path).held_out is None
    write_parquet(tmp_path / "validation-0.parquet", PNGS[6:], {"label": labels[6:]}, names)
    data = open_data(tmp_path)
    assert (data.train.class_names, len(data.held_out)) == (names, 2)
    assert read_labels(data.train) | read_labels(data.held_out) == EXPECTED


def test_several_class_label_columns_need_label_column(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", columns={"coarse": [0] * 8, "fine": INDICES})
    with pytest.raises(PGuideError, match=r"coarse, fine.*label_column"):
        open_data(path)
    assert read_labels(open_data(path, label_column="fine").train) == EXPECTED


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("train-1", {"class_names": ("dog", "cat")}, "train-1"),
        ("train-1", {"columns": {"label": [2] * 8}}, "labels 2"),
        ("train-1", {"images": [None] * 8}, "train-1"),
        ("train-1", {"images": [*PNGS[:7], b"text"]}, "row 7 of .*train-1"),
        ("subset/train-0", {}, "subset"),
    ],
)
def test_invalid_parquet_is_rejected(tmp_path, name, options, message):
    write_parquet(tmp_path / "train-0.parquet")
    write_parquet(tmp_path / f"{name}.parquet", **options)
    with pytest.raises(PGuideError, match=message):
        open_data(tmp_path)


@pytest.fixture
def mock_download(tmp_path, monkeypatch):
    """A mock of the Hub's client, whose snapshot consists of links to blobs, as a real one does."""
    (tmp_path / "snapshot/small").mkdir(parents=True)
    (tmp_path / "snapshot/small/train-0.parquet").symlink_to(write_parquet(tmp_path / "blob"))
    write_files(tmp_path / "snapshot", {"README.md": "", "figure.png": PNGS[0]})
    mock_download = mock.create_autospec(huggingface_hub.snapshot_download)
    mock_download.return_value = str(tmp_path / "snapshot")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock_download)
    return mock_download


@pytest.mark.parametrize(
    ("source", "revision", "patterns"),
    [("hf:me/pets", None, None), ("hf:me/pets/small@refs/pr/1", "refs/pr/1", ["small", "small/*"])],
)
def test_hub_dataset_is_downloaded_and_opened(mock_download, source, revision, patterns):
    assert read_labels(open_data(source).train) == EXPECTED
    mock_download.assert_called_once_with(
        "me/pets", repo_type="dataset", revision=revision, allow_patterns=patterns
    )
    assert find_location([source]) == source


def test_invalid_hub_name_is_rejected(mock_download):
    for source in ("hf:pets", "hf:me/pets/../other"):
        with pytest.raises(PGuideError, match="hf:OWNER/NAME"):
            open_data(source)
    mock_download.assert_not_called()
    with pytest.raises(PGuideError, match="large"):
        open_data("hf:me/pets/large")
    mock_download.side_effect = OSError
    with pytest.raises(PGuideError, match="hf:me/pets"):
        open_data("hf:me/pets")
