"""Both stages of training, from a config to an export."""

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from pguide_jax.config.loading import load_config
from pguide_jax.config.training import Settings
from pguide_jax.data.sources.objects import OBJECT_PREFIX, IndexedDataset, get_source_name
from pguide_jax.data.sources.points import create_two_clusters
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.models.custom import Network
from pguide_jax.models.vector_prior import Prior
from pguide_jax.runtime.precision import resolve_compute_dtype
from pguide_jax.runtime.process import prepare_process
from pguide_jax.runtime.sharding import check_batch_size, copy_to_host
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.outputs import write_image_atomically
from pguide_jax.storage.data_locations import save_cached_location
from pguide_jax.storage.export import (
    StoredModel,
    Weights,
    compute_weights_fingerprint,
    update_export,
)
from pguide_jax.storage.workdir import Workdir
from pguide_jax.storage.workdir_records import Run
from pguide_jax.training.callbacks import (
    ModelCallback,
    create_held_out_callback,
    create_preview_callback,
    create_snapshot_callback,
    render_preview_grid,
)
from pguide_jax.training.loop import Callback, LoopIntervals, run_stage
from pguide_jax.training.microbatching import create_batch_loss
from pguide_jax.training.objectives.prior import fit_prior
from pguide_jax.training.objectives.vector_prior import fit_vector_prior
from pguide_jax.training.objectives.velocity import (
    ObjectiveFactory,
    create_velocity_objective,
    create_velocity_stage,
)
from pguide_jax.workflows.data_paths import locate_config_paths, substitute_locations
from pguide_jax.workflows.plan import plan_run
from pguide_jax.workflows.unused_settings import check_unused_settings


def train(
    config: ConfigDict | Mapping[str, Any] | str | os.PathLike[str],
    workdir: str | os.PathLike[str],
    *,
    network: Network | None = None,
    dataset: IndexedDataset | None = None,
    objective: ObjectiveFactory | None = None,
    callbacks: Sequence[Callback | ModelCallback] = (),
    explicit_keys: Collection[str] = (),
) -> Model:
    """Fit the prior, train the flow, and write `export/` and `samples.png` to `workdir`.

    A second call resumes from the newest checkpoint, and ends with the same weights as an
    uninterrupted run.

    Args:
        config: A config, the path of its file, or the name of a built-in one.
        workdir: A new or empty directory, or the workdir of a run to resume.
        network: Replaces the network that `config.model` describes. It is a Flax Linen or NNX
            module that is called with (x, t, labels), or a function from the number of classes to
            one.
        dataset: Replaces `config.data.source`. It is a pair of arrays (images, labels), or any
            object with `__len__` and a `__getitem__` that returns (image, label). Vectors can
            replace the labels.
        objective: Replaces the loss of stage 2. It is a function or a class that receives the
            default `VelocityObjective` and returns an `Objective`. A baseline uses the default.
        callbacks: Called in stage 2, after the built-in callbacks. A baseline does not call them.
        explicit_keys: Dotted config keys that must have an effect, like command-line overrides.

    Returns:
        The trained model, with its EMA weights.
    """
    if isinstance(config, str | os.PathLike):
        config = load_config(config)
    settings = Settings.parse_values(ConfigDict(config).to_dict(), "config")
    if dataset is not None:
        data = settings.data.model_copy(update={"source": get_source_name(dataset)})
        settings = settings.model_copy(update={"data": data})
    _check_callbacks(callbacks)
    prepare_process()
    check_batch_size(settings.train.batch_size)
    run_workdir = Workdir(Path(workdir).expanduser())
    run_workdir.check_available(Run)
    has_plain_settings = (settings.prior.kind, settings.train.conditioning) == ("standard", "both")
    is_plain = has_plain_settings and objective is None
    needs_baseline = settings.baseline and not is_plain
    if needs_baseline:  # Validate the baseline before the first model trains.
        plan_run(
            _create_baseline_settings(settings, run_workdir),
            Workdir(run_workdir.baseline_directory),
            network,
            dataset,
        )
    model = baseline = _train_model(
        settings, run_workdir, network, dataset, explicit_keys, objective, callbacks
    )
    if needs_baseline:
        logger.info("Training the baseline: plain flow matching, with the same network and budget.")
        baseline = _train_model(
            _create_baseline_settings(settings, run_workdir),
            Workdir(run_workdir.baseline_directory),
            network,
            dataset,
        )
    elif settings.baseline:
        logger.info("This model is plain flow matching, so it is its own baseline.")
    if settings.baseline and model.spec.generates_points:
        _plot_figure_2(model, baseline, run_workdir.figure_path)
    return model


def _check_callbacks(callbacks: object) -> None:
    if not isinstance(callbacks, Sequence) or not all(
        isinstance(callback, Callback | ModelCallback)
        and isinstance(callback.interval, int)
        and callback.interval >= 0
        and callable(callback.run)
        for callback in callbacks
    ):
        raise PGuideError(
            f"Invalid callbacks={callbacks!r}. Pass a list of pguide_jax.Callback(interval, run) "
            "or pguide_jax.ModelCallback(interval, run), where interval is a number of steps and "
            "run is a function."
        )


def _create_baseline_settings(settings: Settings, workdir: Workdir) -> Settings:
    """Return `settings` with the standard prior and the label dropout that CFG needs."""
    settings = substitute_locations(settings, locate_config_paths(settings, workdir.root))
    values: dict[str, Any] = settings.model_dump() | {"baseline": False}
    values["prior"]["kind"] = "standard"
    values["train"].update(label_free=False, label_dropout=settings.train.label_dropout or 0.1)
    values["sample"] = settings.sample.model_dump(
        include={"steps", "solver", "shift", "time_grid", "batch_size"}
    )
    # The first model's latents are complete once it has a checkpoint, and encoding is slow.
    has_latents = workdir.latent_directory.exists() and workdir.find_checkpoint_step()
    if settings.data.vae and has_latents and not settings.data.source.startswith(OBJECT_PREFIX):
        values["data"]["source"] = workdir.latent_directory
        values["log"]["score_data"] = settings.log.score_data or settings.data.source
    return Settings.parse_values(values, "config")


def _plot_figure_2(model: Model, baseline: Model, path: Path) -> None:
    # Imported here, because Matplotlib is slow to import.
    from pguide_jax.visualization.figure_files import write_figure_atomically
    from pguide_jax.visualization.toy_figure import plot_toy_guidance

    data = create_two_clusters().train
    figure = plot_toy_guidance(model, baseline, np.stack([data[i]["point"] for i in range(1_000)]))
    write_figure_atomically(path, figure)
    logger.info(f"Figure 2: {path}")


def _train_model(
    settings: Settings,
    workdir: Workdir,
    network: Network | None,
    dataset: IndexedDataset | None,
    explicit_keys: Collection[str] | None = None,
    create_objective: ObjectiveFactory | None = None,
    user_callbacks: Sequence[Callback | ModelCallback] = (),
) -> Model:
    plan = plan_run(settings, workdir, network, dataset, create_objective)
    if explicit_keys is not None:  # None for the baseline, whose settings are derived.
        check_unused_settings(plan, workdir, explicit_keys)
    spec, create_evaluation_callback = plan.run.model, None
    if settings.log.score_every and workdir.find_checkpoint_step() < settings.train.steps:
        # Imported here, because it imports Matplotlib.
        from pguide_jax.workflows.periodic_evaluation import plan_periodic_evaluation

        create_evaluation_callback = plan_periodic_evaluation(plan, workdir)

    with workdir.lock(plan.run) as run:
        save_cached_location(spec, run.locations.get(settings.data.source, ""))
        logger.info(
            f"{len(plan.data.dataset.train):,} {'points' if spec.generates_points else 'images'} "
            f"{'with' if spec.vectors else 'in'} {spec.describe_conditions()}; "
            f"{jax.device_count()} × {jax.devices()[0].device_kind} "
            f"in {resolve_compute_dtype(settings.precision)}; workdir {workdir.root}"
        )
        if spec.sampling.w != settings.sample.w:
            reason = "The data has no labels"
            if spec.capabilities.has_labels:
                reason = "The standard prior cannot be steered"
            logger.info(f"{reason}, so the model's default w is 1.")
        data = plan.data.convert_to_model_space(workdir.latent_directory)

        callbacks: list[Callback | ModelCallback] = [
            create_preview_callback(workdir.preview_directory, settings),
            create_snapshot_callback(workdir.snapshot_directory, run, settings.log.snapshot_every),
        ]
        if create_evaluation_callback:
            callbacks.append(create_evaluation_callback())
        if data.held_out:
            default = create_velocity_objective(spec, settings)
            objective = create_objective(default) if create_objective else default
            held_out_callback = create_held_out_callback(
                data.held_out,
                create_batch_loss(objective, settings.train.microbatch),
                batch_size=settings.train.batch_size,
                max_batch_count=settings.log.held_out_batches,
                interval=settings.log.held_out_every,
                shuffle_version=run.shuffle_version,
            )
            callbacks.append(held_out_callback)

        def create_prior() -> Prior:
            if spec.vectors:
                return fit_vector_prior(data, spec, settings, workdir)
            return fit_prior(data.train, spec, settings, workdir)

        stage = create_velocity_stage(
            data.train,
            create_prior,
            spec,
            settings,
            plan.create_start_params,
            run.shuffle_version,
            create_objective,
        )
        loop_callbacks = [
            callback.bind_spec(spec) if isinstance(callback, ModelCallback) else callback
            for callback in (*callbacks, *user_callbacks)
        ]
        state = run_stage(stage, LoopIntervals.from_settings(settings), workdir, loop_callbacks)

        # With train.fsdp, each host holds only its shards until they are gathered.
        weights, history = copy_to_host(Weights(state.ema, state.frozen)), run.history
        evaluation_directory = workdir.metrics_directory / f"{settings.train.steps:07d}"
        if evaluation_directory.is_dir():
            # After a fallback to an earlier checkpoint, the evaluation may be of other weights.
            with contextlib.suppress(PGuideError):
                fingerprint = compute_weights_fingerprint(weights)
                history = history.attach_evaluation(evaluation_directory, fingerprint)
        trained = StoredModel(spec, weights, settings.train.steps, history)
        del state  # Release the optimizer's memory before sampling.
        trained = update_export(workdir.export_directory, trained)
        logger.info(f"Exported the model to {workdir.export_directory}. Sampling.")
        model = Model(*trained, workdir.root.absolute())
        write_image_atomically(workdir.sample_grid_path, render_preview_grid(model, settings))
        logger.info(f"Samples: {workdir.sample_grid_path}")
    return model
