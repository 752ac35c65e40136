"""The `import` command: conversion of an external checkpoint to an export."""

import os
import tempfile
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from pguide_jax.config.pretrained import CheckpointFormat
from pguide_jax.config.training import PriorSettings
from pguide_jax.data.source import UNLABELED_CLASS
from pguide_jax.data.sources.latents import LatentSpace
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.flow.gaussian import create_standard_gaussian
from pguide_jax.io.atomic import check_new_directory
from pguide_jax.io.console import logger
from pguide_jax.pretrained.converters.base import ExternalModel, ImportRequest
from pguide_jax.pretrained.converters.registry import convert_checkpoint
from pguide_jax.pretrained.vae_loading import (
    STABLE_DIFFUSION,
    read_latent_space,
    read_vae,
    write_vae,
)
from pguide_jax.runtime.process import prepare_process
from pguide_jax.sampling.model import Model, load
from pguide_jax.storage.export import Weights
from pguide_jax.storage.model_spec import ModelSpec


def import_checkpoint(
    checkpoint: str | os.PathLike[str],
    format: CheckpointFormat,
    out: str | os.PathLike[str],
    *,
    class_names: Sequence[str] | str | os.PathLike[str] | None = None,
    num_classes: int | None = None,
    heads: int | None = None,
    vae: str | os.PathLike[str] | None = None,
    latent_stats: str | os.PathLike[str] | None = None,
) -> Model:
    """Write another project's checkpoint to `out` as an export with the standard prior.

    Args:
        checkpoint: A state dict or a training checkpoint or, for diffusers, a pipeline's directory.
            `hf:OWNER/NAME[/FILE][@REVISION]` downloads it. No code in it is run.
        format: "lfm", "sit", "repa", "lightningdit", "jit" or "diffusers".
        out: A new or empty directory.
        class_names: The names in label order, or a UTF-8 file with one name on each line.
        num_classes: The number of classes. Needed only for a DiT trained without label dropout.
        heads: The number of attention heads. Needed only for a DiT of an unpublished size.
        vae: A Hugging Face repository or a directory. By default, Stable Diffusion's VAE. For
            LightningDiT, the file of a VAE in LDM's layout; by default, the released VA-VAE.
        latent_stats: LightningDiT's `latents_stats.pt`. By default, the one beside the VAE.

    Returns:
        The imported model.
    """
    check_new_directory(Path(out).expanduser())
    names = None if class_names is None else _read_class_names(class_names, num_classes)
    prepare_process()
    request = ImportRequest(
        os.fspath(checkpoint),
        format,
        len(names) if names else num_classes,
        heads,
        vae=None if vae is None else os.fspath(vae),
        latent_stats=None if latent_stats is None else os.fspath(latent_stats),
    )
    external = convert_checkpoint(request)
    if external.converted_vae is None:
        space = _select_latent_space(external.shape[-1], request.vae or external.vae)
        return _export_model(external, names, space, out)
    with tempfile.TemporaryDirectory() as vae_directory:  # The export gets a copy.
        write_vae(Path(vae_directory), *external.converted_vae)
        space = read_latent_space(vae_directory)
        read_vae(space, "decoder")  # Reject unsupported layers now, and not at the first sample.
        _export_model(external, names, space, out)
    return load(out)


def _export_model(
    external: ExternalModel,
    names: tuple[str, ...] | None,
    space: LatentSpace | None,
    out: str | os.PathLike[str],
) -> Model:
    architecture, class_count = external.architecture, external.num_classes
    if external.conditioning == "label_free" and not names:
        names = (UNLABELED_CLASS,)
    spec = ModelSpec(
        architecture=architecture,
        shape=external.shape,
        latents=space,
        class_names=names or tuple(map(str, range(class_count))),
        class_counts=(1,) * class_count,
        prior_kind="standard",
        min_std=PriorSettings().min_std,
        conditioning=external.conditioning,
        precision="auto",
        sampling=external.sampling,
        data_source="",
    )
    prior = create_standard_gaussian((class_count + 1, *external.shape))
    model = Model(spec, Weights(external.params, prior))
    sizes = ", ".join(f"{k}={v}" for k, v in architecture.model_dump(exclude_unset=True).items())
    labels = {
        "both": f"{class_count:,} classes and a null label",
        "labels": f"{class_count:,} classes and no null label",
        "label_free": "no labels",
    }[external.conditioning]
    logger.info(
        f"Found a {architecture.kind} ({sizes}) for inputs of shape {external.shape}, with "
        f"{labels}."
    )
    logger.info(f"Imported to {model.export(out)}")
    return model


def _read_class_names(
    source: Sequence[str] | str | os.PathLike[str], num_classes: int | None
) -> tuple[str, ...]:
    if isinstance(source, str | os.PathLike):
        hint = "It must be UTF-8 text, with one name on each line."
        with wrap_errors(f"Cannot read {source}", hint):
            source = Path(source).expanduser().read_text("utf-8-sig").strip().splitlines()
    names = tuple(unicodedata.normalize("NFC", name.strip()) for name in source)
    if not names or not all(names):
        raise PGuideError(
            "class_names is empty or has an empty name. List one name for each class."
        )
    if num_classes not in (None, len(names)):
        raise PGuideError(
            f"class_names has {len(names)} names, but num_classes={num_classes}. List one name for "
            "each class."
        )
    return names


def _select_latent_space(channel_count: int, vae: str | None) -> LatentSpace | None:
    if vae is None and channel_count in (1, 3):
        return None
    space = STABLE_DIFFUSION if vae is None else read_latent_space(vae)
    if space.channels != channel_count:
        raise PGuideError(
            f"The network has {channel_count} input channels, and the latents of {space.vae} have "
            f"{space.channels}. Specify the network's VAE with --vae."
        )
    return space
