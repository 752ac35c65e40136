"""The flags of each command. Those that are fields of a settings class are generated from it."""

import argparse
import textwrap
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import get_args

from pguide_jax.cli.settings_flags import (
    FlagGroup,
    add_flag,
    add_settings_flags,
    format_help,
    format_value,
)
from pguide_jax.config.analysis import DEFAULT_FIGURE_LABEL_COUNT, DiagnoseSettings, FigureSettings
from pguide_jax.config.architectures import ARCHITECTURES
from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.distillation import DistillSettings
from pguide_jax.config.editing import (
    DEFAULT_EDIT_STRENGTH,
    LIKELIHOOD_DEFAULTS,
    EditSettings,
    LikelihoodSettings,
)
from pguide_jax.config.evaluation import (
    DEFAULT_EVALUATE_METRICS,
    DEFAULT_RANKING_METRICS,
    DEFAULT_SAMPLE_COUNT,
    FID_SAMPLE_COUNT,
    TUNE_SAMPLE_COUNT,
    EvaluationSettings,
)
from pguide_jax.config.pretrained import DEFAULT_ENCODE_IMAGE_SIZE, DEFAULT_VAE, CheckpointFormat
from pguide_jax.config.sampling import (
    DEFAULT_IMAGES_PER_LABEL,
    SampleLayout,
    SampleSettings,
    SamplingPrecision,
)
from pguide_jax.config.schema import Schema
from pguide_jax.config.sweeps import GridSettings, SearchSettings
from pguide_jax.config.training import (
    DEFAULT_SEED,
    ClassifierSettings,
    DataSettings,
    Settings,
    SteerSettings,
)

_Parser = argparse.ArgumentParser

_MODEL_SOURCES = "A workdir, an export, or hf:OWNER/NAME[@REVISION]"
_VAE_SOURCES = "A Hugging Face repository or a directory with the VAE"
_NEW_DIRECTORY = "A new or empty directory"
_RESUMABLE_DIRECTORY = "A new directory, or that of an unfinished run of this command"
_SOLVER_FIELDS = ("steps", "solver", "shift", "time_grid", "sde_noise", "batch_size")
_GRID_AXES = (
    "methods",
    "w",
    "w_cfg",
    "w_distill",
    "w_classifier",
    "w_auto",
    "steps",
    "passes",
    "solver",
)
_SAMPLE_COUNT_DEFAULT = f"{DEFAULT_SAMPLE_COUNT}, or {FID_SAMPLE_COUNT} with inception"


def add_command_flags(parser: _Parser, command: str) -> None:
    """Add every flag of `command` to its `parser`."""
    _FLAG_ADDERS[command](parser)
    group = parser.add_argument_group("multiple hosts, which all run the same command")
    add_flag(
        group,
        "distributed",
        "Detect the cluster through Slurm, Open MPI or the TPU runtime",
        action="store_true",
    )
    add_flag(group, "coordinator", "The host of process 0, and a free port", metavar="HOST:PORT")
    add_flag(group, "processes", "The number of processes", type=int)
    add_flag(group, "process_id", "The index of this process, from 0", type=int)


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()  # The shell does not expand the ~ in --out=~/x.


def _list_fields(settings_class: type[Schema], exclude: Collection[str] = ()) -> list[str]:
    """Return the field names, except `exclude` and those of `DecodeSettings`."""
    excluded_names = {*exclude, *DecodeSettings.model_fields}
    return [name for name in settings_class.model_fields if name not in excluded_names]


def _add_model_flag(parser: _Parser) -> None:
    add_flag(parser, "model", _MODEL_SOURCES, required=True)


def _add_output_flag(parser: _Parser, description: str, *, required: bool = True) -> None:
    add_flag(parser, "out", description, type=_parse_path, required=required)


def _add_seed_flag(parser: _Parser) -> None:
    add_flag(parser, "seed", f"The seed of the noise (default: {DEFAULT_SEED})", type=int)


def _add_condition_flags(parser: _Parser, labels_description: str) -> None:
    group = parser.add_mutually_exclusive_group()
    add_flag(group, "labels", labels_description)
    description = "An .npy file of vectors in place of labels, for a vector-conditioned model"
    add_flag(group, "conditions", description, type=_parse_path)


def _add_guide_flag(group: FlagGroup) -> None:
    add_flag(group, "guide", "An earlier snapshot or a smaller model, for autoguidance")


def _add_loading_flags(group: FlagGroup) -> None:
    add_flag(group, "precision", "The dtype of matmuls", choices=get_args(SamplingPrecision))
    add_flag(group, "vae", _VAE_SOURCES)
    _add_guide_flag(group)


def _add_decoding_flags(
    parser: _Parser, names: Collection[str] = tuple(DecodeSettings.model_fields)
) -> None:
    group = parser.add_argument_group("ambiguous data (default: as in the model's training)")
    add_settings_flags(group, DecodeSettings, names)


def _add_data_flags(
    parser: _Parser,
    description: str = "The labeled real images (default: the model's training data)",
) -> None:
    add_flag(parser, "data", description)
    add_flag(
        parser,
        "class_map",
        'A JSON file that maps the data\'s classes to the model\'s: {"kitten": "cat"}',
        type=_parse_path,
    )
    _add_decoding_flags(parser)


def _add_sampler_flags(parser: _Parser) -> None:
    hidden_defaults = dict.fromkeys(SampleSettings.model_fields)
    group = parser.add_argument_group("guidance (default: the model's; a scale of 1 disables it)")
    guidance_fields = _list_fields(SampleSettings, exclude=_SOLVER_FIELDS)
    add_settings_flags(group, SampleSettings, guidance_fields, defaults=hidden_defaults)
    group = parser.add_argument_group("solver (default: the model's)")
    add_settings_flags(group, SampleSettings, _SOLVER_FIELDS, defaults=hidden_defaults)
    _add_loading_flags(group)


def _add_metric_flags(parser: _Parser, metrics: tuple[str, ...], sample_count: str) -> None:
    _add_data_flags(parser)
    add_settings_flags(
        parser.add_argument_group("metrics"),
        EvaluationSettings,
        _list_fields(EvaluationSettings, exclude=["class_map"]),
        defaults={"metrics": metrics, "num": sample_count},
    )


def _add_job_flags(parser: _Parser, settings_class: type[Schema]) -> None:
    _add_model_flag(parser)
    _add_output_flag(parser, _RESUMABLE_DIRECTORY)
    add_settings_flags(parser, settings_class, _list_fields(settings_class))


def _add_train_flags(parser: _Parser) -> None:
    add_flag(
        parser,
        "config",
        "A config file or a built-in name such as quickstart. FILE:STRING passes STRING to "
        "get_config",
        required=True,
    )
    add_flag(parser, "workdir", "The run's directory (default: runs/CONFIG_NAME)", type=_parse_path)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "\n".join(
        [
            "Override any key with --config.KEY=VALUE, as in --config.train.steps=1000, and a",
            "boolean also with --config.KEY or --noconfig.KEY. The config file's values replace",
            "the defaults below.\n",
            *(
                textwrap.fill(line, 80, initial_indent="  ", subsequent_indent="      ")
                for line in _describe_config_keys(Settings)
            ),
        ]
    )


def _describe_config_keys(settings_class: type[Schema], prefix: str = "") -> Iterator[str]:
    for name, field in settings_class.model_fields.items():
        if name == "model":
            for kind, backbone in ARCHITECTURES.items():
                defaults = backbone().model_dump(exclude={"kind"})
                pairs = (f"{key}={format_value(value)}" for key, value in defaults.items())
                yield f"model.kind={kind}: {' '.join(pairs)}"
        elif isinstance(field.default, Schema):
            yield from _describe_config_keys(type(field.default), f"{name}.")
        else:
            yield f"{prefix}{name}: {format_help(field, field.default)}"


def _add_sample_flags(parser: _Parser) -> None:
    _add_model_flag(parser)
    _add_condition_flags(
        parser, "Class names or indices, as in 3,cat; null is no class (default: all)"
    )
    add_flag(
        parser,
        "num",
        "The total number of images, cycling through the labels "
        f"(default: {DEFAULT_IMAGES_PER_LABEL} per label, or 1 per vector)",
        type=int,
    )
    _add_seed_flag(parser)
    add_flag(parser, "noise", "Initial noise: an .npz from `pguide invert`", type=_parse_path)
    add_flag(
        parser,
        "trajectory",
        "Write each image's trajectory, at every step or in FRAMES frames",
        type=int,
        nargs="?",
        const=True,
        metavar="FRAMES",
    )
    _add_output_flag(
        parser, "A .png grid, an .npz or a new directory (default: samples.png)", required=False
    )
    add_flag(
        parser,
        "layout",
        "The layout of a directory; torchvision's ImageFolder reads class_directories "
        "(default: flat)",
        choices=get_args(SampleLayout),
    )
    add_flag(parser, "overwrite", "Replace the .png or .npz at --out", action="store_true")
    _add_sampler_flags(parser)


def _add_image_flags(parser: _Parser) -> None:
    _add_model_flag(parser)
    add_flag(
        parser,
        "images",
        "Image files, or one .npz from `pguide sample`",
        type=_parse_path,
        nargs="+",
        required=True,
    )
    _add_condition_flags(parser, "One class per image, or one for all (default: those in the .npz)")
    add_flag(parser, "overwrite", "Replace the file at --out", action="store_true")
    _add_decoding_flags(parser, ["white_level", "background"])


def _add_invert_flags(parser: _Parser) -> None:
    _add_image_flags(parser)
    add_flag(parser, "clip", "Clip the noise to this magnitude, such as 2 for editing", type=float)
    _add_output_flag(parser, "The .npz to write")
    _add_sampler_flags(parser)


def _add_edit_flags(parser: _Parser, strength: float = DEFAULT_EDIT_STRENGTH) -> None:
    _add_image_flags(parser)
    add_settings_flags(parser, EditSettings, ["strength"], defaults={"strength": strength})
    parser.set_defaults(strength=strength, masks=None)
    _add_seed_flag(parser)
    _add_output_flag(parser, "A .png grid, an .npz or a new directory")
    _add_sampler_flags(parser)


def _add_inpaint_flags(parser: _Parser) -> None:
    _add_edit_flags(parser, strength=1)
    add_flag(
        parser,
        "masks",
        "One image file per image, or one for all, that is white where pixels are generated",
        type=_parse_path,
        nargs="+",
        required=True,
    )


def _add_likelihood_flags(parser: _Parser) -> None:
    _add_image_flags(parser)
    add_settings_flags(parser, LikelihoodSettings, ["probes"])
    _add_seed_flag(parser)
    _add_output_flag(parser, "An .npz for the value of each image", required=False)
    names = "steps", "solver", "shift", "time_grid", "w", "w_cfg", "w_distill"
    defaults = LIKELIHOOD_DEFAULTS.model_dump()
    add_settings_flags(parser, SampleSettings, names, defaults=defaults)
    add_settings_flags(parser, SampleSettings, ["batch_size"], defaults={"batch_size": None})


def _add_evaluate_flags(parser: _Parser) -> None:
    inputs = parser.add_mutually_exclusive_group(required=True)
    add_flag(inputs, "model", _MODEL_SOURCES)
    add_flag(inputs, "samples", "An .npz, or a directory of PNG files", type=_parse_path)
    _add_output_flag(
        parser, "A new directory (default: evaluation, then evaluation-2, ...)", required=False
    )
    _add_seed_flag(parser)
    _add_metric_flags(
        parser, DEFAULT_EVALUATE_METRICS, f"{_SAMPLE_COUNT_DEFAULT}; all of --samples"
    )
    _add_sampler_flags(parser)


def _add_sweep_flags(parser: _Parser) -> None:
    add_flag(parser, "model", "One or more models", nargs="+", action="extend", required=True)
    _add_output_flag(parser, "A new directory, or that of a sweep to resume or extend")
    _add_metric_flags(parser, DEFAULT_RANKING_METRICS, _SAMPLE_COUNT_DEFAULT)
    add_settings_flags(parser.add_argument_group("grid axes"), GridSettings, _GRID_AXES)
    group = parser.add_argument_group("shared by all grid points")
    add_settings_flags(group, GridSettings, _list_fields(GridSettings, exclude=_GRID_AXES))
    _add_loading_flags(group)


def _add_tune_flags(parser: _Parser) -> None:
    _add_job_flags(parser, SearchSettings)
    _add_guide_flag(parser)
    _add_metric_flags(parser, DEFAULT_RANKING_METRICS, f"{TUNE_SAMPLE_COUNT} per setting")


def _add_figures_flags(parser: _Parser) -> None:
    _add_model_flag(parser)
    _add_output_flag(parser, _NEW_DIRECTORY)
    add_flag(parser, "baseline", "A model of the same data to compare with")
    add_flag(
        parser,
        "labels",
        f"Class names or indices (default: the first {DEFAULT_FIGURE_LABEL_COUNT})",
    )
    add_settings_flags(parser, FigureSettings, FigureSettings.model_fields)


def _add_steer_flags(parser: _Parser) -> None:
    _add_job_flags(parser, SteerSettings)
    _add_data_flags(parser)


def _add_distill_flags(parser: _Parser) -> None:
    _add_job_flags(parser, DistillSettings)
    _add_guide_flag(parser)
    _add_data_flags(parser, "Images to record for later commands; distillation reads none")


def _add_classifier_flags(parser: _Parser) -> None:
    _add_job_flags(parser, ClassifierSettings)
    _add_data_flags(parser)


def _add_diagnose_flags(parser: _Parser) -> None:
    _add_model_flag(parser)
    add_flag(parser, "baseline", "A model of the same data that provides the CFG field")
    _add_output_flag(parser, "A new directory for the complete table and a plot", required=False)
    add_settings_flags(parser, DiagnoseSettings, DiagnoseSettings.model_fields)


def _add_export_flags(parser: _Parser) -> None:
    _add_model_flag(parser)
    _add_guide_flag(parser)
    _add_output_flag(parser, _NEW_DIRECTORY)
    add_flag(
        parser, "compiled", "Add the serialized sampler, which needs only JAX", action="store_true"
    )
    add_flag(
        parser, "scores", "The --out of `pguide evaluate`, for the model card", type=_parse_path
    )


def _add_encode_flags(parser: _Parser) -> None:
    add_flag(
        parser, "data", "Images: a path, hf:OWNER/NAME, tfds:NAME or a dataset name", required=True
    )
    _add_output_flag(parser, _RESUMABLE_DIRECTORY)
    add_settings_flags(
        parser, DataSettings, ["image_size"], defaults={"image_size": DEFAULT_ENCODE_IMAGE_SIZE}
    )
    add_flag(parser, "vae", f"{_VAE_SOURCES} (default: {DEFAULT_VAE})")
    group = parser.add_argument_group("ambiguous data (default: inferred from the files)")
    add_settings_flags(group, DecodeSettings, DecodeSettings.model_fields)


def _add_import_flags(parser: _Parser) -> None:
    add_flag(
        parser,
        "checkpoint",
        "A .pth, .pt or .safetensors file, a diffusers directory, or hf:OWNER/NAME[/FILE]",
        type=_parse_path,
        required=True,
    )
    add_flag(
        parser,
        "format",
        "The project that wrote the checkpoint",
        choices=get_args(CheckpointFormat),
        required=True,
    )
    _add_output_flag(parser, _NEW_DIRECTORY)
    add_flag(parser, "class_names", "A text file with one name per line", type=_parse_path)
    add_flag(parser, "num_classes", "The class count of a DiT without a null label", type=int)
    add_flag(parser, "heads", "The attention head count of a DiT of an unpublished size", type=int)
    add_flag(
        parser, "vae", f"{_VAE_SOURCES} (default: {DEFAULT_VAE}); for lightningdit, a VA-VAE's file"
    )
    add_flag(parser, "latent_stats", "LightningDiT's latents_stats.pt (default: beside the VAE)")


_FLAG_ADDERS: dict[str, Callable[[_Parser], None]] = {
    "train": _add_train_flags,
    "sample": _add_sample_flags,
    "steer": _add_steer_flags,
    "distill": _add_distill_flags,
    "tune": _add_tune_flags,
    "evaluate": _add_evaluate_flags,
    "sweep": _add_sweep_flags,
    "figures": _add_figures_flags,
    "invert": _add_invert_flags,
    "edit": _add_edit_flags,
    "inpaint": _add_inpaint_flags,
    "likelihood": _add_likelihood_flags,
    "classifier": _add_classifier_flags,
    "diagnose": _add_diagnose_flags,
    "export": _add_export_flags,
    "encode": _add_encode_flags,
    "import": _add_import_flags,
}
