"""Loading of a VAE in diffusers' layout, from Hugging Face or a directory."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic
import safetensors.numpy
from jaxtyping import PyTree
from pydantic import Field, PositiveFloat, PositiveInt

from pguide_jax.config.architectures import Depth, Width
from pguide_jax.config.pretrained import DEFAULT_VAE
from pguide_jax.config.schema import Schema
from pguide_jax.data.sources.latents import LatentSpace
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.io.checksums import compute_sha256
from pguide_jax.pretrained import hub
from pguide_jax.pretrained.torch_checkpoint import (
    Tensors,
    convert_to_flax,
    convert_to_float32,
    read_checkpoint,
)
from pguide_jax.pretrained.vae import Decoder, Encoder

WEIGHTS = "diffusion_pytorch_model.safetensors"
FILES = (hub.CONFIG_FILE, WEIGHTS)
STABLE_DIFFUSION = LatentSpace(
    vae=DEFAULT_VAE,
    sha256="a1d993488569e928462932c8c38a0760b874d166399b14414135bd9c42df5815",
    factor=8,
    channels=4,
    scale=0.18215,
)
ComponentName = Literal["encoder", "decoder"]

_RENAMES = {
    r"^quant_conv": "encoder.latent",
    r"^post_quant_conv": "decoder.latent",
    r"^(en|de)coder\.": "",
    r"(?:down|up)_blocks\.(\d+)\.resnets\.": r"block_\1_",
    r"(?:down|up)_blocks\.(\d+)\.\w+samplers\.0\.conv": r"resample_\1",
    r"mid_block\.resnets\.": "middle.block_",
    r"(?:down|up)_blocks\.(\d+)\.attentions\.": r"attention_\1_",
    r"mid_block\.attentions\.0": "middle.attention",
    r"group_norm": "attention_norm",
    # Stability's files have the older names for attention, and diffusers now saves the newer.
    r"to_q": "query",
    r"to_k": "key",
    r"to_v": "value",
    r"to_out\.0|proj_attn": "attention_out",
    r"conv_shortcut": "skip",
    r"conv_norm_out": "norm_out",
    r"(norm|conv)1": r"\1_in",
    r"(norm|conv)2": r"\1_out",
}


class _VaeConfig(Schema):
    """The keys of `config.json` that change the result, with diffusers' defaults."""

    model_config = pydantic.ConfigDict(extra="ignore")

    class_name: Literal["AutoencoderKL"] = Field(default="AutoencoderKL", alias="_class_name")
    act_fn: Literal["silu", "swish"] = "silu"
    block_out_channels: tuple[Width, ...] = Field(min_length=1, max_length=8)
    down_block_types: tuple[Literal["DownEncoderBlock2D", "AttnDownEncoderBlock2D"], ...] = ()
    up_block_types: tuple[Literal["UpDecoderBlock2D", "AttnUpDecoderBlock2D"], ...] = ()
    layers_per_block: Depth = 1
    norm_num_groups: PositiveInt = 32
    latent_channels: PositiveInt = 4
    scaling_factor: PositiveFloat = STABLE_DIFFUSION.scale
    shift_factor: Literal[0] | None = None
    latents_mean: None = None
    mid_block_add_attention: Literal[True] = True


class VaeComponent(NamedTuple):
    """An encoder or a decoder, with its parameters."""

    network: nn.Module
    params: PyTree


def read_latent_space(vae: str) -> LatentSpace:
    """Return the latent space of `vae`, which is a directory or a Hugging Face repository."""
    directory = _resolve_directory(vae)
    config = _read_config(directory)
    return LatentSpace(
        vae=vae if hub.is_repository(vae) else str(directory.resolve()),
        sha256=compute_sha256(directory / WEIGHTS),
        factor=2 ** (len(config.block_out_channels) - 1),
        channels=config.latent_channels,
        scale=config.scaling_factor,
    )


def resolve_vae_directory(space: LatentSpace) -> Path:
    """Return the directory of `space.vae`, downloaded if necessary, and verify its checksum."""
    directory = _resolve_directory(space.vae)
    if compute_sha256(directory / WEIGHTS) != space.sha256:
        raise PGuideError(
            f"{directory / WEIGHTS} is corrupt, or is not the VAE of these latents, whose "
            f"SHA-256 is {space.sha256}. Restore that VAE, or specify a copy with --vae."
        )
    return directory


def read_vae(space: LatentSpace, component: ComponentName) -> VaeComponent:
    """Return the encoder or the decoder of the VAE of `space`."""
    directory = resolve_vae_directory(space)
    config = _read_config(directory)
    sizes = config.block_out_channels, config.layers_per_block, config.norm_num_groups
    network: nn.Module
    if component == "encoder":
        network = Encoder(*sizes, space.channels, find_attention_levels(config.down_block_types))
        prefixes = ("encoder", "quant_conv")
        shape: tuple[int, ...] = (space.factor, space.factor, 3)
    else:
        network = Decoder(*sizes, attention_levels=find_attention_levels(config.up_block_types))
        prefixes = ("decoder", "post_quant_conv")
        shape = space.get_latent_shape(space.factor)
    problem = f"{directory / WEIGHTS} does not match its {hub.CONFIG_FILE}"
    with wrap_errors(problem, "Use both files from the same VAE."):
        target = jax.eval_shape(network.init, jax.random.key(0), jnp.zeros((1, *shape)))["params"]
    state = {
        k: x for k, x in read_checkpoint(directory / WEIGHTS).items() if k.startswith(prefixes)
    }
    return VaeComponent(
        network, convert_to_flax(convert_to_float32(state), _RENAMES, target, problem)
    )


def write_vae(directory: Path, config: dict[str, Any], tensors: Tensors) -> None:
    """Write the `config` and the `tensors` of a VAE in diffusers' layout into `directory`."""
    (directory / hub.CONFIG_FILE).write_text(json.dumps(config, indent=2))
    safetensors.numpy.save_file(tensors, directory / WEIGHTS)


def find_attention_levels(block_types: tuple[str, ...]) -> tuple[int, ...]:
    """Return the indices of the blocks with attention among diffusers' `block_types`."""
    return tuple(level for level, name in enumerate(block_types) if name.startswith("Attn"))


def _read_config(directory: Path) -> _VaeConfig:
    return hub.read_config(directory, _VaeConfig, "VAE")


def _resolve_directory(vae: str) -> Path:
    return hub.resolve_network_directory(vae, WEIGHTS, "VAE", "--vae or data.vae")
