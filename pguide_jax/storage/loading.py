"""Reading a model and its provenance from an export, a run or a job."""

import contextlib
import os
from pathlib import Path

from pguide_jax.errors import PGuideError
from pguide_jax.io.atomic import resolve_backup_path
from pguide_jax.io.console import logger
from pguide_jax.models.custom import Network
from pguide_jax.pretrained.hub import resolve_model_directory
from pguide_jax.storage import checkpoints
from pguide_jax.storage.export import (
    Manifest,
    StoredModel,
    Weights,
    create_abstract_weights,
    has_edited_card,
    read_export,
)
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.provenance import Provenance
from pguide_jax.storage.workdir import FLOW_STAGE, Workdir, find_snapshot, find_workdir
from pguide_jax.storage.workdir_records import Job, Run


def find_model_directory(name: str | os.PathLike[str]) -> Path:
    """Return the local directory of a model: a path, an abbreviated snapshot or a repository."""
    return find_snapshot(Path(name).expanduser()) or resolve_model_directory(name)


def read_model(directory: Path, network: Network | None = None) -> StoredModel:
    """Read the newest weights in `directory`.

    Args:
        directory: An export, or the workdir of a run or of a finished job.
        network: The custom network that the model was trained with, if any.

    Returns:
        The model, with its weights replicated on the devices.
    """
    directory, record_type = _locate_model(directory)
    if record_type is Manifest:
        model = read_export(directory, network)
    else:
        model = _read_run_model(Workdir(directory), network)
    fingerprint = model.spec.data_fingerprint or _read_data_fingerprint(directory, model.spec)
    return model._replace(spec=model.spec.model_copy(update={"data_fingerprint": fingerprint}))


def read_spec(directory: Path) -> ModelSpec:
    """Return the `ModelSpec` of the export or workdir `directory`, without reading any weights."""
    directory, record_type = _locate_model(directory)
    return record_type.read_json(directory).model


def read_provenance(spec: ModelSpec, directory: Path | None) -> Provenance:
    """Return what is recorded about the training of a model, with its data's current location.

    Args:
        spec: The model.
        directory: The export or workdir that it was loaded from, or None.
    """
    if directory is not None:
        workdir = Workdir(find_workdir(directory))
        if record := workdir.read_record():
            return record.provenance.locate_data(spec, workdir.root, workdir.latent_directory)
    return Provenance.from_spec(spec)


def find_edited_card(directory: Path) -> Path | None:
    """Return the export at or in `directory` if a user edited its model card, or else None."""
    return next(filter(has_edited_card, (directory, Workdir(directory).export_directory)), None)


def _read_run_model(workdir: Workdir, network: Network | None) -> StoredModel:
    """Read the export or, if it is missing, corrupt or outdated, the newest valid checkpoint."""
    step = workdir.find_checkpoint_step()
    export_directory = resolve_backup_path(workdir.export_directory)
    try:
        if export_directory.exists() and Manifest.read_json(export_directory).step >= step:
            return read_export(export_directory, network)
    except PGuideError:
        if not step or network:  # A mismatched network does not mean that the export is corrupt.
            raise
        logger.warning(f"{export_directory} is corrupt. Loading a checkpoint instead.")
    if not step:
        raise PGuideError(
            f"The run in {workdir.root} has no checkpoint yet. Train for at least "
            "train.checkpoint_every steps first."
        )
    run = Run.read_json(workdir.root)
    spec = run.model.attach_network(network)
    shapes = create_abstract_weights(spec)
    step, state = checkpoints.restore_newest(
        workdir.checkpoint_directory / FLOW_STAGE, {"ema": shapes.params, "frozen": shapes.prior}
    )
    return StoredModel(spec, Weights(state["ema"], state["frozen"]), step, run.history)


def _read_data_fingerprint(directory: Path, spec: ModelSpec) -> str:
    """Read the fingerprint from the enclosing run or job, where release 0.1.0 stored it."""
    with contextlib.suppress(PGuideError):  # A corrupt record does not invalidate the export.
        record = Workdir(find_workdir(directory.absolute())).read_record()
        if isinstance(record, Run):
            return record.data_fingerprint
        if record and Path(record.provenance.source).name == spec.data_source:
            return record.provenance.fingerprint
    return ""


def _locate_model(directory: Path) -> tuple[Path, type[Manifest] | type[Run]]:
    """Return the directory whose record describes the model, and the type of that record."""
    directory = resolve_backup_path(directory)
    if (directory / Manifest.FILE).is_file():
        return directory, Manifest
    if (directory / Run.FILE).is_file():
        return directory, Run
    if (directory / Job.FILE).is_file():
        export_directory = resolve_backup_path(Workdir(directory).export_directory)
        if not export_directory.exists():
            command = Job.read_json(directory).command
            raise PGuideError(f"{directory} is unfinished. Run the same `pguide {command}` again.")
        return export_directory, Manifest
    problem = "is not a directory"
    if directory.is_dir():
        problem = f"has no {Manifest.FILE} or {Run.FILE}"
    hint = "Pass the workdir of a training run, or an export."
    if directory.is_file():
        hint += " `pguide import` converts another project's checkpoint to an export."
    raise PGuideError(f"{directory} {problem}. {hint}")
