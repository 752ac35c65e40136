"""Building, initializing and applying the networks that `config.architectures` describes."""

import contextlib
import functools
import pkgutil
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from pguide_jax.config.architectures import Backbone, CustomArchitecture, NetworkArchitecture
from pguide_jax.config.parameterization import Parameterization
from pguide_jax.flow.prediction import predict_mean_velocity, predict_velocity
from pguide_jax.models.conditioning import Condition, ConditionLike
from pguide_jax.models.kernels import PREPARED, use_fast_kernels


def build_network(
    architecture: NetworkArchitecture, num_classes: int, dtype: DTypeLike
) -> nn.Module:
    """Return the module of `architecture` for `num_classes` classes, with activations in `dtype`.

    A backbone's module returns the velocity for any `parameterization`. A user-defined module is
    returned unchanged.
    """
    if isinstance(architecture, CustomArchitecture):
        return architecture.module
    module_class = pkgutil.resolve_name(architecture.module_path)
    if isinstance(architecture, Backbone) and architecture.parameterization:
        module_class = _create_velocity_class(module_class, architecture.parameterization)
    fields = architecture.model_dump(exclude={"kind", "parameterization"})
    return module_class(num_classes, **fields, dtype=dtype)


@functools.cache  # Equal architectures must give equal modules, which share compiled programs.
def _create_velocity_class(backbone_class: Any, parameterization: Parameterization) -> Any:
    """Return a subclass of `backbone_class` with the same fields, which returns the velocity."""

    class VelocityNetwork(backbone_class):
        def __call__(self, x: Array, t: Array, condition: ConditionLike, **options: Any) -> Array:
            apply_backbone = super().__call__
            inputs = condition if isinstance(condition, Condition) else Condition(condition)

            def compute_prediction(x: Array, timesteps: Array) -> Array:
                return apply_backbone(x, t, inputs._replace(timesteps=timesteps), **options)

            if inputs.r is not None:
                return predict_mean_velocity(compute_prediction, x, t, inputs.r, parameterization)
            return predict_velocity(compute_prediction, x, t, parameterization)

    return VelocityNetwork


def init_network(
    network: nn.Module,
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    distilled: bool = False,
    flow_map: bool = False,
    vector_size: int = 0,
) -> PyTree:
    """Initialize a velocity network.

    Args:
        network: The module.
        key: The key of the initializers.
        shape: The shape of one state.
        distilled: Whether to include the parameters of `Condition.w`.
        flow_map: Whether to include the parameters of `Condition.w` and `Condition.r`.
        vector_size: The length of `Condition.vectors`, or 0 for none.

    Returns:
        The parameter tree.
    """
    labels = jnp.zeros(1, int)
    condition: ConditionLike = labels
    if distilled or flow_map or vector_size:
        condition = Condition(
            labels,
            w=jnp.ones(1) if distilled or flow_map else None,
            r=jnp.zeros(1) if flow_map else None,
            vectors=jnp.zeros((1, vector_size)) if vector_size else None,
        )
    return network.init(key, jnp.zeros((1, *shape)), jnp.zeros(1), condition)["params"]


def init_classifier(network: nn.Module, key: PRNGKeyArray, shape: tuple[int, ...]) -> PyTree:
    """Return the initial parameters of the classifier `network` for states of `shape`."""
    return network.init(key, jnp.zeros((1, *shape)), jnp.zeros(1))["params"]


def create_abstract_params(
    architecture: Backbone,
    num_classes: int,
    shape: tuple[int, ...],
    distilled: bool = False,
    flow_map: bool = False,
    vector_size: int = 0,
) -> PyTree:
    """Return the result of `init_network` for `architecture` as `jax.ShapeDtypeStruct` leaves."""
    network = build_network(architecture, num_classes, jnp.float32)
    return jax.eval_shape(
        lambda: init_network(network, jax.random.key(0), shape, distilled, flow_map, vector_size)
    )


def apply_network(
    network: nn.Module, params: PyTree, *inputs: PyTree, kernels: PyTree = None, **options: Any
) -> Any:
    """Run one forward pass.

    A network whose `dtype` is float32 multiplies in full float32. JAX's default would round the
    operands to TF32 on a GPU and to bfloat16 on a TPU.

    Args:
        network: A module with no variables other than `params` and `kernels`.
        params: Its parameters.
        *inputs: The positional arguments of the module.
        kernels: The result of `prepare_kernels`, if any.
        **options: Keyword arguments of `network.apply`.

    Returns:
        The result of `network.apply`.
    """
    is_float32 = getattr(network, "dtype", None) == jnp.float32
    with jax.default_matmul_precision("highest") if is_float32 else contextlib.nullcontext():
        return network.apply({"params": params, **(kernels or {})}, *inputs, **options)


@functools.partial(jax.jit, static_argnames=("network", "shape", "fast"))
def prepare_kernels(
    network: nn.Module, params: PyTree, shape: tuple[int, ...], fast: bool
) -> PyTree:
    """Cast and transform the kernels of a velocity network once, ahead of sampling.

    Args:
        network: The module.
        params: Its parameters.
        shape: The shape of one state.
        fast: The argument of `use_fast_kernels` under which the network will be applied.

    Returns:
        The variable collections to pass to `apply_network` as `kernels`.
    """
    inputs = jnp.zeros((1, *shape)), jnp.zeros(1), jnp.zeros(1, int)
    with use_fast_kernels(fast):  # Only the kernels are used, so XLA eliminates the forward pass.
        return apply_network(network, params, *inputs, mutable=PREPARED)[1]
