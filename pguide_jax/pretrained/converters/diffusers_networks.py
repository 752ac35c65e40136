"""Conversion of diffusers' `UNet2DModel` and `DiTTransformer2DModel` to our backbones."""

import re
from typing import NamedTuple

import numpy as np

from pguide_jax.config.architectures import Backbone, DDPMUNetArchitecture, DiTArchitecture
from pguide_jax.config.image_size import get_sides
from pguide_jax.pretrained.converters.diffusers_configs import DiTConfig, UNetConfig
from pguide_jax.pretrained.converters.state_dict import remove_variance_outputs
from pguide_jax.pretrained.torch_checkpoint import Renames, Tensors
from pguide_jax.pretrained.vae_loading import find_attention_levels

_UNET_RENAMES = {
    r"time_embedding\.linear_1": "time.hidden",
    r"time_embedding\.linear_2": "time.out",
    r"down_blocks\.(\d+)\.(?:resnets|attentions)\.": r"encoder_\1_",
    r"down_blocks\.(\d+)\.downsamplers\.0\.conv": r"down_\1",
    r"mid_block\.(?:resnets|attentions)\.": "middle_",
    r"time_emb_proj": "modulation",
    r"group_norm": "attention_norm",
    r"to_out\.0|proj_attn": "attention_out",
    r"conv_shortcut": "skip",
    r"conv_norm_out": "norm_out",
    r"(norm|conv)1": r"\1_in",
    r"(norm|conv)2": r"\1_out",
}
_DIT_RENAMES = {
    r"pos_embed\.proj": "patches",
    r"transformer_blocks\.": "block_",
    r"timestep_embedder\.linear_1": "time.hidden",
    r"timestep_embedder\.linear_2": "time.out",
    r"norm1\.linear": "modulation",
    r"attn1\.qkv": "qkv",
    r"attn1\.to_out\.0": "attention_out",
    r"ff\.net\.0\.proj": "mlp_in",
    r"ff\.net\.2": "mlp_out",
    r"proj_out_1": "out_modulation",
    r"proj_out_2": "out",
}


class Conversion(NamedTuple):
    """A backbone, and the `renames` of `convert_to_flax`. The label table is "label.table"."""

    architecture: Backbone
    shape: tuple[int, int, int]
    renames: Renames


def convert_unet(config: UNetConfig, tensors: Tensors) -> Conversion:
    """Return the backbone of a `UNet2DModel`, and rearrange its `tensors` in place."""
    widths = config.block_out_channels
    sizes = {
        "widths": widths,
        "blocks": config.layers_per_block,
        "encoder_attention": find_attention_levels(config.down_block_types),
        "decoder_attention": find_attention_levels(config.up_block_types[::-1]),
        "middle_attention": config.add_attention,
        "middle_attention_norm": config.resnet_time_scale_shift == "default",
        "head_size": config.attention_head_dim or 0,
        "groups": config.norm_num_groups,
        "epsilon": config.norm_eps,
        "scale_shift": config.resnet_time_scale_shift == "scale_shift",
        "downsample_padding": config.downsample_padding,
        "embedding_width": config.time_embedding_dim or 4 * widths[0],
        "frequency_shift": config.freq_shift,
        "dropout": config.dropout,
    }
    architecture = DDPMUNetArchitecture.parse_values(sizes, "UNet2DModel")

    if not config.flip_sin_to_cos:  # `TimeEmbedding` has the cosines first.
        name = "time_embedding.linear_1.weight"
        tensors[name] = np.roll(tensors[name], widths[0] // 2, axis=1)
    if config.num_class_embeds:
        tensors["label.table"] = tensors.pop("class_embedding.weight")
    _merge_projections(tensors, axis=1)
    remove_variance_outputs(tensors, "conv_out", config.in_channels, config.out_channels)

    renames = {}
    for index, level in enumerate(reversed(range(len(widths)))):
        renames[rf"up_blocks\.{index}\.(?:resnets|attentions)\."] = f"decoder_{level}_"
        renames[rf"up_blocks\.{index}\.upsamplers\.0\.conv"] = f"up_{level}"
    shape = (*get_sides(config.sample_size), config.in_channels)
    return Conversion(architecture, shape, renames | _UNET_RENAMES)


def convert_dit(config: DiTConfig, tensors: Tensors) -> Conversion:
    """Return the backbone of a `DiTTransformer2DModel`, and rearrange its `tensors` in place."""
    sizes = {
        "patch_size": config.patch_size,
        "width": config.num_attention_heads * config.attention_head_dim,
        "depth": config.num_layers,
        "heads": config.num_attention_heads,
        "frequency_shift": 1,
        "block_embeddings": _merge_block_embeddings(tensors, config.num_layers),
    }
    _merge_projections(tensors, axis=0)
    out_channels = config.out_channels or config.in_channels
    remove_variance_outputs(tensors, "proj_out_2", config.in_channels, out_channels)
    shape = (config.sample_size, config.sample_size, config.in_channels)
    return Conversion(
        DiTArchitecture.parse_values(sizes, "DiTTransformer2DModel"), shape, _DIT_RENAMES
    )


def _merge_projections(tensors: Tensors, axis: int) -> None:
    """Replace each attention's q, k and v by "qkv": concatenated (`axis` 0) or interleaved (1)."""
    for names in (("to_q", "to_k", "to_v"), ("query", "key", "value")):  # new and old names
        for name in list(tensors):
            if match := re.fullmatch(rf"(.+)\.{names[0]}\.(weight|bias)", name):
                parts = [tensors.pop(f"{match[1]}.{part}.{match[2]}") for part in names]
                merged = np.stack(parts, axis).reshape(-1, *parts[0].shape[1:])
                tensors[f"{match[1]}.qkv.{match[2]}"] = merged


def _merge_block_embeddings(tensors: Tensors, depth: int) -> bool:
    """Merge the blocks' time and label embeddings into one, and return whether they differ.

    They are equal in a conversion of Meta's DiT, but training in diffusers updates each separately.
    """
    prefix = "transformer_blocks.0.norm1.emb."
    copies = {
        name: [tensors.pop(f"transformer_blocks.{i}.norm1.emb.{name}") for i in range(depth)]
        for name in [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]
    }
    are_distinct = not all(np.array_equal(x, group[0]) for group in copies.values() for x in group)
    tables = copies.pop("class_embedder.embedding_table.weight")
    tensors["label.table"] = np.concatenate(tables, axis=1) if are_distinct else tables[0]
    for name, group in copies.items():
        if not are_distinct:
            tensors[name] = group[0]
        elif "linear_1" in name:
            tensors[name] = np.concatenate(group)
        elif name.endswith("weight"):  # `convert_to_flax` transposes (out, in, groups).
            tensors[name] = np.stack(group, axis=-1)
        else:
            tensors[name] = np.stack(group)
    return are_distinct
