"""Stage 2: flow matching from the frozen prior."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from pguide_jax.config.parameterization import Parameterization
from pguide_jax.config.training import Settings, TimeDistribution
from pguide_jax.config.vector_space import VectorSpace
from pguide_jax.data.pipeline import iterate_shuffled_batches
from pguide_jax.data.shuffling import LATEST_SHUFFLE_VERSION, ShuffleVersion
from pguide_jax.data.source import Example, Source
from pguide_jax.data.states import sample_data_states
from pguide_jax.flow.path import compute_flow_matching_loss, interpolate_path, sample_times
from pguide_jax.flow.prediction import compute_loss_weights
from pguide_jax.models.conditioning import Condition
from pguide_jax.models.networks import apply_network, build_network, init_network
from pguide_jax.models.vector_prior import Prior, evaluate_prior
from pguide_jax.runtime.precision import resolve_compute_dtype
from pguide_jax.storage.export import create_abstract_prior
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.training.objectives.base import Objective
from pguide_jax.training.stage import Initializer, Stage


class VelocityInputs(NamedTuple):
    """The endpoints of each example's path, a time on it, and the network's other inputs."""

    z: Float[Array, "n *shape"]
    x_1: Float[Array, "n *shape"]
    t: Float[Array, " n"]
    labels: Int[Array, " n"]
    dropout_keys: PRNGKeyArray
    vectors: Float[Array, "n size"] | None = None  # standardized


@dataclasses.dataclass(frozen=True)
class VelocityObjective(Objective):
    """The flow matching loss of Eq. 7. The frozen arrays are the prior.

    Attributes:
        network: The velocity network.
        times: The distribution of t.
        label_dropout: The probability of replacing a label with the null label. 1 gives the
            label-free form.
        flip: Whether to mirror half of the examples.
        use_network_dropout: Whether the network's dropout layers are active.
        takes_dropout_keys: Whether the network takes one dropout key for each example, in place
            of Flax's "dropout" stream.
        parameterization: That of the network, which determines the weight of each time.
        vectors: The space of the examples' vectors, if those replace the labels.
        min_std: The lower bound of a prior network's σ.
    """

    network: nn.Module
    times: TimeDistribution
    label_dropout: float
    flip: bool = False
    use_network_dropout: bool = False
    takes_dropout_keys: bool = False
    parameterization: Parameterization | None = None
    vectors: VectorSpace | None = None
    min_std: float = 0

    def sample_inputs(self, frozen: Prior, batch: Example, key: PRNGKeyArray) -> VelocityInputs:
        """Sample noise, times, label dropout and dropout keys for `batch`."""
        noise_key, time_key, label_key, data_key, network_key = jax.random.split(key, 5)
        x_1, labels = sample_data_states(batch, data_key, self.flip), jnp.asarray(batch["label"])
        vectors = None
        if self.vectors:
            labels = jnp.zeros_like(labels)
            vectors = self.vectors.standardize_vectors(batch["vector"])

        # Label dropout affects only the network's input. The path still starts from the prior of
        # its class, because starting from the null prior would break CFG combined with steering.
        prior = evaluate_prior(frozen, labels, vectors, self.min_std)
        z = prior.transform_noise(jax.random.normal(noise_key, x_1.shape))
        is_dropped = jax.random.bernoulli(label_key, self.label_dropout, labels.shape)
        network_labels = jnp.where(is_dropped, len(frozen.mean) - 1, labels)

        t = sample_times(time_key, len(x_1), self.times)
        dropout_keys = jax.random.split(network_key, len(t))
        return VelocityInputs(z, x_1, t, network_labels, dropout_keys, vectors)

    def compute_loss(
        self, params: PyTree, frozen: Prior, inputs: VelocityInputs
    ) -> Float[Array, ""]:
        """Return the mean squared error of the velocity at the times in `inputs`."""
        velocity = self.predict_velocity(params, inputs)
        weights = compute_loss_weights(inputs.t, self.parameterization)
        return compute_flow_matching_loss(velocity, inputs.z, inputs.x_1, weights)

    def predict_velocity(self, params: PyTree, inputs: VelocityInputs) -> Float[Array, "n *shape"]:
        """Return the network's velocity at each example's point on its path."""
        z, x_1, t, labels, keys, vectors = inputs
        condition = labels if vectors is None else Condition(labels, vectors=vectors)
        dropout: dict[str, Any]
        if not self.use_network_dropout:
            dropout = {"rngs": {}}
        elif self.takes_dropout_keys:
            dropout = {"dropout_keys": keys}
        else:
            dropout = {"rngs": {"dropout": keys[0]}}
        x_t = interpolate_path(z, x_1, t)
        return apply_network(self.network, params, x_t, t, condition, **dropout)


# Returns the objective to train with, given the default one.
ObjectiveFactory = Callable[[VelocityObjective], Objective]


def create_velocity_objective(
    spec: ModelSpec, settings: Settings, is_training: bool = False
) -> VelocityObjective:
    """Return the default objective, with flips and network dropout only if `is_training`."""
    train = settings.train
    network = build_network(
        spec.architecture, len(spec.class_names), resolve_compute_dtype(spec.precision)
    )
    if is_training and train.remat:
        network = network.clone(remat=True)
    label_dropout = 1.0 if train.label_free else train.label_dropout
    return VelocityObjective(
        network,
        train.times,
        label_dropout,
        flip=is_training and settings.data.flip,
        use_network_dropout=is_training,
        takes_dropout_keys=spec.architecture.takes_dropout_keys,
        parameterization=spec.architecture.parameterization,
        vectors=spec.vectors,
        min_std=spec.min_std,
    )


def create_velocity_stage(
    source: Source,
    create_prior: Callable[[], Prior],
    spec: ModelSpec,
    settings: Settings,
    create_start_params: Callable[[], PyTree] | None = None,
    shuffle_version: ShuffleVersion = LATEST_SHUFFLE_VERSION,
    create_objective: ObjectiveFactory | None = None,
) -> Stage:
    """Create the stage that trains the velocity network.

    Args:
        source: The training examples, in the model's space.
        create_prior: Returns the prior.
        spec: The model to train.
        settings: The run's settings.
        create_start_params: Returns the parameters of a warm start. None means random ones.
        shuffle_version: The shuffling algorithm of the run.
        create_objective: Replaces the default objective, if set.
    """
    objective = create_velocity_objective(spec, settings, is_training=True)
    network = objective.network
    device_batch_size = settings.train.batch_size // jax.device_count()
    microbatch_size = min(settings.train.microbatch or device_batch_size, device_batch_size)
    return Stage(
        name="flow",
        objective=create_objective(objective) if create_objective else objective,
        initializer=Initializer(
            init_params=lambda key: init_network(
                network, key, spec.shape, vector_size=spec.vector_size
            ),
            create_frozen=create_prior,
            frozen_shapes=create_abstract_prior(spec),
            create_start_params=create_start_params,
        ),
        iterate_batches=functools.partial(
            iterate_shuffled_batches,
            source,
            settings.train.batch_size,
            settings.seed,
            shuffle_version=shuffle_version,
        ),
        settings=settings.train,
        seed=settings.seed,
        is_muon_parameter=spec.architecture.is_muon_parameter,
        microbatch=settings.train.microbatch,
        fsdp=settings.train.fsdp,
        memory_hint=f"Set train.microbatch to {max(microbatch_size // 2, 1)} or less, or enable "
        "train.remat or, with several devices, train.fsdp. None of them changes the result.",
    )
