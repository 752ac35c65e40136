"""Data set repositories on the Hugging Face Hub. Their loading scripts are never run."""

import glob
import re
from pathlib import Path

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.source import Dataset
from pguide_jax.data.sources import directories, parquet, webdataset, zip_archives
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.io.console import logger
from pguide_jax.io.paths import HUB_PREFIX

DESCRIPTION = f"{HUB_PREFIX}OWNER/NAME[/PATH][@REVISION]"
_NAME = re.compile(rf"{HUB_PREFIX}(\w[\w.-]*/[\w.-]+)((?:/[^/@.][^/@]*)*)/?(?:@(\S+))?")


def can_open(source: str) -> bool:
    """Return whether `source` has the prefix hf:."""
    return source.startswith(HUB_PREFIX)


def open_source(source: str, size: ImageSize, channels: int, settings: DecodeSettings) -> Dataset:
    """Download `source` into the Hub's cache, and open it there. See `registry.open_dataset`."""
    if not (match := _NAME.fullmatch(source)):
        raise PGuideError(f"Invalid repository {source}. Write {DESCRIPTION}.")
    import huggingface_hub  # Most commands download nothing.

    repository, subpath, revision = match[1], match[2].removeprefix("/"), match[3]
    patterns = [glob.escape(subpath), f"{glob.escape(subpath)}/*"] if subpath else None
    logger.info(f"Loading the data set {source} from Hugging Face.")
    hint = "Check the name and the revision. For a gated data set, run `hf auth login` first."
    with wrap_errors(f"Cannot download {source} from Hugging Face", hint):
        snapshot = huggingface_hub.snapshot_download(
            repository, repo_type="dataset", revision=revision, allow_patterns=patterns
        )
    path = str(Path(snapshot, subpath))
    for data_format in (parquet, webdataset, zip_archives, directories):
        if data_format.can_open(path):
            return data_format.open_source(path, size, channels, settings)
    raise PGuideError(
        f"{repository} has no directory, .parquet, .tar or .zip file {subpath!r}. Check the path."
    )
