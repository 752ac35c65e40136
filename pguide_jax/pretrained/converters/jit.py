"""The checkpoints of JiT (Li & He 2025), which predicts clean pixels in our time direction."""

import math

import numpy as np

from pguide_jax.config.sampling import SampleSettings
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.pretrained.converters.base import ExternalModel, ImportRequest
from pguide_jax.pretrained.converters.dit import convert_dit
from pguide_jax.pretrained.converters.identification import read_verified_checkpoint
from pguide_jax.pretrained.converters.state_dict import count_blocks

# The first block with in-context tokens in JiT-B, L and H. No checkpoint records it.
_CONTEXT_START_BY_DEPTH = {12: 4, 24: 8, 32: 10}
_DEFAULT_MIN_DIVISOR = 0.05
# The released models have a noise scale of 1 at this image size, and of 2 at twice that.
_UNIT_NOISE_IMAGE_SIZE = 256


def convert_jit(request: ImportRequest) -> ExternalModel:
    """Convert a JiT, with its first EMA if the checkpoint has one."""
    checkpoint = read_verified_checkpoint(request)
    tensors, arguments = checkpoint.tensors, checkpoint.arguments

    # The patch embedding is two linear layers without an activation, so their product is exact.
    reduction = tensors.pop("x_embedder.proj1.weight")
    expansion = tensors.pop("x_embedder.proj2.weight")[..., 0, 0]
    tensors["x_embedder.proj.weight"] = np.tensordot(expansion, reduction, axes=1)
    tensors["x_embedder.proj.bias"] = tensors.pop("x_embedder.proj2.bias")

    fields: dict[str, object] = {"lightning": True, "qk_norm": True}
    if "in_context_posemb" in tensors:
        depth = count_blocks(tensors, r"blocks\.(\d+)")
        if depth not in _CONTEXT_START_BY_DEPTH:
            raise PGuideError(
                f"This JiT has {depth} blocks, so its in_context_start is unknown. The supported "
                f"depths are {list(_CONTEXT_START_BY_DEPTH)}."
            )
        positions = tensors["context_positions"] = tensors.pop("in_context_posemb")[0]
        fields |= {
            "context_tokens": len(positions),
            "context_start": _CONTEXT_START_BY_DEPTH[depth],
        }

    noise_scale = arguments.get("noise_scale")
    if noise_scale is None:
        image_size = reduction.shape[-1] * math.isqrt(tensors["pos_embed"].shape[1])
        noise_scale = max(image_size / _UNIT_NOISE_IMAGE_SIZE, 1)
        logger.warning(
            f"{request.checkpoint} has no training arguments. Assuming noise_scale={noise_scale:g} "
            f"for images of {image_size} pixels, as in the released models."
        )
    fields["parameterization"] = {
        "prediction": "x",
        "min_divisor": arguments.get("t_eps", _DEFAULT_MIN_DIVISOR),
        "noise_scale": noise_scale,
    }
    # With this shift, the steps are even in JiT's own time.
    sampling = SampleSettings(solver="heun", shift=noise_scale)
    return convert_dit(tensors, request, **fields)._replace(sampling=sampling)
