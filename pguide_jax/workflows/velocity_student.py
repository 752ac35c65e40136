"""Reading a `distill` workdir of release 0.1.0, whose student learned only the CFG velocity."""

from typing import Any

from pguide_jax.config.sampling import SampleSettings
from pguide_jax.config.schema import describe_changes
from pguide_jax.errors import PGuideError
from pguide_jax.io.atomic import lock_directory
from pguide_jax.io.console import logger
from pguide_jax.sampling.model import Model, load
from pguide_jax.storage.checkpoints import restore_newest
from pguide_jax.storage.export import create_abstract_weights
from pguide_jax.storage.workdir import Workdir
from pguide_jax.storage.workdir_records import Job
from pguide_jax.workflows.jobs import finish_job

VELOCITY_STAGE = "distilled"


def export_velocity_student(teacher: Model, workdir: Workdir, options: dict[str, Any]) -> Model:
    """Return the student in `workdir`. If it has no export, its newest checkpoint is exported.

    Args:
        teacher: The model that the job was started with.
        workdir: A job with checkpoints of `VELOCITY_STAGE`.
        options: The caller's options, which must equal the stored ones.
    """
    job = Job.read_json(workdir.root)
    message = f"{workdir.root} has a student of release 0.1.0, whose training cannot be continued"
    hint = "To train a flow map, choose another --out."
    changes = describe_changes({"min_scale": 1} | job.settings, options, lambda _: False)
    if job.model_fingerprint != teacher.weights_fingerprint:
        changes.append("the model differs from the one that the job was started with")
    if changes:
        raise PGuideError(f"{message}: {'; '.join(changes)}. {hint}")
    logger.warning(f"{message}. {hint}")
    if workdir.export_directory.exists():
        return load(workdir.root)

    spec = teacher.spec.model_copy(update={"max_w_distill": job.settings["max_scale"]})
    defaults = spec.sampling
    update = SampleSettings().model_dump(include={"w_cfg", "cfg_interval", "cfg_zero_star"})
    if defaults.cfg_interval == (0, 1):
        update["w_distill"] = spec.clip_w_distill(defaults.w_cfg)
    spec = spec.model_copy(update={"sampling": defaults.model_copy(update=update)})
    with lock_directory(workdir.root, "running a job"):
        directory = workdir.checkpoint_directory / VELOCITY_STAGE
        step, state = restore_newest(directory, {"ema": create_abstract_weights(spec).params})
        logger.info(f"Exporting its checkpoint of step {step:,} of {job.settings['steps']:,}.")
        return finish_job(workdir, teacher, spec, teacher.weights._replace(params=state["ema"]))
