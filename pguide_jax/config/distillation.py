"""The settings of `distill`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.methods import METHODS
from pguide_jax.config.sampling import BatchSize, Time
from pguide_jax.config.training import DEFAULT_SEED, ExecutionSettings, OptimizerName, Seed, Steps

# The rows of `METHODS` whose scale `w_distill` can replace, in order of preference.
DistilledMethod = Literal["autoguidance", "cfg", "classifier"]

# By default, distillation divides its teacher's step count and learning rate by these.
STEPS_DIVISOR = 3
LEARNING_RATE_DIVISOR = 3

_DistilledScale = Annotated[float, Field(ge=1, le=100)]


class DistillSettings(DecodeSettings, ExecutionSettings):
    """The options of `distill`, which fine-tunes a model into a flow map of its guided flow."""

    seed: Seed = DEFAULT_SEED
    method: DistilledMethod = Field(
        default="cfg",
        description="The guidance that w_distill reproduces "
        "(default: autoguidance if the model has a guide, or else as in its sampling defaults)",
    )
    cfg_interval: tuple[Time, Time] = Field(
        default=(0.0, 1.0),
        description="The teacher applies CFG for t in [start, end) (default: the model's)",
    )
    min_scale: _DistilledScale = Field(default=1.0, description="The smallest w_distill to learn")
    max_scale: _DistilledScale = Field(
        default=4.0,
        description="The largest w_distill to learn "
        "(default: {default}, or 1 for a model without guidance)",
    )
    steps: Steps = Field(
        default=10_000,
        description="The number of training steps "
        f"(default: about 1/{STEPS_DIVISOR} of the model's, at most {{default}})",
    )
    batch_size: BatchSize = Field(
        default=64,
        description="The batch size over all devices (default: the model's, or {default})",
    )
    microbatch: int = Field(
        default=0,
        ge=0,
        description="The maximum number of examples on one device at a time; 0 is no limit "
        "(default: the model's, or {default})",
    )
    optimizer: OptimizerName = Field(
        default="adam", description="The optimizer (default: the model's, or {default})"
    )
    learning_rate: PositiveFloat = Field(
        default=1e-4,
        description="The peak learning rate "
        f"(default: 1/{LEARNING_RATE_DIVISOR} of the model's, or {{default}} if that is unknown)",
    )

    @property
    def scale_name(self) -> str:
        """The teacher's sampling option that `w_distill` replaces, such as "w_cfg"."""
        return METHODS[self.method].scale_names[0]
