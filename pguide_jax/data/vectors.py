"""Sources whose examples have a vector, such as a text embedding, to be conditioned on."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from jaxtyping import Float, Int

from pguide_jax.config.decoding import format_setting
from pguide_jax.config.vector_space import MAX_VECTOR_SIZE, VectorSpace
from pguide_jax.data.source import (
    Dataset,
    Example,
    LabeledSource,
    Source,
    get_decoder_version,
    read_examples,
    requires_decoding,
)
from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.io.checksums import compute_cache_key

Vectors = Float[np.ndarray, "n size"]

_MAX_MAGNITUDE = 1e30  # Standardizing a larger value could overflow float32.


class VectorSource:
    """The examples of `source`, each with its row of the float32 array `vectors`."""

    def __init__(self, source: Source, vectors: Vectors, columns: Sequence[str]) -> None:
        self.vector_columns = tuple(columns) if len(columns) > 1 else ()
        self.source, self.vectors, self.vector_size = source, vectors, vectors.shape[1]
        self.class_names, self.class_counts = source.class_names, source.class_counts
        self.labels = cast(LabeledSource, source).labels
        self.requires_decoding = requires_decoding(source)
        self.decoder_version = get_decoder_version(source)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the examples and the vectors."""
        digest = hashlib.sha256(self.vectors.data).hexdigest()
        return compute_cache_key(self.source.fingerprint, digest)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Example:
        return self.source[index] | {"vector": self.vectors[index]}

    def read_batch(self, indices: Int[np.ndarray, " batch"]) -> Example:
        """Return the examples at `indices` as one batch."""
        return read_examples(self.source, indices) | {"vector": self.vectors[indices]}


def validate_vectors(array: np.ndarray, get_name: Callable[[int], str]) -> Vectors:
    """Return the numeric `array`, (n, size), as float32. `get_name` names a row in an error."""
    check_size_limit(array.shape[1], get_name(0))
    with np.errstate(over="ignore"):
        vectors = np.ascontiguousarray(array, np.float32)
    if not (is_valid := np.abs(vectors) <= _MAX_MAGNITUDE).all():
        row, column = np.argwhere(~is_valid)[0].tolist()
        raise PGuideError(
            f"Element {column} of the vector of {get_name(row)} is missing, not finite or above "
            f"{_MAX_MAGNITUDE:g} ({array[row, column]:g}). Correct it, or remove that example."
        )
    return vectors


def check_size_limit(vector_size: int, name: str) -> None:
    """Reject a `vector_size` that is not supported, for the example called `name`."""
    if not 1 <= vector_size <= MAX_VECTOR_SIZE:
        raise PGuideError(
            f"The vector of {name} has {vector_size:,} elements. Use 1 to {MAX_VECTOR_SIZE:,}, "
            "for example by pooling an encoder's tokens."
        )


def attach_vectors(
    data: Dataset, split_vectors: Sequence[Vectors], columns: Sequence[str] = ()
) -> Dataset:
    """Return `data` with the validated vectors of each split, which came from `columns`, if any."""
    sources = filter(None, (data.train, data.held_out))
    train, *held_out = map(functools.partial(VectorSource, columns=columns), sources, split_vectors)
    return dataclasses.replace(data, train=train, held_out=held_out[0] if held_out else None)


def get_vector_size(source: Source) -> int:
    """Return the length of the vectors of `source`, or 0 if it has none."""
    return getattr(source, "vector_size", 0)


def read_vectors(source: Source) -> Vectors:
    """Return the vectors of all examples of `source`, which must have some."""
    return cast(Any, source).vectors


def get_vector_columns(source: Source) -> tuple[str, ...]:
    """Return the columns that the vectors of `source` concatenate, if there are several."""
    return getattr(source, "vector_columns", ())


def check_vector_space(source: Source, space: VectorSpace, name: str) -> None:
    """Reject `source`, the data called `name`, unless its vectors have the layout of `space`."""
    if (size := get_vector_size(source)) != space.size:
        actual = f"vectors of length {size}" if size else "no vectors"
        raise PGuideError(
            f"{name} has {actual}, but the model takes vectors of length {space.size}. Use "
            "data with the vectors that it was trained on."
        )
    if (columns := get_vector_columns(source)) and space.columns not in ((), columns):
        raise PGuideError(
            f"The vectors of {name} are the columns {format_truncated_list(columns, 20)}, which "
            "differ from the model's. Rename them, or set "
            f"{format_setting('condition_columns', ','.join(space.columns))}."
        )
