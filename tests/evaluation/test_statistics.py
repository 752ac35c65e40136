"""Metric formulas, compared with closed forms and brute-force computations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pguide_jax.data.image_sets import ImageSet, create_proportional_labels, rechunk_images
from pguide_jax.evaluation import pairs
from pguide_jax.evaluation.cost import count_flops
from pguide_jax.evaluation.features import FeatureExtractor, summarize_features
from pguide_jax.evaluation.statistics import (
    Statistics,
    compute_frechet_distance,
    compute_inception_score,
)

RNG = np.random.default_rng(0)


def test_the_frechet_distance_of_gaussians_in_the_plane():
    a, b = np.array([[2, 0.9], [0.9, 1]]), np.array([[0.5, -0.3], [-0.3, 3]])
    # For a 2×2 matrix M, tr √M = √(tr M + 2√det M).
    root = np.sqrt(np.trace(a @ b) + 2 * np.sqrt(np.linalg.det(a @ b)))
    actual = compute_frechet_distance(
        Statistics(np.array([1, 2]), a), Statistics(np.array([4, 6]), b)
    )
    assert actual == pytest.approx(25 + np.trace(a + b) - 2 * root)


def test_the_frechet_distance_with_fewer_images_than_features():
    x = RNG.normal(size=(5, 100))
    a, b = (Statistics(np.zeros(100), np.cov(scale * x.T)) for scale in (1, 3))
    assert compute_frechet_distance(a, a) == pytest.approx(0, abs=1e-3)
    assert compute_frechet_distance(a, b) == pytest.approx(4 * np.trace(a.covariance), rel=1e-5)


def test_the_inception_score_counts_confident_classes_within_each_split():
    confident_logits = 1e3 * np.eye(10, dtype=np.float32)
    assert compute_inception_score(np.tile(confident_logits, (1000, 1))) == pytest.approx(10)
    assert compute_inception_score(np.repeat(confident_logits, 1000, axis=0)) == pytest.approx(5)
    assert compute_inception_score(np.zeros((7, 10))) == pytest.approx(1)
    assert compute_inception_score(np.tile(confident_logits, (501, 1))[:5001]) == pytest.approx(
        10, rel=1e-3
    )


def test_precision_detects_outliers_and_recall_detects_a_missing_mode():
    near, far = RNG.normal(size=(2, 600, 2)).astype(np.float32)
    combined = np.concatenate([near, far + 100])
    assert pairs.compute_precision_and_recall(near, pairs.Manifold(combined)) == (1, 0.5)
    assert pairs.compute_precision_and_recall(combined, pairs.Manifold(near)) == (0.5, 1)


def test_the_kernel_distance_is_the_unbiased_estimate():
    a, b = RNG.normal(size=(30, 5)), RNG.normal(0.5, 1, size=(20, 5))

    def average_kernel(x, y):
        kernel = (x @ y.T / 5 + 1) ** 3
        return kernel[~np.eye(len(x), dtype=bool)].mean() if x is y else kernel.mean()

    expected = average_kernel(a, a) + average_kernel(b, b) - 2 * average_kernel(a, b)
    assert pairs.compute_kernel_distance(a.astype("f4"), b.astype("f4")) == pytest.approx(
        expected, 1e-4
    )


def test_a_summary_has_statistics_of_all_images_and_outputs_of_a_subset():
    pixels = RNG.integers(0, 256, (301, 1, 1, 3), np.uint8)
    images = ImageSet(301, (1, 1, 3), lambda: np.split(pixels, [1, 200, 200, 290]))
    extractor = FeatureExtractor({}, lambda x: {"features": x[:, 0, 0].astype(np.float32) + 1e6})
    (summary,) = summarize_features(images, [extractor], 50, "")
    flat = pixels[:, 0, 0].astype(float)
    np.testing.assert_allclose(summary.statistics["features"].mean, flat.mean(axis=0) + 1e6)
    np.testing.assert_allclose(summary.statistics["features"].covariance, np.cov(flat.T))
    assert len(set(summary.indices)) == 50 and summary.indices.max() > 250
    np.testing.assert_array_equal(summary.outputs["features"], flat[summary.indices] + 1e6)


@given(st.lists(st.integers(0, 9), max_size=8), st.integers(1, 7))
def test_rechunking_preserves_every_example_in_order(sizes, size):
    indices = np.arange(sum(sizes))
    chunks = list(rechunk_images(np.split(indices, np.cumsum(sizes)), size))
    assert [index for chunk in chunks for index in chunk] == list(indices)
    assert all(len(chunk) == size for chunk in chunks[:-1]) and all(map(len, chunks))


@given(st.lists(st.integers(0, 500), min_size=1, max_size=9).filter(any), st.integers(1, 300))
def test_labels_have_the_class_proportions_of_the_data(counts, count):
    actual = np.bincount(create_proportional_labels(counts, count), minlength=len(counts))
    assert actual.sum() == count and not actual[np.equal(counts, 0)].any()
    assert np.abs(actual - count * np.array(counts) / sum(counts)).max() < 2


def test_labels_cycle_through_classes_of_equal_size():
    np.testing.assert_array_equal(create_proportional_labels([50] * 10, 2003), np.arange(2003) % 10)


def test_flops_count_every_scan_iteration_and_grouped_convolutions():
    x = jnp.zeros((3, 5))
    scan_flops = count_flops(
        lambda w: jax.lax.scan(lambda h, w: (h @ w, None), x, w), np.zeros((7, 5, 5))
    )
    assert scan_flops == 7 * 2 * 3 * 5 * 5
    conv, image = nn.Conv(12, (3, 3), feature_group_count=2), jnp.zeros((1, 8, 8, 4))
    assert count_flops(conv.init_with_output, jax.random.key(0), image) == 2 * 64 * 12 * 9 * 2
