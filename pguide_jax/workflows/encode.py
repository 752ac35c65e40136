"""`pguide encode`: encoding images into a latent cache."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.config.pretrained import DEFAULT_ENCODE_IMAGE_SIZE
from pguide_jax.config.training import DataSettings
from pguide_jax.data.pipeline import iterate_ordered_batches
from pguide_jax.data.registry import find_latent_manifest, open_dataset
from pguide_jax.data.source import Dataset, Source, get_decoder_version
from pguide_jax.data.sources.latents import LatentManifest, LatentSource, LatentSpace, LatentSplit
from pguide_jax.data.sources.points import TWO_CLUSTERS
from pguide_jax.errors import PGuideError
from pguide_jax.io.atomic import is_unused_directory, lock_directory
from pguide_jax.io.console import create_progress_bar, logger
from pguide_jax.pretrained.vae_loading import STABLE_DIFFUSION, read_latent_space
from pguide_jax.runtime.process import prepare_process
from pguide_jax.sampling.autoencoder import Autoencoder


def encode(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    image_size: ImageSize = DEFAULT_ENCODE_IMAGE_SIZE,
    vae: str | os.PathLike[str] = STABLE_DIFFUSION.vae,
    **options: Any,
) -> Path:
    """Cache the latents of each image and of its mirror image in `out`.

    A second call resumes an interrupted encoding and repairs corrupt shards.

    Args:
        data: Any source of images that `data.source` accepts.
        out: A new or empty directory, or an incomplete cache of the same images.
        image_size: The side length, or (height, width), that images are resized to.
        vae: A Hugging Face repository or a directory, in the diffusers layout.
        **options: The fields of `DecodeSettings`.

    Returns:
        The directory `out`, which can be used as `data.source`.
    """
    settings = DataSettings.parse_values(
        {"source": data, "image_size": image_size, "vae": vae}, "option"
    )
    decoding = DecodeSettings.parse_values(options, "option")
    output_directory = Path(out).expanduser()
    _read_stored_manifest(output_directory)  # Reject an invalid `out` before any slow work.
    if find_latent_manifest(settings.source):
        raise PGuideError(
            f"--data={data} is already a latent cache. Train on it, or set --data to images."
        )
    if settings.source == TWO_CLUSTERS:
        raise PGuideError(f"--data={data} contains points, not images. Train on it directly.")
    prepare_process()
    space = read_latent_space(settings.vae)
    space.get_latent_shape(settings.image_size)  # Raises if the VAE cannot encode this size.
    images = open_dataset(settings.source, settings.image_size, 3, decoding)
    if unused := sorted(decoding.model_dump(exclude_none=True).keys() - images.used_settings):
        logger.warning(f"No file of {data} depends on {', '.join(unused)}.")
    write_latents(images, space, settings.image_size, output_directory, verify=True)
    logger.info(f"Latents: {output_directory}")
    return output_directory


def write_latents(
    images: Dataset,
    space: LatentSpace,
    image_size: ImageSize,
    output_directory: Path,
    *,
    verify: bool = False,
) -> None:
    """Encode the shards of `images` that are missing from `output_directory`.

    Args:
        images: The training and held-out images.
        space: The VAE and its latent scale.
        image_size: The size of the images.
        output_directory: A new or empty directory, or a cache of the same images.
        verify: Also replace corrupt shards, and latents from an earlier image decoder. Without
            it they are kept, so that a run continues on the latents that it started with.
    """
    splits = filter(None, (images.train, images.held_out))
    held_out = (
        LatentSplit.from_source(images.held_out, space, image_size) if images.held_out else None
    )
    manifest = LatentManifest(
        space=space,
        image_size=image_size,
        class_names=images.train.class_names,
        train=LatentSplit.from_source(images.train, space, image_size),
        held_out=held_out,
        decoder_version=max(map(get_decoder_version, splits)),
    )
    vae = Autoencoder(space)
    if not _read_stored_manifest(output_directory):
        vae.load_component("encoder")
    with lock_directory(output_directory, "encoding"):
        stored = _read_stored_manifest(output_directory)
        if stored and stored.train != manifest.train:
            raise PGuideError(
                f"{output_directory} contains the latents of different images, or of a different "
                f"image_size or vae (it has image_size={stored.image_size} and "
                f"vae={stored.space.vae}). Choose a new directory."
            )
        if stored and stored.held_out and stored.held_out != manifest.held_out:
            raise PGuideError(
                f"The held-out images have changed since {output_directory} was written. "
                "Choose a new directory."
            )
        stored_version = (stored or manifest).decoder_version
        is_stale = verify and stored_version != manifest.decoder_version
        if is_stale:
            logger.info(
                f"Encoding {output_directory} again, because some of its images are now decoded "
                "differently."
            )
        manifest.model_copy(update={"decoder_version": stored_version}).write_json(output_directory)
        train_cache = LatentSource(output_directory, manifest, "train")
        _encode_missing_shards(train_cache, images.train, vae, verify, is_stale)
        if images.held_out:
            held_out_cache = LatentSource(output_directory, manifest, "held_out")
            _encode_missing_shards(held_out_cache, images.held_out, vae, verify, is_stale)
        if is_stale:
            manifest.write_json(output_directory)


def _read_stored_manifest(output_directory: Path) -> LatentManifest | None:
    LatentManifest.check_directory(output_directory)
    return (
        None
        if is_unused_directory(output_directory)
        else LatentManifest.read_json(output_directory)
    )


def _encode_missing_shards(
    cache: LatentSource, images: Source, vae: Autoencoder, verify: bool, is_stale: bool
) -> None:
    if not (missing_shards := cache.find_missing_shards(verify=verify, is_stale=is_stale)):
        return
    batches = iterate_ordered_batches(images, cache.shard_size, batch_indices=list(missing_shards))
    encoded_count = len(cache) - sum(missing_shards.values())
    with create_progress_bar(
        "encoding", len(cache), "image", initial=encoded_count
    ) as progress_bar:
        for shard, batch in zip(missing_shards, batches, strict=True):
            views = batch["image"], batch["image"][:, :, ::-1]
            cache.write_shard(shard, np.stack(list(map(vae.encode_images, views)), 1), batch)
            progress_bar.update(len(batch["label"]))
