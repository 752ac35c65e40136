"""The initial state and the compiled update of a training stage."""

import functools
from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp
import optax
from clu import metrics
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from pguide_jax.models.kernels import use_fast_kernels
from pguide_jax.runtime.process import outer_jit
from pguide_jax.runtime.sharding import get_fsdp_sharding, get_replicated_sharding
from pguide_jax.storage.checkpoints import TrainState
from pguide_jax.training.microbatching import average_over_microbatches
from pguide_jax.training.optimizer import (
    build_optimizer,
    compute_learning_rate,
    freeze_params,
    update_ema,
)
from pguide_jax.training.stage import Stage


@flax.struct.dataclass
class Metrics(metrics.Collection):
    """Running means, kept on the devices so that only logging steps copy to the host."""

    loss: metrics.Average.from_output("loss")  # type: ignore[valid-type]
    gradient_norm: metrics.Average.from_output("gradient_norm")  # type: ignore[valid-type]
    learning_rate: metrics.Average.from_output("learning_rate")  # type: ignore[valid-type]


def create_abstract_state(stage: Stage) -> TrainState:
    """Return the shapes, dtypes and shardings of the state of `stage`, without allocating it."""
    shapes = jax.eval_shape(functools.partial(_init_state, stage), stage.initializer.frozen_shapes)
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        _get_shardings(stage, shapes),
    )


def compile_init(stage: Stage) -> Callable[..., TrainState]:
    """Return a jitted function from `frozen` and optional `params` to the state at step 0."""

    # This program runs once. Level 1 gives the same values, and compiles a U-Net's 3 times faster.
    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
    def init_state(frozen: PyTree, params: PyTree = None) -> TrainState:
        state = _init_state(stage, frozen, params)
        return jax.lax.with_sharding_constraint(state, _get_shardings(stage, state))

    return init_state


def compile_step(
    stage: Stage,
) -> Callable[[TrainState, Metrics, PyTree], tuple[TrainState, Metrics]]:
    """Return the jitted update of `stage`, from (state, metrics, batch) to (state, metrics).

    The update donates `state`. The sharding of `batch` distributes it over the devices.
    """
    optimizer = build_optimizer(stage.settings, stage.is_muon_parameter)

    @functools.partial(outer_jit, donate_argnames="state")
    def take_step(
        state: TrainState, running_metrics: Metrics, batch: PyTree
    ) -> tuple[TrainState, Metrics]:
        with use_fast_kernels(not stage.objective.needs_forward_mode):
            loss, gradients = _compute_loss_and_gradients(stage, state, batch)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        ema = update_ema(state.ema, params, state.step, stage.settings.ema_decay)
        step_metrics = Metrics.single_from_model_output(
            loss=loss,
            gradient_norm=optax.tree.norm(gradients),
            learning_rate=compute_learning_rate(stage.settings, state.step),
        )
        state = TrainState(state.step + 1, params, ema, optimizer_state, state.frozen)
        return jax.lax.with_sharding_constraint(
            (state, running_metrics.merge(step_metrics)),
            (_get_shardings(stage, state), get_replicated_sharding()),
        )

    return take_step


def _create_keys(stage: Stage) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    init_key, training_key = jax.random.split(jax.random.key(stage.seed))
    return init_key, training_key


def _init_state(stage: Stage, frozen: PyTree, params: PyTree = None) -> TrainState:
    if params is None:
        init_key, _ = _create_keys(stage)
        params = stage.initializer.init_params(init_key)
    optimizer_state = build_optimizer(stage.settings, stage.is_muon_parameter).init(params)
    return TrainState(jnp.zeros((), jnp.int32), params, params, optimizer_state, frozen)


def _get_shardings(stage: Stage, state: TrainState) -> TrainState:
    replicated = jax.tree.map(lambda _: get_replicated_sharding(), state)
    if not stage.fsdp:
        return replicated
    sharded = jax.tree.map(lambda x: get_fsdp_sharding(x.shape), state)
    return sharded._replace(frozen=replicated.frozen)


def _compute_loss_and_gradients(
    stage: Stage, state: TrainState, batch: PyTree
) -> tuple[Float[Array, ""], PyTree]:
    _, training_key = _create_keys(stage)
    key = jax.random.fold_in(training_key, state.step)
    inputs = stage.objective.sample_inputs(state.frozen, batch, key)
    # Sharded parameters could lead XLA to shard the activations by channel.
    params = jax.lax.with_sharding_constraint(state.params, get_replicated_sharding())

    def compute_loss(params: PyTree, examples: PyTree) -> Float[Array, ""]:
        params = freeze_params(stage.settings, params)
        return stage.objective.compute_loss(params, state.frozen, examples)

    def differentiate_loss(examples: PyTree) -> PyTree:
        result = jax.value_and_grad(compute_loss)(params, examples)
        return jax.lax.with_sharding_constraint(
            result, (get_replicated_sharding(), _get_shardings(stage, state).params)
        )

    zeros = jnp.zeros(()), optax.tree.zeros_like(state.params)
    return average_over_microbatches(differentiate_loss, inputs, stage.microbatch, zeros)
