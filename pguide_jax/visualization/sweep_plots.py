"""Plots of a sweep. A series has the same colour in all of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pguide_jax.config.methods import METHODS
from pguide_jax.evaluation.results import DISTANCES, METRIC_TITLES
from pguide_jax.sampling.image_grid import Image
from pguide_jax.sampling.plots import show_image
from pguide_jax.sweeps.grid import Point, get_scale_names
from pguide_jax.sweeps.results import SOLVER_TITLES, PointResult, Sweep

_MARKERS = "os^Dv<>PX*"
_LINE_STYLES = ("-", "--", ":", "-.")
_COLOR_COUNT = 10
_PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_ROW_HEIGHT, _CHARACTER_WIDTH = 3.5, 3.0, 0.21, 0.075  # inches
_MIN_LOG_AXIS_RATIO = 8
_RING_STYLE: dict[str, Any] = {"marker": "o", "ms": 10, "mfc": "none", "mec": "0.5", "ls": ""}
_HELD_OUT_STYLE: dict[str, Any] = {"color": "0.4", "ls": "--", "lw": 1}


def plot_metrics_by_scale(sweep: Sweep) -> Figure:
    """Plot each curve's metrics against its scale, on the shared noise only."""
    plot = _SweepPlot(sweep, [("scale", name) for name in _list_quality_metrics(sweep)])
    plot.add_scale_curves()
    return plot.finalize_figure()


def plot_tradeoffs(sweep: Sweep) -> Figure:
    """Plot distance against accuracy, and precision against recall, as the scale varies."""
    fidelity_name = "accuracy" if "accuracy" in sweep.metric_names else "inception_score"
    name_pairs = [(fidelity_name, name) for name in DISTANCES]
    name_pairs.append((_get_metric_name(sweep, "recall"), _get_metric_name(sweep, "precision")))
    plot = _SweepPlot(sweep, name_pairs)
    plot.add_scale_curves()
    plot.mark_lowest_scales()
    return plot.finalize_figure()


def plot_metrics_by_passes(sweep: Sweep) -> Figure:
    """Plot each series at its best scale for each cost, with the error bars of the repeats."""
    plot = _SweepPlot(sweep, [("passes", name) for name in _list_quality_metrics(sweep)])
    best_results = sorted(sweep.best(), key=lambda result: _get_value(result, "passes"))
    for index, (label, style) in enumerate(plot.styles.items()):
        style["marker"] = _MARKERS[index % len(_MARKERS)]
        curve = [result for result in best_results if plot.get_label(result.point) == label]
        for (_, name), axes in plot.panels.items():
            values = [
                sweep.aggregate_seeds(result, name) or [_get_value(result, name)]
                for result in curve
            ]
            stds = np.array([np.std(v, ddof=1) if len(v) > 1 else 0 for v in values])
            passes = [_get_value(result, "passes") for result in curve]
            axes.errorbar(passes, list(map(np.mean, values)), stds, **style)
    ticks = sorted({_get_value(result, "passes") for result in best_results})
    for axes in plot.panels.values():
        axes.set(xscale="log", xlabel="Network passes per image")
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    return plot.finalize_figure()


def plot_sample_rows(sweep: Sweep, sample_rows: Sequence[Image]) -> Figure:
    """Plot each of `sample_rows` beside the settings of its entry in `sweep.results`.

    This reveals oversaturated samples, which can have good metric values.
    """
    get_label, labels = _create_labeler(sweep), []
    for point, _ in sweep.results[: len(sample_rows)]:
        scale = f", w = {point.scale:g}" if get_scale_names(point.method) else ""
        labels.append(f"{get_label(point)}, {point.format_cost()}{scale}")
    row_height, label_width = 0.36, _CHARACTER_WIDTH * max(map(len, labels))
    image_width = row_height * sample_rows[0].shape[1] / sample_rows[0].shape[0]
    figure = Figure((label_width + image_width, row_height * len(labels)))
    margins = {"left": label_width / figure.get_figwidth(), "right": 1, "bottom": 0, "top": 1}
    axes = figure.subplots(gridspec_kw=margins)
    show_image(axes, np.concatenate(sample_rows), "")
    row_centers = len(sample_rows[0]) * (np.arange(len(labels)) + 0.5)
    axes.set_yticks(row_centers, labels, size="small", parse_math=False)
    axes.tick_params(length=0)
    return figure


class _SweepPlot:
    """A row of panels above a shared legend.

    Attributes:
        panels: The axes of each pair of (x, y) value names that all results have.
        get_label: Returns the label of a point's series.
        styles: The line properties of each series, by label.
    """

    def __init__(self, sweep: Sweep, name_pairs: Sequence[tuple[str, str]]) -> None:
        self._sweep, self._figure = sweep, Figure(layout="constrained")
        # A result that an earlier version cached may lack a metric.
        names = {"scale"} | set.intersection(*(set(r.evaluation.scores) for r in sweep.results))
        name_pairs = [pair for pair in name_pairs if names.issuperset(pair)]
        all_axes = self._figure.subplots(1, len(name_pairs), squeeze=False)[0]
        self.panels: dict[tuple[str, str], Axes] = dict(zip(name_pairs, all_axes, strict=True))
        self.get_label = _create_labeler(sweep)
        labels = dict.fromkeys(self.get_label(point) for point, _ in sweep.results)
        self.styles: dict[str, dict[str, Any]] = {
            label: {
                "color": f"C{index % _COLOR_COUNT}",
                "ls": _LINE_STYLES[index // _COLOR_COUNT % len(_LINE_STYLES)],
                "ms": 4.5,
            }
            for index, label in enumerate(labels)
        }
        self._extra_handles: dict[str, Artist] = {}
        titles = METRIC_TITLES | {"scale": "Guidance scale"}
        for (x_name, y_name), axes in self.panels.items():
            axes.set(xlabel=titles[x_name], ylabel=titles[y_name])

    def add_scale_curves(self) -> None:
        """Add a line through the scales of each curve, with a marker for each cost."""
        points = sorted((point for point, _ in self._sweep.results), key=lambda point: point.cost)
        costs = list(dict.fromkeys(point.format_cost() for point in points))
        markers = {cost: _MARKERS[index % len(_MARKERS)] for index, cost in enumerate(costs)}
        for curve in self._sweep.group_curves():
            curve.sort(key=lambda result: result.point.scale)
            point = curve[0].point
            style: dict[str, Any] = self.styles[self.get_label(point)] | {
                "marker": markers[point.format_cost()]
            }
            for names, axes in self.panels.items():
                axes.plot(*_get_coordinates(curve, names), **style)
        for cost, marker in markers.items():
            self._extra_handles[cost] = Line2D([], [], color="0.3", ls="", marker=marker, ms=4.5)

    def mark_lowest_scales(self) -> None:
        """Draw a ring around the start of each curve, which shows its direction."""
        curves = [curve for curve in self._sweep.group_curves() if len(curve) > 1]
        starts = [min(curve, key=lambda result: result.point.scale) for curve in curves]
        if not starts:
            return
        for names, axes in self.panels.items():
            (rings,) = axes.plot(*_get_coordinates(starts, names), **_RING_STYLE)
            self._extra_handles["Lowest scale"] = rings

    def finalize_figure(self) -> Figure:
        """Add the held-out reference, the axis formats and the legend, and return the figure."""
        for (x_name, y_name), axes in self.panels.items():
            self._add_held_out(axes, x_name, y_name)
            _format_axis(axes, axes.xaxis, x_name)
            _format_axis(axes, axes.yaxis, y_name)
            axes.grid(alpha=0.3)
            if any(y_name in evaluation.flags for _, evaluation in self._sweep.results):
                axes.set_title("See the warnings in sweep.md", size="small", color="0.4")
        handles = {label: Line2D([], [], **style) for label, style in self.styles.items()}
        entries = handles | self._extra_handles
        entry_width = 0.7 + _CHARACTER_WIDTH * max(map(len, entries))
        width = max(_PANEL_WIDTH * len(self.panels), entry_width)
        row_count = -(-len(entries) // int(width / entry_width))
        self._figure.set_size_inches(width, _PANEL_HEIGHT + _LEGEND_ROW_HEIGHT * row_count)
        legend = self._figure.legend(
            entries.values(),
            entries.keys(),
            loc="outside lower center",
            ncols=-(-len(entries) // row_count),
            frameon=False,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        return self._figure

    def _add_held_out(self, axes: Axes, x_name: str, y_name: str) -> None:
        values = self._sweep.held_out.scores if self._sweep.held_out else {}
        if y_name not in values:
            return
        if x_name in values:
            (line,) = axes.plot(values[x_name], values[y_name], "k*", ms=9)
        else:
            line = axes.axhline(values[y_name], **_HELD_OUT_STYLE)
            axes.autoscale_view()  # to add a margin around the line
        self._extra_handles["Held-out images"] = line


def _get_value(result: PointResult, name: str) -> float:
    return result.point.scale if name == "scale" else result.evaluation.scores[name]


def _get_coordinates(results: Sequence[PointResult], names: Sequence[str]) -> list[list[float]]:
    return [[_get_value(result, name) for result in results] for name in names]


def _get_metric_name(sweep: Sweep, kind: str) -> str:
    """Return the name of the "precision" or "recall" in the features of the ranking distance."""
    return kind if sweep.distance_name == "fid" else sweep.distance_name.replace("fd", kind)


def _list_quality_metrics(sweep: Sweep) -> list[str]:
    return [*DISTANCES, "accuracy", _get_metric_name(sweep, "recall")]


def _format_axis(axes: Axes, axis: Axis, name: str) -> None:
    minimum, maximum = axis.get_data_interval()
    if name == "accuracy":
        axis.set_major_locator(ticker.MaxNLocator(5, steps=(1, 2, 5, 10)))
        axis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    elif name in DISTANCES and maximum > _MIN_LOG_AXIS_RATIO * minimum > 0:
        axes.set_yscale("log")
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(ticker.NullFormatter())


def _create_labeler(sweep: Sweep) -> Callable[[Point], str]:
    """Return a function that names a point's method, and what else distinguishes its series."""
    has_several_models = len({point.model for point, _ in sweep.results}) > 1
    velocity_solvers = {point.arguments["solver"] for point, _ in sweep.results} - {"flow_map"}

    def get_label(point: Point) -> str:
        parts, solver = [METHODS[point.method].title], point.arguments["solver"]
        if solver == "flow_map" or len(velocity_solvers) > 1:
            parts.append(SOLVER_TITLES[solver])
        if len(get_scale_names(point.method)) > 1:
            parts.append(f"steering {point.arguments['w']:g}")
        label = ", ".join(parts)
        return f"{label} ({' '.join(point.model.split())})" if has_several_models else label

    return get_label
