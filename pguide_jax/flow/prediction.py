"""Converting a network's prediction of the noise, of v or of the clean sample to our velocity.

A diffusion model takes x_τ = a·x₁ + b·ε with a² + b² = 1. Our path has the same signal-to-noise
ratio at t = a / (a + b), where x_t = x_τ·√(t² + (1 − t)²). An Euler step in t is then a DDIM step.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pguide_jax.config.parameterization import Parameterization
from pguide_jax.flow.fields import State

_MAX_ERROR_GAIN = 10
_MAX_STEP_GAIN = 5


def predict_velocity(
    network: Callable[[State, Float[Array, " n"]], State],
    x_t: State,
    t: Float[Array, " n"],
    parameterization: Parameterization,
) -> State:
    """Return the velocity x₁ − ε that one pass of `network` implies.

    A schedule covers neither t = 0 nor t = 1. Beyond it, the nearest timestep is used.

    Args:
        network: Maps (x_t, t) to its prediction or, with a schedule, maps (x_τ, fractional τ).
        x_t: States, (n, *shape).
        t: Times, (n,).
        parameterization: The inputs and the output of `network`.

    Returns:
        The velocity, (n, *shape).
    """
    if (scale := parameterization.noise_scale) != 1:
        # The path τ·x₁ + (1 − τ)·scale·ε is ours times scale / d, at τ = scale·t / d.
        d = 1 + (scale - 1) * t
        divisor = _expand_times(d, x_t)
        unscaled = parameterization.model_copy(update={"noise_scale": 1.0})
        velocity = predict_velocity(network, scale * x_t / divisor, scale * t / d, unscaled)
        return (velocity + (scale - 1) * x_t) / divisor

    if parameterization.schedule is None:
        output = network(x_t, t)
        t = _expand_times(t, x_t)
    else:
        times = parameterization.schedule.compute_times()[::-1].astype(np.float32)
        timesteps = jnp.interp(t, times, np.arange(len(times), dtype=np.float32)[::-1])
        t = _expand_times(t, x_t)
        x_tau = x_t / _compute_path_std(t)
        output = network(x_tau, timesteps)
        t = jnp.clip(t, times[0], times[-1])
        x_t = x_tau * _compute_path_std(t)

    min_divisor = parameterization.min_divisor
    if parameterization.prediction == "x":
        return (output - x_t) / jnp.maximum(1 - t, min_divisor)
    if parameterization.prediction == "epsilon":
        # This is (x_t − ε) / t. Below `min_divisor`, x₁ is only amplified error, so it decays to 0.
        x_1 = (x_t - (1 - t) * output) * t / jnp.maximum(t, min_divisor) ** 2
        return x_1 - output
    std = _compute_path_std(t)
    return ((2 * t - 1) * x_t / std - output) / std


def predict_mean_velocity(
    network: Callable[[State, Float[Array, " n"]], State],
    x_t: State,
    t: Float[Array, " n"],
    r: Float[Array, " n"],
    parameterization: Parameterization,
) -> State:
    """Like `predict_velocity`, for a flow map's step from `t` to `r`. They are equal at r = t.

    The network predicts x₁ at `select_prediction_times`, from `x_t` scaled to that noise level.
    """
    times = select_prediction_times(t, r, parameterization)
    remaining_time = _expand_times(jnp.where(times > t, 1 - t, 1), x_t)
    fraction = _expand_times(times - t, x_t) / remaining_time
    velocity = predict_velocity(network, (1 - fraction) * x_t, times, parameterization)
    return (1 - fraction) * velocity - fraction * x_t / remaining_time


def select_prediction_times(
    t: Float[Array, " n"], r: Float[Array, " n"], parameterization: Parameterization | None
) -> Float[Array, " n"]:
    """Return the time at which a flow map's network is evaluated for each step from `t` to `r`.

    A step multiplies the error of a noise prediction by (r − t)/t, which is 160 for one step of
    DDPM's schedule. A later time limits that gain to 5. Other predictions keep `t`.
    """
    if parameterization is None or parameterization.prediction != "epsilon":
        return t
    return jnp.maximum(t, (r - t) / _MAX_STEP_GAIN)


def compute_loss_weights(
    t: Float[Array, " n"], parameterization: Parameterization | None
) -> Float[Array, " n"]:
    """Return the weight of a squared velocity error at each time in `t`, (n,).

    `predict_velocity` divides a network's error by t or 1 − t, so a few examples would dominate
    an unweighted loss. The weights limit that gain to 10, and are otherwise 1.
    """
    if parameterization is None or parameterization.prediction == "v":
        return jnp.ones_like(t)
    divisor = t if parameterization.prediction == "epsilon" else 1 - t
    return jnp.minimum(_MAX_ERROR_GAIN * divisor, 1) ** 2


def _compute_path_std(t: Array) -> Array:
    """Return the standard deviation of x_t for data and noise of unit variance."""
    return jnp.sqrt(t**2 + (1 - t) ** 2)


def _expand_times(t: Float[Array, " n"], x: State) -> Float[Array, "n *ones"]:
    return jnp.expand_dims(t, tuple(range(1, x.ndim)))
