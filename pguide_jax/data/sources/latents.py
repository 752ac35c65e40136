"""The latent cache: a directory of shards that is itself a data source. See docs/formats.md."""

from __future__ import annotations

import functools
import hashlib
import math
import zlib
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Float, Int
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize, get_sides
from pguide_jax.config.schema import Schema
from pguide_jax.data.source import Dataset, Example, Source
from pguide_jax.data.vectors import Vectors, get_vector_size
from pguide_jax.errors import PGuideError
from pguide_jax.io.atomic import write_atomically
from pguide_jax.io.records import Record

DESCRIPTION = "a latent cache from `pguide encode`"
SplitName = Literal["train", "held_out"]


class LatentSpace(Schema):
    """The VAE that defines a latent space."""

    vae: str  # a Hugging Face repository or an absolute path
    sha256: str  # of its weights
    factor: PositiveInt  # the spatial downsampling factor
    channels: PositiveInt
    scale: PositiveFloat  # scales latents to approximately unit variance

    def get_latent_shape(self, image_size: ImageSize) -> tuple[int, int, int]:
        """Return the latent shape (height, width, channels) for images of `image_size`."""
        height, width = get_sides(image_size)
        if height % self.factor or width % self.factor:
            raise PGuideError(
                f"image_size={image_size} must be a multiple of {self.factor} for this VAE."
            )
        return height // self.factor, width // self.factor, self.channels

    def replace_decoder(self, other: LatentSpace) -> LatentSpace:
        """Return `other` if it is compatible, as a copy or a retrained decoder is, or raise."""
        if (other.factor, other.channels, other.scale) != (self.factor, self.channels, self.scale):
            raise PGuideError(
                f"The latents of {other.vae} differ in size or scale from this model's. "
                f"Use a copy of {self.vae}."
            )
        return other

    def compute_fingerprint(self, image_fingerprint: str, image_size: ImageSize) -> str:
        """Return the fingerprint of the latents of images that are encoded at `image_size`."""
        return hashlib.sha256(
            repr((image_fingerprint, image_size, self.sha256, self.scale)).encode()
        ).hexdigest()


class LatentSplit(Schema):
    """The metadata of one split, whose examples have the order of the encoded images."""

    class_counts: tuple[NonNegativeInt, ...]
    fingerprint: str
    shard_size: PositiveInt
    vector_size: NonNegativeInt = Field(default=0, exclude_if=lambda size: not size)

    @classmethod
    def from_source(cls, images: Source, space: LatentSpace, image_size: ImageSize) -> LatentSplit:
        """Return the metadata for encoding `images` into `space` at `image_size`."""
        # Small shards lose less work to an interrupt, and large shards limit the file count.
        return cls(
            class_counts=images.class_counts,
            fingerprint=space.compute_fingerprint(images.fingerprint, image_size),
            shard_size=min(16 * math.ceil(len(images) / 2**14), 1024),
            vector_size=get_vector_size(images),
        )


class LatentManifest(Record):
    """`latents.json`, which is written before the shards."""

    FILE = "latents.json"
    VERSION = 1

    space: LatentSpace
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt]
    class_names: tuple[str, ...] = Field(min_length=1)
    train: LatentSplit
    held_out: LatentSplit | None
    decoder_version: NonNegativeInt = 0  # see `get_decoder_version`


class LatentSource:
    """The shards of one split. It reads one example at a time, and keeps no file open."""

    def __init__(self, directory: Path, manifest: LatentManifest, name: SplitName) -> None:
        split = getattr(manifest, name)
        self.class_names = manifest.class_names
        self.class_counts: tuple[int, ...] = split.class_counts
        self.fingerprint: str = split.fingerprint
        self._length, self.shard_size = sum(split.class_counts), split.shard_size
        self._prefix = directory.absolute() / name
        shape = (2, 2, *manifest.space.get_latent_shape(manifest.image_size))
        self.vector_size: int = split.vector_size
        vector_fields = [("vector", "<f4", (self.vector_size,))] if self.vector_size else []
        self._record_dtype = np.dtype(
            [("latents", "<f2", shape), ("label", "<i4"), *vector_fields, ("crc32", "<u4")]
        )

    @property
    def labels(self) -> Int[np.ndarray, " n"]:
        """The class index of each example. This reads every shard."""
        return self._read_field("label")

    @functools.cached_property
    def vectors(self) -> Vectors:
        """The vector of each example, if `vector_size` is not 0. This reads every shard."""
        return self._read_field("vector")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Example:
        shard, position = divmod(range(self._length)[index], self.shard_size)
        with open(self.get_shard_path(shard), "rb", buffering=0) as file:  # noqa: PTH123 (a hot path)
            file.seek(position * self._record_dtype.itemsize)
            content = file.read(self._record_dtype.itemsize)
        (record,) = np.frombuffer(content, self._record_dtype)
        if zlib.crc32(content[:-4]) != record["crc32"]:
            raise PGuideError(
                f"{self.get_shard_path(shard)} is corrupt. Run `pguide encode` again to repair it."
            )
        example: Example = {"latents": record["latents"], "label": record["label"]}
        return example | {"vector": record["vector"]} if self.vector_size else example

    def find_missing_shards(
        self, *, verify: bool = False, is_stale: bool = False
    ) -> dict[int, int]:
        """Find the shards that are missing or truncated.

        Args:
            verify: Also read each shard, and include it if a checksum does not match.
            is_stale: Include every shard.

        Returns:
            The example count of each such shard, by its index.
        """
        missing = {}
        for shard, start in enumerate(range(0, self._length, self.shard_size)):
            path, count = (
                Path(self.get_shard_path(shard)),
                min(self.shard_size, self._length - start),
            )
            is_complete = (
                path.is_file() and path.stat().st_size == count * self._record_dtype.itemsize
            )
            if is_stale:
                is_complete = False
            elif is_complete and verify:
                records = np.fromfile(path, self._record_dtype)
                is_complete = _compute_checksums(records) == records["crc32"].tolist()
            if not is_complete:
                missing[shard] = count
        return missing

    def write_shard(
        self, shard: int, latents: Float[np.ndarray, "n 2 2 h w c"], batch: Example
    ) -> None:
        """Atomically write `latents` and the conditions in `batch` as the shard number `shard`."""
        if not (np.abs(latents) <= np.finfo(np.float16).max).all():
            raise PGuideError("The VAE's latents are NaN or overflow float16. Check its weights.")
        records = np.zeros(len(latents), self._record_dtype)
        records["latents"], records["label"] = latents, batch["label"]
        if self.vector_size:
            records["vector"] = batch["vector"]
        records["crc32"] = _compute_checksums(records)
        write_atomically(
            Path(self.get_shard_path(shard)),
            lambda path: path.write_bytes(records.tobytes()),
            replace=True,
        )

    def get_shard_path(self, shard: int) -> str:
        """Return the path of the shard with index `shard`."""
        return f"{self._prefix}-{shard:05d}.bin"

    def _read_field(self, name: str) -> np.ndarray:
        shards = range(math.ceil(self._length / self.shard_size))
        paths = map(self.get_shard_path, shards)
        return np.concatenate(
            [np.array(np.memmap(p, self._record_dtype, "r")[name]) for p in paths]
        )


def _compute_checksums(records: np.ndarray) -> list[int]:
    return [zlib.crc32(record.tobytes()[:-4]) for record in records]


def can_open(source: str) -> bool:
    """Return whether `source` is a directory with a latent manifest."""
    return (Path(source).expanduser() / LatentManifest.FILE).is_file()


def open_source(source: str, size: ImageSize, channels: int, settings: DecodeSettings) -> Dataset:
    """Open the latent cache `source`, on which the image arguments have no effect."""
    return open_latents(Path(source).expanduser())


def open_latents(directory: Path) -> Dataset:
    """Open the latent cache in `directory`. Raise a `PGuideError` if it is incomplete."""
    manifest = LatentManifest.read_json(directory)
    train = LatentSource(directory, manifest, "train")
    held_out = LatentSource(directory, manifest, "held_out") if manifest.held_out else None
    for source in filter(None, (train, held_out)):
        if missing := source.find_missing_shards():
            raise PGuideError(
                f"{source.get_shard_path(min(missing))} is missing or truncated. To complete the "
                "cache, run the same `pguide encode` again."
            )
    return Dataset(train, held_out)
