"""`pguide distill`: from a teacher to a flow map that makes guided samples in 1 to 4 passes."""

import os
from typing import Any, get_args

import jax

from pguide_jax.config.decoding import DEFAULT_DECODING
from pguide_jax.config.distillation import (
    LEARNING_RATE_DIVISOR,
    STEPS_DIVISOR,
    DistilledMethod,
    DistillSettings,
)
from pguide_jax.config.methods import METHODS, find_incompatibility
from pguide_jax.config.sampling import SampleSettings, SolverSettings
from pguide_jax.data.class_mapping import ClassMap
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.runtime.sharding import check_batch_size
from pguide_jax.sampling.model import Model, resolve_model
from pguide_jax.storage.loading import read_provenance
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.provenance import Provenance
from pguide_jax.training.loop import Callback
from pguide_jax.training.objectives.flow_map import create_flow_map_stage
from pguide_jax.training.student_validation import StudentValidator
from pguide_jax.workflows.jobs import (
    dump_job_settings,
    finish_job,
    lock_job,
    open_job_workdir,
    run_job_stage,
)
from pguide_jax.workflows.model_data import open_model_data
from pguide_jax.workflows.velocity_student import VELOCITY_STAGE, export_velocity_student

_DEFAULT_SAMPLING_STEPS = 2
_DEFAULT_SCALE = 1.5  # for a teacher whose defaults have no guidance
_MIN_TEACHER_STEPS = 16  # of the samples that the student is compared with
_MIN_DEFAULT_STEPS = 600  # unless the teacher was trained for fewer
_VALIDATION_COUNT, _MIN_VALIDATION_INTERVAL, _MAX_VALIDATION_INTERVAL = 10, 200, 1_000
# The sampling defaults that the student inherits.
_INHERITED_KEYS = {"w", "mean_only", "distribution_level", "classifier_base", "batch_size"}


def distill(
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    class_map: ClassMap | None = None,
    **options: Any,
) -> Model:
    """Train a flow map of a model's guided flow. Calling it again resumes the training.

    Args:
        model: The teacher, or its directory.
        out: A new or empty output directory.
        data: Examples to record as the default data of later commands, such as `tune`. The
            training reads no data.
        class_map: As for `steer`. It is recorded with `data`.
        **options: `min_scale` and `max_scale`, the range of `w_distill`; `method` and
            `cfg_interval`, the teacher's guidance; the training's `steps`, `batch_size`,
            `microbatch`, `optimizer`, `learning_rate`, `seed`, `fsdp` and `checkpoint_every`; and
            the fields of `DecodeSettings`.

    Returns:
        The student, which is also exported in `out`. With `solver="flow_map"`, its default, each
        step is one network pass at the scale `w_distill`.
    """
    workdir = open_job_workdir(out)
    teacher = resolve_model(model)
    _check_teacher(teacher.spec)
    if workdir.find_checkpoint_step(VELOCITY_STAGE):
        return export_velocity_student(teacher, workdir, options)
    provenance = read_provenance(teacher.spec, teacher.directory)
    settings = resolve_settings(teacher, provenance, options)
    spec = create_student_spec(teacher.spec, settings)
    prepared = None
    has_decoding = settings.resolve_decoding() != DEFAULT_DECODING
    if data is not None or class_map is not None or has_decoding:
        prepared = open_model_data(
            teacher, data, class_map=class_map, decoding=settings, provenance=provenance
        )

    guidance = create_teacher_sampling(teacher.spec, settings, settings.max_scale)
    default_sampling = create_teacher_sampling(teacher.spec, settings, spec.sampling.w_distill)
    job_settings = dump_job_settings(settings)
    with lock_job("distill", workdir, teacher, job_settings, prepared, provenance) as job:
        stage = create_flow_map_stage(teacher, guidance, spec, settings)
        validator = StudentValidator(teacher, default_sampling, spec, workdir)
        interval = max(settings.steps // _VALIDATION_COUNT, _MIN_VALIDATION_INTERVAL)
        callback = Callback(min(interval, _MAX_VALIDATION_INTERVAL), validator.validate_state)
        state = run_job_stage(stage, workdir, None, settings, job.shuffle_version, [callback])
        weights = validator.select_weights(teacher.weights._replace(params=state.ema, guide=None))
        student = finish_job(workdir, teacher, spec, weights)
    logger.info(
        f"Saved the flow map to {workdir.root}. Its defaults are solver=flow_map, "
        f"steps={spec.sampling.steps} and w_distill={spec.sampling.w_distill:g}."
    )
    return student


def resolve_settings(
    teacher: Model, provenance: Provenance, options: dict[str, Any]
) -> DistillSettings:
    """Return the validated `options`, with defaults from the teacher's training and guidance."""
    defaults = _infer_training_options(teacher, provenance)
    if method := _select_method(teacher.spec):
        defaults["method"] = method
    elif "method" not in options:
        defaults["max_scale"] = 1
    if options.get("method", method) == "cfg" and teacher.spec.sampling.w_cfg != 1:
        defaults["cfg_interval"] = teacher.spec.sampling.cfg_interval
    settings = DistillSettings.parse_values(defaults | options, "option")

    if settings.max_scale > 1 and (reason := _find_method_error(teacher.spec, settings.method)):
        raise PGuideError(
            f"Cannot distill method={settings.method} with max_scale={settings.max_scale:g}. "
            f"{reason} To distill the unguided flow, set --max_scale=1."
        )
    if settings.min_scale > settings.max_scale:
        raise PGuideError(
            f"min_scale={settings.min_scale:g} exceeds max_scale={settings.max_scale:g}. "
            "Lower --min_scale, or raise --max_scale."
        )
    if "cfg_interval" in options and (settings.method != "cfg" or settings.max_scale == 1):
        raise PGuideError(
            f"cfg_interval has no effect with method={settings.method} and "
            f"max_scale={settings.max_scale:g}. Remove --cfg_interval."
        )
    guidance = create_teacher_sampling(teacher.spec, settings, settings.max_scale)
    guidance.check_compatibility(teacher.spec.capabilities)
    check_batch_size(settings.batch_size, "batch_size")
    return settings


def create_teacher_sampling(
    teacher: ModelSpec, settings: DistillSettings, scale: float
) -> SampleSettings:
    """Return the teacher's sampling settings that the student reproduces at `w_distill=scale`."""
    values = teacher.sampling.model_dump(
        include=_INHERITED_KEYS | {"shift", "time_grid", "cfg_channels"}
    )
    values["classifier_base"] = _select_classifier_base(teacher)
    values[settings.scale_name] = scale
    return SampleSettings(
        **values,
        solver="ab2",
        steps=max(teacher.sampling.steps, _MIN_TEACHER_STEPS),
        cfg_interval=settings.cfg_interval,
    )


def create_student_spec(teacher: ModelSpec, settings: DistillSettings) -> ModelSpec:
    """Return the spec of the flow map that `settings` distills from `teacher`."""
    defaults = teacher.sampling
    scale = getattr(defaults, settings.scale_name)
    # A scale that was chosen for one interval of t does not apply to another.
    if settings.method == "cfg" and defaults.cfg_interval != settings.cfg_interval:
        scale = 1
    if scale == 1 and defaults.w == 1:
        scale = _DEFAULT_SCALE
    sampling = SampleSettings(
        solver="flow_map",
        steps=_DEFAULT_SAMPLING_STEPS,
        w_distill=min(max(scale, settings.min_scale), settings.max_scale),
        **defaults.model_dump(include=_INHERITED_KEYS),
    )
    velocity_solver = defaults.model_dump(include=set(SolverSettings.model_fields))
    # An unconditional network has labels only through its classifier, but its student reads them.
    gains_labels = teacher.conditioning == "label_free" and settings.max_scale > 1
    return teacher.model_copy(
        update={
            "conditioning": "both" if gains_labels else teacher.conditioning,
            "guide": None,
            "is_flow_map": True,
            "min_w_distill": settings.min_scale,
            "max_w_distill": settings.max_scale,
            "sampling": sampling,
            "velocity_solver": SolverSettings(**velocity_solver),
        }
    )


def _check_teacher(spec: ModelSpec) -> None:
    if spec.is_distilled or spec.is_flow_map:
        raise PGuideError("This model is already distilled. Set --model to its teacher.")
    if spec.architecture.kind == "custom":
        raise PGuideError(
            "A custom network cannot be distilled, because w_distill is an input of the built-in "
            "networks' label embedding. Guide it with w_cfg, or run `pguide steer`."
        )


def _select_classifier_base(teacher: ModelSpec) -> str:
    return teacher.sampling.classifier_base if teacher.conditioning == "both" else "label"


def _find_method_error(teacher: ModelSpec, method: DistilledMethod) -> str | None:
    """Return why `teacher` does not support `method`, or None if it does."""
    if teacher.conditioning == "label_free" and method != "classifier":
        return "w_distill does not guide the null label, which is all that this network accepts."
    base = _select_classifier_base(teacher)
    return find_incompatibility(method, teacher.capabilities, classifier_base=base)


def _select_method(teacher: ModelSpec) -> DistilledMethod | None:
    """Return autoguidance, the method of the teacher's defaults, or the first supported one."""
    supported_methods = [
        name for name in get_args(DistilledMethod) if not _find_method_error(teacher, name)
    ]
    if "autoguidance" in supported_methods:  # A guide is only attached on request.
        return "autoguidance"
    active_methods = [
        name
        for name in supported_methods
        if getattr(teacher.sampling, METHODS[name].scale_names[0]) != 1
    ]
    return next(iter(active_methods + supported_methods), None)


def _infer_training_options(teacher: Model, provenance: Provenance) -> dict[str, Any]:
    """Derive default options from the teacher's training, where that is known."""
    training = provenance.model_dump()
    if provenance.learning_rate is None and teacher.history.commands:  # a standalone export
        training |= teacher.history.commands[0].get("train", {}).get("train", {})
    defaults = DistillSettings()
    batch_size = training["batch_size"] or defaults.batch_size
    options = {
        "batch_size": batch_size + -batch_size % jax.device_count(),  # rounded up to a multiple
        "microbatch": training["microbatch"],
        "optimizer": training["optimizer"],
    }
    if teacher.step:
        steps = max(teacher.step // STEPS_DIVISOR, min(teacher.step, _MIN_DEFAULT_STEPS))
        options["steps"] = min(steps, defaults.steps)
    if training["learning_rate"]:
        options["learning_rate"] = training["learning_rate"] / LEARNING_RATE_DIVISOR
    return options
