"""The ridge regression and the mixture of vector conditions."""

import jax
import numpy as np

from pguide_jax.flow.mixture import fit_mixture
from pguide_jax.flow.regression import VectorMoments


def fit_regression(vectors, states):
    moments = VectorMoments(vectors.shape[1], states.shape[1:])
    for indices in np.array_split(np.arange(len(states)), 3):
        moments.add_batch(states[indices], states[indices] ** 2, vectors[indices])
    return moments.solve_regression()


def test_one_hot_vectors_give_the_class_means():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=3_000)
    states = rng.normal(labels[:, None, None], [0.1, 0.3], (3_000, 4, 2))
    fit = fit_regression(np.eye(3)[labels], states)
    expected = np.stack([states[labels == label].mean(axis=0) for label in range(3)])
    np.testing.assert_allclose(fit.intercept + fit.slopes, expected, atol=1e-3)
    np.testing.assert_allclose(fit.residual_std, (states - expected[labels]).std(0), rtol=0.01)
    np.testing.assert_allclose([fit.mean, fit.std], [states.mean(0), states.std(0)])


def test_the_shared_std_is_the_error_on_new_examples_with_more_elements_than_examples():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(4_100, 5)) @ rng.normal(size=(5, 200)) / 2
    vectors += rng.normal(0, 0.3, vectors.shape)
    states = vectors[:, :30] + rng.normal(0, 0.5, (4_100, 30))
    fit = fit_regression(vectors[:100], states[:100])
    error = (fit.intercept + vectors[100:] @ fit.slopes - states[100:]).std()
    assert error < 0.6 * states.std()
    np.testing.assert_allclose(fit.residual_std.mean(), error, rtol=0.1)


def test_the_mixture_reproduces_groups_but_no_individual_vector():
    rng = np.random.default_rng(0)
    is_second = np.arange(400) % 4 == 0
    vectors = np.column_stack([20.0 * is_second, rng.normal(size=400)]).astype(np.float32)
    mixture = fit_mixture(vectors, component_count=40, min_component_size=10)
    samples = jax.vmap(mixture.sample_vector)(jax.random.split(jax.random.key(0), 4_000))
    assert set(samples[:, 0].tolist()) == {0, 20}
    np.testing.assert_allclose(samples.mean(axis=0), vectors.mean(axis=0), atol=0.4)
    np.testing.assert_allclose(samples.std(axis=0), vectors.std(axis=0), rtol=0.05)
    assert (400 * mixture.probabilities[mixture.probabilities > 0]).round().min() >= 10
