"""The paper's 2-D data (Section 4.5). Points are neither rescaled nor clipped."""

import dataclasses
import hashlib

import numpy as np
from jaxtyping import Float, Int

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.source import Dataset, Example, count_classes

TWO_CLUSTERS = "two_clusters"
DESCRIPTION = TWO_CLUSTERS
POINT_SHAPE = (2,)
_RADIUS, _ANGLES, _STD = 5.0, np.array([0.0, 4.0]), 0.5
_TRAIN_SIZE, _HELD_OUT_SIZE = 20_000, 2_000


@dataclasses.dataclass(frozen=True)
class PointSource:
    """Labeled points in one array."""

    points: Float[np.ndarray, "n d"]
    labels: Int[np.ndarray, " n"]
    class_names: tuple[str, ...]

    @property
    def class_counts(self) -> tuple[int, ...]:
        """The number of points in each class."""
        return count_classes(self.labels, self.class_names)

    @property
    def fingerprint(self) -> str:
        """The SHA-256 hex digest of the points and labels."""
        return hashlib.sha256(self.points.tobytes() + self.labels.tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> Example:
        return {"point": self.points[index], "label": self.labels[index]}

    def read_batch(self, indices: Int[np.ndarray, " batch"]) -> Example:
        """Return the points at `indices` as one batch."""
        return {"point": self.points[indices], "label": self.labels[indices]}


def can_open(source: str) -> bool:
    """Return whether `source` is the name of the 2-D data."""
    return source == TWO_CLUSTERS


def open_source(source: str, size: ImageSize, channels: int, settings: DecodeSettings) -> Dataset:
    """Return the 2-D data, on which the image arguments have no effect."""
    return create_two_clusters()


def create_two_clusters() -> Dataset:
    """Return two Gaussian classes with standard deviation 0.5, at radius 5 and angles 0 and 4."""
    centers = _RADIUS * np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
    rng = np.random.RandomState(0)  # NumPy freezes its stream, unlike that of a Generator.

    def sample_split(point_count: int) -> PointSource:
        labels = np.arange(point_count, dtype=np.int32) % len(centers)
        points = rng.normal(centers[labels], _STD).astype(np.float32)
        return PointSource(points, labels, ("0", "1"))

    return Dataset(sample_split(_TRAIN_SIZE), sample_split(_HELD_OUT_SIZE))
