"""The conversion of ε, v and x predictions, against the closed form for Gaussian data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pguide_jax.config.architectures import MLPArchitecture
from pguide_jax.config.parameterization import NoiseSchedule, Parameterization
from pguide_jax.flow.prediction import predict_mean_velocity, predict_velocity
from pguide_jax.models.networks import apply_network, build_network, init_network

MEAN, STD = 0.4, 0.5
SIGNAL_VARIANCES = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))


def compute_posterior_means(x, a, b):
    """Return E[x₁ | x] and E[ε | x] for x = a·x₁ + b·ε."""
    residual = (x - a * MEAN) / (a**2 * STD**2 + b**2)
    return MEAN + a * STD**2 * residual, b * residual


@pytest.mark.parametrize(
    ("prediction", "schedule"),
    [("x", None), ("epsilon", None), *((name, NoiseSchedule()) for name in ("epsilon", "v", "x"))],
)
def test_exact_predictions_give_the_exact_velocity(prediction, schedule):
    def compute_prediction(x, time):
        a, b = time[:, None], 1 - time[:, None]
        if schedule:
            variance = np.interp(time, np.arange(1000), SIGNAL_VARIANCES)[:, None]
            a, b = np.sqrt(variance), np.sqrt(1 - variance)
        x_1, noise = compute_posterior_means(x, a, b)
        return {"epsilon": noise, "v": a * noise - b * x_1, "x": x_1}[prediction]

    t = np.linspace(0.05, 0.9, 8, dtype=np.float32)
    x = np.random.default_rng(0).standard_normal((8, 3), np.float32)
    parameterization = Parameterization(prediction=prediction, schedule=schedule)
    x_1, noise = compute_posterior_means(x, t[:, None], 1 - t[:, None])
    actual = predict_velocity(compute_prediction, x, t, parameterization)
    np.testing.assert_allclose(actual, x_1 - noise, atol=1e-3)


def test_a_flow_maps_step_limits_the_gain_on_a_noise_error():
    parameterization = Parameterization(prediction="epsilon", schedule=NoiseSchedule())
    x, t, r = jnp.ones((4, 3)), jnp.array([0, 0, 0.1, 0.5]), jnp.array([1, 0.25, 1, 1])

    def take_step(noise):
        u = predict_mean_velocity(lambda x, _: x + noise, x, t, r, parameterization)
        return x + (r - t)[:, None] * u

    gains = (take_step(0) - take_step(0.1))[:, 0] / 0.1
    np.testing.assert_allclose(gains, [5 * 0.8, 5 * 0.95, 5 * 0.82 / 0.9, 1], rtol=1e-3)
    np.testing.assert_array_equal(
        predict_mean_velocity(lambda x, _: x**2, x, t, t, parameterization),
        predict_velocity(lambda x, _: x**2, x, t, parameterization),
    )


def test_noise_error_is_not_amplified_where_the_schedule_has_no_signal():
    parameterization = Parameterization(prediction="epsilon", schedule=NoiseSchedule(kind="cosine"))
    x = jnp.ones((1, 3))
    velocity = predict_velocity(lambda x, _: x + 0.01, x, jnp.zeros(1), parameterization)
    np.testing.assert_allclose(velocity, -x, atol=0.05)


def test_parameterized_backbone_keeps_its_parameters_and_has_a_jvp():
    plain = MLPArchitecture(width=8, depth=1)
    parameterization = Parameterization(prediction="x", min_divisor=0.05)
    adapted = MLPArchitecture(width=8, depth=1, parameterization=parameterization)
    assert "parameterization" not in plain.model_dump()
    plain_network, network = (build_network(a, 2, jnp.float32) for a in (plain, adapted))
    params = jax.tree.map(lambda p: p + 0.1, init_network(network, jax.random.key(0), (3,)))
    x, t, labels = jnp.ones((3, 3)), jnp.array([0.0, 0.5, 1.0]), jnp.arange(3)

    velocity, tangent = jax.jit(
        lambda: jax.jvp(lambda t: apply_network(network, params, x, t, labels), (t,), (t + 1,))
    )()
    x_1 = jax.jit(lambda: apply_network(plain_network, params, x, t, labels))()
    np.testing.assert_allclose(velocity, (x_1 - x) / np.array([[1], [0.5], [0.05]]), rtol=1e-4)
    assert np.isfinite(tangent).all()
