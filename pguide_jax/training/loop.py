"""The training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from clu import parameter_overview
from jaxtyping import Array, Bool, PyTree

from pguide_jax.config.training import Settings
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import create_progress_bar, logger
from pguide_jax.runtime.memory import wrap_memory_errors
from pguide_jax.runtime.sharding import put_on_devices
from pguide_jax.storage import checkpoints
from pguide_jax.storage.checkpoints import TrainState
from pguide_jax.storage.workdir import Workdir
from pguide_jax.training.signals import defer_signals
from pguide_jax.training.stage import Stage
from pguide_jax.training.step import (
    Metrics,
    compile_init,
    compile_step,
    create_abstract_state,
)
from pguide_jax.training.writers import LogWriter, create_log_writer


@dataclasses.dataclass(frozen=True)
class Callback:
    """A function that the loop calls periodically.

    Attributes:
        interval: The number of steps between calls, or 0 for no calls.
        run: Receives the step, the state after it, and the stage's log. The next step reuses the
            state's memory, so keep arrays with `jax.device_get`. Every host calls it.
        run_at_end: Whether to call `run` after the last step.
    """

    interval: int
    run: Callable[[int, TrainState, LogWriter], None]
    run_at_end: bool = True


class LoopIntervals(NamedTuple):
    """How often the loop logs and saves.

    Attributes:
        log_every: The number of steps between log lines.
        checkpoint_every: The number of steps between checkpoints, or 0 for no checkpoints.
        keep_checkpoints: The number of checkpoints to retain.
    """

    log_every: int
    checkpoint_every: int
    keep_checkpoints: int

    @classmethod
    def from_settings(cls, settings: Settings) -> LoopIntervals:
        """Return the intervals in `settings.log` and `settings.train`."""
        train = settings.train
        return cls(settings.log.every, train.checkpoint_every, train.keep_checkpoints)


def run_stage(
    stage: Stage, intervals: LoopIntervals, workdir: Workdir, callbacks: Sequence[Callback] = ()
) -> TrainState:
    """Train `stage` to its last step, resuming from the newest valid checkpoint.

    SIGINT and SIGTERM are deferred until the current step has been saved.

    Args:
        stage: The network, objective and optimizer to train with.
        intervals: How often to log and to save.
        workdir: Where the checkpoints and logs are stored.
        callbacks: Functions to call periodically.

    Returns:
        The state after the last step.

    Raises:
        PGuideError: If training diverges or runs out of memory, or a file cannot be written.
    """
    with wrap_memory_errors(f"Training the {stage.name} network", stage.memory_hint):
        first_step, state = _restore_or_init_state(stage, workdir)
        last_step = stage.settings.steps
        if first_step == last_step:
            return state
        parameter_count = parameter_overview.count_parameters(state.params)
        logger.info(f"Training the {stage.name} network: {parameter_count:,} parameters.")
        with contextlib.ExitStack() as stack:
            # Entered first, so that a signal is delivered after every file is written and closed.
            should_stop = stack.enter_context(defer_signals())
            save_checkpoint = None
            if intervals.checkpoint_every:
                writer = checkpoints.open_checkpoint_writer(
                    workdir.checkpoint_directory / stage.name, intervals.keep_checkpoints
                )
                save_checkpoint = stack.enter_context(writer)
            log = create_log_writer(workdir.log_directory / stage.name, first_step)
            stack.callback(log.close)
            overview = parameter_overview.get_parameter_overview(state.params, include_stats=False)
            log.write_text("parameters", overview)

            steps = _iterate_steps(stage, state, first_step, intervals.log_every, log)
            for step, state in stack.enter_context(contextlib.closing(steps)):
                due_callbacks = _select_due_callbacks(callbacks, step, last_step)
                is_stopping = should_stop(step)
                is_saving = save_checkpoint is not None and (
                    is_stopping or _is_due(step, last_step, intervals.checkpoint_every)
                )
                if (due_callbacks or is_saving) and not _is_finite(state):
                    raise _create_divergence_error(stage, step)
                for callback in due_callbacks:
                    callback.run(step, state, log)
                # Saved last, so that a run that resumes from this step has missed no callback.
                if save_checkpoint and is_saving:
                    save_checkpoint(step, state)
                if is_stopping:
                    if is_saving:
                        logger.info(
                            f"Saving step {step:,} and stopping. Run the same command to resume."
                        )
                    break
    return state


def _restore_or_init_state(stage: Stage, workdir: Workdir) -> tuple[int, TrainState]:
    directory = workdir.checkpoint_directory / stage.name
    if not checkpoints.list_saved_steps(directory):
        initializer = stage.initializer
        frozen = initializer.create_frozen()
        params = initializer.create_start_params() if initializer.create_start_params else None
        return 0, compile_init(stage)(*put_on_devices((frozen, params)))
    step, fields = checkpoints.restore_newest(directory, create_abstract_state(stage)._asdict())
    workdir.revert_to_step(stage.name, step)
    logger.info(f"Restored the {stage.name} network at step {step:,} of {stage.settings.steps:,}.")
    return step, TrainState(**fields)


def _iterate_steps(
    stage: Stage, state: TrainState, first_step: int, log_every: int, log: LogWriter
) -> Generator[tuple[int, TrainState]]:
    """Yield each step and the state after it, whose buffers the next step donates."""
    update, last_step = compile_step(stage), stage.settings.steps
    metrics = empty_metrics = put_on_devices(Metrics.empty())
    with (
        contextlib.closing(stage.iterate_batches(first_step)) as batches,
        create_progress_bar(stage.name, last_step, "step", initial=first_step) as progress_bar,
    ):
        logged_step, logged_time, input_seconds = first_step, time.perf_counter(), 0.0
        for step in range(first_step + 1, last_step + 1):
            request_time = time.perf_counter()
            batch = next(batches)
            input_seconds += time.perf_counter() - request_time
            previous_metrics = metrics
            state, metrics = update(state, metrics, batch)
            # One queued step keeps the devices busy. With dozens, CPU hosts can deadlock.
            jax.block_until_ready(previous_metrics)
            progress_bar.update()

            if _is_due(step, last_step, log_every):
                means = jax.device_get(metrics).compute()
                scalars = {name: float(value) for name, value in means.items()}
                if not math.isfinite(scalars["loss"]):
                    raise _create_divergence_error(stage, step)
                now = time.perf_counter()
                scalars["steps_per_second"] = (step - logged_step) / (now - logged_time)
                scalars["input_wait"] = input_seconds / (now - logged_time)
                log.write_scalars(step, scalars)
                progress_bar.set_postfix(loss=f"{scalars['loss']:.4g}", refresh=False)
                metrics, logged_step, logged_time, input_seconds = empty_metrics, step, now, 0.0

            yield step, state


def _select_due_callbacks(
    callbacks: Sequence[Callback], step: int, last_step: int
) -> list[Callback]:
    return [
        callback
        for callback in callbacks
        if _is_due(step, last_step, callback.interval) and (callback.run_at_end or step < last_step)
    ]


def _is_due(step: int, last_step: int, interval: int) -> bool:
    return interval > 0 and (step % interval == 0 or step == last_step)


@jax.jit
def _is_finite(tree: PyTree) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _create_divergence_error(stage: Stage, step: int) -> PGuideError:
    return PGuideError(
        f"The {stage.name} network diverged (NaN or infinity) by step {step:,}. That state was "
        "not saved, and earlier checkpoints are intact. Train in a new workdir, with "
        f"learning_rate below {stage.settings.learning_rate:g}."
    )
