"""A source of images in memory, which the array formats share."""

import dataclasses
import functools
import hashlib

import numpy as np
from jaxtyping import Int, UInt8

from pguide_jax.config.decoding import Background
from pguide_jax.config.image_size import ImageSize, get_sides
from pguide_jax.data.image_io import preprocess_image
from pguide_jax.data.source import Dataset, Example, count_classes, stack_examples
from pguide_jax.data.transforms import to_pillow
from pguide_jax.io.console import logger

Split = tuple[UInt8[np.ndarray, "n h w c"], Int[np.ndarray, " n"]]


@dataclasses.dataclass(frozen=True)
class ArraySource:
    """Images in one array, converted to `size` and `channels` as they are read."""

    images: UInt8[np.ndarray, "n h w c"]
    labels: Int[np.ndarray, " n"]
    class_names: tuple[str, ...]
    size: ImageSize
    channels: int
    background: Background | None = None

    @property
    def class_counts(self) -> tuple[int, ...]:
        """The number of images in each class."""
        return count_classes(self.labels, self.class_names)

    @property
    def has_target_shape(self) -> bool:
        """Whether `images` already have `size` and `channels`, so that they need no conversion."""
        return self.images.shape[1:] == (*get_sides(self.size), self.channels)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the images, labels, class names and any non-default background."""
        digest = hashlib.sha256(repr((self.images.shape, self.class_names)).encode())
        digest.update(self.images.data)
        digest.update(self.labels.data)
        if self.images.shape[-1] == 4 and self.background not in (None, "white"):
            digest.update(f"{self.background}".encode())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Example:
        image = self.images[index]
        if not self.has_target_shape:
            image = preprocess_image(to_pillow(image), self.size, self.channels, self.background)
        return {"image": image, "label": self.labels[index]}

    def read_batch(self, indices: Int[np.ndarray, " batch"]) -> Example:
        """Return the examples at `indices` as one batch, vectorized if they need no conversion."""
        if not self.has_target_shape:
            return stack_examples(self, indices)
        return {"image": self.images[indices], "label": self.labels[indices]}


def create_array_dataset(
    train: Split,
    held_out: Split | None,
    class_names: tuple[str, ...],
    size: ImageSize,
    channels: int,
    background: Background | None = None,
) -> Dataset:
    """Return a data set of images in memory.

    Args:
        train: The training images and their class indices. A fourth channel is alpha.
        held_out: The same for the held-out split, if there is one.
        class_names: The name of each class index.
        size: The height and width that images are resized to.
        channels: 1 or 3.
        background: The color behind transparent pixels. By default, white.
    """

    def create_source(images: np.ndarray, labels: np.ndarray) -> ArraySource:
        images = np.ascontiguousarray(images)
        return ArraySource(images, labels.astype(np.int32), class_names, size, channels, background)

    if train[0].shape[1:] != (shape := (*get_sides(size), channels)):
        logger.info(f"Converting images of shape {train[0].shape[1:]} to {shape}.")
    return Dataset(create_source(*train), create_source(*held_out) if held_out else None)
