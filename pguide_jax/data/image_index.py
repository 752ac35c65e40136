"""Finding the images that the cells of a label file name."""

import posixpath
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from pguide_jax.data.directory_tree import DirectoryTree
from pguide_jax.data.image_io import get_image_extensions
from pguide_jax.data.splits import TRAIN, UNNAMED, find_directory_split

MISSING, AMBIGUOUS = -1, -2
# For a row of each split, the splits whose directories may contain its image. The directories of
# different splits often reuse file names.
_SEARCH_ORDER = {
    TRAIN: (TRAIN, UNNAMED),
    "validation": ("validation", UNNAMED, TRAIN, "test"),
    "test": ("test", UNNAMED),
    UNNAMED: (TRAIN, UNNAMED, "validation", "test"),
}


class ImageIndex:
    """The images under `root`, in the order of `root.iterate_images()`.

    Attributes:
        paths: The path of each image relative to `root`, with forward slashes.
        splits: The split that the directories of each image name.
    """

    def __init__(self, root: DirectoryTree) -> None:
        self._root_path, self._extensions = root.path, tuple(get_image_extensions())
        self.paths: list[str] = []
        self.splits: list[str] = []
        for tree in root.iterate_directories():
            parts = tree.path.relative_to(root.path).parts
            paths = ("/".join([*parts, name]) for name in tree.images)
            self.paths += (unicodedata.normalize("NFC", path) for path in paths)
            self.splits += [find_directory_split(parts)] * len(tree.images)
        self._indices = {path: index for index, path in enumerate(self.paths)}
        self._max_depth = 1 + max(path.count("/") for path in self.paths)
        self._suffix_indices: dict[int, dict[str, dict[str, int]]] = {}

    def has_extension(self, cell: str) -> bool:
        """Return whether `cell` ends in the extension of an image."""
        return cell.lower().endswith(self._extensions)

    def has_name(self, cell: str) -> bool:
        """Return whether the last component of `cell` is the name or the stem of an image."""
        name = cell.replace("\\", "/").rpartition("/")[2].casefold()
        return any(name in indices for indices in self._index_suffixes(1).values())

    def find_images(
        self, cells: Sequence[str], splits: Sequence[str], directory: Path
    ) -> list[int]:
        """Return the index of the image that each of `cells` names, or `MISSING` or `AMBIGUOUS`.

        A cell is a path relative to `directory`. Otherwise its last components are compared, in any
        letter case and with an optional extension. Their number is the same for all cells, and is
        the one that finds the most images.

        Args:
            cells: A column of a label file.
            splits: The split of each row.
            directory: The directory of the label file.
        """
        prefix = unicodedata.normalize("NFC", directory.relative_to(self._root_path).as_posix())
        paths = [posixpath.normpath(cell.replace("\\", "/")) for cell in cells]
        exact_matches = [
            self._indices.get(posixpath.normpath(f"{prefix}/{path}")) for path in paths
        ]

        def find_at_depth(depth: int) -> list[int]:
            return [
                self._find_suffix(path.casefold().split("/")[-depth:], split)
                if index is None
                else index
                for path, split, index in zip(paths, splits, exact_matches, strict=True)
            ]

        max_depth = min(1 + max((path.count("/") for path in paths), default=0), self._max_depth)
        results = map(find_at_depth, range(max_depth, 0, -1))
        return max(results, key=lambda indices: len(set(indices) - {MISSING, AMBIGUOUS}))

    def _find_suffix(self, parts: list[str], row_split: str) -> int:
        suffix, indices = "/".join(parts), self._index_suffixes(len(parts))
        for split in _SEARCH_ORDER[row_split]:
            if suffix in indices[split]:
                return indices[split][suffix]
        return MISSING

    def _index_suffixes(self, depth: int) -> dict[str, dict[str, int]]:
        """Map a split and the last `depth` components of a path to the index of the image."""
        if depth not in self._suffix_indices:
            indices = self._suffix_indices[depth] = {split: {} for split in _SEARCH_ORDER}
            for index, (path, split) in enumerate(zip(self.paths, self.splits, strict=True)):
                suffix = "/".join(path.casefold().split("/")[-depth:])
                for key in (suffix, suffix.rpartition(".")[0]):
                    indices[split][key] = AMBIGUOUS if key in indices[split] else index
        return self._suffix_indices[depth]
