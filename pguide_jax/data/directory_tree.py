"""Listing the image files under a directory."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pguide_jax.data.file_stores import DISK, FileStore
from pguide_jax.data.image_io import get_image_extensions
from pguide_jax.data.validation import ImageFiles
from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.io.console import logger

# Files and directories that operating systems and tools create. They are skipped without a message.
_IGNORED_NAMES = {
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "thumbs.db",
    "desktop.ini",
    "lost+found",
    ".git",
    ".ipynb_checkpoints",
}
# These identify a workdir inside the data, whose preview images are not examples.
_WORKDIR_RECORDS = ("run.json", "job.json")


@dataclasses.dataclass(frozen=True)
class DirectoryTree:
    """A directory, the names of its files, and those of its subdirectories that contain images."""

    path: Path
    store: FileStore
    images: list[str] = dataclasses.field(default_factory=list)
    children: list[DirectoryTree] = dataclasses.field(default_factory=list)
    other_files: list[str] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        """The directory's name in Unicode NFC. macOS stores NFD, and keyboards produce NFC."""
        text = os.fsencode(self.path.name).decode(errors="backslashreplace")
        return unicodedata.normalize("NFC", text)

    @property
    def child_names(self) -> set[str]:
        """The names of `children`."""
        return {child.name for child in self.children}

    @property
    def image_count(self) -> int:
        """The number of images at any depth."""
        return len(self.images) + sum(child.image_count for child in self.children)

    @property
    def has_class_directories(self) -> bool:
        """Whether most of the images are in subdirectories."""
        return 2 * len(self.images) < self.image_count

    def iterate_directories(self) -> Iterator[DirectoryTree]:
        """Yield this directory and its descendants, each before its children."""
        yield self
        for child in self.children:
            yield from child.iterate_directories()

    def iterate_images(self) -> Iterator[tuple[Path, str]]:
        """Yield the parent directory and the file name of each image at any depth."""
        return ((tree.path, name) for tree in self.iterate_directories() for name in tree.images)

    def find_ancestors(self, descendant: DirectoryTree) -> list[DirectoryTree]:
        """Return the directories from this one down to `descendant`, both included."""
        ancestors = [self]
        while ancestors[-1].path != descendant.path:
            children = ancestors[-1].children
            ancestors.append(next(c for c in children if descendant.path.is_relative_to(c.path)))
        return ancestors


class DirectoryFiles:
    """The `ImageFiles` under `root`, from pairs of a class index and its directory."""

    hint = "Repair those files, or move them out of the directory."

    def __init__(self, root: DirectoryTree, classes: Iterable[tuple[int, DirectoryTree]]) -> None:
        self.location, self._store = str(root.path.resolve()), root.store
        self._files = [(*file, label) for label, tree in classes for file in tree.iterate_images()]

    def __len__(self) -> int:
        return len(self._files)

    def read_file(self, index: int) -> tuple[bytes, int]:
        """Return the content and the class index of file `index`."""
        return self._store.read_file(self.get_name(index)), self._files[index][2]

    def get_name(self, index: int) -> str:
        """Return the path of file `index`."""
        directory, name, _ = self._files[index]
        return f"{directory}{os.sep}{name}"

    def get_version(self, index: int) -> object:
        """Return the name, the label and the store's version of file `index`."""
        return self._files[index][1:], *self._store.get_version(self.get_name(index))


@dataclasses.dataclass
class SkippedEntries:
    """The entries that a scan skips.

    Attributes:
        files: The paths of the files with each unsupported extension.
        directories: The directories that contain no image.
        hidden_paths: The hidden images and directories.
    """

    files: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    directories: list[str] = dataclasses.field(default_factory=list)
    hidden_paths: list[str] = dataclasses.field(default_factory=list)

    def remove_file(self, path: Path) -> None:
        """Do not report the file `path`, which is used although it is not an image."""
        with contextlib.suppress(KeyError, ValueError):
            self.files[path.suffix.lower()].remove(str(path))

    def format_files(self) -> str:
        """Return `files` as text, such as "3 × .pdf, 1 × .txt, such as a.pdf, b.txt", or ""."""
        groups = [group for group in self.files.items() if group[1]]
        groups.sort(key=lambda group: -len(group[1]))
        counts = format_truncated_list(f"{len(paths):,} × {name}" for name, paths in groups)
        examples = format_truncated_list(paths[0] for _, paths in groups)
        return f"{counts}, such as {examples}" if groups else ""

    def log_warnings(self) -> None:
        """Log one warning for each kind of skipped entry."""
        if files := self.format_files():
            logger.warning(f"Skipping files that are not supported images: {files}.")
        if self.directories:
            paths_text = format_truncated_list(self.directories, 20)
            logger.warning(f"Skipping directories with no supported image: {paths_text}.")
        if self.hidden_paths:
            paths_text = format_truncated_list(self.hidden_paths)
            logger.warning(f"Skipping hidden images and directories: {paths_text}.")


def scan_directory(root: Path, store: FileStore = DISK) -> tuple[DirectoryTree, SkippedEntries]:
    """Return the tree of the images under `root`, sorted by name, and the skipped entries."""
    skipped = SkippedEntries()
    tree = DirectoryTree(root, store)
    _scan_recursively(tree, get_image_extensions(), skipped, frozenset())
    return tree, skipped


def find_image_files(root: Path) -> ImageFiles:
    """Return all images under `root`, at any depth, with the class index 0."""
    tree, skipped = scan_directory(root)
    skipped.log_warnings()
    if not tree.image_count:
        raise PGuideError(f"{root} contains no images. Use a directory of PNG files, or an .npz.")
    files = DirectoryFiles(tree, [(0, tree)])
    files.location += " without classes"
    return files


def is_workdir(entry_names: Collection[str]) -> bool:
    """Return whether a directory with `entry_names` is the workdir of a run or a job."""
    return "logs" in entry_names and any(name in entry_names for name in _WORKDIR_RECORDS)


def _scan_recursively(
    tree: DirectoryTree, extensions: set[str], skipped: SkippedEntries, ancestors: frozenset[Path]
) -> bool:
    """Fill the lists of `tree`. Return False if it is a workdir or a link to an ancestor."""
    entries, real_path = tree.store.list_directory(tree.path), tree.path.resolve()
    if ancestors and (is_workdir(entries) or real_path in ancestors):
        return False
    for name, is_directory in entries.items():
        if name.lower() in _IGNORED_NAMES or name.startswith("._"):
            continue
        extension = os.path.splitext(name)[1].lower()  # noqa: PTH122 (Path is slower)
        if name.startswith("."):
            if extension in extensions or is_directory:
                skipped.hidden_paths.append(str(tree.path / name))
        elif is_directory:
            child = DirectoryTree(tree.path / name, tree.store)
            is_scanned = _scan_recursively(child, extensions, skipped, ancestors | {real_path})
            if child.images or child.children:
                tree.children.append(child)
            elif is_scanned:
                skipped.directories.append(str(child.path))
        elif extension in extensions:
            tree.images.append(name)
        else:
            tree.other_files.append(name)
            skipped.files.setdefault(extension or "no extension", []).append(str(tree.path / name))
    # The order is the same on every file system, so that a run resumes with a copy of its data.
    tree.images.sort(key=lambda name: unicodedata.normalize("NFC", name))
    tree.children.sort(key=lambda child: child.name)
    return True
