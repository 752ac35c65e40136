"""Callbacks that evaluate, preview and export the EMA weights during training."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree, UInt8

from pguide_jax.config.training import Settings
from pguide_jax.data.pipeline import iterate_shuffled_batches
from pguide_jax.data.shuffling import LATEST_SHUFFLE_VERSION, ShuffleVersion
from pguide_jax.data.source import Source
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.sampling.image_grid import render_samples
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.outputs import write_image_atomically
from pguide_jax.storage.checkpoints import TrainState
from pguide_jax.storage.export import StoredModel, Weights, update_export
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.workdir_records import Run
from pguide_jax.training.loop import Callback
from pguide_jax.training.microbatching import BatchLoss
from pguide_jax.training.writers import LogWriter

_MAX_PREVIEW_COLUMNS = 16
_PREVIEW_POINTS_PER_CLASS = 256


@dataclasses.dataclass(frozen=True)
class ModelCallback:
    """Like `Callback`, but `run` receives a `Model` with the EMA weights instead of the state."""

    interval: int
    run: Callable[[int, Model, LogWriter], None]
    run_at_end: bool = True

    def bind_spec(self, spec: ModelSpec) -> Callback:
        """Return the equivalent `Callback` for a stage that trains the network of `spec`."""

        def run_with_model(step: int, state: TrainState, log: LogWriter) -> None:
            self.run(step, Model(spec, Weights(state.ema, state.frozen), step), log)

        return Callback(self.interval, run_with_model, self.run_at_end)


def create_held_out_loss(
    source: Source,
    loss: BatchLoss,
    batch_size: int,
    max_batch_count: int,
    shuffle_version: ShuffleVersion = LATEST_SHUFFLE_VERSION,
) -> Callable[[PyTree, PyTree], float]:
    """Return a function from (params, frozen) to their mean loss on held-out examples.

    Every call uses the same examples, noise and times, so that the values are comparable.

    Args:
        source: The held-out examples.
        loss: The result of `create_batch_loss`.
        batch_size: The global batch size.
        max_batch_count: The maximum number of batches in one evaluation.
        shuffle_version: The shuffling algorithm of the run.
    """
    loss = jax.jit(loss)
    batch_count = min(max_batch_count, math.ceil(len(source) / batch_size))

    def compute_held_out_loss(params: PyTree, frozen: PyTree) -> float:
        batches = iterate_shuffled_batches(
            source, batch_size, seed=0, shuffle_version=shuffle_version
        )
        with contextlib.closing(batches):
            losses = [
                loss(params, frozen, next(batches), jax.random.key(i)) for i in range(batch_count)
            ]
        return float(np.mean(jax.device_get(losses)))

    return compute_held_out_loss


def create_held_out_callback(
    source: Source,
    loss: BatchLoss,
    batch_size: int,
    max_batch_count: int,
    interval: int,
    shuffle_version: ShuffleVersion = LATEST_SHUFFLE_VERSION,
) -> Callback:
    """Create a callback that logs `create_held_out_loss` of the EMA every `interval` steps."""
    compute_loss = create_held_out_loss(source, loss, batch_size, max_batch_count, shuffle_version)

    def log_held_out_loss(step: int, state: TrainState, log: LogWriter) -> None:
        log.write_scalars(step, {"held_out_loss": compute_loss(state.ema, state.frozen)})

    return Callback(interval, log_held_out_loss)


def create_snapshot_callback(output_directory: Path, run: Run, interval: int) -> Callback:
    """Create a callback that exports `run` every `interval` steps. Snapshots never expire."""

    def write_snapshot(step: int, state: TrainState, _: LogWriter) -> None:
        if step % interval == 0:  # The loop also calls this at the last step, which has an export.
            model = StoredModel(run.model, Weights(state.ema, state.frozen), step, run.history)
            update_export(output_directory / f"{step:07d}", model)

    return Callback(interval, write_snapshot)


def render_preview_grid(model: Model, settings: Settings) -> UInt8[np.ndarray, "h w c"]:
    """Return samples at the defaults of `model`, in columns for up to 16 classes or vectors."""
    columns = np.arange(min(model.num_classes, _MAX_PREVIEW_COLUMNS))
    if model.spec.vectors:
        columns = model.sample_conditions(_MAX_PREVIEW_COLUMNS, settings.seed)
    row_count = (
        _PREVIEW_POINTS_PER_CLASS if model.spec.generates_points else settings.log.preview_rows
    )
    labels = np.concatenate([columns] * row_count)
    return render_samples(
        model.run(labels, seed=settings.seed), labels, model.class_names, len(columns)
    )


def create_preview_callback(output_directory: Path, settings: Settings) -> ModelCallback:
    """Create a callback that writes a sample grid from fixed noise, as a PNG and to TensorBoard."""

    def write_preview(step: int, model: Model, log: LogWriter) -> None:
        try:
            grid = render_preview_grid(model, settings)
        except PGuideError as error:  # Sampling can diverge early in training, which continues.
            logger.warning(f"No preview at step {step:,}. {error}")
            return
        write_image_atomically(output_directory / f"{step:07d}.png", grid)
        log.write_image(step, "samples", grid)

    return ModelCallback(settings.log.preview_every, write_preview, run_at_end=False)
