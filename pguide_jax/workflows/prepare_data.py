"""Data preparation for every workflow: open a source and convert it to a model's space."""

from pathlib import Path
from typing import NamedTuple

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.registry import find_latent_manifest, open_dataset
from pguide_jax.data.source import Dataset
from pguide_jax.data.sources.latents import LatentSpace, open_latents
from pguide_jax.data.sources.objects import DataSource, get_source_name
from pguide_jax.storage.data_locations import find_location
from pguide_jax.workflows.encode import write_latents


class PreparedData(NamedTuple):
    """An opened dataset, its provenance, and the encoding that it still needs.

    Attributes:
        source: The name of the data in messages and stored records.
        location: `source` as an absolute path or a built-in name.
        dataset: The examples, before any encoding.
        image_size: The size of the images, in pixels.
        decoding: The settings that image files are decoded with.
        target_space: The latent space to encode `dataset` into, or None if it needs no encoding.
        class_map: The map from the data's class names to a model's class indices, which later
            commands reuse.
        class_map_fits_source: As in `Provenance`.
    """

    source: str
    location: str
    dataset: Dataset
    image_size: ImageSize
    decoding: DecodeSettings
    target_space: LatentSpace | None
    class_map: dict[str, int | None]
    class_map_fits_source: bool

    @property
    def needs_encoding(self) -> bool:
        """Whether `dataset` holds images for a model that works on latents."""
        return self.target_space is not None

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the training split in the model's space."""
        fingerprint = self.dataset.train.fingerprint
        if self.target_space is None:
            return fingerprint
        return self.target_space.compute_fingerprint(fingerprint, self.image_size)

    def convert_to_model_space(self, latents_directory: Path) -> Dataset:
        """Return `dataset` or, if it needs encoding, its latents, cached in `latents_directory`."""
        if self.target_space is None:
            return self.dataset
        write_latents(self.dataset, self.target_space, self.image_size, latents_directory)
        return open_latents(latents_directory)


def prepare_data(
    source: DataSource,
    image_size: ImageSize,
    channel_count: int,
    decoding: DecodeSettings,
    latent_space: LatentSpace | None = None,
) -> PreparedData:
    """Open `source`, without encoding it yet, so that callers can validate it first.

    Args:
        source: A path or a built-in name, as in `data.source`, or a data set object.
        image_size: The size that images are resized to.
        channel_count: The number of channels that images are converted to.
        decoding: How to decode image files.
        latent_space: The model's latent space, or None for a model of pixels or points.

    Returns:
        The data with its own classes and no class map.
    """
    name = get_source_name(source)
    needs_encoding = latent_space is not None and not find_latent_manifest(name)
    return PreparedData(
        source=name,
        location=find_location([name]),
        dataset=open_dataset(source, image_size, channel_count, decoding),
        image_size=image_size,
        decoding=decoding,
        target_space=latent_space if needs_encoding else None,
        class_map={},
        class_map_fits_source=False,
    )
