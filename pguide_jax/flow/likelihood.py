"""The change of log density along a flow: d/dt log p_t(x_t) = −div v(x_t, t) (Chen et al. 2018)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from einops import pack, reduce, unpack
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pguide_jax.flow.fields import Field, State, Time


def estimate_divergence(
    field: Field, x: State, t: Time, keys: PRNGKeyArray, probe_count: Int[ArrayLike, ""]
) -> tuple[State, Float[Array, " n"]]:
    """Evaluate `field` and its divergence, with one vector–Jacobian product for each probe.

    With fewer probes than the d dimensions of a state, the divergence is Hutchinson's estimate:
    the mean of eᵀ·J·e over vectors e of random signs. Otherwise it is exact: the sum over the d
    unit vectors.

    Args:
        field: A field in which each example's velocity depends only on its own state.
        x: States, (n, *shape).
        t: A scalar time.
        keys: The key of each example's probes, (n,).
        probe_count: The maximum number of probes.

    Returns:
        The velocity, (n, *shape), and its divergence, (n,).
    """
    size = math.prod(x.shape[1:])
    is_exact = jnp.greater_equal(probe_count, size)
    velocity, pull_back = jax.vjp(lambda x: field(x, t), x)

    def add_probe(index: Array, total: Array) -> Array:
        def create_probe(key: PRNGKeyArray) -> Array:
            signs = jax.random.rademacher(jax.random.fold_in(key, index), (size,), x.dtype)
            return jnp.where(is_exact, jnp.arange(size) == index, signs)

        probes = jax.vmap(create_probe)(keys).reshape(x.shape)
        return total + reduce(pull_back(probes)[0] * probes, "n ... -> n", "sum")

    count = jnp.minimum(probe_count, size)
    total = jax.lax.fori_loop(0, count, add_probe, jnp.zeros(len(x), x.dtype))
    return velocity, total / jnp.where(is_exact, 1, count)


def integrate_divergence(
    integrate: Callable[[Field, State], State],
    field: Field,
    x: State,
    keys: PRNGKeyArray,
    probe_count: Int[ArrayLike, ""],
) -> tuple[State, Float[Array, " n"]]:
    """Integrate `field` together with its divergence.

    Each time has its own probes, so that their errors average out along the path.

    Args:
        integrate: A function (field, x) that returns the final states.
        field: The velocity.
        x: The initial states, (n, *shape).
        keys: The key of each example's probes, (n,).
        probe_count: As for `estimate_divergence`.

    Returns:
        The final states, (n, *shape), and ∫ div v dt from the initial to the final time, (n,).
    """
    initial_state, shapes = pack([x, jnp.zeros(len(x), x.dtype)], "n *")

    def compute_augmented_field(state: State, t: Time) -> State:
        time_bits = jax.lax.bitcast_convert_type(jnp.float32(t), jnp.uint32)
        time_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, time_bits)
        x_t, _ = unpack(state, shapes, "n *")
        return pack(estimate_divergence(field, x_t, t, time_keys, probe_count), "n *")[0]

    x, integral = unpack(integrate(compute_augmented_field, initial_state), shapes, "n *")
    return x, integral
