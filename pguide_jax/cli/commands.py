"""The library call that each command makes with its parsed flags."""

import argparse
from pathlib import Path
from typing import Any

import pguide_jax
from pguide_jax.config.analysis import DiagnoseSettings, FigureSettings
from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.distillation import DistillSettings
from pguide_jax.config.evaluation import EvaluationSettings
from pguide_jax.config.loading import derive_run_name, load_config
from pguide_jax.config.overrides import apply_overrides, remove_indices
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.config.sweeps import GridSettings, SearchSettings
from pguide_jax.config.training import ClassifierSettings, SteerSettings
from pguide_jax.errors import PGuideError
from pguide_jax.io.atomic import find_unused_path
from pguide_jax.io.console import logger
from pguide_jax.sampling.labels import Labels
from pguide_jax.workflows.edit import edit_to_disk
from pguide_jax.workflows.image_inputs import read_vector_file
from pguide_jax.workflows.invert import invert_to_disk
from pguide_jax.workflows.likelihood import report_likelihood
from pguide_jax.workflows.sample import sample_to_disk

_LOADING_FLAGS = "precision", "vae", "guide"


def run_train(args: argparse.Namespace) -> None:
    """Run `pguide train` with the flags in `args`."""
    config = apply_overrides(load_config(args.config), args.overrides)
    workdir = args.workdir or Path("runs") / derive_run_name(args.config)
    pguide_jax.train(config, workdir, explicit_keys=set(map(remove_indices, args.overrides)))


def run_sample(args: argparse.Namespace) -> None:
    """Run `pguide sample` with the flags in `args`."""
    model = _load_sampling_model(args)
    options = _get_explicit_options(args, "seed", "trajectory", *SampleSettings.model_fields)
    labels = _read_conditions(args, model)
    output_path = sample_to_disk(
        model, args.out, labels, args.num, args.overwrite, args.noise, layout=args.layout, **options
    )
    logger.info(f"Samples: {output_path}")


def run_evaluate(args: argparse.Namespace) -> None:
    """Run `pguide evaluate` with the flags in `args`."""
    options = _get_explicit_options(
        args, "data", "seed", *EvaluationSettings.model_fields, *SampleSettings.model_fields
    )
    output_path = args.out or find_unused_path(Path("evaluation"))
    if args.samples:
        # Forwarded so that `evaluate` rejects them.
        options |= _get_explicit_options(args, *_LOADING_FLAGS)
        pguide_jax.evaluate(out=output_path, samples=args.samples, **options)
        return
    if args.model.lower().endswith(".npz"):
        raise PGuideError(
            f"--model={args.model} is not a model. Pass existing images as --samples."
        )
    model = _load_sampling_model(args)
    pguide_jax.evaluate(model, output_path, **options)


def run_sweep(args: argparse.Namespace) -> None:
    """Run `pguide sweep` with the flags in `args`."""
    models = [
        pguide_jax.load(path, **_get_explicit_options(args, *_LOADING_FLAGS)) for path in args.model
    ]
    options = _get_explicit_options(
        args, "data", *GridSettings.model_fields, *EvaluationSettings.model_fields
    )
    pguide_jax.sweep(models, args.out, **options)


def run_figures(args: argparse.Namespace) -> None:
    """Run `pguide figures` with the flags in `args`."""
    model = pguide_jax.load(args.model)
    options = _get_explicit_options(args, "baseline", *FigureSettings.model_fields)
    pguide_jax.draw_figures(model, args.out, labels=_parse_labels(args.labels, model), **options)


def run_invert(args: argparse.Namespace) -> None:
    """Run `pguide invert` with the flags in `args`."""
    model = _load_sampling_model(args)
    options = _get_explicit_options(
        args, "clip", "white_level", "background", *SampleSettings.model_fields
    )
    labels = _read_conditions(args, model)
    output_path = invert_to_disk(model, args.images, labels, args.out, args.overwrite, **options)
    logger.info(
        f"Noise: {output_path}. Pass it to `pguide sample --noise`, with the same sampling flags."
    )


def run_edit(args: argparse.Namespace) -> None:
    """Run `pguide edit` or `pguide inpaint` with the flags in `args`."""
    model = _load_sampling_model(args)
    options = _get_explicit_options(
        args, "strength", "seed", "white_level", "background", *SampleSettings.model_fields
    )
    labels = _read_conditions(args, model)
    output_path = edit_to_disk(
        model, args.images, args.masks, labels, args.out, args.overwrite, **options
    )
    logger.info(f"Images: {output_path}")


def run_likelihood(args: argparse.Namespace) -> None:
    """Run `pguide likelihood` with the flags in `args`."""
    model = pguide_jax.load(args.model)
    names = "probes", "seed", "white_level", "background", *SampleSettings.model_fields
    options = _get_explicit_options(args, *(name for name in names if name in args))
    labels = _read_conditions(args, model)
    report_likelihood(model, args.images, labels, args.out, args.overwrite, **options)


def run_classifier(args: argparse.Namespace) -> None:
    """Run `pguide classifier` with the flags in `args`."""
    options = _get_explicit_options(args, "data", "class_map", *ClassifierSettings.model_fields)
    pguide_jax.train_classifier(args.model, args.out, **options)


def run_steer(args: argparse.Namespace) -> None:
    """Run `pguide steer` with the flags in `args`."""
    options = _get_explicit_options(args, "data", "class_map", *SteerSettings.model_fields)
    pguide_jax.steer(args.model, args.out, **options)


def run_distill(args: argparse.Namespace) -> None:
    """Run `pguide distill` with the flags in `args`."""
    options = _get_explicit_options(args, "data", "class_map", *DistillSettings.model_fields)
    pguide_jax.distill(pguide_jax.load(args.model, guide=args.guide), args.out, **options)


def run_tune(args: argparse.Namespace) -> None:
    """Run `pguide tune` with the flags in `args`."""
    options = _get_explicit_options(
        args, "data", *SearchSettings.model_fields, *EvaluationSettings.model_fields
    )
    pguide_jax.tune(pguide_jax.load(args.model, guide=args.guide), args.out, **options)


def run_diagnose(args: argparse.Namespace) -> None:
    """Run `pguide diagnose` with the flags in `args`."""
    options = _get_explicit_options(args, "baseline", *DiagnoseSettings.model_fields)
    pguide_jax.diagnose(args.model, args.out, **options)


def run_export(args: argparse.Namespace) -> None:
    """Run `pguide export` with the flags in `args`."""
    model = pguide_jax.load(args.model, guide=args.guide)
    output_path = model.export(args.out, compiled=args.compiled, scores=args.scores)
    logger.info(f"Exported step {model.step:,} to {output_path}")


def run_encode(args: argparse.Namespace) -> None:
    """Run `pguide encode` with the flags in `args`."""
    options = _get_explicit_options(args, "image_size", "vae", *DecodeSettings.model_fields)
    pguide_jax.encode(args.data, args.out, **options)


def run_import(args: argparse.Namespace) -> None:
    """Run `pguide import` with the flags in `args`."""
    options = _get_explicit_options(
        args, "class_names", "num_classes", "heads", "vae", "latent_stats"
    )
    pguide_jax.import_checkpoint(args.checkpoint, args.format, args.out, **options)


def _load_sampling_model(args: argparse.Namespace) -> pguide_jax.Model:
    model = pguide_jax.load(args.model, **_get_explicit_options(args, *_LOADING_FLAGS))
    if args.guide and args.w_auto is None and model.spec.sampling.w_auto == 1:
        raise PGuideError("--guide has no effect without --w_auto. Set that too, such as to 1.5.")
    return model


def _read_conditions(args: argparse.Namespace, model: pguide_jax.Model) -> Labels | None:
    if args.conditions:
        return read_vector_file(args.conditions, model)
    return _parse_labels(args.labels, model)


def _parse_labels(text: str | None, model: pguide_jax.Model) -> list[str] | None:
    if text is None:
        return None
    # A class name may contain a comma.
    return [text] if text in model.class_names else [name.strip() for name in text.split(",")]


def _get_explicit_options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


COMMANDS = {
    "train": run_train,
    "sample": run_sample,
    "steer": run_steer,
    "distill": run_distill,
    "tune": run_tune,
    "evaluate": run_evaluate,
    "sweep": run_sweep,
    "figures": run_figures,
    "invert": run_invert,
    "edit": run_edit,
    "inpaint": run_edit,
    "likelihood": run_likelihood,
    "classifier": run_classifier,
    "diagnose": run_diagnose,
    "export": run_export,
    "encode": run_encode,
    "import": run_import,
}
