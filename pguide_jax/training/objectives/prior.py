"""Stage 1 for classes: the prior, as a table with a row for each class and the null row last."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from pguide_jax import hosts
from pguide_jax.config.training import Settings
from pguide_jax.data.pipeline import iterate_ordered_batches
from pguide_jax.data.source import Example, Source
from pguide_jax.data.states import compute_state_moments
from pguide_jax.flow.gaussian import Gaussian, compute_excess_nll, create_standard_gaussian
from pguide_jax.flow.moments import ClassMoments
from pguide_jax.io.console import create_progress_bar, logger
from pguide_jax.models.networks import apply_network
from pguide_jax.models.prior_network import PriorNetwork
from pguide_jax.storage.export import create_abstract_prior
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.workdir import Workdir
from pguide_jax.training.loop import LoopIntervals, run_stage
from pguide_jax.training.objectives.base import Objective
from pguide_jax.training.stage import Initializer, Stage

_VALUES_PER_BATCH = 2**20


@dataclasses.dataclass(frozen=True)
class PriorObjective(Objective):
    """The Gaussian NLL of Eq. 6, minus its minimum.

    The NLL depends on the data only through the class moments. The frozen arrays are therefore
    the optimal prior, and the stage reads no batches.

    Attributes:
        network: Maps labels to a Gaussian.
        spec: The model's specification, which has the classes and the kind of prior.
        batch_size: The maximum number of labels in a step.
    """

    network: PriorNetwork
    spec: ModelSpec
    batch_size: int

    def sample_inputs(self, frozen: Gaussian, batch: None, key: PRNGKeyArray) -> Int[Array, " n"]:
        """Sample distinct labels from the classes and the null label."""
        return jax.random.permutation(key, len(self.spec.class_names) + 1)[: self.batch_size]

    def compute_loss(
        self, params: PyTree, frozen: Gaussian, inputs: Int[Array, " n"]
    ) -> Float[Array, ""]:
        """Return the mean excess NLL over the labels `inputs`, in nats per element."""
        return compute_excess_nll(
            self.predict_prior(params, inputs), frozen.select_entries(inputs)
        ).mean()

    def predict_prior(self, params: PyTree, labels: Int[Array, " n"]) -> Gaussian:
        """Return the network's Gaussian for `labels`, with arrays of shape (n, *shape)."""
        return _restrict_to_kind(apply_network(self.network, params, labels), self.spec)


def fit_prior(source: Source, spec: ModelSpec, settings: Settings, workdir: Workdir) -> Gaussian:
    """Fit the prior that `prior.kind` and `prior.fit` select.

    Args:
        source: The training examples, in the model's space.
        spec: The model, which has the shape of a state and the minimum standard deviation.
        settings: The run's settings.
        workdir: Where `prior.fit="network"` stores its checkpoints and logs.

    Returns:
        A mean and a standard deviation of shape (classes + 1, *shape), with the null label last.
    """
    if settings.prior.kind == "standard":
        return create_standard_gaussian(create_abstract_prior(spec).mean.shape)
    if settings.prior.fit == "moments":
        return _compute_optimal_prior(source, spec, settings)
    return _train_prior_network(source, spec, settings, workdir)


def compute_class_moments(source: Source, shape: tuple[int, ...], flip: bool) -> ClassMoments:
    """Compute the per-class moments. The arguments are those of `iterate_state_moments`."""
    moments = ClassMoments(len(source.class_names), shape)
    for first, second, batch in iterate_state_moments(source, shape, flip):
        moments.add_batch(first, second, batch["label"])
    moments.merge_shards(hosts.gather_arrays)
    return moments


def iterate_state_moments(
    source: Source, shape: tuple[int, ...], flip: bool
) -> Iterator[tuple[Float[np.ndarray, "n *shape"], Float[np.ndarray, "n *shape"], Example]]:
    """Yield E[x₁], E[x₁²] and the batch, for this host's part of one pass over `source`.

    Args:
        source: The examples.
        shape: The shape of one state.
        flip: Whether to include the mirror image of each example.
    """
    batch_size = max(_VALUES_PER_BATCH // int(np.prod(shape)), 1)
    batch_count, host_count = math.ceil(len(source) / batch_size), hosts.get_host_count()
    indices = list(range(hosts.get_host_index(), batch_count, host_count))
    with create_progress_bar("moments", len(source), "image") as progress_bar:
        if indices:
            for batch in iterate_ordered_batches(source, batch_size, batch_indices=indices):
                yield *compute_state_moments(batch, flip), batch
                remaining_count = len(source) - progress_bar.n
                progress_bar.update(min(host_count * len(batch["label"]), remaining_count))


def compute_mean_offsets(
    source: Source, shape: tuple[int, ...], flip: bool, min_class_size: int = 1
) -> Float[Array, "classes+1 *shape"]:
    """Return E[x₁ | y] − E[x₁] for each class, and zeros for the null label in the last row.

    `min_class_size` is as in `ClassMoments.compute_table`, and the other arguments are as in
    `compute_class_moments`.
    """
    means = compute_class_moments(source, shape, flip).compute_table(0, min_class_size).mean
    return means - means[-1]


def _compute_optimal_prior(source: Source, spec: ModelSpec, settings: Settings) -> Gaussian:
    """Return the closed-form minimizer of Eq. 6."""
    moments = compute_class_moments(source, spec.shape, settings.data.flip)
    return _restrict_to_kind(
        moments.compute_table(spec.min_std, settings.prior.min_class_size), spec
    )


def _restrict_to_kind(gaussian: Gaussian, spec: ModelSpec) -> Gaussian:
    if spec.prior_kind == "mean":
        return gaussian._replace(std=jnp.ones_like(gaussian.std))
    return gaussian


def _train_prior_network(
    source: Source, spec: ModelSpec, settings: Settings, workdir: Workdir
) -> Gaussian:
    """Train a prior network, as the paper does, and tabulate it for every label."""
    prior = settings.prior
    network = PriorNetwork(len(spec.class_names), spec.shape, prior.widths)
    label_count = len(spec.class_names) + 1
    objective = PriorObjective(network, spec, prior.batch_size)
    stage = Stage(
        name="prior",
        objective=objective,
        initializer=Initializer(
            init_params=lambda key: network.init(key, jnp.zeros(1, int))["params"],
            create_frozen=lambda: _compute_optimal_prior(source, spec, settings),
            frozen_shapes=create_abstract_prior(spec),
        ),
        iterate_batches=lambda first_step: (None for _ in itertools.count()),
        settings=prior.optimizer_settings,
        seed=settings.seed,
        memory_hint="Lower prior.batch_size, or set prior.fit to 'moments'.",
    )
    state = run_stage(stage, LoopIntervals.from_settings(settings), workdir)

    @jax.jit
    def compute_table(params: PyTree) -> Gaussian:
        labels = jnp.arange(label_count)[:, None]
        mean, std = jax.lax.map(
            lambda y: objective.predict_prior(params, y), labels, batch_size=prior.batch_size
        )
        return Gaussian(mean[:, 0], jnp.maximum(std[:, 0], spec.min_std))

    table = compute_table(state.params)
    excess_nll = float(compute_excess_nll(table, state.frozen).mean())
    logger.info(
        f"The prior's NLL is {excess_nll:.2g} nats per element above the optimum "
        "(prior.fit=moments)."
    )
    return table
