"""A model's sampler, velocity and prior as functions that JAX can transform."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from pguide_jax.config.methods import get_active_scale
from pguide_jax.config.sampling import SCALES, SampleSettings
from pguide_jax.config.schema import format_suggestion
from pguide_jax.errors import PGuideError
from pguide_jax.flow.fields import State, expand_examples
from pguide_jax.flow.gaussian import Gaussian
from pguide_jax.models.conditioning import Condition, ConditionLike
from pguide_jax.models.kernels import use_fast_kernels
from pguide_jax.models.networks import apply_network
from pguide_jax.models.vector_prior import Prior, evaluate_prior
from pguide_jax.sampling import inputs
from pguide_jax.sampling.conditions import (
    convert_vectors,
    create_condition,
    merge_condition_arguments,
    validate_conditions,
)
from pguide_jax.sampling.guidance import Networks
from pguide_jax.sampling.labels import Labels
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sampling.sampler import Chunk, sample_batch
from pguide_jax.storage.export import Weights
from pguide_jax.storage.model_spec import ModelSpec

# Unlike `sample_chunk`, it has no compiler options, which only an outermost `jit` may have.
_sample_batch = jax.jit(sample_batch, static_argnums=0)
_apply_network = jax.jit(apply_network, static_argnames="network")


class PureSampler:
    """The function that `Model.build_sampler` returns. It holds no weights."""

    def __init__(
        self, spec: ModelSpec, networks: Networks, forward_mode: bool, arguments: dict[str, Any]
    ) -> None:
        if spec.precision == "float8":
            raise PGuideError(
                "precision=float8 is calibrated for fixed weights and has no useful gradient. "
                "Load the model with precision='bfloat16'."
            )
        self._spec, self._networks, self._forward_mode = spec, networks, forward_mode
        self._arguments = {"decode": False} | arguments
        # The scales are explicit here, so that an option may precede the scale that it needs.
        scales = dict.fromkeys(SCALES, 1.0) | {"w_distill": spec.min_w_distill}
        if SamplingOptions.resolve_arguments(spec, scales | arguments).trajectory:
            raise PGuideError("A pure sampler returns only the final states. Remove trajectory.")
        if self._arguments["decode"]:
            raise PGuideError("A pure sampler returns states in model space. Remove decode.")

    def __call__(
        self,
        weights: Weights,
        noise: Float[ArrayLike, "..."],
        labels: Labels | None = None,
        *,
        conditions: ArrayLike | None = None,
        seed: Int[ArrayLike, ""] | None = None,
        **scales: Float[ArrayLike, "*n"],
    ) -> State:
        """Integrate the flow from `noise`. Every argument may be traced.

        Args:
            weights: `model.weights`, or other arrays in the same structure.
            noise: ε, (n, *spec.shape), or `spec.shape` for one example.
            labels: Class indices or names, (n,), or one label for one example.
            conditions: Vectors, (n, size), for a model that takes them. `labels` also accepts them.
            seed: The seed of the SDE's noise, and of the class whose prior a null label uses.
            **scales: Guidance scales such as `w` and `w_cfg`, each scalar or (n,). Only scalars
                that are not traced are checked against their limits.

        Returns:
            The float32 states x₁, shaped like `noise`. They are NaN for an invalid traced label.
        """
        spec, noise_shape = self._spec, jnp.shape(noise)
        if not isinstance(weights, Weights):
            raise PGuideError(
                f"weights is a {type(weights).__name__}. Pass model.weights, or "
                "model.weights._replace(params=params)."
            )
        condition = _resolve_condition(merge_condition_arguments(spec, labels, conditions), spec)
        indices = condition.labels
        if noise_shape != spec.shape or len(indices) != 1:
            inputs.check_shape("noise", noise_shape, len(indices), spec.shape)
        if unknown_names := scales.keys() - set(SCALES):
            name = min(unknown_names)
            raise PGuideError(
                f"{name!r} is not a guidance scale. {format_suggestion(name, SCALES)} "
                "Pass other options to build_sampler."
            )
        constants, arrays = _split_scales(scales, len(indices), spec)
        constants["seed"] = self._arguments.get("seed") if _is_traced(seed) else seed
        constants = {name: value for name, value in constants.items() if value is not None}
        options = SamplingOptions.resolve_arguments(spec, self._arguments | constants)
        if isinstance(indices, np.ndarray):
            inputs.check_null_label(indices, spec, options.sde_noise)

        config = options.create_static_config(spec, self._networks, count_passes=False)
        sampler_inputs = options.create_sampler_inputs(spec, kernels=None)
        sampler_inputs = sampler_inputs._replace(scales=sampler_inputs.scales._replace(**arrays))
        if _is_traced(seed):
            sampler_inputs = sampler_inputs._replace(seed=jnp.asarray(seed, jnp.uint32))
        noise = jnp.asarray(noise, weights.prior.mean.dtype).reshape(-1, *spec.shape)
        with use_fast_kernels(config.fast_kernels and not self._forward_mode):
            output = _sample_batch(
                dataclasses.replace(config, remat=True),
                weights,
                sampler_inputs,
                Chunk.from_condition(condition, noise=noise),
            )
        max_label = inputs.get_max_label(spec, options.sde_noise)
        return _mask_invalid_labels(output.final, indices, max_label).reshape(noise_shape)


def get_prior(spec: ModelSpec, prior: Prior, labels: Labels) -> Gaussian:
    """Implement `Model.prior` for a model's `prior`."""
    condition, null_label = _resolve_condition(labels, spec), len(spec.class_names)
    gaussians = evaluate_prior(prior, condition.labels, condition.vectors, spec.min_std)
    return jax.tree.map(lambda x: _mask_invalid_labels(x, condition.labels, null_label), gaussians)


def compute_velocity(
    spec: ModelSpec,
    network: nn.Module,
    params: PyTree,
    x: State,
    t: Float[Array, " n"],
    labels: Labels,
    w_distill: Float[ArrayLike, "*n"],
) -> State:
    """Implement `Model.velocity`, which describes the last four arguments."""
    indices, *_, vectors = _resolve_condition(labels, spec)
    if isinstance(indices, np.ndarray):
        inputs.check_null_label(indices, spec)
    inputs.check_shape("x", np.shape(x), len(indices), spec.shape)
    if np.shape(t) != indices.shape:
        raise PGuideError(
            f"t has shape {np.shape(t)}. Pass one time for each label: {indices.shape}."
        )
    constants, _ = _split_scales({"w_distill": w_distill}, len(indices), spec)
    SampleSettings.parse_values(constants, "argument").check_compatibility(spec.capabilities)

    t, network_labels = jnp.asarray(t), jnp.asarray(indices)
    if spec.conditioning == "label_free":
        network_labels = jnp.full_like(network_labels, len(spec.class_names))
    condition: ConditionLike = network_labels
    if spec.vectors:
        condition = Condition(network_labels, vectors=vectors)
    if spec.is_distilled or spec.is_flow_map:
        scales = jnp.full(len(indices), w_distill, float)
        condition = Condition(
            network_labels, scales, t if spec.is_flow_map else None, vectors=vectors
        )
    velocity = _apply_network(network, params, x, t, condition)
    return _mask_invalid_labels(velocity, indices, inputs.get_max_label(spec))


def _is_traced(value: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _resolve_condition(labels: Labels, spec: ModelSpec) -> Condition:
    """Validate labels or vectors, as far as is possible if they are traced."""
    if not _is_traced(labels):
        return create_condition(validate_conditions(labels, spec), spec)
    if spec.vectors:
        vectors = jnp.asarray(labels)
        if vectors.ndim < 2 and not jnp.issubdtype(vectors.dtype, jnp.floating):
            raise PGuideError("labels has integers, but this model takes vectors. Pass conditions.")
        return create_condition(convert_vectors(vectors, spec), spec)
    indices = jnp.atleast_1d(jnp.asarray(labels))
    if indices.ndim != 1 or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise PGuideError(
            f"labels has shape {indices.shape} and dtype {indices.dtype}. "
            "Pass one integer class index for each example."
        )
    return Condition(indices.astype(jnp.int32))


def _mask_invalid_labels(
    values: State, labels: Int[Array | np.ndarray, " n"], max_label: int
) -> State:
    """Return NaN for a traced label that is out of range, since traced code cannot raise."""
    if isinstance(labels, np.ndarray):
        return values
    return jnp.where(expand_examples((labels >= 0) & (labels <= max_label), values), values, np.nan)


def _split_scales(
    scales: dict[str, Any], example_count: int, spec: ModelSpec
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return a number to validate for each scale, and the scales that are traced or not scalar.

    The number of such a scale is one that enables its method.
    """
    constants, arrays = dict(scales), {}
    for name, value in scales.items():
        if not _is_traced(value) and np.ndim(value) == 0:
            constants[name] = np.asarray(value).item()
            continue
        arrays[name] = jnp.asarray(value, float)
        if arrays[name].shape not in ((), (example_count,)):
            raise PGuideError(
                f"{name} has shape {arrays[name].shape}. Pass a scalar, or one value for each "
                f"label: {(example_count,)}."
            )
        constants[name] = get_active_scale(name, spec.capabilities)
    return constants, arrays
