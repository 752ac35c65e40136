"""MNIST's official files, and others in its IDX format."""

import gzip
import math
import re
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.source import Dataset
from pguide_jax.data.sources.arrays import Split, create_array_dataset
from pguide_jax.errors import PGuideError, wrap_errors

# Some archive tools replace the last hyphen with a dot.
_FILE_NAME = re.compile(r"(train|t10k)-(images|labels)[-.]idx[13]-ubyte(\.gz)?")
_MAX_BYTES = 2**33


def is_idx(path: Path) -> bool:
    """Return whether `path` is one of the official files."""
    return bool(_FILE_NAME.fullmatch(path.name)) and path.is_file()


def open_idx(directory: Path, size: ImageSize, channels: int) -> Dataset:
    """Read the training files, and any test files, in `directory`.

    `size` and `channels` are those of `registry.open_dataset`.
    """
    paths = {
        match.group(1, 2): path
        for path in sorted(directory.iterdir(), reverse=True)  # Prefer uncompressed files.
        if (match := _FILE_NAME.fullmatch(path.name)) and path.is_file()
    }

    def read_split(name: str) -> Split:
        for kind, rank in (("images", 3), ("labels", 1)):
            if (name, kind) not in paths:
                raise PGuideError(
                    f"{directory} is missing {name}-{kind}-idx{rank}-ubyte. Add that file."
                )
        images, labels = (
            _read_array(paths[name, "images"], 3),
            _read_array(paths[name, "labels"], 1),
        )
        if len(images) != len(labels):
            raise PGuideError(
                f"{paths[name, 'images']} has {len(images):,} images but {len(labels):,} labels. "
                "Use both files from the same data set."
            )
        return images[..., None], labels

    train = read_split("train")
    held_out = read_split("t10k") if any(name == "t10k" for name, _ in paths) else None
    class_count = max(int(labels.max()) for _, labels in filter(None, (train, held_out))) + 1
    return create_array_dataset(
        train, held_out, tuple(map(str, range(class_count))), size, channels
    )


def _read_array(path: Path, rank: int) -> UInt8[np.ndarray, "..."]:
    with wrap_errors(f"Cannot read {path}", "Download it again."), path.open("rb") as raw:
        # Detect gzip by content, because browsers decompress such files and keep the name.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        if file.read(4) != bytes([0, 0, 8, rank]):
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(file.read(4 * rank), ">u4").tolist()
        if not 0 < math.prod(shape) <= _MAX_BYTES:
            raise ValueError(f"its shape, {shape}, is empty or over 8 GiB")
        # Reading one extra byte reaches the end of the file, where gzip verifies its CRC.
        content = file.read(math.prod(shape) + 1)
        if len(content) != math.prod(shape):
            raise ValueError(f"its length does not match its shape, {shape}")
        return np.frombuffer(content, np.uint8).reshape(shape)
