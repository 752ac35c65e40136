"""Asynchronous, atomic checkpoints of one training stage."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jaxtyping import Array, Int, PyTree, UInt32

from pguide_jax import hosts
from pguide_jax.errors import FULL_DISK_HINT, PGuideError, wrap_errors
from pguide_jax.io.atomic import find_unused_path
from pguide_jax.io.console import logger
from pguide_jax.runtime.memory import OutOfMemoryError, wrap_memory_errors
from pguide_jax.storage import array_store
from pguide_jax.storage.orbax_errors import report_errors_once

QUARANTINE_DIRECTORY = "damaged"  # a sibling of the stages' checkpoint directories
# Old checkpoints are moved here before deletion. If Orbax deleted them in place, a kill would
# leave a partial checkpoint under a valid name.
_EXPIRED_DIRECTORY = "expired"


class TrainState(NamedTuple):
    """The state that a stage resumes from. `step` determines the data order and random keys."""

    step: Int[Array, ""]
    params: PyTree
    ema: PyTree
    optimizer: PyTree
    frozen: PyTree  # inputs of the loss that are not trained, such as the prior


def list_saved_steps(directory: Path) -> list[int]:
    """Return the steps of the complete checkpoints in `directory`, in ascending order."""
    return sorted(int(path.name) for path in directory.glob("*") if path.name.isdecimal())


def list_corrupt_steps(directory: Path) -> list[int]:
    """Return the steps of the checkpoints that `quarantine_checkpoints` moved from `directory`."""
    return [
        int(path.name.partition("-")[0])
        for path in _get_quarantine_directory(directory).glob("[0-9]*")
    ]


@contextlib.contextmanager
def open_checkpoint_writer(
    directory: Path, max_to_keep: int
) -> Iterator[Callable[[int, TrainState], None]]:
    """Open `directory` for asynchronous saves. Exiting the context waits for the last one.

    A checkpoint is committed, and an older one expires, only after it has been verified.

    Args:
        directory: The checkpoint directory of one stage.
        max_to_keep: The number of most recent checkpoints to keep.

    Yields:
        A function of (step, state) that copies the state to the host and starts writing it.
    """
    pending_step, pending_shapes = 0, list[tuple[int, ...]]()

    def wrap_write_errors() -> contextlib.AbstractContextManager[None]:
        hint = f"Earlier checkpoints are intact. {FULL_DISK_HINT}"
        return wrap_errors(f"Cannot write a checkpoint in {directory}", hint)

    def delete_expired_checkpoints() -> None:
        if not hosts.get_host_index() and (directory / _EXPIRED_DIRECTORY).exists():
            shutil.rmtree(directory / _EXPIRED_DIRECTORY)

    def verify_pending_checkpoint() -> None:
        # Orbax calls this on the first host's background thread, before the rename that commits.
        (temporary_directory,) = directory.glob(f"{pending_step}.orbax-checkpoint-tmp*")
        array_store.verify_arrays(temporary_directory / "default", pending_shapes)

    def save_checkpoint(step: int, state: TrainState) -> None:
        nonlocal pending_step, pending_shapes
        fields = state._asdict()
        metadata = {"sums": _compute_checksums(fields)}
        with wrap_write_errors():
            manager.wait_until_finished()
            delete_expired_checkpoints()
            pending_step, pending_shapes = step, [leaf.shape for leaf in jax.tree.leaves(fields)]
            manager.save(
                step, args=ocp.args.PyTreeSave(fields), force=True, custom_metadata=metadata
            )

    options = ocp.CheckpointManagerOptions(
        max_to_keep=max_to_keep,
        cleanup_tmp_directories=True,
        todelete_subdir=_EXPIRED_DIRECTORY,
        async_options=ocp.AsyncOptions(post_finalization_callback=verify_pending_checkpoint),
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(report_errors_once())
        with wrap_write_errors():
            directory.mkdir(parents=True, exist_ok=True)
            alias = stack.enter_context(array_store.alias_directory(directory))
            manager = ocp.CheckpointManager(alias, options=options)
        try:
            yield save_checkpoint
        finally:
            with wrap_write_errors():
                manager.close()
                delete_expired_checkpoints()


def restore_newest(directory: Path, target: dict[str, PyTree]) -> tuple[int, dict[str, PyTree]]:
    """Restore the newest valid checkpoint, and log a warning for each corrupt one that is newer.

    Args:
        directory: The checkpoint directory of one stage, with at least one checkpoint.
        target: The shapes, dtypes and shardings of the `TrainState` fields to restore, by name.

    Returns:
        The step of the checkpoint, and the restored fields.
    """
    errors: list[PGuideError] = []
    for step in reversed(list_saved_steps(directory)):
        try:
            fields = _restore_checkpoint(directory / str(step), target)
        except OutOfMemoryError:  # This does not mean that the checkpoint is corrupt.
            raise
        except PGuideError as error:
            errors.append(error)
            continue
        for skipped_error in errors:
            logger.warning(f"{skipped_error}Falling back to step {step:,}.")
        return step, fields
    raise PGuideError(
        f"{errors[0]}No earlier checkpoint is valid. Restore it from a backup, or move "
        f"{directory} elsewhere to train that network from the start."
    )


def quarantine_checkpoints(directory: Path, after: int) -> None:
    """Move checkpoints to `QUARANTINE_DIRECTORY`, where no save replaces or deletes them.

    Args:
        directory: The checkpoint directory of one stage.
        after: The step that was restored. All later checkpoints are moved. So are earlier ones
            with corrupt metadata, since Orbax reads the metadata of all before it saves.
    """

    def should_quarantine(step: int) -> bool:
        try:
            _check_metadata(directory / str(step))
        except Exception:  # Corrupt files raise many exception types.
            return True
        return step > after

    def move_checkpoints() -> None:
        for step in filter(should_quarantine, list_saved_steps(directory)):
            quarantine = _get_quarantine_directory(directory)
            quarantine.mkdir(parents=True, exist_ok=True)
            path = (directory / str(step)).rename(find_unused_path(quarantine / str(step)))
            logger.warning(f"Moved the corrupt checkpoint to {path}.")

    hosts.run_on_first_host(move_checkpoints)


def _get_quarantine_directory(directory: Path) -> Path:
    return directory.parent / QUARANTINE_DIRECTORY / directory.name


def _restore_checkpoint(path: Path, target: dict[str, PyTree]) -> dict[str, PyTree]:
    with (
        wrap_errors(f"The checkpoint {path} is corrupt", ""),
        wrap_memory_errors(
            "Restoring", "Free the devices, or use more of them with train.fsdp (--fsdp in a job)."
        ),
    ):
        fields = array_store.restore_arrays(path / "default", target, partial=True)
        _check_metadata(path)
        expected = (_read_metadata(path).get("custom_metadata") or {}).get("sums", {})
        actual = _compute_checksums(fields)
        if any(expected.get(name, checksum) != checksum for name, checksum in actual.items()):
            raise ValueError("its checksums differ from those that were saved")
        return fields


def _read_metadata(path: Path) -> dict[str, PyTree]:
    return json.loads((path / "_CHECKPOINT_METADATA").read_bytes())


def _check_metadata(path: Path) -> None:
    _read_metadata(path)
    # Orbax's reader is stricter about the same file, but ignores a missing one.
    with array_store.alias_directory(path.parent) as parent:
        _ = ocp.step.standard_name_format().find_step(parent, int(path.name)).commit_timestamp


def _compute_checksums(fields: dict[str, PyTree]) -> dict[str, int]:
    """Return sharding-independent checksums, since Orbax does not detect flipped bits."""
    return {name: int(_sum_words(tree)) for name, tree in fields.items()}


@jax.jit
def _sum_words(tree: PyTree) -> UInt32[Array, ""]:
    words = (jax.lax.bitcast_convert_type(x, jnp.uint32) for x in jax.tree.leaves(tree))
    return sum((x.sum(dtype=jnp.uint32) for x in words), jnp.uint32(0))
