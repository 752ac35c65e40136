"""Optimizers, the learning-rate schedule and the EMA."""

import collections
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from pguide_jax.config.architectures import ParameterPath
from pguide_jax.config.training import OptimizerSettings

_CONDITIONING_PATTERN = re.compile(r"^(label|time)/|modulation|norm")
# A new label embedding starts at zero, and a short run must move it further than trained weights.
_LABEL_RATE_FACTOR = 30


def compute_learning_rate(settings: OptimizerSettings, step: ArrayLike) -> Float[Array, ""]:
    """Return the learning rate at `step`, counted from 0: a linear warmup times the decay."""
    warmup = jnp.minimum((step + 1) / max(settings.warmup_steps, 1), 1)
    progress = step / settings.steps
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + jnp.cos(jnp.pi * progress)) / 2}
    return settings.learning_rate * warmup * decay[settings.schedule]


def build_optimizer(
    settings: OptimizerSettings, is_muon_parameter: Callable[[ParameterPath], bool] | None = None
) -> optax.GradientTransformation:
    """Return clipping by global norm, followed by AdamW or Muon.

    Muon requires `is_muon_parameter`, the architecture's method, and leaves the other parameters
    to AdamW. With `trainable="conditioning"`, the other parameters have no state and no update,
    and the label embedding has 30 times the learning rate.
    """

    schedule = functools.partial(compute_learning_rate, settings)
    optimizer = optax.adamw(schedule, b2=settings.beta2, weight_decay=settings.weight_decay)
    if settings.optimizer == "muon":
        if is_muon_parameter is None:
            raise ValueError("optimizer='muon' requires is_muon_parameter, got None.")
        # An update's RMS is matched to Adam's, so that both take the same learning rate.
        muon = optax.contrib.muon(
            schedule,
            weight_decay=settings.weight_decay,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=lambda params: jax.tree.map(_get_matrix_axes, params),
        )
        optimizer = optax.partition(
            {True: _batch_equal_shapes(muon), False: optimizer},
            functools.partial(_map_paths, is_muon_parameter),
        )
    if settings.trainable == "conditioning":
        label_mask = functools.partial(_map_paths, lambda path: path[0] == "label")
        optimizer = optax.chain(
            optax.partition(
                {True: optimizer, False: optax.set_to_zero()},
                functools.partial(_map_paths, _is_conditioning_parameter),
            ),
            optax.masked(optax.scale(_LABEL_RATE_FACTOR), label_mask),
        )
    if settings.clip_norm:
        return optax.chain(optax.clip_by_global_norm(settings.clip_norm), optimizer)
    return optimizer


def freeze_params(settings: OptimizerSettings, params: PyTree) -> PyTree:
    """Return `params` with no gradient for those that `settings.trainable` excludes."""
    if settings.trainable == "all":
        return params
    mask = _map_paths(_is_conditioning_parameter, params)
    return jax.tree.map(
        lambda x, is_trained: x if is_trained else jax.lax.stop_gradient(x), params, mask
    )


def _is_conditioning_parameter(path: ParameterPath) -> bool:
    return bool(_CONDITIONING_PATTERN.search("/".join(path)))


def _get_matrix_axes(
    kernels: Float[Array, "batch *inputs outputs"],
) -> optax.contrib.MuonDimensionNumbers:
    return optax.contrib.MuonDimensionNumbers(tuple(range(1, kernels.ndim - 1)), kernels.ndim - 1)


def _batch_equal_shapes(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Run `inner` on stacks of equally shaped leaves, while its stored state stays unstacked."""

    def update_stacks(updates: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        leaves = jax.tree.leaves(updates)
        structure: Any = jax.tree.structure(updates)
        groups = collections.defaultdict(list)
        for index, leaf in enumerate(leaves):
            groups[leaf.shape].append(index)

        def stack_leaves(tree: PyTree) -> PyTree:
            # Each stack takes the index of its first member, so that the paths stay valid.
            members, stacks = jax.tree.leaves(tree), [optax.MaskedNode()] * len(leaves)
            for indices in groups.values():
                stacks[indices[0]] = jnp.stack([members[index] for index in indices])
            return structure.unflatten(stacks)

        def unstack_leaves(tree: PyTree) -> PyTree:
            members = structure.flatten_up_to(tree)
            for indices in groups.values():
                for index, member in zip(indices, list(members[indices[0]]), strict=True):
                    members[index] = member
            return structure.unflatten(members)

        stacked = _map_subtrees(stack_leaves, (updates, state, params), template=updates)
        return _map_subtrees(unstack_leaves, inner.update(*stacked), template=stacked[0])

    return optax.GradientTransformation(inner.init, update_stacks)


def _map_subtrees(function: Callable[[PyTree], PyTree], tree: PyTree, template: PyTree) -> PyTree:
    """Apply `function` to each subtree of `tree` that has the structure of `template`."""
    structure: Any = jax.tree.structure(template)

    def is_match(node: PyTree) -> bool:
        return structure == jax.tree.structure(node)

    return jax.tree.map(lambda x: function(x) if is_match(x) else x, tree, is_leaf=is_match)


def _map_paths(function: Callable[[ParameterPath], bool], params: PyTree) -> PyTree:
    return jax.tree.map_with_path(lambda path, _: function(tuple(k.key for k in path)), params)


def update_ema(ema: PyTree, params: PyTree, step: ArrayLike, decay: float) -> PyTree:
    """Return the exponential moving average `ema`, updated with `params`.

    The decay is min(decay, (1 + step) / (10 + step)), so the random initial parameters quickly
    lose their weight.
    """
    return optax.incremental_update(params, ema, jnp.maximum(1 - decay, 9 / (10 + step)))
