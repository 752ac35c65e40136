"""Calibration of a DiT's FP8 scales on its own sampling paths."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from pguide_jax.flow.fields import create_conditional_field
from pguide_jax.flow.solvers import solve_euler
from pguide_jax.models.conditioning import Condition
from pguide_jax.models.kernels import QUANTIZED, use_fast_kernels
from pguide_jax.models.networks import apply_network
from pguide_jax.models.vector_prior import VectorPrior, evaluate_prior
from pguide_jax.storage.export import Weights

_PATH_COUNT = 8
_STEP_COUNT = 7


@functools.partial(jax.jit, static_argnames="network")
def calibrate_float8(network: nn.Module, weights: Weights) -> PyTree:
    """Return the Flax variables with which `network` runs its matmuls in FP8.

    The input scales cover the activations on a few unguided bfloat16 paths, with a fixed seed and
    with labels spread from class 0 to the null label. They depend on the weights alone.

    Args:
        network: A DiT whose `dtype` is bfloat16.
        weights: Its parameters and prior.
    """
    labels = jnp.linspace(0, len(weights.prior.mean) - 1, _PATH_COUNT).round().astype(int)
    condition, times = Condition(labels), jnp.linspace(0, 1, _STEP_COUNT + 1)
    if isinstance(weights.prior, VectorPrior):
        keys = jax.random.split(jax.random.key(1), _PATH_COUNT)
        condition = Condition(labels, vectors=jax.vmap(weights.prior.mixture.sample_vector)(keys))
    prior = evaluate_prior(weights.prior, labels, condition.vectors, min_std=0)
    z = prior.transform_noise(jax.random.normal(jax.random.key(0), prior.mean.shape))
    velocity = functools.partial(apply_network, network, weights.params)
    with use_fast_kernels():
        _, states = solve_euler(create_conditional_field(velocity, condition), z, times)
        x, t = jnp.concatenate([z, *states]), jnp.repeat(times, _PATH_COUNT)
        conditions = jax.tree.map(lambda array: jnp.concatenate([array] * len(times)), condition)
        return velocity(x, t, conditions, mutable=QUANTIZED)[1]
