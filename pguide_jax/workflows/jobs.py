"""The steps that all jobs share. A job derives a new model from a trained one, its parent."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pguide_jax.config.distillation import DistillSettings
from pguide_jax.config.schema import Schema
from pguide_jax.config.training import ClassifierSettings, ExecutionSettings
from pguide_jax.data.registry import find_latent_manifest
from pguide_jax.data.shuffling import LATEST_SHUFFLE_VERSION, ShuffleVersion
from pguide_jax.data.source import Source
from pguide_jax.errors import PGuideError
from pguide_jax.runtime.sharding import put_on_devices
from pguide_jax.sampling.model import Model
from pguide_jax.storage.checkpoints import TrainState
from pguide_jax.storage.export import StoredModel, Weights, update_export
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.provenance import Provenance
from pguide_jax.storage.workdir import Workdir
from pguide_jax.storage.workdir_records import Job
from pguide_jax.training.callbacks import create_held_out_callback
from pguide_jax.training.loop import Callback, LoopIntervals, run_stage
from pguide_jax.training.microbatching import create_batch_loss
from pguide_jax.training.stage import Stage
from pguide_jax.workflows.prepare_data import PreparedData

_LOG_INTERVAL = 100
_HELD_OUT_INTERVAL = 1_000
_HELD_OUT_BATCH_COUNT = 16
_MAX_CHECKPOINTS = 2


def open_job_workdir(out: str | os.PathLike[str]) -> Workdir:
    """Return the workdir at `out`, which must be new, empty or a job's. Nothing is created."""
    workdir = Workdir(Path(out).expanduser())
    workdir.check_available(Job)
    return workdir


def dump_job_settings(settings: Schema) -> dict[str, Any]:
    """Return the fields of `settings` that determine the result, and so are checked on resume."""
    return settings.model_dump(mode="json", exclude={"microbatch", *ExecutionSettings.model_fields})


def lock_job(
    command: str,
    workdir: Workdir,
    parent: Model,
    settings: dict[str, Any],
    data: PreparedData | None,
    provenance: Provenance,
) -> contextlib.AbstractContextManager[Job]:
    """Return a context manager that starts or resumes a job, as `Workdir.lock` does.

    Args:
        command: The name of the `pguide` command.
        workdir: The output directory.
        parent: The model that the job derives from.
        settings: The settings to store and to check on resume.
        data: The data that the job reads, if any.
        provenance: The provenance of `parent`.
    """
    is_new = not (workdir.root / Job.FILE).exists()
    if is_new and settings.get("flip") and parent.spec.generates_points:
        raise PGuideError("flip=True has no effect: this model generates points. Remove --flip.")
    job = Job(
        command=command,
        settings=settings,
        model_fingerprint=parent.weights_fingerprint,
        data_source=data.source if data else "",
        data_fingerprint=data.fingerprint if data else "",
        origin=_update_provenance(provenance, data) if data else provenance,
        shuffle_version=LATEST_SHUFFLE_VERSION,
    )
    return workdir.lock(job)


def run_job_stage(
    stage: Stage,
    workdir: Workdir,
    held_out: Source | None,
    settings: ClassifierSettings | DistillSettings,
    shuffle_version: ShuffleVersion,
    callbacks: Sequence[Callback] = (),
) -> TrainState:
    """Train `stage` to its last step, starting from its newest checkpoint.

    Args:
        stage: What to train.
        workdir: The locked directory for checkpoints and logs.
        held_out: The examples to log a held-out loss on, if any.
        settings: The job's `batch_size`, `fsdp` and `checkpoint_every`.
        shuffle_version: The algorithm that orders `held_out`.
        callbacks: Further functions to call periodically.

    Returns:
        The final state, with `ema` replicated on all devices.
    """
    callbacks = list(callbacks)
    if held_out:
        loss = create_batch_loss(stage.objective, stage.microbatch)
        sizes = settings.batch_size, _HELD_OUT_BATCH_COUNT, _HELD_OUT_INTERVAL
        callbacks.append(create_held_out_callback(held_out, loss, *sizes, shuffle_version))
    intervals = LoopIntervals(_LOG_INTERVAL, settings.checkpoint_every, _MAX_CHECKPOINTS)
    state = run_stage(dataclasses.replace(stage, fsdp=settings.fsdp), intervals, workdir, callbacks)
    return state._replace(ema=put_on_devices(state.ema))


def finish_job(workdir: Workdir, parent: Model, spec: ModelSpec, weights: Weights) -> Model:
    """Export the derived model (`spec`, `weights`) with the history of `parent`, and return it."""
    job = Job.read_json(workdir.root)
    history = parent.history.append_command(job.command, job.settings)
    model = StoredModel(job.provenance.attach_class_map(spec), weights, parent.step, history)
    return Model(*update_export(workdir.export_directory, model), workdir.root.absolute())


def _update_provenance(provenance: Provenance, data: PreparedData) -> Provenance:
    """Record the class map of `data` and, if it represents the training data, its location."""
    update: dict[str, Any] = {
        "class_map": data.class_map,
        "class_map_fits_source": data.class_map_fits_source,
    }
    # Other data, such as a validation set, must not replace training data that can be located.
    is_latent_cache = find_latent_manifest(data.location) is not None
    is_training_data = data.fingerprint == provenance.fingerprint and not is_latent_cache
    if is_training_data or not (provenance.location or provenance.latents):
        update |= {
            "source": data.source,
            "location": data.location,
            "fingerprint": data.fingerprint,
            "decoding": data.decoding,
        }
    return provenance.model_copy(update=update)
