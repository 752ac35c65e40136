"""The evaluations of a sweep, each stored under a hash of its inputs."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from pguide_jax import hosts
from pguide_jax.data.image_sets import ImageSet
from pguide_jax.errors import PGuideError
from pguide_jax.evaluation.cost import create_timing_protocol, measure_throughput
from pguide_jax.evaluation.evaluator import EvaluatedImages, Evaluator, describe_sampling
from pguide_jax.evaluation.results import Evaluation, format_metric
from pguide_jax.io.atomic import write_atomically
from pguide_jax.io.checksums import compute_cache_key
from pguide_jax.io.console import format_metric_warnings, logger
from pguide_jax.sampling import image_grid
from pguide_jax.sampling.chunks import FlowDivergedError
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sweeps.grid import Point
from pguide_jax.sweeps.results import PointResult

_THROUGHPUT = "images_per_second"


class SweepCache:
    """Evaluates points, unless `directory` already has their results.

    Attributes:
        evaluator: Computes the metrics. Its protocol is part of each cache key.
        diverged: The points so far whose samples were not finite.
    """

    def __init__(self, directory: Path, evaluator: Evaluator, models: dict[str, Model]) -> None:
        self._directory, self.evaluator, self._models = directory, evaluator, models
        self.diverged: list[Point] = []
        self._reported_warnings: set[tuple[str, str]] = set()

    def evaluate_points(self, points: Sequence[Point]) -> list[PointResult]:
        """Evaluate `points` in order, and return the results of those that do not diverge."""
        results = (
            self.evaluate_point(point, f"{index}/{len(points)}")
            for index, point in enumerate(points, 1)
        )
        return [result for result in results if result is not None]

    def evaluate_point(self, point: Point, log_prefix: str) -> PointResult | None:
        """Return the result of `point`, or None if it diverges, and log it after `log_prefix`."""
        try:
            result = PointResult(point, self._compute_metrics(point))
        except FlowDivergedError:
            self.diverged.append(point)
            logger.warning(f"{log_prefix} {point}: sampling produced NaN or infinity")
            return None
        values = result.evaluation.scores
        names = [name for name in (result.distance_name, "accuracy") if name in values]
        text = ", ".join(f"{name} {format_metric(name, values[name])}" for name in names)
        logger.info(f"{log_prefix} {point}: {text}")
        self._report_new_warnings(result.evaluation)
        return result

    def evaluate_images(self, images: ImageSet, name: str) -> Evaluation:
        """Return the metrics of existing `images`, whose source is reported as `name`."""
        evaluate = functools.partial(self.evaluator.evaluate_images, images, name)
        return self._load_or_evaluate(self._get_entry_path([images.fingerprint]), evaluate)

    def read_sample_grid(self, point: Point) -> image_grid.Image:
        """Return an RGB grid of the first samples of a `point` that has been evaluated."""
        model = self._models[point.model]
        options = SamplingOptions.resolve_arguments(model.spec, point.arguments)
        return _read_sample_grid(self._get_entry_path(describe_sampling(model, options)))

    def read_sample_row(self, point: Point) -> image_grid.Image:
        """Return the first row of `read_sample_grid(point)`, with its border."""
        return self.read_sample_grid(point)[: self._models[point.model].spec.image_shape[0] + 2]

    def _report_new_warnings(self, evaluation: Evaluation) -> None:
        """Log each warning at its first occurrence, while a long search can still be stopped."""
        warnings = [
            pair for pair in evaluation.flags.items() if pair not in self._reported_warnings
        ]
        self._reported_warnings.update(warnings)
        for line in format_metric_warnings(warnings):
            logger.warning(line)

    def _compute_metrics(self, point: Point) -> Evaluation:
        model = self._models[point.model]
        options = SamplingOptions.resolve_arguments(model.spec, point.arguments)
        entry_path = self._get_entry_path(describe_sampling(model, options))
        evaluation = self._load_or_evaluate(
            entry_path, functools.partial(self.evaluator.evaluate_model, model, options)
        )
        # Other devices or another batch size change only the throughput.
        if self.evaluator.measures_cost and evaluation.protocols[_THROUGHPUT] != (
            timing := create_timing_protocol(model, self.evaluator.sample_count, options)
        ):
            measure_throughput(model, timing["chunk"], options)  # to compile
            evaluation.scores[_THROUGHPUT], _ = measure_throughput(model, timing["chunk"], options)
            evaluation.protocols[_THROUGHPUT] = timing
            evaluation.write_json(entry_path)
        return evaluation

    def _get_entry_path(self, description: object) -> Path:
        return self._directory / compute_cache_key(self.evaluator.protocol, description)

    def _load_or_evaluate(
        self, entry_path: Path, evaluate: Callable[[], EvaluatedImages]
    ) -> Evaluation:
        evaluation = None
        with contextlib.suppress(PGuideError, OSError):  # Recompute a missing or corrupt entry.
            _read_sample_grid(entry_path)
            evaluation = Evaluation.read_json(entry_path)
        if hosts.gather_arrays(np.array(evaluation is not None)).all() and evaluation is not None:
            return evaluation
        evaluated = evaluate()
        write_atomically(
            entry_path,
            lambda temporary_path: self.evaluator.write_results(temporary_path, evaluated),
            replace=True,
        )
        return evaluated.evaluation


def _read_sample_grid(entry_path: Path) -> image_grid.Image:
    with Image.open(entry_path / "samples.png", formats=["PNG"]) as image:
        return np.asarray(image.convert("RGB"))
