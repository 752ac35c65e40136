"""Writers of samples: a PNG file, an `.npz` file, or a directory of PNG files."""

import itertools
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int

from pguide_jax.config.sampling import SampleLayout
from pguide_jax.data.class_mapping import MODEL_CLASS_NAMES_KEY, is_order_ambiguous
from pguide_jax.data.transforms import to_pillow
from pguide_jax.io.atomic import write_atomically
from pguide_jax.sampling.conditions import Conditions
from pguide_jax.sampling.image_grid import Image
from pguide_jax.sampling.samples import Samples

VECTORS_KEY = "conditions"  # in an .npz file


def create_condition_arrays(
    conditions: Conditions, labels_key: str = "labels"
) -> dict[str, np.ndarray]:
    """Return `conditions` under their key in an `.npz` file, which is `labels_key` for labels."""
    return {labels_key if conditions.ndim == 1 else VECTORS_KEY: conditions}


def write_image(path: Path, image: Image) -> None:
    """Write a uint8 `image`, (height, width, channels), to `path` in PNG format."""
    to_pillow(image).save(path, format="PNG")


def write_image_atomically(path: Path, image: Image) -> None:
    """Like `write_image`, but create or replace `path` atomically."""
    write_atomically(path, lambda temporary_path: write_image(temporary_path, image), replace=True)


def write_npz(
    path: Path, chunks: Iterator[Samples], conditions: Conditions, class_names: Sequence[str]
) -> None:
    """Write images as `arr_0` and labels as `arr_1`, which is ADM's layout.

    Samples with trajectories are written as `trajectory` and `times` instead of `arr_0`.

    Args:
        path: The output file.
        chunks: The samples. Only one chunk is in memory at a time.
        conditions: The label of each sample, or its vector, which is written as `conditions`.
        class_names: Stored only if the labels would be ambiguous without them.
    """
    first_chunk = next(chunks)
    streamed_key, small_arrays = "arr_0", create_condition_arrays(conditions, "arr_1")
    if is_order_ambiguous(class_names):
        small_arrays[MODEL_CLASS_NAMES_KEY] = np.array(class_names)
    if first_chunk.times is not None:
        streamed_key, small_arrays["times"] = "trajectory", first_chunk.times

    def get_array(chunk: Samples) -> np.ndarray:
        return chunk.images if chunk.trajectory is None else chunk.trajectory

    shape = (len(conditions), *get_array(first_chunk).shape[1:])
    header = {"descr": first_chunk.images.dtype.str, "fortran_order": False, "shape": shape}
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open(f"{streamed_key}.npy", "w", force_zip64=True) as entry:
            np.lib.format.write_array_header_1_0(entry, header)
            for chunk in itertools.chain([first_chunk], chunks):
                entry.write(get_array(chunk).tobytes())
        for key, values in small_arrays.items():
            with archive.open(f"{key}.npy", "w") as entry:
                np.save(entry, values)


def sanitize_filename(name: str) -> str:
    """Return the class name `name`, shortened and without characters unsafe in a file name."""
    return re.sub(r"[^\w-]+", "_", name)[:50]


def write_directory(
    path: Path,
    images: Iterable[Image],
    labels: Int[np.ndarray, " n"],
    names: Sequence[str],
    layout: SampleLayout = "flat",
) -> None:
    """Create the directory `path` with one file, `INDEX-CLASS.png`, for each image.

    Args:
        path: A path that does not exist.
        images: uint8 images, (height, width, channels) each.
        labels: The label of each image, (n,).
        names: The name of each label.
        layout: With "class_directories", each label that occurs has a subdirectory.
    """
    path.mkdir()
    file_names = _deduplicate_names(list(map(sanitize_filename, names)))
    directory_names = _deduplicate_names(list(map(_get_directory_name, names)))
    for index, image in enumerate(images):
        directory = path / directory_names[labels[index]] if layout == "class_directories" else path
        directory.mkdir(exist_ok=True)
        write_image(directory / f"{index:06d}-{file_names[labels[index]]}.png", image)


def _get_directory_name(name: str) -> str:
    """Return the class name `name` unchanged if every file system accepts it."""
    is_portable = re.fullmatch(r"\w[\w ,.'()&+-]*(?<![ .])", name) and len(name.encode()) < 200
    return name if is_portable else sanitize_filename(name)


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """Append its index to each name that is empty or repeats an earlier one in any letter case."""
    unique_names = {"": ""}
    for index, name in enumerate(names):
        while name.casefold() in unique_names:
            name += f"_{index}"
        unique_names[name.casefold()] = name
    return list(unique_names.values())[1:]
