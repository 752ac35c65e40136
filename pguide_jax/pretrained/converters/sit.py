"""The checkpoints of SiT (Ma et al. 2024), which has our time direction."""

from pguide_jax.pretrained.converters.base import ExternalModel, ImportRequest
from pguide_jax.pretrained.converters.dit import convert_dit
from pguide_jax.pretrained.converters.identification import read_verified_checkpoint
from pguide_jax.pretrained.converters.state_dict import check_arguments


def convert_sit(request: ImportRequest) -> ExternalModel:
    """Convert a SiT with the linear path and velocity prediction."""
    checkpoint = read_verified_checkpoint(request)
    check_arguments(checkpoint.arguments, path_type="Linear", prediction="velocity")
    return convert_dit(checkpoint.tensors, request)
