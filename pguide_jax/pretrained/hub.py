"""Resolution of model and network names to local directories, with downloads from Hugging Face."""

import json
import os
import re
from pathlib import Path

from pguide_jax.config.schema import Schema
from pguide_jax.errors import PGuideError, format_truncated_list, wrap_errors
from pguide_jax.io.atomic import resolve_backup_path
from pguide_jax.io.console import logger
from pguide_jax.io.paths import HUB_PREFIX, check_local_path

CONFIG_FILE = "config.json"
_REPOSITORY_PATTERN = r"\w[\w.-]*/[\w.-]+"
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def is_repository(name: str) -> bool:
    """Return whether `name` begins with `hf:`, or is `OWNER/NAME` and not an existing path."""
    if name.startswith(HUB_PREFIX):
        return True
    return bool(re.fullmatch(_REPOSITORY_PATTERN, name)) and not Path(name).exists()


def resolve_network_directory(
    name: str, weights_file: str, description: str, option_name: str
) -> Path:
    """Return the local directory of a pretrained network, after downloading it if necessary.

    Args:
        name: A local path, `hf:OWNER/NAME[@REVISION]`, or `OWNER/NAME` if no such path exists.
        weights_file: The file that the directory must contain in addition to `CONFIG_FILE`.
        description: What messages call the network, such as "VAE".
        option_name: The flag or config key that sets `name`, for error messages.
    """
    file_names = CONFIG_FILE, weights_file
    if is_repository(name):
        directory = _download_network(name, file_names, description, option_name)
    else:
        directory = Path(name).expanduser()
    if not all((directory / file_name).is_file() for file_name in file_names):
        raise PGuideError(
            f"There is no {description} at {directory}. Set {option_name} to "
            f"{HUB_PREFIX}OWNER/NAME, or to a directory with {CONFIG_FILE} and {weights_file}."
        )
    return directory


def resolve_model_directory(name: str | os.PathLike[str]) -> Path:
    """Return the local directory of a model, after downloading it if it is on Hugging Face.

    Args:
        name: A local path, or the string `hf:OWNER/NAME[@REVISION]`, which alone reaches the Hub.

    Returns:
        The path, or the repository's snapshot in the Hub's cache.
    """
    if isinstance(name, str) and name.startswith(HUB_PREFIX):
        return _download_model(name)
    path = Path(name).expanduser()
    if not resolve_backup_path(path).exists():
        check_local_path(name)
        if is_repository(os.fspath(name)):
            raise PGuideError(
                f"{name} is not a directory in {Path.cwd()}. Use the path of a workdir or an "
                f"export or, for a Hugging Face repository, write {HUB_PREFIX}{name}."
            )
    return path


def resolve_checkpoint_file(name: str) -> Path:
    """Return the path of a checkpoint file, after downloading it if it is on Hugging Face.

    Args:
        name: A local path, or `hf:OWNER/NAME[/FILE][@REVISION]`. FILE may be omitted if the
            repository has only one checkpoint file.
    """
    match = re.fullmatch(rf"({HUB_PREFIX}{_REPOSITORY_PATTERN})(?:/([^@]+))?(@\S+)?", name)
    if not match:
        if name.startswith(HUB_PREFIX):
            raise PGuideError(
                f"Invalid name {name}. Write {HUB_PREFIX}OWNER/NAME[/FILE][@REVISION]."
            )
        return Path(name).expanduser()
    repository, revision = _parse_repository(match[1] + (match[3] or ""))
    import huggingface_hub  # Most commands download nothing.

    logger.info(f"Loading {name} from Hugging Face.")
    with wrap_errors(f"Cannot download {name} from Hugging Face", "Check the name and revision."):
        file_name = match[2]
        if not file_name:
            file_names = huggingface_hub.list_repo_files(repository, revision=revision)
            candidates = [other for other in file_names if other.endswith(_CHECKPOINT_SUFFIXES)]
            if len(candidates) != 1:
                raise PGuideError(
                    f"{name} has {len(candidates)} checkpoint files. Write {match[1]}/FILE, with "
                    f"one of {format_truncated_list(candidates or file_names)}."
                )
            file_name = candidates[0]
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision))


def read_config[Config: Schema](directory: Path, schema: type[Config], description: str) -> Config:
    """Parse `CONFIG_FILE` in `directory` with `schema`. Errors call the network `description`."""
    path = directory / CONFIG_FILE
    with wrap_errors(f"Cannot read {path}", "Download it again."):
        values = json.loads(path.read_bytes())
    return schema.parse_values(values, f"or unsupported {description} in {path}")


def download_files(name: str, pattern: str) -> Path:
    """Download the files of `hf:OWNER/NAME[@REVISION]` that match the glob `pattern`, if any.

    Returns:
        The repository's snapshot in the Hub's cache.
    """
    repository, revision = _parse_repository(name)
    import huggingface_hub  # Most commands download nothing.

    with wrap_errors(f"Cannot download {name} from Hugging Face", "Check the name and revision."):
        return Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=pattern)
        )


def _parse_repository(name: str) -> tuple[str, str | None]:
    """Return the repository and the revision in `[hf:]OWNER/NAME[@REVISION]`."""
    match = re.fullmatch(rf"({_REPOSITORY_PATTERN})(?:@(\S+))?", name.removeprefix(HUB_PREFIX))
    if not match:
        raise PGuideError(f"Invalid repository {name}. Write {HUB_PREFIX}OWNER/NAME[@REVISION].")
    return match[1], match[2]


def _download_model(name: str) -> Path:
    repository, revision = _parse_repository(name)
    import huggingface_hub  # Most commands download nothing.

    logger.info(f"Loading the model {name} from Hugging Face.")
    hint = "Check the name and the revision, and that the repository has an export at its root."
    with wrap_errors(f"Cannot download {name} from Hugging Face", hint):
        files = ["model.json", "weights/*", "vae/*"]
        # This fails for another project's repository, before any of its weights are downloaded.
        huggingface_hub.hf_hub_download(repository, files[0], revision=revision)
        return Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=files)
        )


def _download_network(
    name: str, file_names: tuple[str, str], description: str, option_name: str
) -> Path:
    repository, revision = _parse_repository(name)
    import huggingface_hub  # Most commands download nothing.

    notice = f"Downloading the {description} {name} from Hugging Face."
    hint = f"Set {option_name} to a directory with its {' and '.join(file_names)}."
    if not name.startswith(HUB_PREFIX):  # The name may be a mistyped relative path.
        reason = f"{name} is not a directory in {Path.cwd()}, so it is read as a repository name."
        notice, hint = f"{notice} {reason}", f"{reason} {hint}"
    with wrap_errors(f"Cannot download the {description} {name} from Hugging Face", hint):
        paths = [
            huggingface_hub.try_to_load_from_cache(repository, file_name, revision=revision)
            for file_name in file_names
        ]
        # Revalidating cached files would cost a request, or a timeout when offline.
        if not all(isinstance(path, str) for path in paths):
            logger.info(notice)
            paths = [
                huggingface_hub.hf_hub_download(repository, file_name, revision=revision)
                for file_name in file_names
            ]
    return Path(str(paths[0])).parent
