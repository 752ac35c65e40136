"""The table of checkpoint formats. To add one, add a row here and to `CheckpointFormat`."""

from collections.abc import Callable

from pguide_jax.config.schema import format_suggestion
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.pretrained.converters import diffusers, jit, lfm, lightningdit, repa, sit
from pguide_jax.pretrained.converters.base import ExternalModel, ImportRequest

# A converter raises `ValueError` with the reason if the checkpoint is not in its format.
CONVERTERS: dict[str, Callable[[ImportRequest], ExternalModel]] = {
    "lfm": lfm.convert_lfm,
    "sit": sit.convert_sit,
    "repa": repa.convert_repa,
    "lightningdit": lightningdit.convert_lightningdit,
    "jit": jit.convert_jit,
    "diffusers": diffusers.convert_diffusers,
}


def convert_checkpoint(request: ImportRequest) -> ExternalModel:
    """Infer the architecture of `request.checkpoint`, and convert its parameters.

    Raises:
        PGuideError: If the checkpoint contradicts `request`, or the format is unknown.
    """
    if request.format not in CONVERTERS:
        suggestion = format_suggestion(request.format, list(CONVERTERS))
        raise PGuideError(f"Unsupported format {request.format!r}. {suggestion}")
    if request.latent_stats and request.format != "lightningdit":
        raise PGuideError(
            "Only --format=lightningdit has latent statistics. Remove --latent_stats."
        )
    with wrap_errors(request.problem, "Check the file and --format."):
        model = CONVERTERS[request.format](request)
    if request.num_classes not in (None, model.num_classes):
        raise PGuideError(
            f"{request.checkpoint} has {model.num_classes:,} classes, not "
            f"{request.num_classes:,}. Correct --num_classes or --class_names."
        )
    return model
