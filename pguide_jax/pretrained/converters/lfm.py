"""The checkpoints of LFM (Dao et al. 2023), in which t = 0 is the data."""

from pguide_jax.pretrained.converters.base import ExternalModel, ImportRequest
from pguide_jax.pretrained.converters.dit import convert_dit
from pguide_jax.pretrained.converters.edm_unet import convert_unet
from pguide_jax.pretrained.converters.identification import read_verified_checkpoint
from pguide_jax.pretrained.converters.time_reversal import reverse_time


def convert_lfm(request: ImportRequest) -> ExternalModel:
    """Convert LFM's DiT or U-Net."""
    tensors = read_verified_checkpoint(request).tensors
    convert = convert_unet if "map_layer0.weight" in tensors else convert_dit
    model = convert(tensors, request)
    reverse_time(model.params)
    return model
