"""The official files of MNIST and CIFAR-10, downloaded by name or already on disk."""

from collections.abc import Callable
from pathlib import Path

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.source import Dataset
from pguide_jax.data.sources import cifar, idx
from pguide_jax.errors import PGuideError
from pguide_jax.io.cache import download_file, get_cache_directory
from pguide_jax.io.console import logger

# For each name: the base URL of its files, and the SHA-256 of each file.
DOWNLOADS = {
    "mnist": (
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        {
            "train-images-idx3-ubyte.gz": (
                "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
            ),
            "train-labels-idx1-ubyte.gz": (
                "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
            ),
            "t10k-images-idx3-ubyte.gz": (
                "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
            ),
        },
    ),
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz/",
        {
            "cifar-10-binary.tar.gz": (
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            )
        },
    ),
}
DESCRIPTION = f"{', '.join(DOWNLOADS)} or their official files"
# The subdirectories in which torchvision and the archives store the official files.
_SUBDIRECTORY_PATTERNS = ("raw", "*MNIST/raw", "cifar-10-batches-*")


def can_open(source: str) -> bool:
    """Return whether `source` is a name in `DOWNLOADS`, an official file or their directory."""
    return source in DOWNLOADS or bool(_find_datasets(Path(source).expanduser()))


def open_source(source: str, size: ImageSize, channels: int, settings: DecodeSettings) -> Dataset:
    """Read the official files into memory, after any download. See `registry.open_dataset`."""
    root = _download_dataset(source) if source in DOWNLOADS else Path(source).expanduser()
    datasets = _find_datasets(root)
    if len(datasets) > 1:
        paths = ", ".join(str(path) for path, _ in datasets)
        raise PGuideError(f"{root} contains several data sets. Use one of {paths} as the source.")
    ((path, open_files),) = datasets
    logger.info(f"Reading the official files in {path}.")
    return open_files(path, size, channels)


def _download_dataset(name: str) -> Path:
    if Path(name).exists():
        logger.info(f"Using the official {name}. For the local path of that name, use ./{name}.")
    base_url, checksums = DOWNLOADS[name]
    directory = get_cache_directory("data") / name
    alternative = f"use a directory that contains {', '.join(checksums)} as the data source"
    for file_name, sha256 in checksums.items():
        download_file(base_url + file_name, sha256, directory, alternative)
    return directory


def _find_datasets(root: Path) -> list[tuple[Path, Callable[[Path, ImageSize, int], Dataset]]]:
    """Return the path and the reader of each official data set at or below `root`."""
    if cifar.is_archive(root):
        return [(root, cifar.open_cifar)]
    if idx.is_idx(root) or cifar.is_batch(root):
        root = root.parent
    if not root.is_dir():
        return []
    nested = (path for pattern in _SUBDIRECTORY_PATTERNS for path in sorted(root.glob(pattern)))
    directories = [root, *filter(Path.is_dir, nested)]
    idx_paths = [path for path in directories if any(map(idx.is_idx, path.iterdir()))]
    cifar_paths = [path for path in directories if any(map(cifar.is_batch, path.iterdir()))]
    cifar_paths += filter(cifar.is_archive, sorted(root.iterdir()))
    return [
        *((path, idx.open_idx) for path in idx_paths),
        # All CIFAR-10 formats contain the same images, so the first is sufficient.
        *((path, cifar.open_cifar) for path in cifar_paths[:1]),
    ]
