"""Guidance and solvers on Gaussian mixtures, in float64."""

import functools

import jax
import jax.numpy as jnp
import mixtures
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from mixtures import LEARNED, NULL, STANDARD

from pguide_jax.config.solvers import create_time_grid
from pguide_jax.flow.fields import (
    create_cfg_field,
    create_classifier_field,
    create_conditional_field,
    create_interval_field,
)
from pguide_jax.flow.gaussian import Gaussian, compute_excess_nll, mix_densities, steer_gaussian
from pguide_jax.flow.linearization import compute_response
from pguide_jax.flow.path import compute_score
from pguide_jax.flow.solvers import SOLVERS, create_euler_maruyama_solver

X = np.random.default_rng(0).normal(size=(8, 2))
LABELS, NULLS = np.arange(8) % 2, np.full(8, NULL)
parametrize_prior = pytest.mark.parametrize(
    "prior", [STANDARD, LEARNED], ids=["standard", "learned"]
)


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def create_exact_field(labels, prior=STANDARD):
    return create_conditional_field(
        functools.partial(mixtures.compute_velocity, prior=prior), labels
    )


def create_exact_classifier_field(base, w):
    shift = jax.vmap(mixtures.compute_data_mean)(LABELS) - mixtures.compute_data_mean(NULL)
    posterior = jax.vmap(mixtures.compute_log_posterior, (0, None, 0))
    return jax.jit(
        create_classifier_field(
            create_exact_field(base), lambda x, t: posterior(x, t, LABELS), w, shift
        )
    )


def compute_exact_score(t, labels, prior):
    return jax.vmap(lambda x, y: jax.grad(mixtures.compute_log_density)(x, t, y, prior))(X, labels)


@pytest.mark.parametrize("w", [1, 3.5])
def test_classifier_guidance_with_the_exact_posterior_is_cfg(w):
    cfg = jax.jit(create_cfg_field(mixtures.compute_velocity, LABELS, NULLS, w))
    for guided in (
        create_exact_classifier_field(NULLS, w),
        create_exact_classifier_field(LABELS, w - 1),
    ):
        for t in (0.0, 1e-4, 0.1, 0.5, 0.9, 1.0):  # At t = 0, the limits must agree.
            np.testing.assert_allclose(guided(X, t), cfg(X, t), atol=1e-10)


@parametrize_prior
def test_score_follows_from_the_conditional_velocity(prior):
    for t in (0.0, 0.3, 0.99):
        actual = compute_score(
            create_exact_field(LABELS, prior)(X, t), X, t, Gaussian(*prior).select_entries(LABELS)
        )
        np.testing.assert_allclose(actual, compute_exact_score(t, LABELS, prior), atol=1e-10)


def test_the_null_velocity_gives_the_score_only_from_the_standard_prior():
    def compute_error(prior):
        actual = compute_score(
            create_exact_field(NULLS, prior)(X, 0.3),
            X,
            0.3,
            Gaussian(*prior).select_entries(LABELS),
        )
        return np.abs(actual - compute_exact_score(0.3, NULLS, prior)).max()

    assert compute_error(STANDARD) < 1e-10
    assert compute_error(LEARNED) > 0.1


def simulate_trajectories(prior, level, steps, sample_count):
    labels, source = np.ones(sample_count, int), Gaussian(*prior).select_entries(1)
    start_key, path_key = jax.random.split(jax.random.key(0))
    z = source.transform_noise(jax.random.normal(start_key, (sample_count, 2)))
    solver = SOLVERS["euler"]
    if level is not None:

        def sample_noise(step):
            return jax.random.normal(jax.random.fold_in(path_key, step), z.shape)

        solver = create_euler_maruyama_solver(source, level, sample_noise)
    return np.asarray(solver(create_exact_field(labels, prior), z, create_time_grid(steps))[1])


@parametrize_prior
def test_the_sde_and_the_ode_reach_the_same_marginals(prior):
    sample_count, final_states = 10_000, []
    ks_threshold = 2 / np.sqrt(sample_count)  # Exact samples exceed it with p = 1/1,500.
    for level in (None, 2.0):
        coarse, fine = (
            simulate_trajectories(prior, level, steps, sample_count) for steps in (4, 128)
        )
        assert mixtures.compute_ks_statistic(coarse[-1], 1, 1, prior) > 2 * ks_threshold
        assert mixtures.compute_ks_statistic(fine[63], 0.5, 1, prior) < ks_threshold
        assert mixtures.compute_ks_statistic(fine[-1], 1, 1, prior) < ks_threshold
        final_states.append(fine[-1])
    assert np.abs(final_states[0] - final_states[1]).mean() > 0.3  # The paths themselves differ.


def test_the_sde_at_level_0_is_the_ode():
    np.testing.assert_allclose(
        simulate_trajectories(LEARNED, 0.0, 5, 8), simulate_trajectories(LEARNED, None, 5, 8)
    )


@pytest.mark.parametrize("solver", ["euler", "ab2", "heun", "sde"])
def test_solvers_converge_exactly_to_a_point_mass(solver):
    def sample_noise(step):
        return jax.random.normal(jax.random.key(step), X.shape)

    solve = SOLVERS.get(solver) or create_euler_maruyama_solver(Gaussian(0, 1), 2, sample_noise)

    def compute_field(x, t):
        return jnp.where(t < 1, (3 - x) / (1 - t), x)  # At t = 1, E[x₁ − z | x₁] is x₁.

    np.testing.assert_allclose(solve(compute_field, X, create_time_grid(6))[0], 3)


@pytest.mark.parametrize("shift", [3, 0.5])
@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("ab2", 2), ("heun", 2)])
def test_solvers_keep_their_order_on_a_shifted_grid(solver, order, shift):
    final_states = [
        SOLVERS[solver](create_exact_field(LABELS), X, create_time_grid(steps, shift))[0]
        for steps in (400, 800, 1600)
    ]
    coarse, fine = np.linalg.norm(np.diff(final_states, axis=0), axis=(1, 2))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.1)


def test_time_shift_matches_stable_diffusion_3():
    noise_level = np.linspace(1, 0, 11)
    np.testing.assert_allclose(1 - create_time_grid(10, 3), 3 * noise_level / (1 + 2 * noise_level))


@given(w=st.floats(-3, 5), seed=st.integers(0, 1000))
def test_distribution_level_cfg_is_p_guide_when_variances_are_equal(w, seed):
    mu_y, mu_null, log_std = np.random.default_rng(seed).normal(size=(3, 4))
    pair = Gaussian(mu_y, np.exp(log_std)), Gaussian(mu_null, np.exp(log_std))
    mixed, uses_fallback = mix_densities(*pair, w, min_std=1e-3)
    np.testing.assert_allclose(mixed, steer_gaussian(*pair, w, min_std=1e-3), atol=1e-12)
    np.testing.assert_allclose(mixed.mean, (1 - w) * mu_null + w * mu_y, atol=1e-12)  # Eq. 65
    assert not uses_fallback.any()


def test_distribution_level_cfg_is_equation_54_where_that_is_a_density():
    conditional, null = Gaussian(np.ones(4), np.array([0.5, 1.2, 2**0.5, 2])), Gaussian(-0.5, 1.0)
    mixed, uses_fallback = mix_densities(conditional, null, 2, min_std=0.01)
    assert uses_fallback.tolist() == [False, False, True, True]  # 2/σ² − 1 is 0, then negative.
    np.testing.assert_allclose(
        mixed.select_entries(np.array([2, 3])), conditional.select_entries(np.array([2, 3]))
    )

    x = np.linspace(-30, 30, 6001)[:, None]
    density = jax.nn.softmax(2 * norm.logpdf(x, *conditional) - norm.logpdf(x, *null), axis=0)[
        :, :2
    ]
    mean = (density * x).sum(0)
    std = np.sqrt((density * (x - mean) ** 2).sum(0))
    np.testing.assert_allclose(mixed.select_entries(np.array([0, 1])), (mean, std))


def test_linearization_error_is_quadratic_in_the_shift():
    def compute_trajectory(z):
        return SOLVERS["heun"](create_exact_field(NULLS, LEARNED), z, create_time_grid(50))[1]

    shift = Gaussian(*LEARNED).select_entries(LABELS).transform_noise(X) - X
    compute_scaled_response = jax.jit(
        lambda size: compute_response(compute_trajectory, X, size * shift)
    )
    responses = [compute_scaled_response(size) for size in (1e-2, 1e-3, 1e-4)]
    errors = [np.linalg.norm(r.actual - r.linear, axis=(1, 2)) for r in responses]
    np.testing.assert_allclose(-np.diff(np.log10(errors), axis=0), 2, atol=0.05)  # at every t


def test_the_gradient_of_the_nll_is_equation_47():
    rng = np.random.default_rng(0)
    component = rng.choice(5, 200, p=np.asarray(mixtures.compute_component_weights(1)))
    x = rng.normal(mixtures.MEAN[component], mixtures.STD[component])
    mean, std = np.array([0.3, -2.0]), np.array([0.5, 3.0])
    data = Gaussian(x.mean(0), x.std(0))
    gradient = jax.grad(lambda mean: compute_excess_nll(Gaussian(mean, std), data).sum())(mean)
    np.testing.assert_allclose(gradient, np.mean(-(x - mean) / std**2, axis=0))


def test_cfg_zero_star_extrapolates_from_the_projection_onto_the_null_velocity():
    v_y, v_null = create_exact_field(LABELS)(X, 0.4), create_exact_field(NULLS)(X, 0.4)
    coefficients = np.array(
        [np.linalg.lstsq(b[:, None], a)[0] for a, b in zip(v_y, v_null, strict=True)]
    )
    actual = create_cfg_field(mixtures.compute_velocity, LABELS, NULLS, 3, project=True)(X, 0.4)
    np.testing.assert_allclose(actual, -2 * coefficients * v_null + 3 * v_y, rtol=1e-6)


@pytest.mark.parametrize(
    ("interval", "expected"), [((0.25, 0.75), [0, 1, 1, 0, 0]), ((0.5, 1.0), [0, 0, 1, 1, 1])]
)
def test_interval_is_half_open_unless_it_ends_at_1(interval, expected):
    field = create_interval_field(lambda x, t: x + 1, lambda x, t: x, jnp.array(interval))
    assert [field(0.0, t) for t in create_time_grid(4)] == expected
