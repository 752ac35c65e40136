"""Zip archives of any layout that `directories` supports. Nothing is extracted."""

from pathlib import Path

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.directory_tree import scan_directory
from pguide_jax.data.file_stores import ZipStore
from pguide_jax.data.source import Dataset
from pguide_jax.data.sources.directories import open_tree
from pguide_jax.errors import wrap_errors

DESCRIPTION = "a .zip of such a directory"


def can_open(source: str) -> bool:
    """Return whether `source` is a file with the extension `.zip`."""
    path = Path(source).expanduser()
    return path.suffix.lower() == ".zip" and path.is_file()


def open_source(source: str, size: ImageSize, channels: int, settings: DecodeSettings) -> Dataset:
    """List and validate the images in the archive `source`. See `registry.open_dataset`."""
    path = Path(source).expanduser()
    with wrap_errors(f"Cannot read {path}", "Download or create the archive again."):
        root, skipped = scan_directory(path, ZipStore(path))
    # Compressing a directory puts it inside the archive, and its name is not a class.
    if len(root.children) == 1 and not (root.images or root.other_files):
        root = root.children[0]
    return open_tree(root, skipped, size, channels, settings)
