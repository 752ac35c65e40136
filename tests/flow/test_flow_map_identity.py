"""The flow-map objective in float64, on Gaussians, whose flow map has a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pguide_jax.config.solvers import create_time_grid
from pguide_jax.flow.flow_map import (
    compute_adaptive_loss,
    compute_target,
    sample_intervals,
    sample_scales,
    solve_flow_map,
)

PRIOR_MEAN, PRIOR_STD = np.array([0.3, -0.2]), np.array([1.0, 0.6])
DATA_MEAN, DATA_STD = np.array([2.0, -1.0]), np.array([0.2, 1.5])
X = np.random.default_rng(0).normal(size=(4, 2))
T, R = np.array([0.0, 0.0, 0.3, 0.6]), np.array([1.0, 0.5, 0.9, 1.0])


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def compute_marginal(t):
    t = t[:, None]
    return (1 - t) * PRIOR_MEAN + t * DATA_MEAN, jnp.hypot((1 - t) * PRIOR_STD, t * DATA_STD)


def compute_velocity(x, t):
    """Return E[x₁ − z | x_t = x], by linear regression."""
    mean, std = compute_marginal(t)
    covariance = t[:, None] * DATA_STD**2 - (1 - t[:, None]) * PRIOR_STD**2
    return DATA_MEAN - PRIOR_MEAN + covariance / std**2 * (x - mean)


def compute_mean_velocity(x, t, r):
    """The flow preserves the standardized state (x − mean) / std."""
    (mean_t, std_t), (mean_r, std_r) = compute_marginal(t), compute_marginal(r)
    return (mean_r + std_r / std_t * (x - mean_t) - x) / (r - t)[:, None]


def compute_euler_velocity(x, t, r):
    return compute_velocity(x, t)


def compute_target_error(mean_velocity, max_step):
    """Return the target's error in x_r, relative to `mean_velocity`, for each example."""
    target = compute_target(mean_velocity, compute_velocity, X, T, R, max_step)
    return np.abs(target - mean_velocity(X, T, R)).max(axis=1) * (R - T)


def test_the_exact_map_has_the_third_order_local_error_of_the_midpoint_rule():
    coarse, fine = (compute_target_error(compute_mean_velocity, h) for h in (2e-3, 1e-3))
    np.testing.assert_allclose(coarse / fine, 8, rtol=0.05)


def test_a_map_that_ignores_the_end_time_has_a_much_larger_error():
    exact_error = compute_target_error(compute_mean_velocity, 1e-3)
    euler_error = compute_target_error(compute_euler_velocity, 1e-3)
    assert (euler_error > 1000 * exact_error).all()


def test_the_fixed_point_of_the_default_target_is_close_to_the_exact_map():
    def apply_iteration(mean_velocity):
        return lambda x, t, r: compute_target(mean_velocity, compute_velocity, x, t, r)

    mean_velocity = compute_euler_velocity
    initial_error = np.abs(mean_velocity(X, T, R) - compute_mean_velocity(X, T, R)).max()
    for _ in range(9):
        mean_velocity = apply_iteration(mean_velocity)
    final_error = np.abs(mean_velocity(X, T, R) - compute_mean_velocity(X, T, R)).max()
    assert final_error < 0.02 * initial_error


@pytest.mark.parametrize("length", [0, 0.1])
def test_the_target_of_a_short_interval_is_the_velocity_at_its_midpoint(length):
    def get_constant_velocity(x, t, r):
        return np.ones_like(x)

    target = compute_target(get_constant_velocity, compute_velocity, X, T, T + length)
    np.testing.assert_allclose(target, compute_velocity(X + length / 2, T + length / 2))


def test_a_short_target_with_an_euler_midpoint_is_independent_of_the_student():
    def get_wrong_velocity(x, t, r):
        return np.full_like(x, 100)

    target = compute_target(
        get_wrong_velocity, compute_velocity, X, T, T + 0.1, uses_euler_midpoint=True
    )
    midpoint = X + 0.05 * compute_velocity(X, T)
    np.testing.assert_allclose(target, compute_velocity(midpoint, T + 0.05))


def test_the_gradient_does_not_pass_through_the_target():
    def sum_target(gain):
        def scale_mean_velocity(x, t, r):
            return gain * compute_mean_velocity(x, t, r)

        return compute_target(scale_mean_velocity, compute_velocity, X, T, R).sum()

    assert sum_target(1.0) != sum_target(2.0)
    assert jax.grad(sum_target)(1.0) == 0


def test_the_loss_weights_each_example_by_its_own_error():
    weights = (np.mean(X**2, axis=1, keepdims=True) + 1e-3) ** -0.5
    np.testing.assert_allclose(jax.grad(compute_adaptive_loss)(X), 2 * X * weights / X.size)


@pytest.mark.parametrize(("steps", "shift"), [(1, 1), (2, 1), (4, 3)])
def test_the_exact_map_is_solved_exactly_on_any_grid(steps, shift):
    z = PRIOR_MEAN + PRIOR_STD * X
    x_1, _ = solve_flow_map(compute_mean_velocity, z, create_time_grid(steps, shift))
    np.testing.assert_allclose(x_1, DATA_MEAN + DATA_STD * X, atol=1e-12)


def test_training_times_and_scales_include_their_bounds():
    t, r = map(np.asarray, sample_intervals(jax.random.key(0), 20_000))
    assert ((t >= 0) & (t <= r) & (r <= 1)).all()
    assert np.mean(r == t) == pytest.approx(0.1, abs=0.01)
    # Each step of these grids is trained, and so is each interval that its target depends on.
    for steps in (1, 2, 4):
        for start in np.arange(8) / 8:
            end = (np.floor(start * steps) + 1) / steps
            assert np.mean((t == start) & (r == end)) > 0.02
    assert np.mean((t * 8 % 1 > 0) & (r > t)) > 0.1
    w = np.asarray(sample_scales(jax.random.key(0), 20_000, 2, 8))
    np.testing.assert_allclose(np.quantile(w, [0, 0.14, 0.5, 0.86, 1]), [2, 2, 4, 8, 8], rtol=0.02)
