"""Metrics of network features. Each constructor computes the features of its real images."""

import functools
from typing import Any, Protocol

import numpy as np
from PIL import Image

from pguide_jax.data.image_sets import ImageSet, Pixels, create_image_set, split_source
from pguide_jax.data.source import Dataset
from pguide_jax.evaluation import pairs
from pguide_jax.evaluation.features import (
    MAX_RETAINED_REFERENCES,
    FeatureExtractor,
    FeatureSummary,
    Outputs,
    compute_cached_summary,
    create_network_extractor,
    resize_images,
)
from pguide_jax.evaluation.reference import Reference
from pguide_jax.evaluation.results import MetricValue, create_missing_value
from pguide_jax.evaluation.statistics import (
    INCEPTION_SCORE_SPLIT,
    compute_frechet_distance,
    compute_inception_score,
)
from pguide_jax.evaluation.target_classes import resolve_target_classes
from pguide_jax.evaluation.trained_classifier import load_or_train_classifier
from pguide_jax.pretrained import dinov2
from pguide_jax.pretrained.feature_networks import INCEPTION, PretrainedNetwork

_MIN_RELIABLE_ACCURACY = 0.8


class Metric(Protocol):
    """A group of metric values that are computed from the same features.

    Attributes:
        extractor: Computes those features.
        protocol: Everything except the samples that the values depend on.
    """

    extractor: FeatureExtractor
    protocol: dict[str, Any]

    def compute_values(self, summary: FeatureSummary, samples: ImageSet) -> dict[str, MetricValue]:
        """Return each value by name, given the `summary` of `extractor` on `samples`."""


class _PrecisionAndRecall:
    """Precision and recall against the real images of `reference`, named with `suffix`."""

    def __init__(self, reference: FeatureSummary, suffix: str = "") -> None:
        self._manifold = pairs.Manifold(reference.outputs["features"])
        self._names = f"precision{suffix}", f"recall{suffix}"

    def compute_values(
        self, summary: FeatureSummary, protocol: dict[str, Any], warnings: tuple[str, ...] = ()
    ) -> dict[str, MetricValue]:
        """Return both values for the samples of `summary`, with `protocol` and `warnings`."""
        values = pairs.compute_precision_and_recall(summary.outputs["features"], self._manifold)
        protocol = protocol | {
            "samples": len(summary.indices),
            "reference_images": len(self._manifold.centers),
            "k": pairs.NEIGHBOR_COUNT,
        }
        return {
            name: MetricValue(value, protocol, warnings)
            for name, value in zip(self._names, values, strict=True)
        }


class InceptionMetric:
    """FID, sFID, the Inception Score, precision and recall, under ADM's protocol.

    Args:
        network: The result of `read_inception`.
        reference: Real images, statistics, or both. FID and sFID prefer the statistics, and
            precision and recall require the images.
    """

    def __init__(self, network: PretrainedNetwork, reference: Reference) -> None:
        self.extractor = create_network_extractor(
            "inception-2015-12-05", network, "TensorFlow 1 bilinear, to 299", is_large=True
        )
        self._precision_and_recall: _PrecisionAndRecall | None = None
        self._image_protocol: dict[str, Any] = {}
        if reference.images:
            summary = compute_cached_summary(reference.images, self.extractor)
            self._precision_and_recall = _PrecisionAndRecall(summary)
            self._image_protocol = reference.protocol
        if reference.statistics:
            self._statistics = reference.statistics
            protocol = {"reference": reference.name, "file_sha256": reference.sha256}
        else:
            self._statistics, protocol = summary.statistics, self._image_protocol
        self._statistics_protocol = protocol
        self.protocol = self.extractor.protocol | self._image_protocol | self._statistics_protocol
        self._warnings: tuple[str, ...] = ()
        if network.sha256 != INCEPTION.sha256:
            self._warnings = ("These are not the published weights. Do not compare with papers.",)

    def compute_values(self, summary: FeatureSummary, samples: ImageSet) -> dict[str, MetricValue]:
        """Return `fid`, `sfid`, `inception_score`, `precision` and `recall`."""

        def create_value(
            value: float, sample_count: int, protocol: dict[str, Any], *warnings: str
        ) -> MetricValue:
            protocol = self.extractor.protocol | protocol | {"samples": sample_count}
            return MetricValue(value, protocol, (*self._warnings, *warnings))

        values, warnings = {}, []
        if "spatial" not in self._statistics:
            warnings = ["The statistics look like pytorch-fid's, whose resize differs slightly."]
        for name, output in (("fid", "features"), ("sfid", "spatial")):
            if output not in self._statistics:
                values[name] = create_missing_value("The reference file has no mu_s and sigma_s.")
                continue
            value = compute_frechet_distance(summary.statistics[output], self._statistics[output])
            values[name] = create_value(value, samples.count, self._statistics_protocol, *warnings)

        logits, retained_count = summary.outputs["logits"], len(summary.indices)
        if samples.is_grouped_by_class:  # A split with one class has an Inception Score near 1.
            logits = logits[np.random.default_rng(0).permutation(retained_count)]
        values["inception_score"] = create_value(
            compute_inception_score(logits),
            retained_count,
            {"split": INCEPTION_SCORE_SPLIT, "shuffled": samples.is_grouped_by_class},
        )

        if self._precision_and_recall is None:
            missing = create_missing_value("The reference has no images.")
            return values | {"precision": missing, "recall": missing}
        protocol = self.extractor.protocol | self._image_protocol
        return values | self._precision_and_recall.compute_values(summary, protocol, self._warnings)


class DinoV2Metric:
    """The Fréchet distance, KID, precision and recall of DINOv2's class token (Stein et al. 2023).

    Args:
        network: The result of `read_dinov2`.
        weights_name: The name of the weights in the protocol.
        reference: A reference that has images.
    """

    def __init__(self, network: PretrainedNetwork, weights_name: str, reference: Reference) -> None:
        assert reference.images
        size = dinov2.IMAGE_SIZE
        resize = functools.partial(resize_images, size=size, method=Image.Resampling.BICUBIC)
        extractor = create_network_extractor(
            "dinov2", network, f"Pillow bicubic, to {size}", preprocess=resize, is_large=True
        )
        self.extractor = FeatureExtractor(
            extractor.protocol | dinov2.POSITION_PROTOCOL, extractor.extract
        )
        self._reference_summary = compute_cached_summary(reference.images, self.extractor)
        self._precision_and_recall = _PrecisionAndRecall(self._reference_summary, "_dinov2")
        self.protocol = self.extractor.protocol | {"weights": weights_name} | reference.protocol

    def compute_values(self, summary: FeatureSummary, samples: ImageSet) -> dict[str, MetricValue]:
        """Return `fd_dinov2`, `kid_dinov2`, `precision_dinov2` and `recall_dinov2`."""
        reference = self._reference_summary
        distance = compute_frechet_distance(
            summary.statistics["features"], reference.statistics["features"]
        )
        kid = pairs.compute_kernel_distance(
            summary.outputs["features"], reference.outputs["features"]
        )
        kid_protocol = {
            "samples": len(summary.indices),
            "reference_images": len(reference.indices),
            "estimator": "unbiased, all pairs",
        }
        return {
            "fd_dinov2": MetricValue(distance, self.protocol | {"samples": samples.count}),
            "kid_dinov2": MetricValue(kid, self.protocol | kid_protocol),
            **self._precision_and_recall.compute_values(summary, self.protocol),
        }


class ClassifierMetric:
    """A classifier's accuracy on the requested labels, and metrics of its features.

    Args:
        resnet: The result of `read_resnet56`, or None to train a classifier on `dataset`.
        dataset: The labelled real images. With fewer than two held-out images, a tenth of the
            training split is held out to measure the classifier's own accuracy.
        reference: A reference that has images.
    """

    def __init__(
        self, resnet: PretrainedNetwork | None, dataset: Dataset, reference: Reference
    ) -> None:
        assert reference.images
        train, held_out = dataset.train, dataset.held_out
        if not held_out or len(held_out) < 2:
            train, held_out = split_source(train, max(len(train) // 10, 2))
        if resnet:
            extractor = create_network_extractor("resnet56", resnet)
        else:
            extractor = create_network_extractor("trained", load_or_train_classifier(train))

        def classify_images(images: Pixels) -> Outputs:
            outputs = extractor.extract(images)
            return {"features": outputs["features"], "class": outputs["logits"].argmax(axis=1)}

        self.extractor = FeatureExtractor(extractor.protocol, classify_images)
        self._class_names = train.class_names
        self._reference_summary = compute_cached_summary(reference.images, self.extractor)
        self._precision_and_recall = _PrecisionAndRecall(self._reference_summary, "_classifier")
        held_out_images = create_image_set(held_out, MAX_RETAINED_REFERENCES)
        held_out_protocol = {"held_out_fingerprint": held_out_images.fingerprint}
        self.protocol = self.extractor.protocol | reference.protocol | held_out_protocol
        held_out_summary = compute_cached_summary(held_out_images, self.extractor)
        accuracy = self._compute_accuracy(held_out_summary, held_out_images)
        self._held_out_accuracy = accuracy._replace(protocol=accuracy.protocol | held_out_protocol)
        self._warnings: tuple[str, ...] = ()
        if accuracy.value is not None and accuracy.value < _MIN_RELIABLE_ACCURACY:
            self._warnings = (f"The classifier's held-out accuracy is only {accuracy.value:.0%}.",)

    def compute_values(self, summary: FeatureSummary, samples: ImageSet) -> dict[str, MetricValue]:
        """Return `accuracy`, `held_out_accuracy`, and `{fd,precision,recall}_classifier`."""
        distance = compute_frechet_distance(
            summary.statistics["features"], self._reference_summary.statistics["features"]
        )
        accuracy = self._compute_accuracy(summary, samples)
        protocol = self.protocol | {"samples": samples.count}
        return {
            "fd_classifier": MetricValue(distance, protocol, self._warnings),
            "accuracy": accuracy._replace(warnings=accuracy.warnings or self._warnings),
            **self._precision_and_recall.compute_values(summary, self.protocol, self._warnings),
            "held_out_accuracy": self._held_out_accuracy,
        }

    def _compute_accuracy(self, summary: FeatureSummary, images: ImageSet) -> MetricValue:
        if len(self._class_names) == 1:
            return create_missing_value("The accuracy needs classes, and the data has none.")
        try:
            targets = resolve_target_classes(images, self._class_names)[summary.indices]
        except LookupError as error:
            return create_missing_value(f"Cannot compute the accuracy. {error}")
        is_correct = (summary.outputs["class"] == targets)[targets < len(self._class_names)]
        protocol = self.extractor.protocol | {"samples": len(is_correct)}
        return MetricValue(float(is_correct.mean()), protocol)
