"""Conversion of networks with the tensor names of Meta's DiT, which most projects keep."""

import math

import numpy as np

from pguide_jax.config.architectures import DiTArchitecture
from pguide_jax.config.sampling import Conditioning
from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.models.embeddings import compute_position_embedding
from pguide_jax.models.layers import HEAD_SIZE
from pguide_jax.models.networks import create_abstract_params
from pguide_jax.pretrained.converters.base import ExternalModel, ImportRequest
from pguide_jax.pretrained.converters.state_dict import count_blocks, remove_variance_outputs
from pguide_jax.pretrained.torch_checkpoint import Tensors, convert_to_flax

_RENAMES = {
    r"x_embedder\.proj": "patches",
    r"t_embedder\.mlp\.0": "time.hidden",
    r"t_embedder\.mlp\.2": "time.out",
    r"blocks\.": "block_",
    r"attn\.qkv": "qkv",
    r"attn\.proj": "attention_out",
    r"mlp\.fc1": "mlp_in",
    r"mlp\.fc2": "mlp_out",
    r"mlp\.w12": "mlp_in",
    r"mlp\.w3": "mlp_out",
    r"attn\.([qk]_norm)": r"\1",
    r"norm1": "attention_norm",
    r"norm2": "mlp_norm",
    r"final_layer\.norm_final": "out_norm",
    r"final_layer\.linear": "out",
    r"final_layer\.adaLN_modulation\.1": "out_modulation",
    r"adaLN_modulation\.1": "modulation",
}
# For a DiT with none of `_HEAD_SIZE_TENSORS`. Other published sizes have 64 channels a head.
_HEADS_BY_WIDTH = {1152: 16}
# The last axis of these tensors is the size of a head.
_HEAD_SIZE_TENSORS = {"feat_rope.freqs_cos", "blocks.0.attn.q_norm.weight"}


def has_variance_outputs(tensors: Tensors) -> bool:
    """Return whether a DiT outputs twice its input channels. Raise `ValueError` for a non-DiT."""
    if "x_embedder.proj.weight" not in tensors:
        raise ValueError(f"it has no x_embedder.proj, only {format_truncated_list(tensors)}")
    patch_value_count = tensors["x_embedder.proj.weight"][0].size
    return len(tensors["final_layer.linear.weight"]) == 2 * patch_value_count


def convert_dit(tensors: Tensors, request: ImportRequest, **fields: object) -> ExternalModel:
    """Infer a DiT's architecture from `tensors`, which are modified, and convert them.

    `fields` are those of `DiTArchitecture` that the format determines.
    """
    has_variance = has_variance_outputs(tensors)
    width, channels, patch, _ = tensors["x_embedder.proj.weight"].shape
    positions = tensors.pop("pos_embed")[0]
    side = math.isqrt(len(positions))
    # The tolerance allows for bfloat16 rounding.
    if (
        side**2 != len(positions)
        or abs(positions - compute_position_embedding(side, side, width)).max() > 0.01
    ):
        raise ValueError("its pos_embed is not DiT's fixed one")

    if has_variance:
        remove_variance_outputs(tensors, "final_layer.linear", channels, 2 * channels)

    # Without label dropout the table has no null row, which only `num_classes` can reveal.
    table = tensors.pop("y_embedder.embedding_table.weight")
    has_null_label = len(table) not in (1, request.num_classes)
    tensors["label.table"] = table if has_null_label else np.pad(table, ((0, 1), (0, 0)))

    heads = request.heads
    for name in _HEAD_SIZE_TENSORS & tensors.keys():
        heads = width // tensors[name].shape[-1]
    if request.heads not in (None, heads):
        raise PGuideError(f"This DiT has {heads} heads. Remove --heads={request.heads}.")
    for name in ("feat_rope.freqs_cos", "feat_rope.freqs_sin"):  # `DiT` computes these.
        tensors.pop(name, None)
    if heads is None and width % HEAD_SIZE:
        raise PGuideError(f"A DiT of width {width} is not a published size. Specify --heads.")
    sizes = {
        "patch_size": patch,
        "width": width,
        "depth": count_blocks(tensors, r"blocks\.(\d+)"),
        "heads": _HEADS_BY_WIDTH.get(width, width // HEAD_SIZE) if heads is None else heads,
    }
    architecture = DiTArchitecture.parse_values(sizes | fields, "DiT")
    shape, class_count = (side * patch, side * patch, channels), len(table) - has_null_label
    architecture.check_shape(shape)
    params = convert_to_flax(
        tensors, _RENAMES, create_abstract_params(architecture, class_count, shape), request.problem
    )
    conditioning: Conditioning = "both" if has_null_label else "labels"
    return ExternalModel(architecture, shape, class_count, conditioning, params)
