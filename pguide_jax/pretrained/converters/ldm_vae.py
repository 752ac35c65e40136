"""Conversion of a VAE from the layout of CompVis's LDM, which the VA-VAE has, to diffusers'."""

import re

import numpy as np
from jaxtyping import Float

from pguide_jax.errors import wrap_errors
from pguide_jax.pretrained.converters.base import ConvertedVae
from pguide_jax.pretrained.converters.state_dict import count_blocks, find_integers, read_state_dict
from pguide_jax.pretrained.torch_checkpoint import Tensors, rename_tensor

# A training checkpoint also has a discriminator and a vision foundation model.
_MODULES = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.")
_RENAMES = {
    r"\.down\.": ".down_blocks.",
    r"\.block\.": ".resnets.",
    r"\.attn\.": ".attentions.",
    r"\.(down|up)sample\.": r".\1samplers.0.",
    r"mid\.block_1": "mid_block.resnets.0",
    r"mid\.block_2": "mid_block.resnets.1",
    r"mid\.attn_1": "mid_block.attentions.0",
    r"\.([qkv])\.": r".to_\1.",
    r"proj_out": "to_out.0",
    r"\.norm\.": ".group_norm.",
    r"nin_shortcut": "conv_shortcut",
    r"norm_out": "conv_norm_out",
}


def convert_ldm_vae(
    name: str, mean: Float[np.ndarray, " channels"], std: Float[np.ndarray, " channels"]
) -> ConvertedVae:
    """Return the VAE in the checkpoint `name`, changed so that its latents are (z − mean) / std."""
    with wrap_errors(f"{name} is not a VAE in LDM's layout", "Set --vae to the VA-VAE's file."):
        tensors = read_state_dict(name).tensors
        tensors = {key: x for key, x in tensors.items() if key.startswith(_MODULES)}
        if (channel_count := len(tensors["post_quant_conv.bias"])) != len(mean):
            raise ValueError(f"it has {channel_count} channels, and the network has {len(mean)}")
        _normalize_latents(tensors, mean, std)
        levels = range(count_blocks(tensors, r"encoder\.down\.(\d+)"))
        down_attention = find_integers(tensors, r"encoder\.down\.(\d+)\.attn")
        up_attention = find_integers(tensors, r"decoder\.up\.(\d+)\.attn")
        config = {
            "_class_name": "AutoencoderKL",
            "block_out_channels": [
                len(tensors[f"encoder.down.{level}.block.0.conv1.bias"]) for level in levels
            ],
            "down_block_types": [
                "AttnDownEncoderBlock2D" if level in down_attention else "DownEncoderBlock2D"
                for level in levels
            ],
            "up_block_types": [
                "AttnUpDecoderBlock2D" if level in up_attention else "UpDecoderBlock2D"
                for level in reversed(levels)
            ],
            "layers_per_block": count_blocks(tensors, r"encoder\.down\.0\.block\.(\d+)"),
            "latent_channels": channel_count,
            "scaling_factor": 1.0,
        }
    # LDM numbers the decoder's levels from the highest resolution, and diffusers from the lowest.
    renames = {rf"\.up\.{level}\.": f".up_blocks.{levels[-1] - level}." for level in levels}
    converted = {}
    for key, tensor in tensors.items():
        is_projection = re.search(r"\.([qkv]|proj_out)\.weight", key)  # a 1×1 convolution in LDM
        converted[rename_tensor(key, renames | _RENAMES)] = np.ascontiguousarray(
            tensor[..., 0, 0] if is_projection else tensor, np.float32
        )
    return ConvertedVae(config, converted)


def _normalize_latents(tensors: Tensors, mean: np.ndarray, std: np.ndarray) -> None:
    """Fold z ↦ (z − mean) / std into the encoder's last layer, and its inverse into the decoder."""
    # The encoder's outputs are the posterior's mean and then its log-variance.
    gain = np.concatenate([1 / std, np.ones_like(std)])
    offset = np.concatenate([-mean / std, -2 * np.log(std)])
    tensors["quant_conv.weight"] = tensors["quant_conv.weight"] * gain[:, None, None, None]
    tensors["quant_conv.bias"] = tensors["quant_conv.bias"] * gain + offset
    weight = tensors["post_quant_conv.weight"]
    tensors["post_quant_conv.weight"] = weight * std[:, None, None]
    tensors["post_quant_conv.bias"] = tensors["post_quant_conv.bias"] + weight[..., 0, 0] @ mean
