"""The data sets that are installed with the package."""

from importlib import resources

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.source import Dataset
from pguide_jax.data.sources import npz

EMBEDDED = {"mnist_subset": resources.files("pguide_jax.data") / "embedded" / "mnist_subset.npz"}
DESCRIPTION = ", ".join(EMBEDDED)


def can_open(source: str) -> bool:
    """Return whether `source` is the name of an embedded data set."""
    return source in EMBEDDED


def open_source(source: str, size: ImageSize, channels: int, settings: DecodeSettings) -> Dataset:
    """Read the embedded data set `source` into memory. See `registry.open_dataset`."""
    with resources.as_file(EMBEDDED[source]) as path:
        return npz.open_source(str(path), size, channels, settings)
