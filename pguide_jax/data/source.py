"""The interface between the data formats and the rest of the package."""

import dataclasses
from typing import Protocol, Self, TypedDict, cast

import numpy as np
from jaxtyping import Float, Int, UInt8

from pguide_jax.io.paths import HUB_PREFIX

MAX_CLASSES = 30_000
UNLABELED_CLASS = "unlabeled"  # The only class of data without labels. Stored models contain it.
TFDS_PREFIX = "tfds:"  # Marks the name of a TensorFlow Datasets source.
NAME_PREFIXES = TFDS_PREFIX, HUB_PREFIX  # A source with one of these is not a path.


class Example(TypedDict, total=False):
    """A class index with an image, its latents or a point. A batch has a leading axis.

    The first axis of `latents` selects the image or its horizontal flip, and the second axis the
    mean or the standard deviation of the VAE's posterior.
    """

    label: Int[np.ndarray, "*batch"]
    image: UInt8[np.ndarray, "*batch h w c"]
    latents: Float[np.ndarray, "*batch 2 2 h w c"]
    point: Float[np.ndarray, "*batch d"]
    vector: Float[np.ndarray, "*batch size"]  # if present, the condition in place of the label


class Source(Protocol):
    """Random access to labeled examples of one shape.

    A source may also have these optional members:

    - `read_batch(indices) -> Example`, a vectorized read: see `read_examples`.
    - `requires_decoding: bool`: see the function of that name.
    - `decoder_version: int`: see `get_decoder_version`.
    - `vector_size: int` and `vectors`, an array (n, vector_size): see `data/vectors.py`.
    """

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class index."""

    @property
    def class_counts(self) -> tuple[int, ...]:
        """The number of examples in each class."""

    @property
    def fingerprint(self) -> str:
        """A hash of the examples, independent of their path."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...


class LabeledSource(Source, Protocol):
    """A source whose labels are available without decoding its examples."""

    @property
    def labels(self) -> Int[np.ndarray, " n"]:
        """The class index of each example."""


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A data set.

    Attributes:
        train: The training split.
        held_out: The held-out split, if there is one.
        used_settings: The fields of `DecodeSettings` that apply to at least one of its files.
    """

    train: Source
    held_out: Source | None
    used_settings: frozenset[str] = frozenset()

    def add_used_settings(self, *names: str) -> Self:
        """Return a copy whose `used_settings` include `names`."""
        return dataclasses.replace(self, used_settings=self.used_settings.union(names))


def read_examples(source: Source, indices: Int[np.ndarray, " n"]) -> Example:
    """Return the examples at `indices` as one batch, through `source.read_batch` if it exists."""
    if read_batch := getattr(source, "read_batch", None):
        return read_batch(indices)
    return stack_examples(source, indices)


def stack_examples(source: Source, indices: Int[np.ndarray, " n"]) -> Example:
    """Read the examples of `source` at `indices` one at a time, and return them as one batch."""
    examples = [cast(dict[str, np.ndarray], source[index]) for index in indices.tolist()]
    batch = {key: np.stack([example[key] for example in examples]) for key in examples[0]}
    return cast(Example, batch)


def requires_decoding(source: Source) -> bool:
    """Return whether reading `source` decodes files, in which case threads make it faster."""
    return getattr(source, "requires_decoding", False)


def get_decoder_version(source: Source) -> int:
    """Return the version of the decoder that the pixels of `source` depend on, or 0 for none."""
    return getattr(source, "decoder_version", 0)


def get_pixel_fingerprint(source: Source) -> str:
    """Return the key for cached results that were computed from the pixels of `source`.

    It changes with the decoder version. `source.fingerprint` does not, because a run resumes only
    if that is unchanged.
    """
    version = get_decoder_version(source)
    return f"{source.fingerprint}-{version}" if version else source.fingerprint


def count_classes(labels: Int[np.ndarray, " n"], class_names: tuple[str, ...]) -> tuple[int, ...]:
    """Return the number of `labels` in each of `class_names`."""
    return tuple(np.bincount(labels, minlength=len(class_names)).tolist())
