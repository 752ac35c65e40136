"""The paper's Figure 2: trajectories of CFG and of P-Guide in the plane."""

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from pguide_jax.sampling.model import Model
from pguide_jax.sampling.plots import plot_points

_SCALES = (1.0, 1.5, 2.0)
_POINT_COUNT = 512


def plot_toy_guidance(model: Model, baseline: Model, data: Float[np.ndarray, "n 2"]) -> Figure:
    """Plot a column for each guidance scale and a row for each supported method, on shared noise.

    Args:
        model: The model whose prior is steered. With the standard prior, only CFG is plotted.
        baseline: The model that is guided by CFG.
        data: Real points, which are plotted in grey.
    """
    rows: list[tuple[str, Model, str, dict[str, Any]]] = [("CFG", baseline, "w_cfg", {})]
    if model.spec.prior_kind != "standard":
        if model.spec.conditioning != "label_free":
            rows.append(("P-Guide, labelled field", model, "w", {"label_free": False}))
        if model.spec.conditioning != "labels":
            rows.append(("P-Guide, label-free field", model, "w", {"label_free": True}))

    labels = np.arange(_POINT_COUNT) % model.num_classes
    figure = Figure((10, 0.6 + 2.05 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(_SCALES), sharex=True, sharey=True, squeeze=False)
    for panels, (method, row_model, scale_name, options) in zip(grid, rows, strict=True):
        panels[0].set_ylabel(method)
        for axes, w in zip(panels, _SCALES, strict=True):
            unguided: dict[str, Any] = {"w": 1, "w_cfg": 1, "sde_noise": 0}
            arguments = unguided | options | {scale_name: w}
            samples = row_model.run(labels, seed=0, trajectory=True, **arguments)
            axes.scatter(data[:, 0], data[:, 1], s=9, color="0.8", lw=0)
            plot_points(axes, samples, labels, model.class_names)
            axes.set_title(f"w = {w:g}, {samples.passes:g} passes", fontsize="medium")
    figure.supxlabel("Circles: t = 0. Coloured dots: t = 1. Grey: the data.", fontsize="medium")
    return figure
