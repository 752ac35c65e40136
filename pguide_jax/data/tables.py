"""Parsing tables in text files, and finding their column of labels."""

import codecs
import collections
import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pguide_jax.config.decoding import DecodeSettings, format_setting
from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.io.console import logger

Table = dict[str, list[str]]  # The cells of each column, under its lowercase name.

TABLE_EXTENSIONS = (".csv", ".tsv", ".json", ".jsonl", ".txt")
_LABEL_COLUMN = re.compile(
    r"(labels?|class(es)?|cls|category|target)([ _-]?(id|name|index))?(_\d+)?"
)
SPLIT_COLUMN = re.compile(r"split|(sub|data ?)?set|partition|phase|usage")
# Columns whose values repeat although they are not classes: locations, captions, file properties.
NON_LABEL_COLUMN = re.compile(
    r"dir|directory|folder|shard|part|batch|te?xt|captions?|prompt|description"
    rf"|{SPLIT_COLUMN.pattern}"
    r"|((image|original)[ _-]?)?(width|height|size|format|channels)|licen[cs]e"
)
_INTEGER_AS_FLOAT = re.compile(r"-?\d+\.0")  # pandas writes these if a column has an empty cell.


def parse_table(content: bytes, path: Path, is_data_row: Callable[[list[str]], bool]) -> Table:
    """Parse a CSV, TSV, JSON, JSON Lines or space-separated file.

    Args:
        content: The bytes of the file.
        path: Its path, whose extension selects the format.
        is_data_row: Returns whether the first row is not a header. The columns are then named
            column_1, column_2 and so on.
    """
    extension = path.suffix.lower()
    if extension not in TABLE_EXTENSIONS:
        raise ValueError(f"its extension is not one of {', '.join(TABLE_EXTENSIONS)}")
    text = _decode_text(content)
    if extension == ".json":
        return create_table(_flatten_json(json.loads(text), "value"))
    if extension == ".jsonl":
        lines = filter(str.strip, text.split("\n"))
        return create_table(_flatten_json(list(map(json.loads, lines)), "value"))
    rows = _parse_rows(text, "\t;, " if extension == ".txt" else "\t;,")
    if not rows:
        return {}
    header = [""] * len(rows[0]) if is_data_row(rows[0]) else rows.pop(0)
    names: list[str] = []
    for number, cell in enumerate(header, start=1):
        name = normalize_column_name(cell) or "column"
        names.append(f"{name}_{number}" if name in names or not cell.strip() else name)
    return create_table([dict(zip(names, row, strict=False)) for row in rows])


def create_table(records: Sequence[Mapping[str, Any]]) -> Table:
    """Return the columns of `records`. A missing value is an empty cell."""
    name_counts = collections.Counter(name for record in records for name in record)
    return {
        normalize_column_name(name): [format_cell(record.get(name)) for record in records]
        for name, count in name_counts.items()
        # Without a minimum, records with distinct keys would need quadratic memory.
        if 2 * count >= len(records) or is_label_name(normalize_column_name(name))
    }


def normalize_column_name(name: str) -> str:
    """Return `name` as a key of a `Table`."""
    return name.strip().lower()


def format_cell(value: object) -> str:
    """Return `value` as a cell of a `Table`: stripped text in Unicode NFC, or "" for None."""
    text = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    return text.removesuffix(".0") if _INTEGER_AS_FLOAT.fullmatch(text) else text


def is_label_name(name: str) -> bool:
    """Return whether a column called `name` is expected to contain labels."""
    return bool(_LABEL_COLUMN.fullmatch(name))


def find_categorical_columns(table: Table) -> list[str]:
    """Return the columns of `table` with few distinct values, which may be labels."""
    return [
        name
        for name, cells in table.items()
        if 1 < len(set(cells)) <= len(cells) / 2 and not NON_LABEL_COLUMN.fullmatch(name)
    ]


def select_label_column(
    table: Table, settings: DecodeSettings, source: object, declared: Collection[str] = ()
) -> str | None:
    """Return the name of the column of labels, or None if the images are unlabeled.

    Args:
        table: The columns other than that of the images.
        settings: Provides `label_column` and `label_source`.
        source: The file, for error messages.
        declared: The columns that the file's schema declares to be class labels.

    Raises:
        PGuideError: The column is ambiguous, or `settings.label_column` does not exist.
    """
    if settings.label_source == "unlabeled":
        return None
    if settings.label_column is not None:
        return select_column("label_column", settings.label_column, table, source)
    candidates = list(declared) or list(filter(is_label_name, table))
    if not candidates:
        candidates = find_categorical_columns(table)
        if candidates and len(table) > 1:  # Among several columns, it may be any property.
            raise PGuideError(
                f"{source} has no column called label. Its columns include "
                f"{format_truncated_list(table, 20)}. Choose one, as in "
                f"{format_setting('label_column', candidates[0])}, or list numeric ones in "
                "condition_columns, or set label_source to unlabeled."
            )
    if candidates:
        return select_column("label_column", None, candidates, source)
    if table:
        logger.warning(
            f"No column of {source} appears to contain classes. If one of "
            f"{format_truncated_list(table, 20)} does, set label_column to it. "
            "To condition on numbers, set condition_columns."
        )
    return None


def select_column(
    setting: str, configured: str | None, candidates: Collection[str], source: object
) -> str:
    """Return the `configured` value of `setting`, or else the only one of `candidates`.

    Raises:
        PGuideError: The value is not a candidate, or it is None and there are several.
    """
    names = format_truncated_list(candidates, 20)
    if configured is not None:
        if (name := normalize_column_name(configured)) not in candidates:
            raise PGuideError(
                f"{setting} is {configured!r}, but the choices in {source} are: {names}."
            )
        return name
    first, *others = candidates
    if others:
        raise PGuideError(
            f"Several columns of {source} may be the {setting.replace('_', ' ')}: {names}. Choose "
            f"one, as in {format_setting(setting, first)}."
        )
    return first


def _decode_text(content: bytes) -> str:
    """Decode the encodings of Excel's "Unicode Text", "CSV UTF-8" and Western European "CSV"."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252")


def _parse_rows(text: str, delimiters: str) -> list[list[str]]:
    """Return the non-empty rows, split at the most frequent of `delimiters` in the first."""
    text = re.sub(r"\Asep=.\s", "", text)  # a directive for Excel
    first_line = re.split(r"[\r\n]", text.lstrip(), maxsplit=1)[0]
    unquoted = re.sub(r'"[^"]*"', "", first_line)
    delimiter = max(delimiters, key=lambda d: unquoted.count(d) if d != " " else 0.5)
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [row for row in rows if any(map(str.strip, row))]


def _flatten_json(value: object, name: str) -> list[dict[str, Any]]:
    """Return the records in lists of objects, in lists of pairs, and in file-to-value objects."""
    if isinstance(value, list):
        pairs = (item for item in value if isinstance(item, list) and len(item) == 2)
        objects = [item for item in value if isinstance(item, dict)]
        return objects + [{"file": file, name: item} for file, item in pairs]
    if not isinstance(value, dict):
        return []
    nested = (_flatten_json(item, key) for key, item in value.items())
    scalars = [
        {"file": key, name: item} for key, item in value.items() if isinstance(item, str | int)
    ]
    return max([scalars, *nested], key=len)
