"""The paper's image figures: trajectories, a comparison of steering methods, and the prior."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Int
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure

from pguide_jax.data.transforms import to_pixels
from pguide_jax.sampling.autoencoder import Autoencoder
from pguide_jax.sampling.image_grid import create_image_grid
from pguide_jax.sampling.labels import NULL_NAME
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.options import UNGUIDED
from pguide_jax.sampling.plots import show_image

Labels = Int[np.ndarray, " n"]
# A model, and the arguments of `Model.sample` that differ from unguided sampling.
SamplingCall = tuple[Model, dict[str, Any]]
_MAX_CLASS_NAME_LENGTH = 14


def plot_trajectories(
    calls: Mapping[str, SamplingCall], labels: Labels, frame_count: int
) -> Figure:
    """Plot trajectories from t = 0 to 1, as in the paper's Figures 3, 4 and 7–9.

    Args:
        calls: The sampling call of each panel, by title.
        labels: The label of each row.
        frame_count: The number of times to show in each row.
    """
    figure, panels = _create_panels(calls, len(labels), frame_count)
    for axes, (title, (model, arguments)) in zip(panels, calls.items(), strict=True):
        samples = model.run(labels, **UNGUIDED | arguments, trajectory=frame_count)
        assert samples.trajectory is not None and samples.times is not None
        grid = create_image_grid(np.concatenate(list(samples.trajectory)), len(samples.times))
        show_image(axes, grid, f"{title}\n{samples.passes:g} passes")
        _set_grid_ticks(axes.xaxis, [f"{t:.2g}" for t in samples.times], model)
        axes.set_xlabel("t")
        if axes is panels[0]:
            _set_grid_ticks(axes.yaxis, _get_class_names(model, labels), model)
    return figure


def plot_comparison(calls: Mapping[str, SamplingCall], labels: Labels, column_count: int) -> Figure:
    """Plot the samples of several methods on shared noise, as in the paper's Figure 5.

    Args:
        calls: The sampling call of each panel, by title.
        labels: The label of each row.
        column_count: The number of samples in each row.
    """
    figure, panels = _create_panels(calls, len(labels), column_count)
    for axes, (title, (model, arguments)) in zip(panels, calls.items(), strict=True):
        images = model.sample(np.repeat(labels, column_count), **UNGUIDED | arguments)
        show_image(axes, create_image_grid(images, column_count), title)
        if axes is panels[0]:
            _set_grid_ticks(axes.yaxis, _get_class_names(model, labels), model)
    return figure


def plot_prior(model: Model, labels: Labels) -> Figure:
    """Return a figure of μ, μ − μ(null) and σ for `labels` and the null label.

    For a model of latents, the row of μ shows the decoded means.
    """
    labels = np.append(labels, [model.num_classes])
    mean, std = map(np.asarray, model.prior(labels))
    if model.spec.latents:
        mean_images = np.concatenate(list(Autoencoder(model.spec.latents).decode_chunks(mean)))
    else:
        mean_images = np.asarray(to_pixels(jnp.asarray(mean)))
    shift = (mean - mean[-1]).mean(axis=-1)

    figure = Figure((1.5 + 0.8 * max(len(labels), 6), 3.9), layout="constrained")
    mean_panel, *heatmap_panels = figure.subplots(3)
    show_image(mean_panel, create_image_grid(mean_images, len(labels)), "μ")
    mean_panel.set_anchor("E")  # as a colorbar anchors each heatmap, so that the columns align
    _set_grid_ticks(mean_panel.xaxis, _get_class_names(model, labels), model)
    max_shift = max(np.abs(shift).max(), 1e-6)
    heatmaps = (
        ("μ − μ(null), the direction of steering", shift, "RdBu_r", (-max_shift, max_shift)),
        ("σ", std.mean(axis=-1), "viridis", (0, std.max())),
    )
    title_suffix = " (mean over channels)" if mean.shape[-1] > 1 else ""
    for axes, (title, values, colormap, limits) in zip(heatmap_panels, heatmaps, strict=True):
        padded = np.pad(values, ((0, 0), (1, 1), (1, 1)), constant_values=np.nan)
        heatmap = axes.imshow(rearrange(padded, "n h w -> h (n w)"), colormap, clim=limits)
        axes.set_title(title + title_suffix, fontsize="medium")
        axes.set_axis_off()
        figure.colorbar(heatmap, aspect=8, pad=0.01)
    return figure


def _create_panels(
    calls: Mapping[str, SamplingCall], row_count: int, column_count: int
) -> tuple[Figure, list[Axes]]:
    image_size = next(iter(calls.values()))[0].spec.image_shape[0]
    image_inches = float(np.clip(image_size / 100, 0.45, 1.3))
    width = 1 + len(calls) * max(image_inches * column_count + 0.15, 2.6)
    figure = Figure((width, 1.1 + image_inches * row_count), layout="constrained")
    return figure, list(figure.subplots(1, len(calls), squeeze=False)[0])


def _get_class_names(model: Model, labels: Labels) -> list[str]:
    names = [*model.class_names, NULL_NAME]
    return [names[label][:_MAX_CLASS_NAME_LENGTH] for label in labels]


def _set_grid_ticks(axis: Axis, texts: list[str], model: Model) -> None:
    """Label each row or column of a result of `create_image_grid`."""
    cell_size = model.spec.image_shape[1 if isinstance(axis, XAxis) else 0] + 2
    axis.set_ticks(cell_size * (np.arange(len(texts)) + 0.5), texts, size="small", parse_math=False)
    axis.set_tick_params(length=0)
