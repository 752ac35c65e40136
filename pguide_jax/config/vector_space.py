"""The description of the vectors that a model is conditioned on in place of classes."""

from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from pguide_jax.config.schema import Schema
from pguide_jax.errors import PGuideError

MAX_VECTOR_SIZE = 8192
# Such a model has this one class, so label 0 stands for "has a vector" and 1 is the null label.
VECTOR_CLASS = "vector"
MIN_COMPONENT_SIZE = 10  # The stored mixture describes no smaller group of training vectors.
_MAX_COMPONENTS = 256
_CONSTANT_TOLERANCE = 1e-6  # of an element's standard deviation, relative to its mean


class VectorSpace(Schema):
    """The statistics of the training vectors, and the sizes of the weights that depend on them.

    Attributes:
        mean: The mean of each element.
        std: Its standard deviation, or 1 if the element is constant.
        component_count: The size of the mixture that approximates the vectors' distribution.
        prior_widths: The widths of the prior network, or () if there is none.
        columns: The columns that a vector concatenates, if the data had several.
    """

    mean: tuple[float, ...] = Field(min_length=1, max_length=MAX_VECTOR_SIZE)
    std: tuple[PositiveFloat, ...]
    component_count: PositiveInt
    prior_widths: tuple[PositiveInt, ...] = ()
    columns: tuple[str, ...] = ()

    @classmethod
    def from_vectors(
        cls, vectors: np.ndarray, prior_widths: tuple[int, ...], columns: tuple[str, ...]
    ) -> Self:
        """Return the space of the training `vectors`, (n, size)."""
        mean, std = vectors.mean(axis=0, dtype=float), vectors.std(axis=0, dtype=float)
        is_constant = std <= _CONSTANT_TOLERANCE * np.abs(mean)
        return cls(
            mean=mean.astype(np.float32).tolist(),
            std=np.where(is_constant, 1, std).astype(np.float32).tolist(),
            component_count=min(max(len(vectors) // (2 * MIN_COMPONENT_SIZE), 1), _MAX_COMPONENTS),
            prior_widths=prior_widths,
            columns=columns,
        )

    @property
    def size(self) -> int:
        """The length of a vector."""
        return len(self.mean)

    def standardize_vectors(self, vectors: Any) -> Any:
        """Return the NumPy or JAX array `vectors`, (..., size), as the networks receive it."""
        return (vectors - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def restore_vectors(self, standardized: Any) -> Any:
        """Invert `standardize_vectors`."""
        return standardized * np.array(self.std, np.float32) + np.array(self.mean, np.float32)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if len(self.std) != self.size:
            raise PGuideError(f"vectors.std has {len(self.std)} entries, and mean has {self.size}")
        return self
