"""Parquet files with a column of encoded images, as Hugging Face's `datasets` writes them.

Reading one row with PyArrow decodes its complete row group, so images are read by their byte ranges
instead. `datasets` stores them uncompressed. Other images have no byte range, and are copied to the
cache once.

Importing PyArrow is slow, so the functions that need it import it.
"""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from jaxtyping import Int

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data import shards, tables
from pguide_jax.data.file_stores import check_expansion
from pguide_jax.data.source import Dataset
from pguide_jax.data.vector_columns import PROBE_COUNT
from pguide_jax.data.vectors import check_size_limit
from pguide_jax.errors import FULL_DISK_HINT, PGuideError, format_truncated_list, wrap_errors
from pguide_jax.io.atomic import write_atomically_on_this_host

DESCRIPTION = "Hugging Face .parquet files"
_MAX_GAP_BYTES = 2**14  # between two values of a column: a length, or a page header
_MAX_BATCH_BYTES, _MAX_BATCH_SIZE = 2**28, 64
_BUFFER_BYTES = 2**20
_MAX_CELL_LENGTH = 1000  # Longer text is not a label, and is truncated in the index.
_MIN_ROW_BYTES = 64  # about the size of the smallest image file


def can_open(source: str) -> bool:
    """Return whether `source` is a `.parquet` file, a pattern of them or their directory."""
    return any(path.stem != "metadata" for path in shards.find_shards(source, ".parquet"))


def open_source(source: str, size: ImageSize, channels: int, settings: DecodeSettings) -> Dataset:
    """Index and validate the files of `source`. See `registry.open_dataset`."""
    return shards.open_shards(
        source, ".parquet", _index_shard, size, channels, settings, _read_lists
    )


def _index_shard(path: Path, copy_path: Path, settings: DecodeSettings) -> shards.ShardIndex:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        metadata, schema = file.metadata, file.schema_arrow
        stored_bytes = path.stat().st_size
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        check_expansion(path, sum(group.total_byte_size for group in groups), stored_bytes)
        check_expansion(path, metadata.num_rows * _MIN_ROW_BYTES, stored_bytes)
        image_column = _find_image_column(file, path, settings)
        ranges = np.zeros((metadata.num_rows, 3), np.int64)

        def write_copy(staged_path: Path) -> None:
            with staged_path.open("wb") as copy:
                _locate_images(file, path, image_column, copy, ranges)

        write_atomically_on_this_host(copy_path, write_copy, replace=True)
        names = [c.path for c in file.schema if c.path in schema.names and not _is_binary(c)]
        lists = {key: _probe_lists(file, name) for key, name in _find_lists(schema).items()}
    # As dictionaries, repeated strings are not expanded.
    with pq.ParquetFile(path, read_dictionary=names) as file:
        table = file.read(names, use_threads=False)

    stored_metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = stored_metadata.get("info", {}).get("features", {})
    columns, class_names = {}, {}
    for name in names:
        key, cells = tables.normalize_column_name(name), _read_cells(table[name])
        if features.get(name, {}).get("_type") == "ClassLabel":
            class_names[key] = list(map(tables.format_cell, features[name]["names"]))
            cells = ["" if cell == "-1" else cell for cell in cells]  # −1 means no label.
        columns[key] = cells
    return shards.ShardIndex(ranges, [], columns, class_names, lists)


def _find_lists(schema: Any) -> dict[str, str]:
    """Return the name of each column of lists of numbers, by its key in a `Table`."""
    import pyarrow as pa

    list_types = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    checks = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean
    return {
        tables.normalize_column_name(field.name): field.name
        for field in schema
        if isinstance(field.type, list_types) and any(f(field.type.value_type) for f in checks)
    }


def _probe_lists(file: Any, name: str) -> list[str]:
    """Return the first cells of a column of lists, as text."""
    cells = []
    for batch in itertools.islice(file.iter_batches(1, columns=[name]), PROBE_COUNT):
        values = batch.column(0).flatten()[:_MAX_CELL_LENGTH].to_pylist()
        cells.append(str(values) if values else "")
    return cells


def _read_lists(path: Path, key: str) -> list[np.ndarray] | None:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        if (name := _find_lists(file.schema_arrow).get(key)) is None:
            return None
        leaf = next(i for i, c in enumerate(file.schema) if c.path.startswith(f"{name}."))
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            mean_size = group.column(leaf).num_values // max(group.num_rows, 1)
            check_size_limit(max(mean_size, 1), f"the column {name!r} of {path}")
        column = file.read([name], use_threads=False).column(0).combine_chunks()
    ends = np.cumsum(column.value_lengths().fill_null(0).to_numpy())
    return np.split(column.flatten().to_numpy(zero_copy_only=False).astype(np.float32), ends)[:-1]


def _is_binary(column: Any) -> bool:
    return (column.physical_type, column.logical_type.type) == ("BYTE_ARRAY", "NONE")


def _find_image_column(file: Any, path: Path, settings: DecodeSettings) -> str:
    """Return the path in the schema of the images: a binary column, or the bytes of a struct."""
    leaves = {
        tables.normalize_column_name(column.path.removesuffix(".bytes")): column.path
        for column in file.schema
        if _is_binary(column) and not column.max_repetition_level
    }
    if not leaves:
        raise PGuideError(
            f"No column of {path} ({format_truncated_list(file.schema_arrow.names, 20)}) contains "
            "encoded images. If it is a table of file names and labels, save it as CSV."
        )
    return leaves[tables.select_column("image_column", settings.image_column, leaves, path)]


def _locate_images(
    file: Any, path: Path, column: str, copy: IO[bytes], ranges: Int[np.ndarray, "n 3"]
) -> None:
    """Fill `ranges` as in `ShardIndex`, and write the images without a range to `copy`."""
    column_index = [leaf.path for leaf in file.schema].index(column)
    row, stored_bytes = 0, path.stat().st_size
    with path.open("rb") as raw:
        for group in range(file.num_row_groups):
            chunk = file.metadata.row_group(group).column(column_index)
            position = chunk.dictionary_page_offset or chunk.data_page_offset
            for image in _iterate_values(file, group, column, chunk.total_uncompressed_size):
                if image is None:
                    raise PGuideError(
                        f"Row {row} of {path} has no image bytes, and paths are not followed. Use "
                        "the directory of the images as the source, or embed them in the file."
                    )
                gap = -1
                if chunk.compression == "UNCOMPRESSED":
                    gap = os.pread(raw.fileno(), _MAX_GAP_BYTES + len(image), position).find(image)
                if gap >= 0:
                    ranges[row] = position + gap, len(image), 0
                    position += gap + len(image)
                else:
                    ranges[row] = copy.tell(), len(image), 1
                    check_expansion(path, copy.tell() + len(image), stored_bytes)
                    with wrap_errors(
                        f"Cannot copy the images of {path} to the cache", FULL_DISK_HINT
                    ):
                        copy.write(image)
                row += 1


def _iterate_values(file: Any, group: int, column: str, byte_count: int) -> Iterator[bytes | None]:
    # With dictionary encoding, every row can repeat a value of almost `byte_count` bytes.
    batch_size = min(max(_MAX_BATCH_BYTES // max(byte_count, 1), 1), _MAX_BATCH_SIZE)
    for batch in file.iter_batches(batch_size, [group], [column], use_threads=False):
        values = batch.column(0)
        yield from (values.flatten()[0] if values.type.num_fields else values).to_pylist()


def _read_cells(column: Any) -> list[str]:
    cells: list[str] = []
    for chunk in column.chunks:
        encoded = chunk.dictionary_encode()
        values = [
            tables.format_cell(value)[:_MAX_CELL_LENGTH] for value in encoded.dictionary.to_pylist()
        ]
        cells += ("" if index is None else values[index] for index in encoded.indices.to_pylist())
    return cells
