"""CIFAR-10's official batches, binary or pickled, in a directory or an archive."""

import io
import pickle
import re
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.source import Dataset
from pguide_jax.data.sources.arrays import Split, create_array_dataset
from pguide_jax.errors import PGuideError, wrap_errors

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_BATCH_NAME = re.compile(r"(data_batch_[1-5]|test_batch)(\.bin)?")
_ARCHIVE_NAME = re.compile(r"cifar-10-.*\.(tar|tar\.gz|tgz)")
_IMAGE_BYTES = 3 * 32 * 32
_MAX_BATCH_BYTES = 2**28  # An official batch has 31 MB.
_DOWNLOAD_HINT = "Download CIFAR-10 again."


def is_batch(path: Path) -> bool:
    """Return whether `path` is one of the official batches."""
    return bool(_BATCH_NAME.fullmatch(path.name)) and path.is_file()


def is_archive(path: Path) -> bool:
    """Return whether `path` is one of the official archives."""
    return bool(_ARCHIVE_NAME.fullmatch(path.name)) and path.is_file()


def open_cifar(path: Path, size: ImageSize, channels: int) -> Dataset:
    """Read the five training batches, and any test batch, from the directory or archive `path`.

    `size` and `channels` are those of `registry.open_dataset`.
    """
    if path.is_dir():
        files = filter(is_batch, sorted(path.iterdir()))
        batches = {file.stem: _parse_batch(file.read_bytes(), file) for file in files}
    else:
        batches = _read_archive(path)
    names = [f"data_batch_{i}" for i in range(1, 6)]
    if missing := [name for name in names if name not in batches]:
        raise PGuideError(f"{path} is missing {', '.join(missing)}. {_DOWNLOAD_HINT}")
    images, labels = zip(*map(batches.pop, names), strict=True)
    train = np.concatenate(images), np.concatenate(labels)
    return create_array_dataset(train, batches.get("test_batch"), CLASSES, size, channels)


def _read_archive(path: Path) -> dict[str, Split]:
    batches = {}
    with wrap_errors(f"Cannot read {path}", _DOWNLOAD_HINT), tarfile.open(path) as archive:
        for member in archive:
            if member.size > _MAX_BATCH_BYTES:
                raise ValueError(f"{member.name} has {member.size:,} bytes, too many for a batch")
            name = Path(member.name)
            if _BATCH_NAME.fullmatch(name.name) and (file := archive.extractfile(member)):
                batches[name.stem] = _parse_batch(file.read(), path / name)
    return batches


def _parse_batch(content: bytes, path: Path) -> Split:
    with wrap_errors(f"Cannot read {path}", _DOWNLOAD_HINT):
        if path.suffix == ".bin":
            records = np.frombuffer(content, np.uint8).reshape(-1, 1 + _IMAGE_BYTES)
            labels, pixels = records[:, 0], records[:, 1:]
        else:
            labels, pixels = _unpickle_batch(content)
        if not (len(labels) and np.isin(labels, range(len(CLASSES))).all()):
            raise ValueError("its labels are not 0 to 9")
        planes = pixels.reshape(len(labels), 3, 32, 32)
        return np.ascontiguousarray(planes.transpose(0, 2, 3, 1)), labels


def _unpickle_batch(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    batch = _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()
    batch = {key.decode() if isinstance(key, bytes) else key: item for key, item in batch.items()}
    state = batch["data"].state
    (content,) = (bytes(value) for value in state if isinstance(value, bytes | bytearray))
    pixels: np.ndarray = np.frombuffer(content, np.uint8)
    if any(value is True or value == "F" for value in state):  # how NumPy marks Fortran order
        pixels = pixels.reshape(_IMAGE_BYTES, -1).T
    return np.array(batch["labels"], np.int64), pixels


class _NumpyStub:
    """Replaces a NumPy object, and only stores its constructor arguments or state."""

    def __init__(self, *arguments: object) -> None:
        self.state = arguments

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            return type(name, (_NumpyStub,), {})
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocol 2
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it references {module}.{name}, which is not allowed")
