"""The workdir of a run or a job: its layout, its lock and its resume check."""

import contextlib
import functools
import shutil
from collections.abc import Iterator
from pathlib import Path

from pguide_jax import hosts
from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.io.atomic import lock_directory, resolve_backup_path, write_atomically
from pguide_jax.io.console import logger
from pguide_jax.io.paths import check_output_path
from pguide_jax.storage import checkpoints
from pguide_jax.storage.export import Manifest
from pguide_jax.storage.workdir_records import Job, Progress, Run

FLOW_STAGE = "flow"
_PRIOR_STAGE = "prior"
_BEST_SNAPSHOT = "best"


class Workdir:
    """The output directory of `train` (a run) or of a command that derives a model (a job)."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.checkpoint_directory = root / "checkpoints"
        self.latent_directory = root / "latents"
        self.log_directory = root / "logs"
        self.preview_directory = root / "previews"
        self.snapshot_directory = root / "snapshots"
        self.best_directory = self.snapshot_directory / _BEST_SNAPSHOT
        self.metrics_directory = root / "scores"
        self.export_directory = root / "export"
        self.baseline_directory = root / "baseline"
        self.sample_grid_path = root / "samples.png"
        self.figure_path = root / "figure2.png"

    def read_record(self) -> Run | Job | None:
        """Return the contents of `run.json` or `job.json`, or None if there is neither."""
        if (self.root / Run.FILE).is_file():
            return Run.read_json(self.root)
        if (self.root / Job.FILE).is_file():
            return Job.read_json(self.root)
        return None

    def find_checkpoint_step(self, stage: str = FLOW_STAGE) -> int:
        """Return the step of the newest checkpoint of `stage`, or 0 if there is none."""
        return max(checkpoints.list_saved_steps(self.checkpoint_directory / stage), default=0)

    def list_snapshots(self) -> list[str]:
        """Return the names of the snapshots, in order of their steps and with the best last."""
        return sorted(path.name for path in self.snapshot_directory.glob("[!.]*"))

    def check_available(self, record_type: type[Run] | type[Job]) -> None:
        """Reject a directory where a new run or job would overwrite unrelated files.

        A directory with a valid record of `record_type` is accepted. Otherwise a job needs a new
        or empty directory, and a run needs one that contains none of its outputs.
        """
        check_output_path(self.root)
        if self.root.exists() and not self.root.is_dir():
            raise PGuideError(f"The workdir {self.root} is a file. Choose a directory.")
        if (self.root / record_type.FILE).exists():
            record_type.read_json(self.root)  # Other programs write files of these names too.
        elif record_type is Job:
            Job.check_directory(self.root)
        elif path := self._find_existing_output():
            raise PGuideError(
                f"{self.root} is not a training run (it has no {Run.FILE}) but already contains "
                f"{path.name}. Choose another workdir."
            )

    @contextlib.contextmanager
    def lock[R: (Run, Job)](self, record: R) -> Iterator[R]:
        """Create and lock the workdir, check that `record` can resume it, and store `record`.

        Args:
            record: The run or job to start or resume. All hosts must pass the same one.

        Yields:
            `record` as stored. On resume, it has the previously stored `shuffle_version`.

        Raises:
            PGuideError: If another process holds the lock, or the directory contains a different
                run or job. Nothing is overwritten in that case.
        """
        hosts.check_agreement("settings, models or data", record.dump_host_independent_fields())
        self.check_available(type(record))
        with lock_directory(self.root, "training" if isinstance(record, Run) else "running a job"):
            if (self.root / record.FILE).is_file():
                record = self._resume_record(record.read_json(self.root), record)
            record.write_json(self.root)
            yield record

    def revert_to_step(self, stage: str, step: int) -> None:
        """Preserve what resuming `stage` from `step` would overwrite, in checkpoints/damaged/."""
        has_later_checkpoint = stage == FLOW_STAGE and step < self.find_checkpoint_step()
        if has_later_checkpoint and step < self._read_export_step():
            copy_export = functools.partial(shutil.copytree, self.export_directory, symlinks=True)
            quarantine = self.checkpoint_directory / checkpoints.QUARANTINE_DIRECTORY
            path = write_atomically(quarantine / self.export_directory.name, copy_export)
            logger.warning(f"The export is newer than step {step:,}, so it was copied to {path}.")
        checkpoints.quarantine_checkpoints(self.checkpoint_directory / stage, after=step)

    def _resume_record[R: (Run, Job)](self, stored: R, requested: R) -> R:
        """Return the record to continue with, or raise if `requested` conflicts with `stored`."""
        if isinstance(requested, Run):
            self._check_export_has_checkpoint()
        progress = Progress(
            flow_step=self.find_checkpoint_step(),
            has_prior_checkpoint=self.find_checkpoint_step(_PRIOR_STAGE) > 0,
            has_snapshots=bool(self.list_snapshots()),
        )
        if conflicts := requested.find_resume_conflicts(stored, progress):
            raise PGuideError(
                f"Cannot resume {self.root}: {'; '.join(conflicts)}. Undo the change, or choose "
                "another directory."
            )
        if stored.has_fixed_data_order(progress):
            return requested.model_copy(update={"shuffle_version": stored.shuffle_version})
        return requested

    def _check_export_has_checkpoint(self) -> None:
        step = self.find_checkpoint_step()
        corrupt_steps = checkpoints.list_corrupt_steps(self.checkpoint_directory / FLOW_STAGE)
        is_orphaned = step == 0 or self._read_export_step() > max([step, *corrupt_steps])
        if self.export_directory.exists() and is_orphaned:
            raise PGuideError(
                f"The checkpoint of {self.export_directory} is missing, so training would "
                "overwrite that export. Move the export elsewhere, or choose another workdir."
            )

    def _find_existing_output(self) -> Path | None:
        outputs = (
            self.checkpoint_directory,
            self.log_directory,
            self.preview_directory,
            self.sample_grid_path,
            self.export_directory,
            self.snapshot_directory,
            self.metrics_directory,
            self.figure_path,
            self.figure_path.with_suffix(".pdf"),
            self.root / Manifest.FILE,
            self.root / Job.FILE,
        )
        return next(filter(Path.exists, outputs), None)

    def _read_export_step(self) -> int:
        try:
            return Manifest.read_json(self.export_directory).step
        except PGuideError:
            return 0  # The end of training rewrites a missing or corrupt manifest.


def find_snapshot(path: Path) -> Path | None:
    """Return the snapshot that `WORKDIR/best` or `WORKDIR/snapshots/STEP` abbreviates.

    The result is None if `path` exists, or is not of these forms.

    Raises:
        PGuideError: If the workdir has no such snapshot.
    """
    workdir = Workdir(path.parent.parent)
    if path.parent != workdir.snapshot_directory:
        workdir = Workdir(path.parent)
    is_step = path.parent == workdir.snapshot_directory and path.name.isdecimal()
    if path.exists() or not (is_step or path.name == _BEST_SNAPSHOT) or not workdir.read_record():
        return None
    snapshot = workdir.snapshot_directory / (path.name.zfill(7) if is_step else path.name)
    if not resolve_backup_path(snapshot).exists():
        names = format_truncated_list(name.lstrip("0") for name in workdir.list_snapshots())
        setting = "log.snapshot_every" if is_step else "log.score_every, by a distance metric"
        raise PGuideError(
            f"{workdir.root} has no snapshot {path.name} (it has {names or 'none'}). Training "
            f"writes it with {setting}."
        )
    return snapshot


def find_workdir(directory: Path) -> Path:
    """Return the workdir that contains the export or snapshot `directory`, or else `directory`."""
    if not (directory / Manifest.FILE).is_file():
        return directory
    if directory.parent == Workdir(directory.parent.parent).snapshot_directory:
        return directory.parent.parent
    if directory == Workdir(directory.parent).export_directory:
        return directory.parent
    return directory
