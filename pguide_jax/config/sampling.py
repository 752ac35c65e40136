"""The sampling settings, and the checks of their compatibility with a model."""

from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from pydantic import Field

from pguide_jax.config.schema import Schema
from pguide_jax.config.solvers import (
    SOLVER_COSTS,
    SolverName,
    TimeGrid,
    create_time_grid,
    is_in_interval,
)
from pguide_jax.errors import PGuideError

BatchSize = Annotated[int, Field(ge=1, le=2**16)]
Scale = Annotated[float, Field(ge=-100, le=100)]
Time = Annotated[float, Field(ge=0, le=1)]
PriorKind = Literal["standard", "mean", "gaussian"]
# The labels that the velocity network was trained on: class labels, the null label, or both.
Conditioning = Literal["labels", "label_free", "both"]
Steering = Literal["both", "mean", "distribution"]
ClassifierBase = Literal["null", "label"]
Precision = Literal["auto", "bfloat16", "float32"]
SamplingPrecision = Literal[Precision, "float8"]

SampleLayout = Literal["flat", "class_directories"]

MAX_IMAGES = 10_000_000  # in one call
SCALES = ("w", "w_cfg", "w_distill", "w_classifier", "w_auto")
LABEL_SCALES = ("w", "w_cfg", "w_classifier")  # the scales that need class labels
DEFAULT_IMAGES_PER_LABEL = 8  # of `pguide sample`
DEVICE_BATCH_DESCRIPTION = "The maximum number of samples on one device at a time"

# An SDE step of size h replaces the fraction ½·sde_noise²·h of the noise in x, which must be ≤ 1.
_MAX_SDE_STEP_VARIANCE = 2


class Capabilities(NamedTuple):
    """The properties of a model that determine which guidance methods it supports."""

    prior: PriorKind
    conditioning: Conditioning
    has_classifier: bool = False
    has_offsets: bool = False
    max_w_distill: float = 1.0
    min_w_distill: float = 1.0
    is_flow_map: bool = False
    has_labels: bool = True
    has_guide: bool = False

    @property
    def supports_steering(self) -> bool:
        """Whether `w` changes the initial distribution."""
        return self.has_labels and (self.prior != "standard" or self.has_offsets)


class SolverSettings(Schema):
    """A solver and its time grid."""

    steps: int = Field(default=50, ge=1, le=10_000, description="The number of solver steps")
    solver: SolverName = Field(
        default="euler", description="The solver; ab2 is second-order Adams-Bashforth"
    )
    shift: float = Field(
        default=1.0,
        ge=0.01,
        le=100,
        description="The shift of the time grid; above 1, steps are smaller near the noise",
    )
    time_grid: TimeGrid = Field(
        default="uniform", description="Steps are even in t, or in a diffusion schedule's timesteps"
    )


class SampleSettings(SolverSettings):
    """The solver and guidance settings. A model stores one instance as its defaults."""

    sde_noise: float = Field(
        default=0.0, ge=0, le=100, description="The noise level of the SDE; 0 is the ODE"
    )
    w: Scale = Field(default=1.0, description="The prior steering scale, which needs no extra pass")
    mean_only: bool = Field(default=False, description="Steer only the mean of the prior")
    distribution_level: bool = Field(
        default=False, description="Steer by mixing the prior's densities"
    )
    label_free: bool = Field(default=False, description="Pass the null label to the network")
    w_cfg: Scale = Field(default=1.0, description="The CFG scale, which needs two passes per step")
    cfg_interval: tuple[Time, Time] = Field(
        default=(0.0, 1.0), description="CFG applies for t in [start, end); t = 0 is noise"
    )
    cfg_channels: int = Field(
        default=0, ge=0, description="CFG guides only this many leading channels; 0 is all"
    )
    cfg_zero_star: bool = Field(default=False, description="Use CFG-Zero*")
    zero_steps: int = Field(
        default=1, ge=0, description="The number of initial steps that CFG-Zero* skips"
    )
    w_distill: Scale = Field(
        default=1.0, description="The one-pass CFG scale, after `pguide distill`"
    )
    w_classifier: Scale = Field(
        default=1.0, description="The classifier guidance scale, after `pguide classifier`"
    )
    classifier_base: ClassifierBase = Field(
        default="null", description="The field that the classifier's gradient is added to"
    )
    w_auto: Scale = Field(
        default=1.0, description="The autoguidance scale, for a model that has a --guide"
    )
    batch_size: BatchSize = Field(default=128, description=DEVICE_BATCH_DESCRIPTION)

    @property
    def times(self) -> Float[np.ndarray, " times"]:
        """The solver's time grid, without the first steps if CFG-Zero* sets their velocity to 0."""
        skipped_count = self.zero_steps if self.cfg_zero_star and self.w_cfg != 1 else 0
        times = create_time_grid(self.steps, self.shift, self.time_grid)
        return times[skipped_count:].astype(np.float32)

    @property
    def steering(self) -> Steering:
        """Which parameters of the prior `w` extrapolates."""
        if self.distribution_level:
            return "distribution"
        return "mean" if self.mean_only else "both"

    @property
    def velocity_option_names(self) -> list[str]:
        """The options in use that modify the velocity, and so cannot apply to a flow map's step."""
        names = [name for name in SCALES if name not in ("w", "w_distill")] + ["sde_noise"]
        fields = SampleSettings.model_fields
        return [name for name in names if getattr(self, name) != fields[name].default]

    @property
    def cfg_step_indices(self) -> Int[np.ndarray, " guided"]:
        """The indices into `times` of the steps that start inside `cfg_interval`."""
        return np.flatnonzero(
            is_in_interval(self.times[:-1], np.array(self.cfg_interval, np.float32))
        )

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that make `Model.sample` use these settings, for any defaults."""
        return self.model_dump(exclude=set() if self.cfg_zero_star else {"zero_steps"})

    @property
    def passes(self) -> int:
        """The number of evaluations of the velocity network, or of its guide, per image."""
        times = SOLVER_COSTS[self.solver].compute_evaluation_times(self.times)
        if self.w_auto != 1:
            return 2 * len(times)
        if self.w_cfg == 1:
            return len(times)
        has_cfg = is_in_interval(times, np.array(self.cfg_interval, np.float32))
        return len(times) + int(has_cfg.sum())

    def check_compatibility(self, model: Capabilities) -> None:
        """Raise `PGuideError` if these settings conflict with each other or with `model`."""
        for name in LABEL_SCALES:
            if (scale := getattr(self, name)) != 1 and not model.has_labels:
                raise PGuideError(
                    f"{name}={scale:g} guides samples toward their class, but this model was "
                    f"trained without labels. Set {name} to 1, or train on labeled images."
                )
        if self.solver == "flow_map":
            self._check_flow_map(model)
        self._check_steering(model)
        if self.w_cfg != 1:
            self._check_cfg(model)
        if self.w_distill != 1 or model.min_w_distill > 1:
            self._check_distilled(model)
        if self.w_classifier != 1:
            self._check_classifier(model)
        if self.w_auto != 1:
            self._check_autoguidance(model)
        if self.sde_noise:
            self._check_sde(model)

    def _check_steering(self, model: Capabilities) -> None:
        if self.w != 1 and not model.supports_steering:
            raise PGuideError(
                f"w={self.w:g} steers the prior, but this model has the standard prior. "
                "Guide it with w_cfg, or add steering with `pguide steer`, which needs no training."
            )
        if self.mean_only and self.distribution_level:
            raise PGuideError(
                "mean_only and distribution_level are mutually exclusive. Set one of them to False."
            )
        if self.label_free and model.prior == "standard":
            raise PGuideError(
                "label_free=True needs a class-conditional prior, but this model has the "
                "standard prior. For unconditional samples, use the null label."
            )
        if self.label_free and model.conditioning == "labels":
            raise PGuideError(
                "label_free=True uses the field of the null label, which this network was not "
                "trained on. Train with train.label_dropout > 0."
            )

    def _check_cfg(self, model: Capabilities) -> None:
        if model.conditioning != "both":
            raise PGuideError(
                f"w_cfg={self.w_cfg:g} needs a network trained with train.label_dropout > 0 and "
                "without train.label_free. Set w_cfg to 1 for this model."
            )
        if self.label_free:
            raise PGuideError(
                f"w_cfg={self.w_cfg:g} needs the label, which label_free=True removes. "
                "Set w_cfg to 1, or label_free to False."
            )
        if len(self.times) < 2:
            raise PGuideError(
                f"CFG-Zero* skips zero_steps={self.zero_steps} of steps={self.steps}, which "
                "leaves none. Increase steps, or reduce zero_steps."
            )
        if not len(self.cfg_step_indices):
            raise PGuideError(
                f"No step starts inside cfg_interval={self.cfg_interval}, so CFG has no effect. "
                "Set (start, end) between t = 0 (noise) and 1 (data), wider than one step."
            )

    def _check_flow_map(self, model: Capabilities) -> None:
        if not model.is_flow_map:
            raise PGuideError(
                "solver='flow_map' needs a model from `pguide distill`. "
                "Set solver to 'euler', 'ab2' or 'heun' for this model."
            )
        if names := self.velocity_option_names:
            raise PGuideError(
                f"{names[0]}={getattr(self, names[0]):g} modifies the velocity, which "
                "solver='flow_map' does not evaluate. Guide with w_distill, or change solver."
            )

    def _check_distilled(self, model: Capabilities) -> None:
        min_scale, max_scale = model.min_w_distill, model.max_w_distill
        if max_scale == 1 and not model.is_flow_map:
            raise PGuideError(
                f"w_distill={self.w_distill:g} needs a distilled model. "
                "Guide this model with w or w_cfg, or run `pguide distill`."
            )
        if not min_scale <= self.w_distill <= max_scale:
            flag = "--min_scale" if 1 <= self.w_distill < min_scale else "--max_scale"
            raise PGuideError(
                f"w_distill={self.w_distill:g} is outside {min_scale:g} to {max_scale:g}, the "
                f"range that this model was trained on. Use a value in it, or change {flag} in "
                "`pguide distill`."
            )
        if self.label_free:
            raise PGuideError(
                f"w_distill={self.w_distill:g} needs the label, which label_free=True removes. "
                "Set w_distill to 1, or label_free to False."
            )
        if self.w_classifier != 1 and self.classifier_base == "null":
            raise PGuideError(
                "classifier_base='null' uses the null label's field, which w_distill does not "
                "change. Set classifier_base to 'label'."
            )

    def _check_classifier(self, model: Capabilities) -> None:
        if model.prior != "standard":
            raise PGuideError(
                f"w_classifier={self.w_classifier:g} is valid only for the standard prior, but "
                "this model has a learned prior. Guide it with w or w_cfg."
            )
        if not model.has_classifier:
            raise PGuideError(
                f"w_classifier={self.w_classifier:g} needs a model with a classifier. "
                "`pguide classifier` adds one to a trained model."
            )
        if self.classifier_base == "null" and (model.conditioning != "both" or self.w_cfg != 1):
            cause = "CFG replaces" if model.conditioning == "both" else "this network did not learn"
            raise PGuideError(
                f"classifier_base='null' uses the null label's field, which {cause}. "
                "Set classifier_base to 'label'."
            )

    def _check_autoguidance(self, model: Capabilities) -> None:
        if not model.has_guide:
            raise PGuideError(
                f"w_auto={self.w_auto:g} needs a guide. Pass an earlier snapshot or a smaller "
                "model as --guide, or as `guide` to `load`."
            )
        for name in ("w_cfg", "w_classifier"):
            if (scale := getattr(self, name)) != 1:
                raise PGuideError(
                    f"w_auto={self.w_auto:g} cannot be combined with {name}={scale:g}. "
                    "Set one of them to 1."
                )

    def _check_sde(self, model: Capabilities) -> None:
        if self.solver != "euler":
            raise PGuideError(
                f"The SDE takes Euler–Maruyama steps, so with sde_noise={self.sde_noise:g} the "
                f"solver must be 'euler', not {self.solver!r}."
            )
        has_cfg = self.w_cfg != 1 or self.w_distill != 1
        is_label_free = self.label_free or model.conditioning == "label_free"
        if model.prior != "standard" and (has_cfg or is_label_free):
            raise PGuideError(
                f"sde_noise={self.sde_noise:g} needs a score, which with a learned prior only the "
                "class-conditional field provides. Set sde_noise to 0, or sample without w_cfg, "
                "w_distill and label_free."
            )
        if len(self.times) < 3:
            raise PGuideError(
                f"sde_noise={self.sde_noise:g} needs more than one step, because the last step "
                "adds no noise. Increase steps."
            )
        max_noise = np.sqrt(_MAX_SDE_STEP_VARIANCE / np.diff(self.times)[:-1].max())
        if self.sde_noise > max_noise:
            raise PGuideError(
                f"sde_noise={self.sde_noise:g} is unstable with steps={self.steps}. "
                f"Lower it to {np.floor(100 * max_noise) / 100:g}, or increase steps."
            )
