"""The log-likelihood, against the closed forms of Gaussians and their mixtures."""

import jax
import mixtures
import numpy as np
import pytest
from analytic_models import create_mixture_model
from helpers import create_zero_velocity_model, replace_spec
from jax.scipy.stats import norm

from pguide_jax import PGuideError
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.main import main

LABELS = np.array([0, 0, 1, 1, 2, 2])
POINTS = np.float32([[2, 1], [0.5, 2], [-1, 0.5], [0, -1], [1.5, 0.5], [-1, 1]])


def compute_exact_log_density(points, labels):
    return jax.jit(jax.vmap(mixtures.compute_log_density, (0, None, 0)))(points, 1.0, labels)


@pytest.mark.parametrize("learned_prior", [False, True])
def test_the_exact_divergence_gives_the_mixture_density(learned_prior):
    # The stored defaults must not apply.
    defaults = SampleSettings(steps=2, w_cfg=3)
    model = replace_spec(create_mixture_model(learned_prior), sampling=defaults)
    expected = compute_exact_log_density(POINTS, LABELS)
    np.testing.assert_allclose(model.compute_log_likelihood(POINTS, LABELS), expected, atol=0.03)


def test_hutchinsons_estimate_is_unbiased():
    model, points = create_mixture_model(), POINTS[[2] * 6]
    estimates = [model.compute_log_likelihood(points, 1, probes=1, seed=seed) for seed in range(50)]
    standard_error = np.std(estimates) / np.sqrt(np.size(estimates))
    error = np.mean(estimates) - compute_exact_log_density(POINTS, LABELS)[2]
    assert standard_error > 1e-4
    assert abs(error) < 4 * standard_error + 0.01


def test_bits_per_dimension_equal_those_of_a_discretized_gaussian(plain_model):
    def double_states(field, context):  # The samples are N(0, 2²).
        return lambda x, t: x / (1 + t)

    images = np.random.default_rng(0).integers(256, size=(2, 8, 8, 1), dtype=np.uint8)
    lower, upper = (norm.cdf((images + d) / 127.5 - 1, scale=2) for d in (-0.5, 0.5))
    expected = -np.log2(upper - lower).mean(axis=(1, 2, 3))
    model = create_zero_velocity_model(plain_model)
    actual = model.compute_bits_per_dimension(images, 0, wrap_field=double_states)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_images_are_dequantized_within_their_bins(plain_model):
    model, black = create_zero_velocity_model(plain_model), np.zeros((200, 8, 8, 1), np.uint8)
    values = model.compute_log_likelihood(black, 0, steps=1)
    # The log density has the slope 1 at x = −1, and each offset is uniform on ±1/255.
    np.testing.assert_allclose(values.mean(), 64 * norm.logpdf(-1), atol=0.005)
    np.testing.assert_allclose(values.std(), np.sqrt(64 / 3) / 255, rtol=0.15)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"probes": 0}, "probes"),
        ({"sde_noise": 1}, "sde_noise"),
        ({"x_1": POINTS[:, :1]}, "x_1"),
        ({"x_1": POINTS * np.nan}, "x_1"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, pattern):
    with pytest.raises(PGuideError, match=pattern):
        create_mixture_model().compute_log_likelihood(**{"x_1": POINTS, "labels": 0} | arguments)


def test_bits_per_dimension_need_pixels(plain_model):
    with pytest.raises(PGuideError, match="compute_log_likelihood"):
        create_mixture_model().compute_bits_per_dimension(POINTS, 0)
    with pytest.raises(PGuideError, match=r"images.*uint8"):
        plain_model.compute_bits_per_dimension(np.zeros((1, 8, 8, 1)), 0)


def test_the_command_gives_real_images_a_higher_likelihood_than_noise(
    workdir, synthetic_dataset_path, tmp_path
):
    data, path = np.load(synthetic_dataset_path), tmp_path / "images.npz"
    noise = np.random.default_rng(0).integers(256, size=(2, 8, 8, 1), dtype=np.uint8)
    np.savez(path, np.concatenate([data["x_test"][:2], noise]), np.tile(data["y_test"][:2], 2))
    flags = [f"--model={workdir}", f"--images={path}", f"--out={tmp_path / 'values.npz'}"]
    assert main(["likelihood", *flags, "--steps=10"]) == 0
    bits = np.load(tmp_path / "values.npz")["bits_per_dimension"]
    assert bits[:2].max() < 8 < bits[2:].min()
