"""Random weights with the parameter names and shapes of other projects' checkpoints."""

import json

import numpy as np
from safetensors.numpy import save_file


class StateDict(dict):
    def add_layer(self, name, *shape, bias=True):
        """Add a norm, a linear layer or a convolution, depending on the rank of `shape`."""
        rng = np.random.default_rng(len(self))
        weight = rng.normal(len(shape) == 1, 0.5 / np.sqrt(np.prod(shape[1:])), shape)
        self[f"{name}.weight"] = weight.astype(np.float32)
        if bias:
            self[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype(np.float32)


def write_vae(directory, output_bias=0.0):
    """Write a VAE with two levels, a width of 8 and a downsampling factor of 2."""
    state = StateDict()
    for network, direction, blocks, io_channels in (
        ("encoder", "down", 1, (3, 8)),
        ("decoder", "up", 2, (4, 3)),
    ):
        state.add_layer(f"{network}.conv_in", 8, io_channels[0], 3, 3)
        state.add_layer(f"{network}.conv_norm_out", 8)
        state.add_layer(f"{network}.conv_out", io_channels[1], 8, 3, 3)
        state.add_layer(f"{network}.{direction}_blocks.0.{direction}samplers.0.conv", 8, 8, 3, 3)
        state.add_layer(f"{network}.mid_block.attentions.0.group_norm", 8)
        for name in ("to_q", "to_k", "to_v", "to_out.0"):
            state.add_layer(f"{network}.mid_block.attentions.0.{name}", 8, 8)
        resnets = [
            f"{direction}_blocks.{level}.resnets.{i}" for level in (0, 1) for i in range(blocks)
        ]
        for resnet in (*resnets, "mid_block.resnets.0", "mid_block.resnets.1"):
            for i in (1, 2):
                state.add_layer(f"{network}.{resnet}.norm{i}", 8)
                state.add_layer(f"{network}.{resnet}.conv{i}", 8, 8, 3, 3)
    state.add_layer("quant_conv", 8, 8, 1, 1)
    state.add_layer("post_quant_conv", 4, 4, 1, 1)
    state["decoder.conv_out.bias"] += output_bias

    directory.mkdir()
    save_file(state, directory / "diffusion_pytorch_model.safetensors")
    config = {"block_out_channels": [8, 8], "norm_num_groups": 2, "scaling_factor": 0.5}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def create_dit_state(width=64, depth=1, patch=2, side=8, channels=4, label_count=4, outputs=1):
    """Return the state dict of a DiT that predicts `outputs` arrays of the input's shape."""
    state = StateDict()
    state.add_layer("x_embedder.proj", width, channels, patch, patch)
    state.add_layer("t_embedder.mlp.0", width, 256)
    state.add_layer("t_embedder.mlp.2", width, width)
    state.add_layer("y_embedder.embedding_table", label_count, width, bias=False)
    for i in range(depth):
        state.add_layer(f"blocks.{i}.attn.qkv", 3 * width, width)
        state.add_layer(f"blocks.{i}.attn.proj", width, width)
        state.add_layer(f"blocks.{i}.mlp.fc1", 4 * width, width)
        state.add_layer(f"blocks.{i}.mlp.fc2", width, 4 * width)
        state.add_layer(f"blocks.{i}.adaLN_modulation.1", 6 * width, width)
    state.add_layer("final_layer.linear", outputs * channels * patch**2, width)
    state.add_layer("final_layer.adaLN_modulation.1", 2 * width, width)

    frequencies = 1e-4 ** np.linspace(0, 1, width // 4, endpoint=False)
    positions = np.ndindex(side // patch, side // patch)
    embeddings = [
        [f(p * frequencies) for p in (x, y) for f in (np.sin, np.cos)] for y, x in positions
    ]
    state["pos_embed"] = np.array(embeddings, np.float32).reshape(1, -1, width)
    return state


def create_unet_state(width, multipliers, blocks, attention_at, side, classes):
    """Return the state dict of an LFM U-Net for latents with four channels."""
    state = StateDict()
    state.add_layer("map_layer0", 4 * width, width)
    state.add_layer("map_layer1", 4 * width, 4 * width)
    if classes:
        state.add_layer("map_label", 4 * width, classes, bias=False)

    def add_block(name, in_width, out_width, attention=False):
        state.add_layer(f"{name}.norm0", in_width)
        state.add_layer(f"{name}.conv0", out_width, in_width, 3, 3)
        state.add_layer(f"{name}.affine", 2 * out_width, 4 * width)
        state.add_layer(f"{name}.norm1", out_width)
        state.add_layer(f"{name}.conv1", out_width, out_width, 3, 3)
        if in_width != out_width:
            state.add_layer(f"{name}.skip", out_width, in_width, 1, 1)
        if attention and out_width >= 64:
            state.add_layer(f"{name}.norm2", out_width)
            state.add_layer(f"{name}.qkv", 3 * out_width, out_width, 1, 1)
            state.add_layer(f"{name}.proj", out_width, out_width, 1, 1)
        return out_width

    levels = [(side >> level, width * m) for level, m in enumerate(multipliers)]
    skips = [levels[0][1]]
    state.add_layer(f"enc.{side}x{side}_conv", skips[0], 4, 3, 3)
    for resolution, level_width in levels:
        if resolution < side:
            skips.append(add_block(f"enc.{resolution}x{resolution}_down", skips[-1], skips[-1]))
        for i in range(blocks):
            skips.append(
                add_block(
                    f"enc.{resolution}x{resolution}_block{i}",
                    skips[-1],
                    level_width,
                    resolution in attention_at,
                )
            )
    current_width = add_block(
        f"dec.{resolution}x{resolution}_in0", level_width, level_width, attention=True
    )
    add_block(f"dec.{resolution}x{resolution}_in1", current_width, current_width)
    for resolution, level_width in reversed(levels):
        if resolution > levels[-1][0]:
            add_block(f"dec.{resolution}x{resolution}_up", current_width, current_width)
        for i in range(blocks + 1):
            current_width = add_block(
                f"dec.{resolution}x{resolution}_block{i}",
                current_width + skips.pop(),
                level_width,
                resolution in attention_at,
            )
    state.add_layer("out_norm", current_width)
    state.add_layer("out_conv", 4, current_width, 3, 3)
    return state


def create_ldm_vae_state():
    """Return a VA-VAE with widths of 32 and 64, attention at 64, and six latent channels."""
    state = StateDict()

    def add_block(name, in_width, out_width):
        state.add_layer(f"{name}.norm1", in_width)
        state.add_layer(f"{name}.conv1", out_width, in_width, 3, 3)
        state.add_layer(f"{name}.norm2", out_width)
        state.add_layer(f"{name}.conv2", out_width, out_width, 3, 3)
        if in_width != out_width:
            state.add_layer(f"{name}.nin_shortcut", out_width, in_width, 1, 1)

    add_block("encoder.down.0.block.0", 32, 32)
    add_block("encoder.down.1.block.0", 32, 64)
    add_block("decoder.up.0.block.0", 64, 32)
    add_block("decoder.up.0.block.1", 32, 32)
    attention_names = ["encoder.down.1.attn.0", "encoder.mid.attn_1", "decoder.mid.attn_1"]
    for index in (0, 1):
        for prefix in ("encoder.mid", "decoder.mid"):
            add_block(f"{prefix}.block_{index + 1}", 64, 64)
        add_block(f"decoder.up.1.block.{index}", 64, 64)
        attention_names.append(f"decoder.up.1.attn.{index}")
    for name in attention_names:
        state.add_layer(f"{name}.norm", 64)
        for projection in ("q", "k", "v", "proj_out"):
            state.add_layer(f"{name}.{projection}", 64, 64, 1, 1)
    for name, shape in {
        "encoder.conv_in": (32, 3, 3, 3),
        "encoder.down.0.downsample.conv": (32, 32, 3, 3),
        "encoder.norm_out": (64,),
        "encoder.conv_out": (12, 64, 3, 3),
        "quant_conv": (12, 12, 1, 1),
        "post_quant_conv": (6, 6, 1, 1),
        "decoder.conv_in": (64, 6, 3, 3),
        "decoder.up.1.upsample.conv": (64, 64, 3, 3),
        "decoder.norm_out": (32,),
        "decoder.conv_out": (3, 32, 3, 3),
    }.items():
        state.add_layer(name, *shape)
    return state
