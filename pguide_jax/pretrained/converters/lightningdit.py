"""The checkpoints of LightningDiT (Yao et al. 2025), which has our time direction."""

from pathlib import Path

import numpy as np

from pguide_jax.config.sampling import SampleSettings
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.io.console import logger
from pguide_jax.io.paths import HUB_PREFIX
from pguide_jax.pretrained.converters.base import ExternalModel, ImportRequest
from pguide_jax.pretrained.converters.dit import convert_dit
from pguide_jax.pretrained.converters.identification import read_verified_checkpoint
from pguide_jax.pretrained.converters.ldm_vae import convert_ldm_vae
from pguide_jax.pretrained.converters.state_dict import check_arguments, read_state_dict

_VAE_REPOSITORY = f"{HUB_PREFIX}hustvl/vavae-imagenet256-f16d32-dinov2"
_DEFAULT_VAE = f"{_VAE_REPOSITORY}/vavae-imagenet256-f16d32-dinov2.pt"
_STATISTICS_FILE = "latents_stats.pt"
_SHIFT = 1 / 0.3  # Its timestep_shift is the reciprocal of our shift.


def convert_lightningdit(request: ImportRequest) -> ExternalModel:
    """Convert a LightningDiT, and its VAE with the normalization of the latents folded in."""
    checkpoint = read_verified_checkpoint(request)
    config = checkpoint.arguments
    check_arguments(config.get("transport", {}), path_type="Linear", prediction="velocity")
    check_arguments(
        config.get("model", {}), use_rope=True, use_swiglu=True, use_rmsnorm=True, wo_shift=False
    )
    if "feat_rope.freqs_cos" not in checkpoint.tensors:
        raise ValueError("it has no feat_rope, and only use_rope=True is supported")
    has_qk_norm = "blocks.0.attn.q_norm.weight" in checkpoint.tensors
    model = convert_dit(checkpoint.tensors, request, lightning=True, qk_norm=has_qk_norm)

    # A config that omits these keys has the defaults of LightningDiT's training script.
    data_config = config.get("data", {"latent_norm": True, "latent_multiplier": 1})
    channel_count = model.shape[-1]
    if data_config.get("latent_norm", False):
        mean, std = _read_statistics(request, channel_count)
    elif request.latent_stats:
        raise PGuideError("This model was trained with latent_norm=False. Remove --latent_stats.")
    else:
        mean, std = np.zeros(channel_count), np.ones(channel_count)
    std = std / data_config.get("latent_multiplier", 0.18215)
    vae = convert_ldm_vae(request.vae or _DEFAULT_VAE, mean, std)
    return model._replace(sampling=SampleSettings(shift=_SHIFT), converted_vae=vae)


def _read_statistics(request: ImportRequest, channel_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of each latent channel."""
    if request.latent_stats:
        name = request.latent_stats
    elif request.vae is None:
        name = f"{_VAE_REPOSITORY}/{_STATISTICS_FILE}"
    elif request.vae.startswith(HUB_PREFIX):
        raise PGuideError(f"--vae={request.vae} needs --latent_stats=FILE.")
    else:
        name = str(Path(request.vae).expanduser().with_name(_STATISTICS_FILE))
        if not Path(name).is_file():
            raise PGuideError(f"There is no {name} beside --vae. Specify it with --latent_stats.")
    logger.info(f"Using the latent statistics in {name}. They must be those of the training data.")
    hint = f"Set --latent_stats to the {_STATISTICS_FILE} of the training data."
    with wrap_errors(f"Cannot read the latent statistics in {name}", hint):
        tensors = read_state_dict(name).tensors
        mean, std = (tensors[key].reshape(channel_count) for key in ("mean", "std"))
        if not (np.isfinite(np.stack([mean, std])).all() and (std > 0).all()):
            raise ValueError("mean and std must be finite, and std must be positive")
    return mean, std
