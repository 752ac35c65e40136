"""Stage 1 for vector conditions: ridge regression, and a network that corrects it."""

import contextlib
import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from pguide_jax import hosts
from pguide_jax.config.training import Settings
from pguide_jax.config.vector_space import MIN_COMPONENT_SIZE
from pguide_jax.data.image_sets import split_source
from pguide_jax.data.pipeline import iterate_shuffled_batches
from pguide_jax.data.source import Dataset, Example, Source
from pguide_jax.data.states import sample_data_states
from pguide_jax.data.vectors import read_vectors
from pguide_jax.flow.gaussian import create_standard_gaussian
from pguide_jax.flow.mixture import fit_mixture
from pguide_jax.flow.regression import Regression, VectorMoments
from pguide_jax.io.console import logger
from pguide_jax.models.vector_prior import VectorPrior, evaluate_prior, init_prior_network
from pguide_jax.runtime.sharding import copy_to_host
from pguide_jax.storage.checkpoints import TrainState
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.workdir import Workdir
from pguide_jax.training.callbacks import create_held_out_loss
from pguide_jax.training.loop import Callback, LoopIntervals, run_stage
from pguide_jax.training.microbatching import create_batch_loss
from pguide_jax.training.objectives.base import Objective
from pguide_jax.training.objectives.prior import iterate_state_moments
from pguide_jax.training.stage import Initializer, Stage
from pguide_jax.training.writers import LogWriter

_HELD_OUT_DIVISOR = 10  # of the training split, if the data has no held-out split
_HELD_OUT_BATCH_COUNT = 16
_EVALUATION_COUNT = 20
_MAX_EVALUATIONS_WITHOUT_IMPROVEMENT = 5


class VectorPriorInputs(NamedTuple):
    """The states of a batch, and their standardized vectors."""

    x_1: Float[Array, "n *shape"]
    vectors: Float[Array, "n size"]


@dataclasses.dataclass(frozen=True)
class VectorPriorObjective(Objective):
    """The Gaussian NLL of Eq. 6. The frozen arrays are the prior that the network corrects.

    Attributes:
        spec: The model, which has the vectors' statistics.
        flip: Whether to mirror half of the examples.
    """

    spec: ModelSpec
    flip: bool

    def sample_inputs(
        self, frozen: VectorPrior, batch: Example, key: PRNGKeyArray
    ) -> VectorPriorInputs:
        """Sample the flips and any latents of `batch`."""
        assert self.spec.vectors
        vectors = self.spec.vectors.standardize_vectors(batch["vector"])
        return VectorPriorInputs(sample_data_states(batch, key, self.flip), vectors)

    def compute_loss(
        self, params: PyTree, frozen: VectorPrior, inputs: VectorPriorInputs
    ) -> Float[Array, ""]:
        """Return the mean NLL of `inputs`, in nats per element."""
        x_1, vectors = inputs
        labels = jnp.zeros(len(x_1), int)
        prior = evaluate_prior(frozen._replace(network=params), labels, vectors, self.spec.min_std)
        return -prior.compute_log_density(x_1).mean() / x_1[0].size


class EarlyStopping(Exception):
    """The held-out loss has stopped improving."""


def fit_vector_prior(
    data: Dataset, spec: ModelSpec, settings: Settings, workdir: Workdir
) -> VectorPrior:
    """Fit the prior that `prior.kind` and `prior.fit` select, and the mixture of the vectors.

    Args:
        data: The examples, in the model's space.
        spec: The model, which is conditioned on vectors.
        settings: The run's settings.
        workdir: Where `prior.fit="network"` stores its logs.
    """
    assert spec.vectors
    train, held_out = data.train, data.held_out
    vectors = spec.vectors.standardize_vectors(read_vectors(train))
    mixture = fit_mixture(vectors, spec.vectors.component_count, MIN_COMPONENT_SIZE)
    if spec.prior_kind == "standard":
        return VectorPrior(*create_standard_gaussian((2, *spec.shape)), mixture)
    if spec.vectors.prior_widths and not held_out and len(train) > 1:
        train, held_out = split_source(train, math.ceil(len(train) / _HELD_OUT_DIVISOR))

    fit = regress_on_vectors(train, spec, settings.data.flip)
    mean = jnp.asarray(np.stack([fit.intercept, fit.mean]), jnp.float32)
    std = jnp.asarray(np.maximum([fit.residual_std, fit.std], spec.min_std), jnp.float32)
    if spec.prior_kind == "mean":
        std = jnp.ones_like(std)
    prior = VectorPrior(mean, std, mixture, jnp.asarray(fit.slopes, jnp.float32))
    if not spec.vectors.prior_widths:
        return prior
    prior = prior._replace(learns_std=jnp.float32(spec.prior_kind == "gaussian"))
    params = _train_network(prior, train, held_out or train, spec, settings, workdir)
    return prior._replace(network=params)


def regress_on_vectors(source: Source, spec: ModelSpec, flip: bool) -> Regression:
    """Regress the states of `source` on their vectors, with the mirror images if `flip`."""
    assert spec.vectors
    moments = VectorMoments(spec.vector_size, spec.shape)
    for first, second, batch in iterate_state_moments(source, spec.shape, flip):
        moments.add_batch(first, second, spec.vectors.standardize_vectors(batch["vector"]))
    moments.merge_shards(hosts.gather_arrays)
    return moments.solve_regression()


def _train_network(
    prior: VectorPrior,
    train: Source,
    held_out: Source,
    spec: ModelSpec,
    settings: Settings,
    workdir: Workdir,
) -> PyTree:
    """Return the parameters with the lowest held-out NLL. The initial ones give `prior` itself."""
    assert spec.vectors
    batch_size = settings.prior.batch_size
    init_params = functools.partial(init_prior_network, space=spec.vectors, shape=spec.shape)
    start_params = copy_to_host(jax.jit(init_params)(jax.random.key(settings.seed)))
    frozen = copy_to_host(prior)
    stage = Stage(
        name="prior",
        objective=VectorPriorObjective(spec, settings.data.flip),
        initializer=Initializer(init_params, lambda: frozen, frozen, lambda: start_params),
        iterate_batches=functools.partial(
            iterate_shuffled_batches, train, batch_size, settings.seed
        ),
        settings=settings.prior.optimizer_settings,
        seed=settings.seed,
        memory_hint="Lower prior.batch_size, or set prior.fit to 'moments'.",
    )
    compute_loss = create_held_out_loss(
        held_out, create_batch_loss(stage.objective, 0), batch_size, _HELD_OUT_BATCH_COUNT
    )
    start_loss = compute_loss(start_params, frozen)
    best_loss, best_step, best_params = start_loss, 0, start_params
    interval = math.ceil(settings.prior.steps / _EVALUATION_COUNT)

    def validate_state(step: int, state: TrainState, log: LogWriter) -> None:
        nonlocal best_loss, best_step, best_params
        loss = compute_loss(state.params, state.frozen)
        log.write_scalars(step, {"held_out_loss": loss})
        if loss < best_loss:
            best_loss, best_step, best_params = loss, step, copy_to_host(state.params)
        if step - best_step >= _MAX_EVALUATIONS_WITHOUT_IMPROVEMENT * interval:
            raise EarlyStopping

    # A checkpoint would lack the best parameters, so an interrupted stage starts again.
    intervals = LoopIntervals(settings.log.every, checkpoint_every=0, keep_checkpoints=1)
    with contextlib.suppress(EarlyStopping):
        run_stage(stage, intervals, workdir, [Callback(interval, validate_state)])
    logger.info(
        f"The prior's held-out NLL is lowest at step {best_step:,}: {best_loss:.4g} nats per "
        f"element, against {start_loss:.4g} for prior.fit=moments."
    )
    return best_params
