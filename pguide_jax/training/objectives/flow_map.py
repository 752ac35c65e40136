"""The flow-map objective: distilling finite steps of a teacher's guided flow, without data."""

import dataclasses
import functools
import itertools
from collections.abc import Generator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from pguide_jax.config.distillation import DistillSettings
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.config.training import OptimizerSettings
from pguide_jax.flow.fields import State, expand_examples
from pguide_jax.flow.flow_map import (
    MeanVelocity,
    advance_state,
    compute_adaptive_loss,
    compute_target,
    sample_intervals,
    sample_scales,
)
from pguide_jax.flow.prediction import compute_loss_weights, select_prediction_times
from pguide_jax.models.conditioning import Condition
from pguide_jax.models.networks import init_network
from pguide_jax.models.vector_prior import VectorPrior
from pguide_jax.runtime.sharding import get_batch_sharding, put_on_devices
from pguide_jax.sampling.guidance import GuidanceConfig, GuidanceScales, GuidedFlow
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.sampler import steer_prior
from pguide_jax.storage.export import Weights, create_abstract_weights
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.training.objectives.base import Objective
from pguide_jax.training.stage import Initializer, Stage

# Preserves the null label's flow, which w_cfg and unlabeled samples use.
_NULL_LABEL_PROBABILITY = 0.05
# The range of the steering scale `w`. It is extended to include the model's default.
_STEERING_RANGE = 1.0, 1.5


class FlowMapInputs(NamedTuple):
    """The random inputs of the loss, with one entry for each example."""

    z: State
    t: Float[Array, " n"]
    r: Float[Array, " n"]
    labels: Int[Array, " n"]
    vectors: Float[Array, "n size"] | None
    scales: Float[Array, " n"]


@dataclasses.dataclass(frozen=True)
class FlowMapObjective(Objective):
    """Regress u(x_t, t, r, y, w) on `compute_target` of the teacher's guided velocity.

    The states are the student's own, x_t = z + t·u(z, 0, t), so no data is read.

    Attributes:
        spec: The student's spec, which has the range of scales.
        student_config: The student's field.
        teacher_config: The teacher's field.
        teacher_sampling: The settings that `teacher_config` was created from.
        scale_name: The scale of `teacher_sampling` that `w_distill` replaces.
    """

    spec: ModelSpec
    student_config: GuidanceConfig
    teacher_config: GuidanceConfig
    teacher_sampling: SampleSettings
    scale_name: str

    def sample_inputs(
        self, frozen: dict[str, PyTree], batch: Int[Array, " n"], key: PRNGKeyArray
    ) -> FlowMapInputs:
        """Sample labels, prior states, times and scales for one batch.

        Args:
            frozen: The teacher's `Weights.to_dict()`.
            batch: A placeholder for each example, (n,).
            key: The key of this step.
        """
        spec, count, null_label = self.spec, len(batch), len(self.spec.class_names)
        class_key, null_key, noise_key, time_key, scale_key, steering_key = jax.random.split(key, 6)
        class_counts = np.asarray(spec.class_counts, np.float32)
        classes = jax.random.choice(
            class_key, null_label, (count,), p=class_counts / class_counts.sum()
        )
        vectors, prior = None, frozen["prior"]
        if isinstance(prior, VectorPrior):
            vectors = jax.vmap(prior.mixture.sample_vector)(jax.random.split(class_key, count))
        null_probability = _NULL_LABEL_PROBABILITY if spec.conditioning == "both" else 0.0
        is_null = jax.random.bernoulli(null_key, null_probability, (count,))

        # As in the sampler, the null label starts from the unsteered prior of a class.
        bounds = *_STEERING_RANGE, spec.sampling.w
        w = sample_scales(steering_key, count, max(min(bounds), 0.5), max(bounds))
        steer = functools.partial(
            steer_prior, Weights(**frozen), steering=spec.sampling.steering, min_std=spec.min_std
        )
        is_steered = ~is_null & spec.capabilities.supports_steering
        start = jax.vmap(steer)(classes, vectors, jnp.where(is_steered, w, 1))

        scales = sample_scales(scale_key, count, spec.min_w_distill, spec.max_w_distill)
        inputs = FlowMapInputs(
            start.transform_noise(jax.random.normal(noise_key, start.mean.shape)),
            *sample_intervals(time_key, count),
            labels=jnp.where(is_null, null_label, classes),
            vectors=vectors,
            scales=jnp.where(is_null, 1, scales),
        )
        return jax.lax.with_sharding_constraint(inputs, get_batch_sharding())

    def compute_loss(
        self, params: PyTree, frozen: dict[str, PyTree], inputs: FlowMapInputs
    ) -> Float[Array, ""]:
        """Return the mean loss of the student `params` over `inputs`. Dropout is off."""
        z, t, r, labels, vectors, scales = inputs
        condition = Condition(labels, vectors=vectors)
        teacher_weights = Weights(**frozen)
        fixed_scales = GuidanceScales.from_settings(self.teacher_sampling)

        def bind_student(params: PyTree) -> MeanVelocity:
            weights = teacher_weights._replace(params=params)
            student_scales = fixed_scales._replace(w_distill=scales)
            flow = GuidedFlow(self.student_config, weights, student_scales, condition)
            return flow.create_mean_velocity()

        teacher_scales = fixed_scales._replace(**{self.scale_name: scales})
        teacher = GuidedFlow(self.teacher_config, teacher_weights, teacher_scales, condition)
        frozen_student = bind_student(jax.lax.stop_gradient(params))
        x_t = advance_state(frozen_student, z, 0 * t, t)
        parameterization = self.spec.architecture.parameterization
        # Near t = 0, a noise-predicting teacher amplifies any error of the midpoint, so the
        # student's own midpoint would feed the student's error back into its target.
        predicts_noise = parameterization is not None and parameterization.prediction == "epsilon"
        target = compute_target(
            frozen_student, teacher.create_field(), x_t, t, r, uses_euler_midpoint=predicts_noise
        )
        residual = bind_student(params)(x_t, t, r) - target
        times = select_prediction_times(t, r, parameterization)
        weights = jnp.sqrt(compute_loss_weights(times, parameterization))
        return compute_adaptive_loss(expand_examples(weights, residual) * residual)


def create_flow_map_stage(
    teacher: Model, teacher_sampling: SampleSettings, spec: ModelSpec, settings: DistillSettings
) -> Stage:
    """Create the training stage of a student, which starts from the teacher's weights.

    Args:
        teacher: The model to distill. Its weights are the stage's frozen arrays.
        teacher_sampling: The teacher's guidance at `settings.max_scale`.
        spec: The student's spec.
        settings: The options of the distillation.
    """
    objective = FlowMapObjective(
        spec,
        GuidanceConfig.from_settings(spec.sampling, spec, teacher.networks),
        GuidanceConfig.from_settings(teacher_sampling, teacher.spec, teacher.networks),
        teacher_sampling,
        settings.scale_name,
    )

    def init_params(key: PRNGKeyArray) -> PyTree:
        return init_network(
            teacher.network, key, spec.shape, flow_map=True, vector_size=spec.vector_size
        )

    def create_student_params() -> PyTree:
        # Under `jit`, only the label embedding's initializers are compiled.
        label = jax.jit(lambda: init_params(jax.random.key(settings.seed))["label"])()
        params = teacher.weights.params
        return jax.device_get(params | {"label": label | params["label"]})

    def iterate_batches(first_step: int) -> Generator[Int[Array, " n"]]:
        batch = put_on_devices(np.zeros(settings.batch_size, np.int32), get_batch_sharding())
        yield from itertools.repeat(batch)

    return Stage(
        name="flow_map",
        objective=objective,
        initializer=Initializer(
            init_params=init_params,
            create_frozen=lambda: jax.device_get(teacher.weights.to_dict()),
            frozen_shapes=create_abstract_weights(teacher.spec).to_dict(),
            create_start_params=create_student_params,
        ),
        iterate_batches=iterate_batches,
        settings=OptimizerSettings.create_short_schedule(
            settings.learning_rate, settings.steps, settings.optimizer
        ),
        seed=settings.seed,
        is_muon_parameter=spec.architecture.is_muon_parameter,
        microbatch=settings.microbatch,
        memory_hint="Set --microbatch below the batch size, or lower it further.",
    )
