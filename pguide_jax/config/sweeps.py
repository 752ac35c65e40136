"""The settings of `sweep` and `tune`. `pguide_jax.sweeps` turns them into points to evaluate."""

from typing import Annotated

from pydantic import Field

from pguide_jax.config.methods import METHODS, MethodName, TunableMethodName
from pguide_jax.config.sampling import (
    DEVICE_BATCH_DESCRIPTION,
    BatchSize,
    ClassifierBase,
    Scale,
    Time,
)
from pguide_jax.config.schema import AsTuple, Schema
from pguide_jax.config.solvers import SolverName
from pguide_jax.config.training import DEFAULT_SEED, NoiseSeed

DEFAULT_SWEEP_METHODS = tuple(
    name for name, method in METHODS.items() if method.is_basic and method.rank is not None
)
_CFG_SCALES = (1.0, 1.25, 1.5, 2.0, 3.0)
DEFAULT_FLOW_MAP_STEPS = (1, 2, 4)
_PassCount = Annotated[int, Field(ge=1, le=1_000)]
_ScaleValues = Annotated[tuple[Scale, ...], AsTuple, Field(min_length=1)]


class GridSettings(Schema):
    """The options of `sweep`. Each tuple except `cfg_interval` is one axis of the grid."""

    methods: Annotated[tuple[MethodName, ...], AsTuple, Field(min_length=1)] | None = Field(
        default=None,
        description="The guidance methods (default: those of the scales that are set, or else "
        f"{','.join(DEFAULT_SWEEP_METHODS)})",
    )
    w: _ScaleValues = Field(default=(1.0, 1.1, 1.2, 1.5), description="Prior steering scales")
    w_cfg: _ScaleValues = Field(default=_CFG_SCALES, description="CFG scales")
    w_distill: _ScaleValues = Field(default=_CFG_SCALES, description="Scales of a distilled model")
    w_classifier: _ScaleValues = Field(
        default=(1.0, 2.0, 3.0, 5.0), description="Classifier guidance scales"
    )
    w_auto: _ScaleValues = Field(default=_CFG_SCALES, description="Autoguidance scales")
    steps: Annotated[tuple[int, ...], AsTuple, Field(min_length=1)] | None = Field(
        default=None,
        description="Solver step counts (default: the first model's, and "
        f"{','.join(map(str, DEFAULT_FLOW_MAP_STEPS))} for a flow map)",
    )
    passes: Annotated[tuple[_PassCount, ...], AsTuple, Field(min_length=1)] | None = Field(
        default=None,
        description="Budgets of network passes per image, in place of steps; each setting takes "
        "the most steps that fit",
    )
    solver: Annotated[tuple[SolverName, ...], AsTuple, Field(min_length=1)] | None = Field(
        default=None,
        description="The solvers (default: the first model's, and flow_map for a flow map)",
    )
    cfg_interval: tuple[Time, Time] = Field(
        default=(0.2, 0.6), description="The interval of t in which interval_cfg applies CFG"
    )
    classifier_base: ClassifierBase | None = Field(
        default=None,
        description="The field that the classifier's gradient is added to (default: the model's)",
    )
    shift: float | None = Field(
        default=None, description="The shift of the time grid (default: the first model's)"
    )
    sde_noise: float = Field(default=0.0, description="The noise level of the SDE; 0 is the ODE")
    batch_size: BatchSize | None = Field(default=None, description=DEVICE_BATCH_DESCRIPTION)
    seed: NoiseSeed = DEFAULT_SEED
    repeats: int = Field(
        default=0,
        ge=0,
        le=100,
        description="The number of extra seeds for each best scale; error bars need 2",
    )


class SearchSettings(Schema):
    """The options of `tune`."""

    passes: _PassCount = Field(
        default=10, description="The maximum number of network passes per image"
    )
    min_accuracy: Annotated[float, Field(ge=0, le=1)] | None = Field(
        default=None,
        description="The minimum accuracy, as a fraction; 0 ranks by distance alone (default: "
        "0.01 below that of the model's own defaults)",
    )
    methods: Annotated[tuple[TunableMethodName, ...], AsTuple, Field(min_length=1)] | None = Field(
        default=None, description="The guidance methods (default: those that the model supports)"
    )
    seed: int = Field(
        default=0,
        ge=0,
        lt=2**32 - 1,
        description="The noise seed of the search; the best settings are confirmed with seed + 1",
    )
    batch_size: BatchSize | None = Field(default=None, description=DEVICE_BATCH_DESCRIPTION)
