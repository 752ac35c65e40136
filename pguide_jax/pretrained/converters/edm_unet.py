"""Conversion of EDM's `DhariwalUNet`, which is LFM's "adm" network."""

import jax
import numpy as np

from pguide_jax.config.architectures import UNetArchitecture
from pguide_jax.config.sampling import Conditioning
from pguide_jax.errors import PGuideError
from pguide_jax.models.layers import HEAD_SIZE
from pguide_jax.models.networks import create_abstract_params
from pguide_jax.pretrained.converters.base import ExternalModel, ImportRequest
from pguide_jax.pretrained.converters.state_dict import count_blocks, find_integers
from pguide_jax.pretrained.torch_checkpoint import Tensors, convert_to_flax

_RENAMES = {
    r"map_layer0": "time.hidden",
    r"map_layer1": "time.out",
    r"enc\.\w+_conv\b": "conv_in",
    r"dec\.\w+_in(\d)": r"middle_\1",
    r"out_(norm|conv)": r"\1_out",
    r"(norm|conv)0": r"\1_in",
    r"(norm|conv)1": r"\1_out",
    r"norm2": "attention_norm",
    r"affine": "modulation",
    r"proj": "attention_out",
}


def convert_unet(tensors: Tensors, request: ImportRequest) -> ExternalModel:
    """Infer a U-Net's architecture from `tensors`, and convert them."""
    if request.heads is not None:
        raise PGuideError(
            f"{request.checkpoint} contains a U-Net, whose head count is fixed. "
            f"Remove --heads={request.heads}."
        )
    tensors = {name: x for name, x in tensors.items() if not name.endswith("resample_filter")}
    embedding_width, width = tensors["map_layer0.weight"].shape
    resolutions = sorted(find_integers(tensors, r"enc\.(\d+)x"), reverse=True)
    sizes = {
        "width": width,
        "multipliers": [
            len(tensors[f"enc.{s}x{s}_block0.conv0.weight"]) // width for s in resolutions
        ],
        "blocks": count_blocks(tensors, r"enc\.\w+_block(\d+)"),
        "attention_at": sorted(find_integers(tensors, r"enc\.(\d+)x\w+\.qkv"), reverse=True),
    }
    architecture = UNetArchitecture.parse_values(sizes, "U-Net")
    size = resolutions[0]
    shape = (size, size, tensors[f"enc.{size}x{size}_conv.weight"].shape[1])
    # An unconditional network becomes one with a single class, whose embedding is zero.
    conditioning: Conditioning = "both" if "map_label.weight" in tensors else "labels"
    zero_embedding = np.zeros((embedding_width, 1), np.float32)
    tensors["label.table"] = tensors.pop("map_label.weight", zero_embedding).T
    class_count = len(tensors["label.table"])

    renames = dict(_RENAMES)
    for level, side in enumerate(resolutions):
        renames[rf"enc\.{side}x{side}_block"] = f"encoder_{level}_"
        renames[rf"dec\.{side}x{side}_block"] = f"decoder_{level}_"
        renames[rf"enc\.{side}x{side}_down"] = f"down_{level}"
        renames[rf"dec\.{side}x{side}_up"] = f"up_{level + 1}"
    target = create_abstract_params(architecture, class_count, shape)
    # Below 64 channels, EDM's middle block has no attention. `UNet` gets zero weights there.
    middle = target["middle_0"]
    lacks_attention = len(middle["attention_out"]["bias"]) < HEAD_SIZE
    attention_shapes = {
        k: middle.pop(k) for k in ("attention_norm", "qkv", "attention_out") if lacks_attention
    }
    params = convert_to_flax(tensors, renames, target, request.problem)
    params["middle_0"] |= jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), attention_shapes)
    return ExternalModel(architecture, shape, class_count, conditioning, params)
