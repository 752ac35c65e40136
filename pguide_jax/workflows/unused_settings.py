"""Detection of config keys that have no effect on a training run."""

from collections.abc import Collection, Iterator
from typing import Any

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.sampling import LABEL_SCALES
from pguide_jax.config.schema import flatten_mapping
from pguide_jax.config.training import LogSettings, PriorSettings, Settings
from pguide_jax.data.registry import find_latent_manifest
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.storage.workdir import Workdir
from pguide_jax.storage.workdir_records import Run
from pguide_jax.workflows.plan import RunPlan

# Configs preset these keys for variants that one other key selects, as in
# `--config=cifar10 --config.prior.kind=standard`, so an unused value in a config is no error.
_PRESET_PREFIXES = ("prior.", "data.", "log.held_out_", "log.preview_", "train.label_dropout")

_Reasons = Iterator[tuple[str, str]]


def check_unused_settings(plan: RunPlan, workdir: Workdir, explicit_keys: Collection[str]) -> None:
    """Reject config keys that would have no effect on this run.

    An unused preset only causes a warning, and so does a value that the run in `workdir` already
    has, since such a run must be able to resume.

    Args:
        plan: The run's settings, data and model.
        workdir: The directory of the run, which may not exist yet.
        explicit_keys: The dotted keys that were set on the command line.

    Raises:
        PGuideError: If a key is unused. The message names each such key, its value and the cause.
    """
    values = _flatten_settings(plan.run.settings)
    has_checkpoint = workdir.find_checkpoint_step() or workdir.find_checkpoint_step("prior")
    stored_values = (
        _flatten_settings(Run.read_json(workdir.root).settings) if has_checkpoint else {}
    )
    errors, warnings = [], []
    for key, reason in _find_unused_keys(plan, explicit_keys).items():
        is_preset = key.startswith(_PRESET_PREFIXES) and key not in explicit_keys
        message = f"{key}={values[key]!r} has no effect: {reason}."
        if is_preset or stored_values.get(key) == values[key]:
            warnings.append(message)
        else:
            errors.append(message)
    if errors:
        raise PGuideError(f"{' '.join(errors)} Change or remove the setting.")
    for warning in warnings:
        logger.warning(warning)


def _flatten_settings(settings: Settings) -> dict[str, Any]:
    return dict(flatten_mapping(settings.model_dump()))


def _find_unused_keys(plan: RunPlan, explicit_keys: Collection[str]) -> dict[str, str]:
    """Return the reason why each key that differs from its default has no effect."""
    settings = plan.run.settings
    values, defaults = _flatten_settings(settings), _flatten_settings(Settings())
    candidates = (
        *_find_prior_keys(settings),
        *_find_guidance_keys(settings),
        *_find_log_keys(settings.log),
        *_find_data_keys(plan),
    )
    reasons = {key: reason for key, reason in candidates if values[key] != defaults[key]}
    # Training logs these replacements itself if the values come from a config file.
    reasons |= {key: reason for key, reason in _find_replaced_keys(plan) if key in explicit_keys}
    architecture = plan.run.model.architecture
    if not settings.train.init_from:
        unused_fields = architecture.find_unused_fields(plan.run.model.shape)
        reasons |= {f"model.{name}": reason for name, reason in unused_fields.items()}
    return reasons


def _assign_reason(section: str, names: Collection[str], reason: str) -> _Reasons:
    return ((f"{section}.{name}", reason) for name in names)


def _find_prior_keys(settings: Settings) -> _Reasons:
    prior = settings.prior
    if prior.kind == "standard":
        names = [name for name in PriorSettings.model_fields if name != "kind"]
        yield from _assign_reason("prior", names, "prior.kind is 'standard', which is not fitted")
        return
    if prior.kind == "mean":
        yield "prior.min_std", "prior.kind is 'mean', which fixes σ at 1"
    if prior.fit != "network":
        names = ["widths", "steps", "batch_size", "learning_rate"]
        yield from _assign_reason("prior", names, "it needs prior.fit='network'")


def _find_guidance_keys(settings: Settings) -> _Reasons:
    """Yield the keys that stay unused whichever scales are later passed to the model."""
    if settings.train.label_free and not settings.baseline:
        yield "train.label_dropout", "train.label_free replaces every label"
    if settings.prior.kind != "gaussian":
        names = ["mean_only", "distribution_level"]
        yield from _assign_reason("sample", names, "it needs prior.kind='gaussian'")
    if settings.prior.kind != "standard":
        yield "sample.classifier_base", "classifier guidance needs prior.kind='standard'"
    if settings.train.conditioning != "both":
        names = ["cfg_interval", "cfg_channels", "cfg_zero_star", "zero_steps"]
        reason = "CFG needs train.label_dropout > 0 and train.label_free=False"
        yield from _assign_reason("sample", names, reason)


def _find_log_keys(log: LogSettings) -> _Reasons:
    if not log.held_out_every:
        yield "log.held_out_batches", "log.held_out_every is 0"
    if not log.score_every:
        names = [name for name in LogSettings.model_fields if name.startswith("score_")]
        yield from _assign_reason("log", names, "log.score_every is 0")
        return
    if "classifier" not in log.score_metrics:
        yield "log.score_classifier", "log.score_metrics does not include 'classifier'"
    if set(log.score_metrics) == {"memorisation"}:
        yield "log.score_num_reference", "'memorisation' always reads the complete training split"


def _find_data_keys(plan: RunPlan) -> _Reasons:
    settings = plan.run.settings
    if not plan.data.dataset.held_out:
        reason = "data.source has no held-out split"
        if settings.log.held_out_every:
            yield "log.held_out_every", reason
        yield "log.held_out_batches", reason
    if plan.run.model.vectors:
        yield "prior.min_class_size", "the data has vectors in place of classes"
    if plan.run.model.generates_points:
        for key in ("data.image_size", "data.channels", "log.preview_rows"):
            yield key, "data.source holds points"
    elif find_latent_manifest(settings.data.source):
        yield "data.channels", "data.source is a latent cache"
    if not settings.log.score_data:  # Those images are decoded with the same settings.
        unused = DecodeSettings.model_fields.keys() - plan.data.dataset.used_settings
        yield from _assign_reason("data", sorted(unused), "it applies to no file of data.source")


def _find_replaced_keys(plan: RunPlan) -> _Reasons:
    """Yield the keys for which the run uses another value than the config's."""
    settings, spec = plan.run.settings, plan.run.model
    if not spec.capabilities.has_labels:
        names = [name for name in LABEL_SCALES if getattr(settings.sample, name) != 1]
        yield from _assign_reason("sample", names, "the data has no labels to guide toward")
    elif spec.sampling.w != settings.sample.w:
        yield "sample.w", "prior.kind is 'standard', which cannot be steered"
    if spec.latents and plan.data.image_size != settings.data.image_size:
        yield (
            "data.image_size",
            f"data.source holds latents of images of size {plan.data.image_size}",
        )
    if settings.train.init_from:
        inherited = spec.architecture.model_dump()
        names = [name for name, value in settings.model if inherited.get(name) != value]
        yield from _assign_reason("model", names, "the architecture is that of train.init_from")
