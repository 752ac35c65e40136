"""Locating a model's training data from any working directory."""

from collections.abc import Iterable
from pathlib import Path

from pguide_jax.data.registry import BUILT_IN_NAMES
from pguide_jax.data.shards import has_number_range
from pguide_jax.data.source import NAME_PREFIXES
from pguide_jax.io.cache import get_cache_directory, load_cache, save_cache
from pguide_jax.io.checksums import compute_cache_key
from pguide_jax.storage.model_spec import ModelSpec


def find_location(candidates: Iterable[str | Path]) -> str:
    """Return the first of `candidates` that exists, in a form that is valid in any directory.

    Args:
        candidates: Data sources. Empty strings are skipped.

    Returns:
        A built-in, TFDS or Hugging Face name, or an absolute path, or "" if none exists.
    """
    for candidate in filter(None, candidates):
        if isinstance(candidate, str) and _is_dataset_name(candidate):
            return candidate
        if (path := Path(candidate).expanduser()).exists() or has_number_range(path):
            # A path with `..` would stop working once the working directory is deleted.
            return str(path.resolve() if ".." in path.parts else path.absolute())
    return ""


def find_training_data(source: str, recorded_location: str, workdir: Path) -> str:
    """Return the location of a run's or job's data, or "". The caller verifies its fingerprint.

    Args:
        source: The source as the user wrote it.
        recorded_location: Its absolute path at that time, or "" if none was stored.
        workdir: The directory of the run or job. If the project has moved, a relative `source`
            is looked up in the working directory and then in each ancestor of `workdir`.
    """
    under_ancestors = [parent / source for parent in workdir.resolve().parents] if source else []
    return find_location([recorded_location, source, *under_ancestors])


def find_export_data(spec: ModelSpec) -> str:
    """Return the cached location of `spec`'s data, or else its built-in name, or else ""."""
    arrays = load_cache(_get_cache_path(spec))
    cached_location = str(arrays["location"]) if arrays else ""
    # `data_source` is only the last component of a path, so a local file of that name is ignored.
    dataset_name = spec.data_source if _is_dataset_name(spec.data_source) else ""
    return find_location([cached_location, dataset_name])


def save_cached_location(spec: ModelSpec, location: str) -> None:
    """Store the `location` of `spec`'s data in the user's cache, since exports must omit it."""
    save_cache(_get_cache_path(spec), {"location": location})


def _is_dataset_name(source: str) -> bool:
    return source in BUILT_IN_NAMES or source.startswith(NAME_PREFIXES)


def _get_cache_path(spec: ModelSpec) -> Path:
    key = compute_cache_key(spec.data_fingerprint, spec.data_source)
    return get_cache_directory("locations") / f"{key}.npz"
