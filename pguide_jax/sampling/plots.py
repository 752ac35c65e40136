"""Plots of samples."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt8
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from pguide_jax.sampling.samples import Samples

_MAX_TRAJECTORIES = 64  # for each label


def plot_points(
    axes: Axes, samples: Samples, labels: Int[np.ndarray, " n"], names: Sequence[str]
) -> None:
    """Plot 2-D samples with one color for each label, over their first trajectories if any.

    Args:
        axes: The axes to plot on.
        samples: Points, (n, 2), from `Model.run`.
        labels: The label of each point, (n,).
        names: The name of each label, for a legend.
    """
    for label in np.unique(labels):
        color, has_label = f"C{label}", labels == label
        if samples.trajectory is not None:
            paths = samples.trajectory[has_label][:_MAX_TRAJECTORIES]
            axes.add_collection(LineCollection(list(paths), colors=color, alpha=0.25, lw=0.6))
            axes.scatter(
                paths[:, 0, 0], paths[:, 0, 1], s=7, facecolors="none", edgecolors="gray", lw=0.5
            )
        x, y = samples.images[has_label].T
        axes.scatter(x, y, s=5, color=color, lw=0, label=names[label], zorder=3)
    axes.set_aspect("equal")


def render_scatter_plot(
    samples: Samples, labels: Int[np.ndarray, " n"], names: Sequence[str]
) -> UInt8[np.ndarray, "h w 3"]:
    """Return the RGB pixels of a figure of `plot_points` with these arguments, and a legend."""
    figure = Figure((5.5, 4), layout="constrained")
    plot_points(figure.subplots(), samples, labels, names)
    figure.legend(title="label", loc="outside right upper", markerscale=3)
    return render_figure(figure)


def show_image(axes: Axes, image: UInt8[np.ndarray, "h w c"], title: str) -> None:
    """Show `image` under `title` on `axes`, without interpolation, ticks or frame."""
    axes.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="none")
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.set(xticks=[], yticks=[], frame_on=False)


def render_figure(figure: Figure) -> UInt8[np.ndarray, "h w 3"]:
    """Return the RGB pixels of `figure`. This uses no pyplot state and needs no display."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
