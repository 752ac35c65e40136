"""The results of a sweep, as rows, CSV, Markdown and LaTeX."""

import csv
import dataclasses
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pguide_jax.config.methods import METHODS
from pguide_jax.config.sampling import SCALES, SampleSettings
from pguide_jax.evaluation.results import DISTANCES, METRIC_TITLES, Evaluation, format_metric
from pguide_jax.io.console import format_metric_warnings
from pguide_jax.sweeps.grid import SHARED_OPTIONS, Point, get_scale_names
from pguide_jax.sweeps.tables import BoldText, Table, escape_markdown

_SETTING_NAMES = (*SCALES, "solver", "steps", *SHARED_OPTIONS)
_CSV_ONLY_PREFIXES = ("held_out_", "parameters")
SOLVER_TITLES = {"euler": "Euler", "ab2": "Adams-Bashforth", "heun": "Heun", "flow_map": "flow map"}
_LATEX_TITLES = METRIC_TITLES | {
    "w": "Steering scale",
    "w_cfg": "CFG scale",
    "w_distill": "Distilled scale",
    "w_classifier": "Classifier scale",
    "w_auto": "Autoguidance scale",
    "cfg_interval": "CFG interval",
}


class PointResult(NamedTuple):
    """A point and its metrics."""

    point: Point
    evaluation: Evaluation

    @property
    def distance_name(self) -> str:
        """The name of the metric that ranks settings."""
        return next(name for name in DISTANCES if name in self.evaluation.scores)

    @property
    def distance(self) -> float:
        """The value of the metric that ranks settings."""
        return self.evaluation.scores[self.distance_name]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The result of `sweep`. `str` formats it as a Markdown table.

    Attributes:
        results: The result of each point of the grid, all on the same noise.
        repeats: The results of the best point of each curve on other seeds.
        held_out: The metrics of held-out images, evaluated as samples, if the data has any.
            They are a reference, not a lower bound.
        diverged: The points whose samples were not finite. They have no row.
    """

    results: list[PointResult]
    repeats: list[PointResult]
    held_out: Evaluation | None
    diverged: list[Point]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of `sweep.csv`, in a form that `pandas.DataFrame` accepts."""
        return [
            {"model": point.model, "method": point.method}
            | {name: point.arguments[name] for name in (*_SETTING_NAMES, "seed")}
            | {"num": evaluation.samples["count"]}
            | evaluation.scores
            | {"flagged": " ".join(evaluation.flags)}
            for point, evaluation in self.results + self.repeats
        ]

    @property
    def metric_names(self) -> list[str]:
        """The names of the metrics that any result has."""
        return list(
            dict.fromkeys(name for result in self.results for name in result.evaluation.scores)
        )

    @property
    def distance_name(self) -> str:
        """The name of the metric that ranks settings."""
        return self.results[0].distance_name

    def _repr_markdown_(self) -> str:
        return self.format_markdown()

    def __str__(self) -> str:
        return self.format_markdown()

    def group_curves(self) -> list[list[PointResult]]:
        """Return the results in groups that differ only in their scale."""
        groups: dict[Any, list[PointResult]] = {}
        for result in self.results:
            groups.setdefault(result.point.curve_key, []).append(result)
        return list(groups.values())

    def best(self) -> list[PointResult]:
        """Return the result with the smallest distance on each curve."""
        return [min(curve, key=lambda result: result.distance) for curve in self.group_curves()]

    def aggregate_seeds(self, result: PointResult, name: str) -> list[float]:
        """Return the metric `name` on each repeat of `result`.

        The seed of `result` itself is excluded: it selected the setting, so its value is biased.
        """
        seed = result.point.arguments["seed"]
        repeats = [other for other in self.repeats if other.point.with_seed(seed) == result.point]
        return [evaluation.scores[name] for _, evaluation in repeats if name in evaluation.scores]

    def find_boundary_optima(self) -> list[tuple[Point, str]]:
        """Return (point, scale name) for each best scale that is the first or last of its grid."""
        optima = []
        # A scale that diverged is part of the grid, so its neighbor is not at the boundary.
        all_points = [result.point for result in self.results] + self.diverged
        for point, _ in self.best():
            *outer_scales, inner_scale = get_scale_names(point.method) or (point.scale_name,)
            groups = {
                inner_scale: [other for other in all_points if other.curve_key == point.curve_key]
            }
            # The outer scale of a two-scale method varies across curves, and has one optimum.
            family = [other for other in self.results if other.point.family_key == point.family_key]
            if point == min(family, key=lambda result: result.distance).point:
                for scale in outer_scales:
                    groups[scale] = [
                        other for other in all_points if other.family_key == point.family_key
                    ]
            for scale, points in groups.items():
                values = {other.arguments[scale] for other in points}
                value = point.arguments[scale]
                if scale == "w_distill" and value == 1:  # No model takes a lower one.
                    continue
                if len(values) > 1 and value in (min(values), max(values)):
                    optima.append((point, scale))
        return optima

    def format_csv(self) -> str:
        """Return `rows` as CSV text, with full precision."""
        rows, text = self.rows, io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        # A spreadsheet would evaluate a name such as =1+1 as a formula.
        writer.writerows(
            row | {"model": re.sub(r"^(?=[=+@\s-])", "'", row["model"])} for row in rows
        )
        return text.getvalue()

    def format_markdown(self, *, includes_warnings: bool = True) -> str:
        """Return the table of all results, that of the repeats, and the footnotes."""
        sections = [self._create_table(is_best_only=False, is_latex=False).format_markdown()]
        if self.repeats:
            table = self._create_table(is_best_only=True, is_latex=False)
            sections += [f"{self._describe_best_table()}:", table.format_markdown()]
        footnotes = self._list_footnotes() + (self.list_warnings() if includes_warnings else [])
        sections.append("\n".join(f"- {escape_markdown(text)}" for text in footnotes))
        return "\n\n".join(sections) + "\n"

    def format_latex(self, *, is_best_only: bool = False) -> str:
        """Return a booktabs `tabular`, with the footnotes as comments.

        Args:
            is_best_only: Whether to list only the best result of each curve, with the mean and
                standard deviation of its repeats if there are any.
        """
        comments = [f"{self._describe_best_table()}."] if is_best_only else []
        comments += self._list_footnotes() + self.list_warnings()
        return self._create_table(is_best_only, is_latex=True).format_latex(comments)

    def list_warnings(self) -> list[str]:
        """Return a line for each best scale at the edge of its grid and each unreliable metric."""
        lines = [
            f"The best {scale} is at the edge of its grid, so a better one may lie beyond it: "
            f"{point.method} on {point.model}, {point.format_settings()}."
            for point, scale in self.find_boundary_optima()
        ]
        warnings = [
            pair
            for _, evaluation in self.results + self.repeats
            for pair in evaluation.flags.items()
        ]
        if self.held_out:
            held_out_warnings = [
                pair for pair in self.held_out.flags.items() if pair not in warnings
            ]
            warnings += [(f"{name} of held-out images", text) for name, text in held_out_warnings]
        return lines + format_metric_warnings(warnings)

    def _create_table(self, is_best_only: bool, is_latex: bool) -> Table:
        """Return a table with the options' names, or for LaTeX with titles and fewer metrics."""
        setting_names = [name for name in _SETTING_NAMES if self._is_informative(name)]
        metrics = [name for name in self.metric_names if not name.startswith(_CSV_ONLY_PREFIXES)]
        if is_latex:
            metrics = [name for name in METRIC_TITLES if name in metrics]
        header, best_results, rows = ["model", "method", *setting_names, *metrics], self.best(), []
        for result in best_results if is_best_only else self.results:
            point, cells = result.point, _format_metrics(result.evaluation)
            if is_best_only and self.repeats:
                cells = {n: _format_mean_std(n, self.aggregate_seeds(result, n)) for n in metrics}
            elif not is_best_only and result in best_results:
                cells[self.distance_name] = BoldText(cells[self.distance_name])
            cells |= {name: str(point.arguments[name]).removesuffix(".0") for name in setting_names}
            cells |= {"model": point.model, "method": point.method}
            if is_latex:
                cells["method"] = METHODS[point.method].title
                cells["solver"] = SOLVER_TITLES[point.arguments["solver"]]
            rows.append(cells)
        if self.held_out and not is_best_only:
            label = f"{self.held_out.samples['count']:,} held-out images"
            rows.append({"model": label} | _format_metrics(self.held_out))
        titles = (
            [_LATEX_TITLES.get(name, name.capitalize()) for name in header] if is_latex else header
        )
        return Table(titles, [[cells.get(name, "") for name in header] for cells in rows], 2)

    def _describe_best_table(self) -> str:
        seed_count = max(
            len(self.aggregate_seeds(result, self.distance_name)) for result in self.best()
        )
        if not seed_count:
            return "The best of each curve, on the seed that selected it"
        statistic = "on one seed"
        if seed_count > 1:
            statistic = f"as mean ± standard deviation over {seed_count} seeds"
        return f"The best of each curve, {statistic} that took no part in selecting it"

    def _is_informative(self, setting: str) -> bool:
        values = {result.point.arguments[setting] for result in self.results}
        return setting in ("solver", "steps") or values != {getattr(SampleSettings(), setting)}

    def _list_footnotes(self) -> list[str]:
        first_evaluation = self.results[0].evaluation
        footnotes = [
            f"{first_evaluation.samples['count']:,} samples in each row, all on the same noise.",
            "Bold: the best of a curve. This noise selected it, so its value is optimistic; "
            "--repeats measures it on other seeds.",
        ]
        if self.held_out:
            footnotes.append(
                "The held-out images are a reference, not a lower bound: a model that reproduces "
                "its training images gets a smaller distance."
            )
            if self.held_out.samples["count"] != first_evaluation.samples["count"]:
                footnotes.append(
                    "There are fewer of them than samples, which inflates their distances."
                )
        if accuracy := first_evaluation.scores.get("held_out_accuracy"):
            footnotes.append(f"The classifier's accuracy on held-out images is {accuracy:.2%}.")
        return footnotes + [f"Sampling diverged: {point}." for point in self.diverged]


def _format_metrics(evaluation: Evaluation) -> dict[str, str]:
    return {name: format_metric(name, value) for name, value in evaluation.scores.items()}


def _format_mean_std(name: str, values: Sequence[float]) -> str:
    if not values:
        return ""
    mean = format_metric(name, float(np.mean(values)))
    if len(set(values)) == 1:
        return mean
    std = float(f"{np.std(values, ddof=1):.2g}")
    return f"{mean} ± {format_metric(name, std).removesuffix('%')}"
