"""WebDataset shards: tar files in which members such as 1.jpg and 1.cls form an example."""

import collections
import json
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data import shards, tables
from pguide_jax.data.image_io import get_image_extensions
from pguide_jax.data.source import Dataset
from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.io.console import logger

DESCRIPTION = "WebDataset .tar shards"
_MAX_FIELD_BYTES = 2**20


def can_open(source: str) -> bool:
    """Return whether `source` is a `.tar` file, a pattern of them or their directory."""
    return bool(shards.find_shards(source, ".tar"))


def open_source(source: str, size: ImageSize, channels: int, settings: DecodeSettings) -> Dataset:
    """Index and validate the shards of `source`. See `registry.open_dataset`."""
    return shards.open_shards(source, ".tar", _index_shard, size, channels, settings)


def _index_shard(path: Path, copy_path: Path, settings: DecodeSettings) -> shards.ShardIndex:
    image_extensions = tuple(get_image_extensions())
    # By field and then by key. A field is the part of a file name after its first dot.
    images: dict[str, dict[str, tarfile.TarInfo]] = collections.defaultdict(dict)
    records: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    with tarfile.open(path, "r:") as archive:  # A compressed tar file has no random access.
        for member in archive:
            directory, separator, name = member.name.rpartition("/")
            if not member.isfile() or member.issparse() or name.startswith("."):
                continue
            stem, _, field = name.partition(".")
            key, field = directory + separator + stem, field.lower()
            record = records[key]
            if name.lower().endswith(image_extensions):
                if images[field].setdefault(key, member) is not member:
                    raise ValueError(f"it has several members called {member.name}")
            elif member.size <= _MAX_FIELD_BYTES:
                record |= _parse_field(field, archive, member)
        _check_end_marker(archive)

    # The extension may vary within one field of images, as in 1.jpg and 2.png.
    image_counts = collections.Counter(key for by_key in images.values() for key in by_key)
    if settings.image_column is not None or image_counts.total() > len(image_counts):
        field = tables.select_column("image_column", settings.image_column, images, path)
        images = {field: images[field]}
    members = {key: member for by_key in images.values() for key, member in by_key.items()}
    if missing := [key for key in records if key not in members]:
        logger.warning(
            f"Skipping {len(missing):,} examples of {path} that have no image: "
            f"{format_truncated_list(missing, 3)}."
        )
    keys = [key for key in records if key in members]
    columns = tables.create_table([records[key] for key in keys])
    if not columns and len({key.rpartition("/")[0] for key in keys}) > 1:
        raise PGuideError(
            f"{path} has images in several directories and no .cls or .json members, so it is "
            "probably not a WebDataset shard. Extract it, or use a zip archive."
        )
    ranges = [(members[key].offset_data, members[key].size, 0) for key in keys]
    names = [members[key].name for key in keys]
    return shards.ShardIndex(np.array(ranges, np.int64).reshape(-1, 3), names, columns, {}, {})


def _parse_field(field: str, archive: tarfile.TarFile, member: tarfile.TarInfo) -> dict[str, Any]:
    """Return the columns that `member` contributes to its example."""
    extension = field.rpartition(".")[2]
    if extension not in ("json", "txt", "cls", "cls2", "class", "label"):
        return {}
    archive.fileobj.seek(member.offset_data)  # `extractfile` is several times slower.
    content = archive.fileobj.read(member.size)
    value = json.loads(content) if extension == "json" else content.decode("utf-8-sig", "replace")
    return value if isinstance(value, dict) else {field.partition(".")[0]: value}


def _check_end_marker(archive: tarfile.TarFile) -> None:
    """`tarfile` stops without an error at a corrupt header, or at the end of a truncated file."""
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise ValueError(f"it is truncated or corrupt at byte {archive.offset:,}")
