"""Evaluation of a model, or of existing images, with a list of metrics."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pguide_jax import __version__
from pguide_jax.data.image_sets import ImageSet, Pixels, create_proportional_labels
from pguide_jax.data.source import LabeledSource
from pguide_jax.data.vectors import read_vectors
from pguide_jax.evaluation.cost import compute_cost_metrics
from pguide_jax.evaluation.features import (
    EVALUATION_VERSION,
    MAX_RETAINED_SAMPLES,
    summarize_features,
)
from pguide_jax.evaluation.memorization import MemorizationMetric
from pguide_jax.evaluation.metrics import Metric
from pguide_jax.evaluation.results import Evaluation, MetricValue
from pguide_jax.runtime.precision import resolve_compute_dtype
from pguide_jax.sampling.image_grid import create_image_grid
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sampling.outputs import write_image

GRID_COLUMNS = 20
_MAX_GRID_ROWS, _MAX_GRID_PIXELS = 10, 2**21
_JPEG_WARNING = "The samples are JPEG files, whose artefacts change the metrics. Save them as PNG."


class EvaluatedImages(NamedTuple):
    """An evaluation and the first of its images, as many as `samples.png` shows."""

    evaluation: Evaluation
    preview_images: Pixels


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Computes metrics of images. `EvaluatorBuilder` creates it.

    Attributes:
        metrics: The metrics, with their reference features already computed.
        sample_count: The number of images that `evaluate_model` generates.
        class_counts: The class proportions of those images.
        measures_cost: Whether to report FLOPs, parameters and throughput in addition to the number
            of network passes. This generates one more chunk of images.
        vector_source: The real examples whose vectors a model that takes vectors is sampled at.
    """

    metrics: list[Metric]
    sample_count: int
    class_counts: tuple[int, ...]
    measures_cost: bool = True
    vector_source: LabeledSource | None = None

    @property
    def protocol(self) -> list[Any]:
        """Everything except the samples that the metric values depend on."""
        return [
            EVALUATION_VERSION,
            self.sample_count,
            self.class_counts,
            *(metric.protocol for metric in self.metrics),
            *([self.vector_source.fingerprint] if self.vector_source else []),
        ]

    def evaluate_images(self, images: ImageSet, name: str) -> EvaluatedImages:
        """Compute the metrics of all `images`, and record `name` as their source."""
        values, preview_images = self._compute_values(images)
        metadata = {"source": name, "fingerprint": images.fingerprint} | _describe_images(images)
        return EvaluatedImages(Evaluation.from_values(values, metadata), preview_images)

    def evaluate_model(self, model: Model, options: SamplingOptions) -> EvaluatedImages:
        """Generate `sample_count` images with `options`, and compute their metrics and cost."""
        conditions, labels, description = self._select_conditions(model)
        # `generate_chunks` compiles the program that is timed afterwards.
        chunks = (chunk.images for chunk in model.generate_chunks(conditions, options))
        images = ImageSet(self.sample_count, model.spec.image_shape, lambda: chunks, labels=labels)
        values, preview_images = self._compute_values(images)
        if self.measures_cost:
            values |= compute_cost_metrics(model, self.sample_count, options)
        else:
            values["passes"] = MetricValue(options.passes, {"counted": "from the settings"})
        metadata = describe_sampling(model, options) | {"labels": description}
        metadata |= _describe_images(images)
        return EvaluatedImages(Evaluation.from_values(values, metadata), preview_images)

    def write_results(self, output_directory: Path, result: EvaluatedImages) -> None:
        """Create `output_directory` with `metrics.json`, `samples.png` and any nearest neighbours.

        `result` must be the latest evaluation, since `MemorizationMetric` retains only that one.
        """
        result.evaluation.write_json(output_directory)
        column_count = min(GRID_COLUMNS, len(result.preview_images))
        grid = create_image_grid(result.preview_images, column_count)
        write_image(output_directory / "samples.png", grid)
        for metric in self.metrics:
            if isinstance(metric, MemorizationMetric):
                metric.write_matches(output_directory)

    def _select_conditions(self, model: Model) -> tuple[np.ndarray, np.ndarray | None, str]:
        """Return the samples' conditions, their classes if known, and a description of both."""
        if not model.spec.vectors:
            labels = create_proportional_labels(self.class_counts, self.sample_count)
            return labels, labels, "in the data's shares"
        if (source := self.vector_source) is None:
            return (
                model.sample_conditions(self.sample_count),
                None,
                "vectors of the model's mixture",
            )
        indices = np.resize(np.random.default_rng(0).permutation(len(source)), self.sample_count)
        return read_vectors(source)[indices], source.labels[indices], "vectors of the real images"

    def _compute_values(self, images: ImageSet) -> tuple[dict[str, MetricValue], Pixels]:
        """Return the metric values and the preview images, in one pass over `images`."""
        row_pixel_count = GRID_COLUMNS * images.shape[0] * images.shape[1]
        row_count = np.clip(_MAX_GRID_PIXELS // row_pixel_count, 1, _MAX_GRID_ROWS)
        previews: list[np.ndarray] = []

        def read_and_collect_previews() -> Iterator[Pixels]:
            for chunk in images.read_chunks():
                previews.extend(chunk[: row_count * GRID_COLUMNS - len(previews)].copy())
                yield chunk

        summaries = summarize_features(
            dataclasses.replace(images, read_chunks=read_and_collect_previews),
            [metric.extractor for metric in self.metrics],
            MAX_RETAINED_SAMPLES,
            "evaluating",
        )
        values: dict[str, MetricValue] = {}
        for metric, summary in zip(self.metrics, summaries, strict=True):
            values |= metric.compute_values(summary, images)
        for name, value in values.items():
            if images.has_jpegs and not name.startswith("held_out"):
                values[name] = value._replace(warnings=(*value.warnings, _JPEG_WARNING))
        return values, np.stack(previews)


def describe_sampling(model: Model, options: SamplingOptions) -> dict[str, Any]:
    """Return, as JSON values, everything that determines the samples of `model` up to rounding."""
    sampling = options.model_dump(
        mode="json", exclude={"decode", "trajectory", "wrap_field", "batch_size"}
    )
    # Stored sweep caches are keyed without the defaults of these options.
    for name in ("time_grid", "w_auto", "cfg_channels"):
        if sampling[name] == SamplingOptions.model_fields[name].default:
            del sampling[name]
    for name, function in (("solver", options.custom_solver), ("wrap_field", options.wrap_field)):
        if function:
            sampling[name] = f"your own: {getattr(function, '__name__', type(function).__name__)}"
    spec = model.spec
    is_float8 = spec.precision == "float8"
    return {
        "weights_sha256": model.weights_fingerprint,
        "architecture": spec.architecture.model_dump(mode="json"),
        "step": model.step,
        "prior": spec.prior_kind,
        "min_std": spec.min_std,
        "precision": "float8" if is_float8 else str(resolve_compute_dtype(spec.precision)),
        "vae_sha256": spec.latents.sha256 if spec.latents else None,
        "sampling": sampling,
    }


def _describe_images(images: ImageSet) -> dict[str, Any]:
    return {"count": images.count, "shape": list(images.shape), "pguide_jax": __version__}
