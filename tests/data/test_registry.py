"""Selecting a data format, and the embedded data."""

import types

import numpy as np
import pytest
from helpers import read_all_examples

from pguide_jax import PGuideError
from pguide_jax.data import registry
from pguide_jax.data.registry import open_dataset
from pguide_jax.data.sources.points import create_two_clusters


def test_table_entry_adds_a_format(monkeypatch):
    expected = create_two_clusters()
    data_format = types.SimpleNamespace(
        DESCRIPTION="custom:NAME",
        can_open=lambda source: source.startswith("custom:"),
        open_source=lambda source, size, channels, settings: expected,
    )
    monkeypatch.setattr(registry, "DATA_FORMATS", (data_format, *registry.DATA_FORMATS))
    assert open_dataset("custom:points", 8, 1) is expected
    with pytest.raises(PGuideError, match="custom:NAME"):
        open_dataset("absent", 8, 1)


def test_empty_source_and_compressed_archive_are_rejected(tmp_path):
    with pytest.raises(PGuideError, match=r"data\.source"):
        open_dataset("", 8, 1)
    (tmp_path / "images.tar.gz").touch()
    with pytest.raises(PGuideError, match=r"Unsupported.*images\.tar\.gz"):
        open_dataset(str(tmp_path / "images.tar.gz"), 8, 1)


def test_built_in_name_precedes_a_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two_clusters").mkdir()
    (tmp_path / "two_clusters/latents.json").touch()
    assert registry.find_latent_manifest("two_clusters") is None
    assert "point" in open_dataset("two_clusters", 8, 1).train[0]


def test_mnist_subset_is_balanced():
    data = open_dataset("mnist_subset", 28, 1)
    assert data.train.class_counts == (1000,) * 10
    assert data.train.class_names == tuple("0123456789")
    assert np.bincount(read_all_examples(data.held_out)["label"]).tolist() == [200] * 10


def test_mnist_subset_matches_mnist(reference_data):
    data = open_dataset("mnist_subset", 28, 1)
    with np.load(reference_data / "mnist.npz") as mnist:
        for split, source in (("train", data.train), ("test", data.held_out)):
            batch = read_all_examples(source)
            images, labels = mnist[f"x_{split}"], mnist[f"y_{split}"]
            for digit in range(10):
                np.testing.assert_array_equal(
                    batch["image"][batch["label"] == digit],
                    images[labels == digit][: len(source) // 10],
                )
