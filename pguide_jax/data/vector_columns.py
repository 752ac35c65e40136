"""Finding the columns of a table that form each image's vector, and reading them as numbers."""

import fnmatch
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from pguide_jax.config.decoding import DecodeSettings, format_setting
from pguide_jax.data import tables
from pguide_jax.data.vectors import Vectors, check_size_limit
from pguide_jax.errors import PGuideError, format_truncated_list, wrap_errors
from pguide_jax.io.console import logger

PROBE_COUNT = 32  # the examples that are read in advance to determine the kind of a column
_VECTOR_COLUMN = re.compile(r"c|(condition|vector)s?")
_OTHER_LIST_COLUMN = re.compile(r"box|mask|ids$|points|segmentation")
_INDEX_COLUMN = re.compile(r"((image|img|file|row|sample)[ _-]?)?(id|idx|index)|unnamed.*|column_1")
_NUMBER_LIST = re.compile(r"\[\s*([-+.\d]|(true|false|nan)\b)", re.IGNORECASE)
_LIST_ELEMENT = re.compile(r"[^\s,\[\]]+")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_NUMBERS_BY_WORD = {"": "nan", "none": "nan", "null": "nan", "true": "1", "false": "0"}


def select_condition_columns(
    table: tables.Table,
    settings: DecodeSettings,
    source: object,
    declared: Collection[str] = (),
    lists: tables.Table | None = None,
) -> tuple[str | None, list[str]]:
    """Return the column of labels, if any, and the columns that form a vector, if any.

    `lists` has the first cells of further columns, which cannot be labels. The other arguments are
    those of `tables.select_label_column`. Beside vectors, labels are optional.
    """
    if not (names := find_vector_columns(table | (lists or {}), settings, source, declared)):
        return tables.select_label_column(table, settings, source, declared), []
    logger.info(f"Reading a vector for each image from {format_truncated_list(names, 10)}.")
    if settings.label_column is not None:
        return tables.select_column("label_column", settings.label_column, table, source), names
    labels = [n for n in declared or filter(tables.is_label_name, table) if n not in names]
    return (labels[0] if len(labels) == 1 else None), names


def find_vector_columns(
    table: tables.Table, settings: DecodeSettings, source: object, declared: Collection[str] = ()
) -> list[str]:
    """Return the columns that `settings.condition_columns` selects or, if it is None, implies."""
    if settings.condition_columns is not None:
        return _match_patterns(settings.condition_columns, table, source)
    if settings.label_source == "unlabeled" or settings.label_column is not None:
        return []
    lists = [n for n in table if not _OTHER_LIST_COLUMN.search(n) and _has_vector_lists(table[n])]
    scalars = {name: cells for name, cells in table.items() if name not in lists}
    candidates = [n for n in lists if _VECTOR_COLUMN.fullmatch(n) or tables.is_label_name(n)]
    embeddings = [name for name in lists if "emb" in name]
    if not candidates and (labels := [*declared, *filter(tables.is_label_name, table)]):
        if embeddings:
            raise PGuideError(
                f"{source} has labels in {labels[0]!r} and vectors in {embeddings[0]!r}. Set "
                f"{format_setting('condition_columns', embeddings[0])} to condition on the "
                f"vectors, or set label_column to {labels[0]}."
            )
        return []
    candidates = candidates or embeddings
    if not candidates and not tables.find_categorical_columns(scalars):
        candidates = lists
    if candidates:
        return [tables.select_column("condition_columns", None, candidates, source)]
    return _find_attribute_columns(table)


def stack_columns(
    columns: Mapping[str, Sequence[Any]], names: Sequence[str], source: object
) -> Vectors:
    """Concatenate the columns `names`, whose cells are text or arrays. An empty cell gives NaN."""
    parts = []
    for name in names:
        hint = "Its cells must be numbers, or lists of numbers of one length."
        with wrap_errors(f"Cannot read the column {name!r} of {source}", hint):
            cells = columns[name]
            is_scalar = all(isinstance(cell, str) and cell[:1] != "[" for cell in cells)
            parts.append(_parse_numbers(cells)[:, None] if is_scalar else _stack_lists(cells, name))
        check_size_limit(sum(part.shape[1] for part in parts), str(source))
    return np.concatenate(parts, axis=1)


def _match_patterns(patterns: str, table: tables.Table, source: object) -> list[str]:
    names: list[str] = []
    for pattern in filter(None, map(tables.normalize_column_name, patterns.split(","))):
        matches = [pattern] if pattern in table else fnmatch.filter(table, pattern)
        names += matches or [tables.select_column("condition_columns", pattern, table, source)]
    return list(dict.fromkeys(names))


def _has_vector_lists(cells: Sequence[str]) -> bool:
    """Return whether `cells` are lists of non-integer or binary values, unlike token IDs."""
    probes = list(itertools.islice(filter(None, cells), PROBE_COUNT))
    if not (probes and all(map(_NUMBER_LIST.match, probes))):
        return False
    try:
        values = _parse_numbers(_LIST_ELEMENT.findall(" ".join(probes)))
    except ValueError:  # `stack_columns` reports it.
        return True
    return _has_non_integers(values) or not (np.abs(values) > 1).any()


def _find_attribute_columns(table: tables.Table) -> list[str]:
    """Return the scalar columns other than IDs and splits if they form a vector, or else []."""
    has_image_sizes = any(name.endswith("height") for name in table)
    columns = {}
    for name, cells in table.items():
        has_lists = next(filter(None, cells), "").startswith("[")
        if has_lists or _INDEX_COLUMN.fullmatch(name) or tables.SPLIT_COLUMN.fullmatch(name):
            continue
        try:
            values = _parse_numbers(list(set(cells) - {""}))
        except ValueError:
            return []
        is_property = tables.NON_LABEL_COLUMN.fullmatch(name) and (
            name != "width" or has_image_sizes
        )
        if _has_non_integers(values) or not is_property:
            columns[name] = values
    is_binary = all((np.abs(values) <= 1).all() for values in columns.values())
    is_vector = len(columns) > 1 and (is_binary or any(map(_has_non_integers, columns.values())))
    return list(columns) if is_vector else []


def _has_non_integers(values: np.ndarray) -> bool:
    return bool((values[np.isfinite(values)] % 1).any())


def _parse_numbers(cells: Sequence[str]) -> np.ndarray:
    """Parse numbers as spreadsheets save them, with a decimal point or a decimal comma."""
    distinct_cells = set(cells)
    comma_cells = [cell for cell in distinct_cells if "," in cell]
    if comma_cells and all(map(_THOUSANDS.fullmatch, comma_cells)):
        raise ValueError(f"the comma in {min(comma_cells)} may separate thousands or decimals")
    values = {
        cell: float(_NUMBERS_BY_WORD.get(cell.lower(), cell.replace(",", ".")))
        for cell in distinct_cells
    }
    return np.array([values[cell] for cell in cells])


def _stack_lists(cells: Sequence[Any], name: str) -> Vectors:
    rows = [
        _parse_numbers(_LIST_ELEMENT.findall(cell)) if isinstance(cell, str) else np.ravel(cell)
        for cell in cells
    ]
    if len(sizes := {len(row) for row in rows} - {0}) != 1:
        raise ValueError(f"its lists have the lengths {format_truncated_list(sorted(sizes)) or 0}")
    size = sizes.pop()
    check_size_limit(size, f"the column {name!r}")
    missing = np.full(size, np.nan, np.float32)
    return np.stack([row if len(row) else missing for row in rows])
