"""The `figures` command: write those of the paper's figures that apply to a model."""

import os
from pathlib import Path
from typing import Any

from pguide_jax.config.analysis import DEFAULT_FIGURE_LABEL_COUNT, FigureSettings
from pguide_jax.config.methods import METHODS, list_basic_methods
from pguide_jax.errors import PGuideError
from pguide_jax.io.atomic import check_new_directory, write_atomically
from pguide_jax.io.console import logger
from pguide_jax.sampling.labels import Labels, resolve_labels
from pguide_jax.sampling.model import Model, resolve_model
from pguide_jax.sampling.options import UNGUIDED, SamplingOptions
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.visualization import figures
from pguide_jax.visualization.figure_files import write_figure
from pguide_jax.workflows.model_data import check_same_data

_MAX_LABEL_COUNT = 50
_SOLVER_OPTIONS = {"steps", "solver", "shift", "time_grid"}


def draw_figures(
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    baseline: Model | str | os.PathLike[str] | None = None,
    labels: Labels | None = None,
    **options: Any,
) -> Path:
    """Write `trajectories` and, for a learned prior, `steering` and `prior`, as PNG and PDF.

    Args:
        model: A model or its directory.
        out: A new or empty output directory.
        baseline: A model of the same data, whose unguided trajectories get their own panel.
        labels: The classes to show. The default is the first ten.
        **options: `w`, the scale of the model's best guidance method (distillation, else prior
            steering, else CFG); `frames`, the number of states in a trajectory; and `steps`,
            `solver` and `seed`.

    Returns:
        The output directory.
    """
    settings = FigureSettings.parse_values(options, "option")
    output_directory = Path(out).expanduser()
    check_new_directory(output_directory)
    model = resolve_model(model)
    spec = model.spec
    spec.require_classes("`pguide figures`")
    if spec.generates_points:
        raise PGuideError(
            "The model generates points, not images. Plot them with `pguide sample --trajectory`."
        )
    if labels is None:
        labels = range(min(model.num_classes, DEFAULT_FIGURE_LABEL_COUNT))
    indices = resolve_labels(labels, spec.class_names)
    if len(indices) > _MAX_LABEL_COUNT:
        raise PGuideError(f"labels has {len(indices)} entries. The limit is {_MAX_LABEL_COUNT}.")

    arguments = spec.sampling.model_dump(include=_SOLVER_OPTIONS)
    arguments |= settings.model_dump(include={"steps", "solver", "seed"}, exclude_none=True)
    arguments["w_distill"] = spec.min_w_distill
    # Validate the solver first, because no method is compatible with an invalid one.
    SamplingOptions.resolve_arguments(spec, UNGUIDED | arguments)
    calls = _create_guidance_calls(model, arguments, settings)
    if baseline is not None:
        calls = _create_baseline_call(resolve_model(baseline), spec, arguments) | calls

    plots = {"trajectories": figures.plot_trajectories(calls, indices, settings.frames)}
    if spec.prior_kind != "standard":
        calls = {
            f"{method.title}, w = {settings.w:g}": (
                model,
                {**arguments, "w": settings.w, **method.fixed_options},
            )
            for method in (METHODS["pguide"], METHODS["distribution_level"])
        }
        plots["steering"] = figures.plot_comparison(calls, indices, settings.frames)
        plots["prior"] = figures.plot_prior(model, indices)

    def write_figures(directory: Path) -> None:
        directory.mkdir()
        for name, figure in plots.items():
            write_figure(directory / name, figure)

    output_directory = write_atomically(output_directory, write_figures)
    logger.info(f"Figures: {', '.join(plots)} in {output_directory}")
    return output_directory


def _create_guidance_calls(
    model: Model, arguments: dict[str, Any], settings: FigureSettings
) -> dict[str, figures.SamplingCall]:
    """Return the panels of the model's best method, at its lowest scale and at `settings.w`."""
    spec, has_explicit_scale = model.spec, "w" in settings.model_fields_set
    methods = list_basic_methods(spec.capabilities, arguments["solver"])
    if not methods:
        if has_explicit_scale:
            raise PGuideError(
                f"w={settings.w:g} has no effect: this model has neither steering nor CFG. "
                "Remove it, or add steering with `pguide steer`."
            )
        return {METHODS["unguided"].title: (model, arguments)}
    guided_scale = settings.w
    if spec.is_flow_map and spec.is_distilled and not has_explicit_scale:
        guided_scale = spec.clip_w_distill(settings.w)
    method = methods[0]
    return {
        f"{method.title}, w = {scale:g}": (model, arguments | {method.scale_names[0]: scale})
        for scale in (spec.min_w_distill, guided_scale)
    }


def _create_baseline_call(
    baseline: Model, spec: ModelSpec, arguments: dict[str, Any]
) -> dict[str, figures.SamplingCall]:
    """Return the unguided panel of `baseline`, which is compared with a model of `spec`."""
    check_same_data(spec, baseline.spec, "The baseline")
    arguments = arguments | {"w_distill": baseline.spec.min_w_distill}
    if arguments["solver"] == "flow_map" and not baseline.spec.is_flow_map:
        arguments |= baseline.spec.sampling.model_dump(include=_SOLVER_OPTIONS)
    return {f"Baseline, {baseline.spec.prior_kind} prior": (baseline, arguments)}
