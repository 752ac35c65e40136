"""The linear path from the prior to the data, and the flow-matching loss."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from pguide_jax.config.training import TimeDistribution
from pguide_jax.flow.gaussian import Gaussian


def sample_times(
    key: PRNGKeyArray, count: int, distribution: TimeDistribution
) -> Float[Array, " n"]:
    """Sample `count` training times in [0, 1] from `distribution`.

    The logit-normal distribution concentrates them around t = 0.5.
    """
    if distribution == "uniform":
        return jax.random.uniform(key, (count,))
    return jax.nn.sigmoid(jax.random.normal(key, (count,)))


def interpolate_path(
    z: Float[Array, "n *shape"], x_1: Float[Array, "n *shape"], t: Float[Array, " n"]
) -> Float[Array, "n *shape"]:
    """Return x_t = (1 − t)·z + t·x₁, for `z` and `x_1` (n, *shape) and times `t` (n,)."""
    t = jnp.expand_dims(t, tuple(range(1, z.ndim)))
    return (1 - t) * z + t * x_1


def compute_score(
    velocity: Float[Array, "n *shape"],
    x: Float[Array, "n *shape"],
    t: Float[Array, ""],
    source: Gaussian,
) -> Float[Array, "n *shape"]:
    """Convert a velocity to the score ∇log p_t(x) = (t·v − x + μ) / ((1 − t)·σ²).

    Args:
        velocity: v(x, t), (n, *shape), of a field whose paths all start from `source`. With a
            learned prior, only the conditional field does: the null field starts from a mixture.
        x: States, (n, *shape).
        t: A scalar time below 1.
        source: The start distribution (μ, σ).

    Returns:
        The score, (n, *shape).
    """
    return (t * velocity - x + source.mean) / ((1 - t) * source.std**2)


def compute_flow_matching_loss(
    velocity: Float[Array, "n *shape"],
    z: Float[Array, "n *shape"],
    x_1: Float[Array, "n *shape"],
    weights: Float[ArrayLike, "*n"] = 1.0,
) -> Float[Array, ""]:
    """Return the mean of (v − (x₁ − z))² (Eq. 7) over all elements of arrays (n, *shape).

    Each example's errors are multiplied by its entry of `weights`, a scalar or (n,).
    """
    weights = jnp.reshape(weights, (-1, *[1] * (z.ndim - 1)))
    return jnp.mean(weights * jnp.square(velocity - (x_1 - z)))
