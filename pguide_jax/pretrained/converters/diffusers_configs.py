"""The supported values in diffusers' JSON files. A key that a file omits has diffusers' default."""

from typing import Annotated, Literal

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from pguide_jax.config.architectures import Depth, Width
from pguide_jax.config.parameterization import (
    BetaSchedule,
    NoiseSchedule,
    Parameterization,
    Prediction,
)
from pguide_jax.config.schema import Schema

_Side = Annotated[int, Field(ge=1, le=1024)]
_SCHEDULES: dict[str, BetaSchedule] = {
    "linear": "linear",
    "scaled_linear": "scaled_linear",
    "squaredcos_cap_v2": "cosine",
}
_PREDICTIONS: dict[str, Prediction] = {"epsilon": "epsilon", "v_prediction": "v", "sample": "x"}


class _Config(Schema):
    """The keys that change a network's output. Others, such as a solver's options, are ignored."""

    model_config = pydantic.ConfigDict(extra="ignore")


class SchedulerConfig(_Config):
    """The noise schedule in `scheduler_config.json`, for any scheduler that is defined by β."""

    beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2"]
    beta_start: float = 1e-4
    beta_end: float = 0.02
    num_train_timesteps: int = 1000
    prediction_type: Literal["epsilon", "v_prediction", "sample"] = "epsilon"
    predict_epsilon: Literal[True] = True  # Before version 0.9, False selected "sample".
    trained_betas: None = None
    rescale_betas_zero_snr: Literal[False] = False
    snr_shift_scale: Literal[1] = 1
    use_flow_sigmas: Literal[False] = False
    timestep_type: Literal["discrete"] = "discrete"

    def create_parameterization(self) -> Parameterization:
        """Return the parameterization of a network that was trained with this scheduler."""
        values = {
            "kind": _SCHEDULES[self.beta_schedule],
            "timestep_count": self.num_train_timesteps,
            "beta_start": self.beta_start,
            "beta_end": self.beta_end,
        }
        schedule = NoiseSchedule.parse_values(values, "noise schedule")
        return Parameterization(prediction=_PREDICTIONS[self.prediction_type], schedule=schedule)


class UNetConfig(_Config):
    """The `config.json` of a `UNet2DModel`."""

    sample_size: _Side | tuple[_Side, _Side]
    in_channels: PositiveInt = 3
    out_channels: PositiveInt = 3
    block_out_channels: tuple[Width, ...] = Field(min_length=1, max_length=11)
    down_block_types: tuple[Literal["DownBlock2D", "AttnDownBlock2D"], ...]
    up_block_types: tuple[Literal["UpBlock2D", "AttnUpBlock2D"], ...]
    layers_per_block: Depth = 2
    add_attention: bool = True
    attention_head_dim: PositiveInt | None = 8
    norm_num_groups: PositiveInt = 32
    norm_eps: PositiveFloat = 1e-5
    resnet_time_scale_shift: Literal["default", "scale_shift"] = "default"
    downsample_padding: Literal[0, 1] = 1
    time_embedding_dim: Width | None = None
    freq_shift: float = 0
    flip_sin_to_cos: bool = True
    num_class_embeds: PositiveInt | None = None
    dropout: float = 0.0
    act_fn: Literal["silu", "swish"] = "silu"
    attn_norm_num_groups: None = None
    center_input_sample: Literal[False] = False
    class_embed_type: None = None
    downsample_type: Literal["conv"] = "conv"
    upsample_type: Literal["conv"] = "conv"
    mid_block_type: Literal["UNetMidBlock2D"] = "UNetMidBlock2D"
    mid_block_scale_factor: Literal[1] = 1
    time_embedding_type: Literal["positional"] = "positional"


class DiTConfig(_Config):
    """The `config.json` of a `DiTTransformer2DModel`, which was once a `Transformer2DModel`."""

    sample_size: _Side = 32
    in_channels: PositiveInt = 4
    out_channels: PositiveInt | None = None
    patch_size: PositiveInt = 2
    num_layers: Depth = 28
    num_attention_heads: PositiveInt = 16
    attention_head_dim: PositiveInt = 72
    activation_fn: Literal["gelu-approximate"] = "gelu-approximate"
    attention_bias: Literal[True] = True
    cross_attention_dim: None = None
    norm_type: Literal["ada_norm_zero"] = "ada_norm_zero"
    norm_elementwise_affine: Literal[False] = False
    # It applies before the MLP only. Our 1e-6 changes the output by less than 1e-5.
    norm_eps: float = Field(default=1e-5, gt=0, le=1e-5)
