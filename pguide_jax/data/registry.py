"""The table of data formats, and opening the one that a value of `data.source` names.

To add a format, write a module in `data/sources/` that implements `DataFormat`, and add it to
`DATA_FORMATS`.
"""

import os
from pathlib import Path
from typing import Protocol

from pguide_jax.config.decoding import DEFAULT_DECODING, DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.source import Dataset
from pguide_jax.data.sources import (
    directories,
    embedded,
    hub,
    latents,
    npz,
    objects,
    official,
    parquet,
    points,
    tfds,
    webdataset,
    zip_archives,
)
from pguide_jax.data.sources.embedded import EMBEDDED
from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.io.console import logger


class DataFormat(Protocol):
    """The members of a module in `data/sources/` that implements a format."""

    DESCRIPTION: str  # An item of the list of supported formats, for error messages.

    def can_open(self, source: str) -> bool:
        """Return whether the non-empty name or path `source` has this format."""

    def open_source(
        self, source: str, size: ImageSize, channels: int, settings: DecodeSettings
    ) -> Dataset:
        """Open and validate `source`. The arguments are those of `open_dataset`."""


# The first format that can open a source is used. Names therefore precede paths, and specific
# directory layouts precede class directories.
DATA_FORMATS: tuple[DataFormat, ...] = (
    tfds,
    hub,
    points,
    embedded,
    official,
    latents,
    parquet,
    webdataset,
    directories,
    zip_archives,
    npz,
)
BUILT_IN_NAMES = (*official.DOWNLOADS, *EMBEDDED, points.TWO_CLUSTERS)


def open_dataset(
    source: objects.DataSource,
    size: ImageSize,
    channels: int,
    settings: DecodeSettings = DEFAULT_DECODING,
) -> Dataset:
    """Open and validate a data set. Latents and points keep their stored shape.

    Args:
        source: Any value of `data.source`, or a data set object.
        size: The height and width that images are resized to.
        channels: 1 or 3.
        settings: How to interpret ambiguous files.

    Returns:
        The training split, and the held-out split if there is one.
    """
    source_name = objects.get_source_name(source)
    if isinstance(source, str | os.PathLike):
        data = _find_format(source_name).open_source(source_name, size, channels, settings)
    else:
        data = objects.open_object(source, size, channels, settings)
    counts = zip(data.train.class_names, data.train.class_counts, strict=True)
    if empty_classes := [name for name, count in counts if not count]:
        logger.warning(
            f"These classes of {source_name} have no training examples: "
            f"{format_truncated_list(empty_classes)}."
        )
    return data


def find_latent_manifest(source: str) -> latents.LatentManifest | None:
    """Return the manifest of `source` if it is a latent cache, and otherwise None."""
    if source and source not in BUILT_IN_NAMES and latents.can_open(source):
        return latents.LatentManifest.read_json(Path(source).expanduser())
    return None


def _find_format(source: str) -> DataFormat:
    descriptions = "; ".join(data_format.DESCRIPTION for data_format in DATA_FORMATS)
    hint = f"Supported sources: {descriptions}."
    if not source:
        raise PGuideError(f"data.source is empty. Set --config.data.source=PATH. {hint}")
    if source.startswith(objects.OBJECT_PREFIX):
        raise PGuideError(f"{source} refers to a Python object. Pass the object as dataset=.")
    for data_format in DATA_FORMATS:
        if data_format.can_open(source):
            return data_format
    if not Path(source).expanduser().exists():
        raise PGuideError(f"The data source {source!r} does not exist. {hint}")
    raise PGuideError(
        f"Unsupported data format: {source}. If it is compressed, decompress it. {hint}"
    )
