"""A small labeled data set, and writers of it that use only the standard library and PyArrow."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from helpers import read_all_examples
from image_files import encode_png

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.data.registry import open_dataset

# Image i is uniform with the pixel value 10·i, which identifies it after any reordering.
LABELS = ["dog", "cat", "cat", "dog", "cat", "dog", "dog", "dog"]
INDICES = [int(label == "dog") for label in LABELS]
IMAGES = [np.full((8, 8, 3), 10 * index, np.uint8) for index in range(len(LABELS))]
PNGS = list(map(encode_png, IMAGES))
EXPECTED = dict(enumerate(LABELS))


def open_data(source, **settings):
    source = str(source) if hasattr(source, "exists") else source
    return open_dataset(source, 8, 3, DecodeSettings(**settings))


def read_labels(source):
    """Return the class name of each image of `source`, by the image's index in `IMAGES`."""
    batch = read_all_examples(source)
    indices = (batch["image"][:, 0, 0, 0] // 10).tolist()
    assert len(set(indices)) == len(indices)
    return {i: source.class_names[y] for i, y in zip(indices, batch["label"], strict=True)}


def write_zip(path, contents, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return path


def write_tar(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in contents.items():
            content = content if isinstance(content, bytes) else content.encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_parquet(path, images=PNGS, columns=None, class_names=("cat", "dog"), **options):
    """Write a file in the layout of `datasets`, in which each of `columns` is a `ClassLabel`."""
    columns = {"label": INDICES} if columns is None else columns
    image_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    cells = pa.array([{"bytes": image, "path": "../a.png"} for image in images], image_type)
    features = {name: {"_type": "ClassLabel", "names": class_names} for name in columns}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"image": cells, **columns}, metadata=metadata), path, **options)
    return path
