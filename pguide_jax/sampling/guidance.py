"""A model's guided field. The sampler integrates it, and distillation regresses on it."""

import dataclasses
from typing import Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from pguide_jax.config.sampling import SampleSettings
from pguide_jax.config.solvers import is_in_interval
from pguide_jax.flow.fields import (
    Field,
    State,
    Time,
    create_autoguidance_field,
    create_cfg_field,
    create_classifier_field,
    create_conditional_field,
    create_interval_field,
)
from pguide_jax.flow.flow_map import MeanVelocity
from pguide_jax.models.conditioning import Condition, ConditionLike, bind_flow_map
from pguide_jax.models.networks import apply_network, build_network
from pguide_jax.storage.export import Weights
from pguide_jax.storage.model_spec import ModelSpec

CfgMode = Literal["off", "always", "interval"]
_VELOCITY_INDEX, _CLASSIFIER_INDEX = 0, 1  # in the pass counter


class Networks(NamedTuple):
    """The Flax modules of a model."""

    velocity: nn.Module
    classifier: nn.Module | None = None
    guide: nn.Module | None = None


def build_networks(spec: ModelSpec, dtype: DTypeLike) -> Networks:
    """Return the modules of `spec`, with activations in `dtype`."""
    velocity = build_network(spec.architecture, len(spec.class_names), dtype)
    classifier, guide = (
        build_network(architecture, len(spec.class_names), dtype) if architecture else None
        for architecture in (spec.classifier, spec.guide)
    )
    return Networks(velocity, classifier, guide)


@dataclasses.dataclass(frozen=True)
class GuidanceConfig:
    """The compile-time options of a guided field: its networks, and which terms it has."""

    networks: Networks  # without those that the field does not evaluate
    uses_null_label: bool  # whether the field is the null label's before guidance
    cfg_mode: CfgMode
    cfg_channels: int
    cfg_zero_star: bool
    classifier_on_null: bool
    is_distilled: bool
    is_flow_map: bool

    @classmethod
    def from_settings(cls, settings: SampleSettings, spec: ModelSpec, networks: Networks) -> Self:
        """Return the config of `settings` for a model. A term whose scale is 1 is omitted."""
        has_cfg, has_classifier = settings.w_cfg != 1, settings.w_classifier != 1
        cfg_mode: CfgMode = "off"
        if has_cfg:
            cfg_mode = "always" if settings.cfg_interval == (0, 1) else "interval"
        is_label_free = settings.label_free or spec.conditioning == "label_free"
        classifier_on_null = has_classifier and settings.classifier_base == "null"
        return cls(
            networks=Networks(
                networks.velocity,
                networks.classifier if has_classifier else None,
                networks.guide if settings.w_auto != 1 else None,
            ),
            uses_null_label=is_label_free or classifier_on_null,
            cfg_mode=cfg_mode,
            cfg_channels=settings.cfg_channels if has_cfg else 0,
            cfg_zero_star=has_cfg and settings.cfg_zero_star,
            classifier_on_null=classifier_on_null,
            is_distilled=spec.is_distilled,
            is_flow_map=spec.is_flow_map,
        )


class GuidanceScales(NamedTuple):
    """The run-time options of guidance. Each scale is a scalar, or has one value for each example.

    `w` steers the start distribution, and the others change the field.
    """

    w: Float[ArrayLike, "*n"]
    w_cfg: Float[ArrayLike, "*n"]
    w_distill: Float[ArrayLike, "*n"]
    w_classifier: Float[ArrayLike, "*n"]
    w_auto: Float[ArrayLike, "*n"]
    cfg_interval: Float[Array | np.ndarray, " 2"]

    @classmethod
    def from_settings(cls, settings: SampleSettings) -> Self:
        """Return the values of `settings` as float32."""
        return cls(*(np.asarray(getattr(settings, name), np.float32) for name in cls._fields))


@dataclasses.dataclass(frozen=True)
class GuidedFlow:
    """A model's networks, bound to their weights, guidance scales and n conditions.

    Attributes:
        config: The compile-time options.
        weights: The model's weights.
        scales: The guidance scales. Those of terms that `config` omits are not read.
        condition: The labels, (n,), and any vectors.
        kernels: The result of `prepare_kernels` for the velocity network, if any.
        counter: A `jax.Ref` of shape (2,), to which each evaluation adds its passes an example:
            those of velocity networks, and those of the classifier.
    """

    config: GuidanceConfig
    weights: Weights
    scales: GuidanceScales
    condition: Condition
    kernels: PyTree = None
    counter: PyTree = None

    @property
    def labels(self) -> Int[Array, " n"]:
        """The class index of each example."""
        return self.condition.labels

    @property
    def null_labels(self) -> Int[Array, " n"]:
        """The null label for each example."""
        return jnp.full_like(self.labels, len(self.weights.prior.mean) - 1)

    def attach_vectors(self, labels: Int[Array, " n"]) -> ConditionLike:
        """Return the network's input for `labels`, with the examples' vectors if they have any."""
        return labels if self.condition.vectors is None else self.condition._replace(labels=labels)

    def create_field(self) -> Field:
        """Return the guided velocity (x, t) ↦ v, for states (n, *shape) and t scalar or (n,)."""
        config, scales = self.config, self.scales
        field = create_conditional_field(self.compute_velocity, self._create_base_condition())
        if config.networks.guide:
            guide = create_conditional_field(
                self._compute_guide_velocity, self._create_base_condition()
            )
            field = create_autoguidance_field(field, guide, scales.w_auto)
        if config.cfg_mode == "always":
            field = self._create_cfg_field(scales.w_cfg)
        if config.cfg_mode == "interval":
            interval = jnp.asarray(scales.cfg_interval)

            def compute_interval_cfg(x: State, t: Time) -> State:
                w = jnp.where(is_in_interval(t, interval), scales.w_cfg, 1)
                return self._create_cfg_field(w)(x, t)

            field = create_interval_field(compute_interval_cfg, field, interval)
        if config.networks.classifier and self.weights.classifier:
            # The conditional field already includes the gradient term once.
            w = scales.w_classifier - (0 if config.classifier_on_null else 1)
            mean_shift = self.weights.classifier.mean_shifts[self.labels]
            field = create_classifier_field(field, self._compute_log_posterior, w, mean_shift)
        return field

    def create_mean_velocity(self) -> MeanVelocity:
        """Return a flow map's u(x, t, r) at `scales.w_distill`, for times (n,)."""
        condition = self._create_base_condition()
        assert isinstance(condition, Condition)
        return bind_flow_map(self.compute_velocity, condition)

    def compute_velocity(self, x: State, t: Float[Array, " m"], condition: ConditionLike) -> State:
        """Evaluate the velocity network once, on any number m of states, times and conditions."""
        self._count_pass(_VELOCITY_INDEX, x)
        if isinstance(condition, Condition) and condition.w is not None and condition.r is None:
            condition = condition._replace(r=t if self.config.is_flow_map else None)
        network, params = self.config.networks.velocity, self.weights.params
        return apply_network(network, params, x, t, condition, kernels=self.kernels)

    def _create_cfg_field(self, w: ArrayLike) -> Field:
        condition, null = map(self._create_condition, (self.labels, self.null_labels))
        return create_cfg_field(
            self.compute_velocity,
            condition,
            null,
            w,
            project=self.config.cfg_zero_star,
            channel_count=self.config.cfg_channels,
        )

    def _create_base_condition(self) -> ConditionLike:
        return self._create_condition(
            self.null_labels if self.config.uses_null_label else self.labels
        )

    def _create_condition(self, labels: Int[Array, " n"]) -> ConditionLike:
        if not (self.config.is_distilled or self.config.is_flow_map):
            return self.attach_vectors(labels)
        scales = jnp.full(len(labels), self.scales.w_distill)
        return self.condition._replace(labels=labels, w=scales)

    def _compute_guide_velocity(
        self, x: State, t: Float[Array, " n"], condition: ConditionLike
    ) -> State:
        assert self.config.networks.guide
        self._count_pass(_VELOCITY_INDEX, x)
        return apply_network(self.config.networks.guide, self.weights.guide, x, t, condition)

    def _compute_log_posterior(self, x: State, t: Time) -> Float[Array, " n"]:
        network, weights = self.config.networks.classifier, self.weights.classifier
        assert network and weights
        self._count_pass(_CLASSIFIER_INDEX, x)
        logits = apply_network(network, weights.params, x, jnp.full(len(x), t))
        # The null label's one-hot vector is zero, so it gets no guidance.
        one_hot_labels = jax.nn.one_hot(self.labels, logits.shape[-1])
        return jnp.sum(jax.nn.log_softmax(logits) * one_hot_labels, axis=-1)

    def _count_pass(self, network_index: int, x: State) -> None:
        if self.counter is not None:
            self.counter[network_index] += len(x) / len(self.labels)
