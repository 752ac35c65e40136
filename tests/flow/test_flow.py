"""The functions of `flow/`, against closed forms."""

from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pguide_jax.config.solvers import SOLVER_COSTS, SolverName, create_time_grid
from pguide_jax.flow.fields import create_cfg_field
from pguide_jax.flow.flow_map import solve_flow_map
from pguide_jax.flow.gaussian import Gaussian, compute_excess_nll, steer_gaussian
from pguide_jax.flow.moments import ClassMoments
from pguide_jax.flow.path import compute_flow_matching_loss, interpolate_path, sample_times
from pguide_jax.flow.solvers import SOLVERS


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def create_gaussian(mean, std):
    return Gaussian(jnp.array(mean, float), jnp.array(std, float))


@given(w=st.floats(0, 1.5), seed=st.integers(0, 1000))
def test_steering_is_equation_9(w, seed):
    rng = np.random.default_rng(seed)
    mu_y, mu_null, noise = rng.normal(size=(3, 5))
    sigma_y, sigma_null = rng.uniform(0.5, 1, size=(2, 5))
    pair = create_gaussian(mu_y, sigma_y), create_gaussian(mu_null, sigma_null)

    mean = mu_null + w * (mu_y - mu_null)
    np.testing.assert_allclose(
        steer_gaussian(*pair, w, min_std=0.01).transform_noise(noise),
        mean + (sigma_null + w * (sigma_y - sigma_null)) * noise,
    )
    np.testing.assert_allclose(  # Eq. 68
        steer_gaussian(*pair, w, min_std=0.01, mean_only=True).transform_noise(noise),
        mean + sigma_y * noise,
    )


def test_steering_clips_a_negative_std_to_min_std():
    steered = steer_gaussian(
        create_gaussian([0], [0.1]), create_gaussian([0], [0.9]), 2.0, min_std=0.05
    )
    assert steered.std == 0.05


def test_excess_nll_is_equation_6_minus_its_minimum():
    x = np.random.default_rng(0).exponential(size=(500, 3))  # deliberately non-Gaussian
    data, model = create_gaussian(x.mean(0), x.std(0)), create_gaussian([0, 1, 2], [0.5, 1, 3])

    def compute_nll(gaussian):
        mean, std = gaussian
        return np.mean((x - mean) ** 2 / (2 * std**2) + np.log(std**2) / 2, axis=0)

    np.testing.assert_allclose(
        compute_excess_nll(model, data), compute_nll(model) - compute_nll(data)
    )


def test_moments_table_has_each_class_and_the_null_label():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 300, p=[0.7, 0.2, 0.1])
    x = rng.normal(labels[:, None], 1 + labels[:, None], (300, 4))
    moments = ClassMoments(3, (4,))
    for indices in np.array_split(np.arange(300), 7):
        moments.add_batch(x[indices], x[indices] ** 2, labels[indices])

    table = moments.compute_table(min_std=0.01, min_class_size=10)
    groups = [x[labels == k] for k in range(3)] + [x]
    np.testing.assert_allclose(table.mean, [group.mean(0) for group in groups])
    np.testing.assert_allclose(table.std, [group.std(0) for group in groups])


def test_moments_clip_constant_classes_and_shrink_small_classes():
    moments = ClassMoments(3, (1,))
    x = np.array([[0.0]] * 9 + [[10.0]])
    moments.add_batch(x, x**2, np.array([0] * 9 + [1]))
    table = moments.compute_table(min_std=0.05, min_class_size=4)
    # The data has mean 1 and mean square 10. Class 1 is one 10 and three pseudo-examples;
    # class 2 is empty.
    np.testing.assert_allclose(table.mean[:, 0], [0, 13 / 4, 1, 1])
    np.testing.assert_allclose(table.std[:, 0], [0.05, np.sqrt(130 / 4 - (13 / 4) ** 2), 3, 3])


def test_path_connects_prior_to_data_and_its_derivative_has_zero_loss():
    z, x_1 = np.random.default_rng(0).normal(size=(2, 2, 3))
    t = jnp.array([0.0, 1.0])
    x_t, slope = jax.jvp(lambda t: interpolate_path(z, x_1, t), (t,), (jnp.ones(2),))
    np.testing.assert_allclose(x_t, [z[0], x_1[1]])
    assert compute_flow_matching_loss(slope, z, x_1) == pytest.approx(0)
    assert compute_flow_matching_loss(slope + 2, z, x_1) == pytest.approx(4)


@pytest.mark.parametrize(
    ("distribution", "quartiles"),
    [("uniform", [0.25, 0.5, 0.75]), ("logit_normal", [0.3375, 0.5, 0.6625])],
)
def test_times_follow_their_distribution(distribution, quartiles):
    t = sample_times(jax.random.key(0), 50_000, distribution)
    np.testing.assert_allclose(np.quantile(t, [0.25, 0.5, 0.75]), quartiles, atol=0.01)


def test_cfg_is_equation_3_on_all_channels_in_one_call():
    batch_sizes = []

    def compute_velocity(x, t, y):
        batch_sizes.append(len(x))
        return x * y[:, None] + t[:, None]

    x, y, null = jnp.arange(12.0).reshape(3, 4), jnp.array([1.0, 2, 3]), jnp.full(3, 7.0)
    v = create_cfg_field(compute_velocity, y, null, 2.5)(x, 0.25)
    np.testing.assert_allclose(v, x * (7 + 2.5 * (y[:, None] - 7)) + 0.25)
    assert batch_sizes == [6]


@pytest.mark.parametrize("grid_exponent", [1, 2], ids=["uniform grid", "non-uniform grid"])
@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("ab2", 2), ("heun", 2)])
def test_order_of_convergence(solver, order, grid_exponent):
    mean, std = 2.0, 0.3

    def compute_field(x, t):
        """The exact flow from N(0, 1) to N(mean, std²), which maps z to mean + std·z."""
        return mean + (t * std**2 - (1 - t)) / ((1 - t) ** 2 + (t * std) ** 2) * (x - t * mean)

    z = jnp.array([-1.5, 0.4, 1.0])
    errors = [
        np.abs(
            SOLVERS[solver](compute_field, z, jnp.linspace(0, 1, n + 1) ** grid_exponent)[0]
            - mean
            - std * z
        ).max()
        for n in (256, 512, 1024)
    ]
    np.testing.assert_allclose(-np.diff(np.log2(errors)), order, atol=0.1)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("name", get_args(SolverName))
def test_declared_cost_matches_the_field_evaluations(name, steps):
    actual_times = []

    def record_evaluation(x, t, *_):
        actual_times.append(float(np.ravel(t)[0]))
        return x

    solver = solve_flow_map if name == "flow_map" else SOLVERS[name]
    times = create_time_grid(steps, shift=3)
    with jax.disable_jit():
        solver(record_evaluation, jnp.ones((1, 2)), jnp.asarray(times))
    assert sorted(actual_times) == sorted(SOLVER_COSTS[name].compute_evaluation_times(times))
