"""Comparing a flow map with its teacher during training: errors, previews and the best snapshot."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, UInt8

from pguide_jax.config.sampling import SampleSettings
from pguide_jax.data.transforms import to_pixels
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.sampling.autoencoder import Autoencoder
from pguide_jax.sampling.chunks import FlowDivergedError
from pguide_jax.sampling.image_grid import render_samples
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.outputs import write_image_atomically
from pguide_jax.sampling.samples import Samples
from pguide_jax.storage.checkpoints import TrainState
from pguide_jax.storage.export import StoredModel, Weights
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.workdir import Workdir
from pguide_jax.training.best_snapshot import BestSnapshot
from pguide_jax.training.writers import LogWriter

_STEP_COUNTS = 4, 2, 1
_EXAMPLE_COUNT, _PREVIEW_COLUMNS = 64, 16
# A blurry student can have a slightly lower error than a sharp one, so the last weights are
# replaced only if their error is above the best by this factor.
_REGRESSION_FACTOR = 1.1

_States = Float[np.ndarray, "n *shape"]


class StudentValidator:
    """Measures how far the student's samples are from the teacher's, for the same noise.

    The error is the root mean square difference in model space, so it needs no data.

    Args:
        teacher: The model that is distilled.
        teacher_sampling: The teacher's equivalent of the student's sampling defaults.
        spec: The student's spec.
        workdir: The directory of the previews and of the best snapshot.
    """

    def __init__(
        self, teacher: Model, teacher_sampling: SampleSettings, spec: ModelSpec, workdir: Workdir
    ) -> None:
        self._teacher, self._teacher_sampling, self._spec = teacher, teacher_sampling, spec
        self._preview_directory = workdir.preview_directory
        self._best = BestSnapshot(workdir, spec, self._compute_mean_error)
        self._labels = np.resize(np.flatnonzero(spec.class_counts), _EXAMPLE_COUNT)
        if spec.vectors:
            self._labels = teacher.sample_conditions(_EXAMPLE_COUNT)
        self._vae = Autoencoder(spec.latents) if spec.latents else None

    def validate_state(self, step: int, state: TrainState, log: LogWriter) -> None:
        """Log the errors of the EMA weights, write a preview, and update the best snapshot."""
        weights = self._teacher.weights._replace(params=state.ema, guide=None)
        try:
            samples = self._sample_student(weights)
        except FlowDivergedError as error:
            logger.warning(f"No preview at step {step:,}. {error}")
            return
        errors = self._compute_errors(samples)
        names = (f"error_at_{step_count}_passes" for step_count in _STEP_COUNTS)
        log.write_scalars(step, dict(zip(names, errors, strict=True)))
        self._best.save_if_better(StoredModel(self._spec, weights, step), float(np.mean(errors)))
        try:
            grid = self._render_preview([self._teacher_samples, *samples])
        except PGuideError as error:  # Training does not need the VAE.
            logger.warning(f"No preview at step {step:,}. {error}")
            return
        write_image_atomically(self._preview_directory / f"{step:07d}.png", grid)
        log.write_image(step, "samples", grid)

    def select_weights(self, last_weights: Weights) -> Weights:
        """Return `last_weights`, or those of the best snapshot if quality has decreased since."""
        last_error = self._compute_mean_error(last_weights)
        if last_error <= _REGRESSION_FACTOR * self._best.error:
            return last_weights
        best = self._best.read_model()
        logger.warning(
            f"Exporting the snapshot of step {best.step:,}, whose error is {self._best.error:.3g}, "
            f"since that of the last step is {last_error:.3g}. A lower --learning_rate may help."
        )
        return best.weights

    @functools.cached_property
    def _teacher_samples(self) -> _States:
        return self._teacher.sample(self._labels, decode=False, **self._teacher_sampling.arguments)

    def _sample_student(self, weights: Weights) -> list[_States]:
        student = Model(self._spec, weights)
        return [student.sample(self._labels, steps=steps, decode=False) for steps in _STEP_COUNTS]

    def _compute_errors(self, samples: Sequence[_States]) -> list[float]:
        return [math.sqrt(np.mean(np.square(x - self._teacher_samples))) for x in samples]

    def _compute_mean_error(self, weights: Weights) -> float:
        try:
            return float(np.mean(self._compute_errors(self._sample_student(weights))))
        except FlowDivergedError:
            return math.inf

    def _render_preview(self, rows: Sequence[_States]) -> UInt8[np.ndarray, "h w c"]:
        """Return one row of images, or one scatter plot of points, for each of `rows`."""

        def render_row(states: _States) -> UInt8[np.ndarray, "h w c"]:
            if self._vae:
                states = np.concatenate(list(self._vae.decode_chunks(states[:_PREVIEW_COLUMNS])))
            elif self._spec.generates_pixels:
                states = np.asarray(to_pixels(states[:_PREVIEW_COLUMNS]))
            names = self._spec.class_names
            return render_samples(Samples(states, 0, 0), self._labels, names, _PREVIEW_COLUMNS)

        return np.concatenate([render_row(states) for states in rows])
