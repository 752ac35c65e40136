"""A numerical check of the paper's Theorem 1: steering the prior equals CFG to first order."""

import functools
from typing import Literal, NamedTuple, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pguide_jax.config.solvers import create_time_grid
from pguide_jax.flow.fields import Field, State, create_cfg_field, create_conditional_field
from pguide_jax.flow.linearization import Trajectory, compute_response
from pguide_jax.flow.solvers import solve_adams_bashforth
from pguide_jax.models.networks import apply_network
from pguide_jax.runtime.batching import map_chunks
from pguide_jax.sampling.model import Model
from pguide_jax.storage.export import Weights

# The trajectory that both guidance methods are expanded around. "null" is the paper's (Eq. 32): the
# null field from z_u. "class" is what guidance changes in practice: the labelled field from z_c.
ReferencePath = Literal["null", "class"]

MEASURES = ("cosine", "steered_cosine", "remainder", "size_ratio")


class Diagnosis(NamedTuple):
    """The result of the first-order diagnostic.

    Attributes:
        times: The time at the end of each solver step.
        values: `values[reference_path][measure]` holds the value for each sample and time, where
            `reference_path` is "null" or "class" and `measure` is one of `MEASURES`.
    """

    times: Float[np.ndarray, " steps"]
    values: dict[str, dict[str, Float[np.ndarray, "n steps"]]]

    def compute_quartiles(self, reference_path: str, measure: str) -> Float[np.ndarray, "3 steps"]:
        """Return the lower quartile, median and upper quartile over the samples at each time."""
        return np.quantile(self.values[reference_path][measure], [0.25, 0.5, 0.75], axis=0)


def measure_first_order(
    model: Model,
    cfg_model: Model,
    w: float,
    steps: int,
    sample_count: int,
    seed: int,
    batch_size: int,
) -> Diagnosis:
    """Compare the displacements that prior steering and CFG cause, on shared noise.

    Args:
        model: The model whose prior is steered.
        cfg_model: The model that is guided by CFG. It may be `model`.
        w: The guidance scale of both methods.
        steps: The number of Adams–Bashforth steps.
        sample_count: The number of samples. Their labels cycle through the classes.
        seed: The seed of the noise.
        batch_size: The maximum number of samples on each device at a time.
    """
    times = create_time_grid(steps).astype(np.float32)
    indices = np.arange(sample_count, dtype=np.int32)
    networks, weights = (model.network, cfg_model.network), (model.weights, cfg_model.weights)
    values = {}
    for reference_path in get_args(ReferencePath):
        compare_batch = functools.partial(
            _compare_displacements, reference_path, networks, weights, w, times, np.uint32(seed)
        )
        with jax.default_matmul_precision("highest"):
            chunks = list(
                map_chunks(compare_batch, (indices, indices % model.num_classes), batch_size)
            )
        values[reference_path] = {
            measure: np.concatenate([chunk[measure] for chunk in chunks]) for measure in MEASURES
        }
    return Diagnosis(times[1:], values)


@functools.partial(jax.jit, static_argnames=("reference_path", "networks"))
def _compare_displacements(
    reference_path: ReferencePath,
    networks: tuple[nn.Module, nn.Module],
    weights: tuple[Weights, Weights],
    w: float,
    times: Array,
    seed: Array,
    batch: tuple[Int[Array, " n"], Int[Array, " n"]],
) -> dict[str, Float[Array, "n steps"]]:
    (indices, labels), prior = batch, weights[0].prior
    null_labels = jnp.full_like(labels, len(prior.mean) - 1)
    base_labels, base_scale = (null_labels, 0) if reference_path == "null" else (labels, 1)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), indices)
    noise = jax.vmap(lambda key: jax.random.normal(key, prior.mean.shape[1:]))(keys)
    steered_velocity = functools.partial(apply_network, networks[0], weights[0].params)
    cfg_velocity = functools.partial(apply_network, networks[1], weights[1].params)

    def solve_trajectory(field: Field, z: State) -> Trajectory:
        return solve_adams_bashforth(field, z, times)[1]

    z_c, z_u = (prior.select_entries(y).transform_noise(noise) for y in (labels, null_labels))
    linear, actual = compute_response(
        functools.partial(
            solve_trajectory, create_conditional_field(steered_velocity, base_labels)
        ),
        prior.select_entries(base_labels).transform_noise(noise),
        (w - base_scale) * (z_c - z_u),
    )
    z = weights[1].prior.select_entries(base_labels).transform_noise(noise)
    guided = solve_trajectory(create_cfg_field(cfg_velocity, labels, null_labels, w), z)
    cfg = guided - solve_trajectory(create_conditional_field(cfg_velocity, base_labels), z)

    linear, actual, cfg = (
        x.reshape(*x.shape[:2], -1).swapaxes(0, 1) for x in (linear, actual, cfg)
    )
    return {
        "cosine": _compute_cosine(linear, cfg),
        "steered_cosine": _compute_cosine(actual, cfg),
        "remainder": _compute_norm(actual - linear) / _compute_norm(linear),
        "size_ratio": _compute_norm(cfg) / _compute_norm(linear),
    }


def _compute_norm(x: Float[Array, "n steps d"]) -> Float[Array, "n steps"]:
    return jnp.maximum(jnp.linalg.norm(x, axis=-1), 1e-12)


def _compute_cosine(
    a: Float[Array, "n steps d"], b: Float[Array, "n steps d"]
) -> Float[Array, "n steps"]:
    return jnp.sum(a * b, axis=-1) / (_compute_norm(a) * _compute_norm(b))
