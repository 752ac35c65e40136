"""Batches, views and the conversion to model space."""

import itertools

import numpy as np
import pytest
from helpers import assert_trees_equal, read_all_examples

from pguide_jax.data.pipeline import (
    iterate_ordered_batches,
    iterate_selected_batches,
    iterate_shuffled_batches,
)
from pguide_jax.data.source import read_examples, stack_examples
from pguide_jax.data.sources.arrays import ArraySource
from pguide_jax.data.sources.points import PointSource
from pguide_jax.data.transforms import to_model_space, to_pixels
from pguide_jax.data.views import relabel_source, select_examples
from pguide_jax.io.checksums import compute_cache_key

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
LABELS = np.array([2, 0, 1, 1, 0, 2], np.int32)
CLASS_NAMES = ("a", "b", "c")
SOURCES = {
    "images": ArraySource(IMAGES, LABELS, CLASS_NAMES, 8, 3),
    "resized images": ArraySource(IMAGES, LABELS, CLASS_NAMES, 4, 1),
    "points": PointSource(np.arange(12, dtype=np.float32).reshape(6, 2), LABELS, CLASS_NAMES),
}


@pytest.mark.parametrize("name", SOURCES)
def test_batch_read_equals_single_reads(name):
    source, indices = SOURCES[name], np.array([2, 0, 2])
    relabeled = relabel_source(source, ("x", "y"), [1, None, 0])
    for view in (source, relabeled, select_examples(relabeled, np.array([3, 1, 0]))):
        actual, expected = read_examples(view, indices), stack_examples(view, indices)
        assert actual.keys() == expected.keys()
        for key in expected:
            np.testing.assert_array_equal(actual[key], expected[key], strict=True)


def test_views_select_and_relabel_examples():
    relabeled = relabel_source(SOURCES["images"], ("x", "y"), [1, None, 0])
    expected = {"image": IMAGES[[0, 1, 4, 5]], "label": np.array([0, 1, 1, 0])}
    assert_trees_equal(read_all_examples(relabeled), expected)
    assert (relabeled.class_counts, relabeled.labels.tolist()) == ((2, 2), [0, 1, 1, 0])
    subset = select_examples(relabeled, np.array([1, 2]))
    assert (subset.class_names, subset.class_counts) == (("x", "y"), (0, 2))


def test_view_fingerprints_keep_their_stored_inputs():
    source = SOURCES["images"]
    relabeled = relabel_source(source, ("x", "y"), [1, None, 0])
    assert relabeled.fingerprint == compute_cache_key(source.fingerprint, [1, -1, 0])
    subset = select_examples(source, np.array([1, 4]))
    assert subset.fingerprint == compute_cache_key(source.fingerprint, [1, 4])


def test_ordered_and_selected_batches_end_with_a_partial_batch():
    def get_labels(batches):
        return [batch["label"].tolist() for batch in batches]

    source = SOURCES["images"]
    assert get_labels(iterate_ordered_batches(source, 4)) == [[2, 0, 1, 1], [0, 2]]
    assert get_labels(iterate_ordered_batches(source, 4, batch_indices=[1])) == [[0, 2]]
    assert get_labels(iterate_selected_batches(source, np.array([0, 1, 3]), 2)) == [[2, 0], [1]]


def test_model_space_round_trip_is_exact():
    pixels = np.arange(256, dtype=np.uint8)
    assert to_model_space(pixels)[[0, -1]].tolist() == [-1, 1]
    np.testing.assert_array_equal(to_pixels(to_model_space(pixels)), pixels)


def test_batches_cover_each_epoch_and_depend_only_on_seed_and_step():
    source = PointSource(np.zeros((20, 2), np.float32), np.arange(20, dtype=np.int32), ("",) * 20)

    def read_labels(seed, first_step, batch_count):
        batches = itertools.islice(
            iterate_shuffled_batches(source, 8, seed, first_step), batch_count
        )
        return np.concatenate([batch["label"] for batch in batches]).tolist()

    order = read_labels(0, 0, 5)
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20))
    assert order[:20] != order[20:]
    assert read_labels(0, 2, 3) == order[16:]
    assert read_labels(2**32 - 1, 0, 5) != order
