"""Metric values, and the record that stores each with its protocol."""

from typing import Any, NamedTuple, Self

from pguide_jax.io.console import format_metric_warnings
from pguide_jax.io.records import Record

# Below these sample counts, a value is not comparable with those that are usually reported.
_MIN_SAMPLE_COUNTS = {
    "fid": 50_000,
    "sfid": 50_000,
    "inception_score": 5_000,
    "precision": 10_000,
    "recall": 10_000,
    "fd_dinov2": 10_000,
    "kid_dinov2": 1_000,
    "precision_dinov2": 10_000,
    "recall_dinov2": 10_000,
    "fd_classifier": 1_000,
    "precision_classifier": 1_000,
    "recall_classifier": 1_000,
    "accuracy": 1_000,
    "copies": 100,
}
_SUFFICIENT_REFERENCE_COUNT = 10_000
_PERCENTAGE_METRICS = ("accuracy", "held_out_accuracy", "copies", "held_out_copies")
# Sampling settings are ranked by the first of these that was computed.
DISTANCES = ("fid", "fd_dinov2", "fd_classifier")
# The metrics that plots and LaTeX tables show, with their titles.
METRIC_TITLES = {
    "passes": "Passes",
    "fid": "FID",
    "sfid": "sFID",
    "inception_score": "Inception Score",
    "precision": "Precision",
    "recall": "Recall",
    "fd_dinov2": "FD (DINOv2)",
    "kid_dinov2": "KID (DINOv2)",
    "precision_dinov2": "Precision (DINOv2)",
    "recall_dinov2": "Recall (DINOv2)",
    "fd_classifier": "FD (classifier)",
    "accuracy": "Accuracy",
    "precision_classifier": "Precision (classifier)",
    "recall_classifier": "Recall (classifier)",
    "copies": "Copies",
}


class MetricValue(NamedTuple):
    """The result of one metric.

    Attributes:
        value: The value, or None if the metric was requested and cannot be computed.
        protocol: How the value was computed.
        warnings: The reasons why the value is unreliable or missing.
    """

    value: float | None
    protocol: dict[str, Any]
    warnings: tuple[str, ...] = ()


class Evaluation(Record):
    """The contents of `metrics.json`.

    Attributes:
        scores: The value of each metric, by name.
        flags: The warnings of each metric that is unreliable or missing.
        protocols: How each metric was computed.
        samples: Metadata of the evaluated images.
    """

    FILE = "metrics.json"
    VERSION = 1

    scores: dict[str, int | float]
    flags: dict[str, str]
    protocols: dict[str, dict[str, Any]]
    samples: dict[str, Any]

    @classmethod
    def from_values(cls, metrics: dict[str, MetricValue], sample_metadata: dict[str, Any]) -> Self:
        """Return the record of `metrics`, with a warning on each that used too few images."""
        values, warnings, protocols = {}, {}, {}
        for name, metric in metrics.items():
            if texts := [*metric.warnings, *_find_count_warnings(name, metric.protocol)]:
                warnings[name] = " ".join(texts)
            if metric.value is not None:
                values[name], protocols[name] = metric.value or 0, metric.protocol
        return cls(scores=values, flags=warnings, protocols=protocols, samples=sample_metadata)

    def _repr_markdown_(self) -> str:
        return f"```text\n{self}\n```"

    def __str__(self) -> str:
        lines = [
            f"{name:26}{format_metric(name, value):>14}" for name, value in self.scores.items()
        ]
        return "\n".join(lines + format_metric_warnings(self.flags.items()))


def create_missing_value(reason: str) -> MetricValue:
    """Return the result of a metric that cannot be computed, with `reason` as its warning."""
    return MetricValue(None, {}, (reason,))


def format_metric(name: str, value: float) -> str:
    """Format `value` for a table, as a percentage if the metric `name` is a fraction of images."""
    if name in _PERCENTAGE_METRICS:
        return f"{value:.1%}"
    if name.startswith(("precision", "recall")):
        return f"{value:.3f}"
    return f"{value:,.0f}" if value >= 1_000 else f"{value:.4g}"


def _find_count_warnings(name: str, protocol: dict[str, Any]) -> list[str]:
    min_sample_count = _MIN_SAMPLE_COUNTS.get(name, 0)
    min_counts = {
        "samples": min_sample_count,
        "reference_images": min(min_sample_count, _SUFFICIENT_REFERENCE_COUNT),
    }
    return [
        f"Too few {key.replace('_', ' ')}: {count:,}, where {min_count:,} are needed. "
        "Compare only with values from the same count."
        for key, min_count in min_counts.items()
        if (count := protocol.get(key)) and count < min_count
    ]
