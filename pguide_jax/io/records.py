"""Versioned JSON files."""

import json
from pathlib import Path
from typing import ClassVar, Self

from pguide_jax.config.schema import Schema
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.io.atomic import is_unused_directory, write_text_atomically
from pguide_jax.io.paths import check_output_path


class Record(Schema):
    """A schema that is stored as the JSON file `FILE`, with the format version `VERSION`."""

    FILE: ClassVar[str]
    VERSION: ClassVar[int]

    @classmethod
    def check_directory(cls, directory: Path) -> None:
        """Reject a non-empty `directory`, unless it contains this record."""
        check_output_path(directory)
        if not (is_unused_directory(directory) or (directory / cls.FILE).is_file()):
            raise PGuideError(
                f"{directory} already exists and contains other files (it has no {cls.FILE}). "
                "Choose a new or empty directory."
            )

    def write_json(self, directory: Path) -> None:
        """Atomically write or replace `FILE` in `directory`."""
        values = {"format_version": self.VERSION} | self.model_dump(mode="json")
        text = json.dumps(values, indent=2) + "\n"
        write_text_atomically(directory / self.FILE, text)

    @classmethod
    def read_json(cls, directory: Path) -> Self:
        """Read and validate `FILE` in `directory`."""
        path = directory / cls.FILE
        with wrap_errors(
            f"{path} is corrupt or not a pguide file", "Restore it, or use another directory."
        ):
            values = json.loads(path.read_bytes())
            version = values.pop("format_version")
        if version != cls.VERSION:
            raise PGuideError(
                f"{path} has format version {version}, and this release reads version "
                f"{cls.VERSION}. Upgrade pguide-jax."
            )
        return cls.parse_values(values, str(path))
