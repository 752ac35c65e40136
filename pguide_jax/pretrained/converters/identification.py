"""Verification that a checkpoint is in the requested format.

Several projects use the tensor names of Meta's DiT, with opposite time directions. A file that is
imported in the wrong one of their formats converts without an error, and generates only noise.
"""

from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.pretrained.converters.base import ImportRequest
from pguide_jax.pretrained.converters.dit import has_variance_outputs
from pguide_jax.pretrained.converters.state_dict import Checkpoint, read_state_dict


def read_verified_checkpoint(request: ImportRequest) -> Checkpoint:
    """Read `request.checkpoint`. Reject it if it has another format, and warn if it may have."""
    checkpoint = read_state_dict(request.checkpoint)
    match _identify_format(checkpoint):
        case (format, evidence) if format != request.format:
            raise PGuideError(f"{request.problem}: it has {evidence}. Use --format={format}.")
        case None:
            logger.warning(
                f"Nothing in {request.checkpoint} identifies its format, so --format="
                f"{request.format} determines its time direction. Time runs from noise to data in "
                "sit and lightningdit, and from data to noise in lfm and repa. If the samples are "
                "noise, import it with the other direction."
            )
    return checkpoint


def _identify_format(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """Return the format of `checkpoint` and the evidence for it, or None for a plain DiT."""
    tensors, arguments = checkpoint.tensors, checkpoint.arguments
    if "x_embedder.proj1.weight" in tensors:
        return "jit", "JiT's bottleneck x_embedder.proj1"
    if "map_layer0.weight" in tensors:
        return "lfm", "the map_layer0 of LFM's U-Net"
    if "feat_rope.freqs_cos" in tensors or "transport" in arguments:
        return "lightningdit", "LightningDiT's feat_rope or transport config"
    if has_variance_outputs(tensors):
        return "sit", "SiT's final_layer, which outputs twice the input channels"
    if "enc_type" in arguments or any(name.startswith("projectors.") for name in tensors):
        return "repa", "REPA's projectors or enc_type argument"
    if "path_type" in arguments:
        return "sit", "SiT's path_type argument"
    if checkpoint.weights_key == "model_dict" or checkpoint.has_module_prefix:
        return "lfm", "LFM's model_dict or module prefix"
    return None
