"""The checkpoints of REPA (Yu et al. 2025): a SiT in which t = 0 is the data."""

from pguide_jax.pretrained.converters.base import ExternalModel, ImportRequest
from pguide_jax.pretrained.converters.dit import convert_dit
from pguide_jax.pretrained.converters.identification import read_verified_checkpoint
from pguide_jax.pretrained.converters.state_dict import check_arguments, count_blocks
from pguide_jax.pretrained.converters.time_reversal import reverse_time


def convert_repa(request: ImportRequest) -> ExternalModel:
    """Convert a REPA model with the linear path, without the projectors of its training loss."""
    checkpoint = read_verified_checkpoint(request)
    check_arguments(checkpoint.arguments, path_type="linear", prediction="v", qk_norm=False)
    # Early checkpoints number the blocks after the aligned one separately.
    encoder_depth = count_blocks(checkpoint.tensors, r"blocks\.(\d+)")
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        match name.split(".", 2):
            case ["decoder_blocks", index, suffix]:
                tensors[f"blocks.{encoder_depth + int(index)}.{suffix}"] = tensor
            case [module, *_] if module != "projectors":
                tensors[name] = tensor
    model = convert_dit(tensors, request)
    reverse_time(model.params)
    return model
