"""Construction of an `Evaluator`, for evaluation, sweeps, tuning and training."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, cast

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.evaluation import (
    DEFAULT_DINOV2,
    DEFAULT_SAMPLE_COUNT,
    FID_SAMPLE_COUNT,
    MIN_IMAGE_COUNT,
    EvaluationSettings,
    MetricName,
)
from pguide_jax.config.image_size import get_image_size
from pguide_jax.data.image_sets import ImageShape, create_image_set
from pguide_jax.data.registry import find_latent_manifest
from pguide_jax.data.source import LabeledSource
from pguide_jax.data.sources import cifar
from pguide_jax.data.sources.objects import DataSource, get_source_name
from pguide_jax.data.sources.points import TWO_CLUSTERS
from pguide_jax.data.vectors import check_vector_space, get_vector_size
from pguide_jax.errors import PGuideError
from pguide_jax.evaluation.evaluator import Evaluator
from pguide_jax.evaluation.memorization import MemorizationMetric
from pguide_jax.evaluation.metrics import ClassifierMetric, DinoV2Metric, InceptionMetric, Metric
from pguide_jax.evaluation.reference import Reference, open_reference
from pguide_jax.evaluation.selection import MetricNames, requires_data, select_metrics
from pguide_jax.pretrained.feature_networks import read_dinov2, read_inception, read_resnet56
from pguide_jax.pretrained.vae_loading import resolve_vae_directory
from pguide_jax.sampling.model import Model
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.provenance import Provenance
from pguide_jax.workflows.model_data import open_model_data
from pguide_jax.workflows.prepare_data import PreparedData, prepare_data

DataName = DataSource | None


class EvaluatorBuilder:
    """Builds an `Evaluator` in two phases, so that invalid input fails before any long computation.

    The constructor validates the settings, opens the reference and reads all pretrained weights.
    `build` computes the features of the real images, and trains a classifier if one is needed.

    Args:
        settings: The reference, the weights and the number of images that a model generates.
        metric_names: The metrics to compute, as `select_metrics` returns them.
        image_shape: The (height, width, channels) of the images to evaluate.
        real_data: The labelled real images. May be None unless `requires_data` is true.
        class_counts: The class proportions of generated images if `real_data` is None.
    """

    def __init__(
        self,
        settings: EvaluationSettings,
        metric_names: MetricNames,
        image_shape: ImageShape,
        real_data: PreparedData | None,
        class_counts: tuple[int, ...] = (),
    ) -> None:
        self.real_data = real_data
        self._settings, self._image_shape = settings, image_shape
        self._class_counts = real_data.dataset.train.class_counts if real_data else class_counts
        default_count = FID_SAMPLE_COUNT if "inception" in metric_names else DEFAULT_SAMPLE_COUNT
        self._sample_count = settings.num or default_count
        self._reference, self._image_reference = self._open_references()
        self._metric_factories = [self._create_metric_factory(name) for name in metric_names]
        self._check_reference_is_used(metric_names)

    @classmethod
    def from_model(
        cls,
        model: Model,
        data: DataName,
        settings: EvaluationSettings,
        default_metrics: MetricNames,
        provenance: Provenance | None = None,
    ) -> Self:
        """Return a builder for the samples of `model`.

        Args:
            model: The model whose image shape and classes the real images are converted to.
            data: The labelled real images, or None for the model's training data.
            settings: As in the constructor.
            default_metrics: As in `select_metrics`.
            provenance: The provenance of `model`, if the caller has already read it.
        """
        spec = model.spec
        check_generates_images(spec)
        metric_names = select_metrics(settings, default_metrics, data is not None)
        real_data = None
        has_data_options = data is not None or settings.class_map is not None
        if has_data_options or requires_data(settings, metric_names):
            real_data = open_model_data(
                model,
                data,
                images=True,
                class_map=settings.class_map,
                decoding=settings,
                provenance=provenance,
            )
            if spec.vectors and get_vector_size(real_data.dataset.train):
                check_vector_space(real_data.dataset.train, spec.vectors, real_data.source)
            # The reference images are decoded in the same way as the data.
            settings = settings.model_copy(update=real_data.decoding.model_dump())
        return cls(settings, metric_names, spec.image_shape, real_data, spec.class_counts)

    def build_evaluator(self, *, measures_cost: bool = True) -> Evaluator:
        """Create the metrics and return their evaluator. `measures_cost` is as in `Evaluator`."""
        metrics = [create_metric() for create_metric in self._metric_factories]
        vector_source = None
        if self.real_data and get_vector_size(self.real_data.dataset.train):
            vector_source = cast(LabeledSource, self.real_data.dataset.train)
        return Evaluator(
            metrics, self._sample_count, self._class_counts, measures_cost, vector_source
        )

    def _open_references(self) -> tuple[Reference, Reference | None]:
        """Return Inception's reference, and the one with images of the samples' shape, if any."""
        settings, data_reference = self._settings, None
        if self.real_data:
            source, train = self.real_data.source, self.real_data.dataset.train
            check_image_count(len(train), source)
            images = create_image_set(train, settings.num_reference)
            data_reference = Reference(f"{Path(source).name}, training split", images)
        if not settings.reference:
            assert data_reference
            return data_reference, data_reference
        path = Path(settings.reference).expanduser()
        reference = open_reference(path, settings.num_reference, self._image_shape, settings)
        if reference.images:
            check_image_count(reference.images.count, settings.reference)
            if reference.images.shape == self._image_shape:
                return reference, reference
        return reference, data_reference

    def _create_metric_factory(self, name: MetricName) -> Callable[[], Metric]:
        settings, reference = self._settings, self._image_reference
        if name == "inception":
            network = read_inception(settings.inception)
            return functools.partial(InceptionMetric, network, self._reference)
        if reference is None:
            raise PGuideError(
                f"The {name} metric needs real images of shape {self._image_shape}, and "
                f"--reference={settings.reference} has none. Specify them with --data."
            )
        if name == "dinov2":
            weights_name = settings.dinov2 or DEFAULT_DINOV2
            network = read_dinov2(weights_name)
            return functools.partial(DinoV2Metric, network, Path(weights_name).name, reference)
        assert self.real_data
        dataset = self.real_data.dataset
        if name == "classifier":
            uses_resnet = self._uses_resnet56(self.real_data)
            resnet = read_resnet56(settings.resnet56) if uses_resnet else None
            return functools.partial(ClassifierMetric, resnet, dataset, reference)
        return functools.partial(MemorizationMetric, dataset, Path(self.real_data.source).name)

    def _uses_resnet56(self, real_data: PreparedData) -> bool:
        settings, class_names = self._settings, real_data.dataset.train.class_names
        has_cifar_names = class_names == cifar.CLASSES
        # Numbered classes are taken to be in CIFAR-10's order, unless a class map reorders them.
        has_cifar_order = class_names == tuple(map(str, range(10))) and all(
            index is None or name in (str(index), cifar.CLASSES[index])
            for name, index in real_data.class_map.items()
        )
        is_compatible = self._image_shape == (32, 32, 3) and (has_cifar_names or has_cifar_order)
        if settings.resnet56 and settings.classifier == "trained":
            raise PGuideError("--resnet56 has no effect with --classifier=trained. Remove one.")
        if not settings.resnet56 and settings.classifier != "resnet56":
            is_cifar = has_cifar_names or "cifar" in real_data.source.lower()
            return settings.classifier == "auto" and is_compatible and is_cifar
        if not is_compatible:
            raise PGuideError(
                "ResNet-56 supports only CIFAR-10's classes, in their original order, and images "
                f"of shape (32, 32, 3). For {real_data.source}, use --classifier=trained."
            )
        return True

    def _check_reference_is_used(self, metric_names: MetricNames) -> None:
        """Reject `reference` and `num_reference` if none of the metrics reads them."""
        settings, metrics_flag = self._settings, f"--metrics={','.join(metric_names)}"
        used_references = [self._reference] if "inception" in metric_names else []
        if self._image_reference and {"classifier", "dinov2"} & set(metric_names):
            used_references.append(self._image_reference)
        if settings.reference and not any(
            reference is self._reference for reference in used_references
        ):
            raise PGuideError(
                f"--reference={settings.reference} has no effect on {metrics_flag}. Remove it, or "
                "add a metric that reads it: inception, or for images of the samples' shape also "
                "classifier or dinov2."
            )
        if settings.num_reference and not any(reference.images for reference in used_references):
            raise PGuideError(
                f"--num_reference={settings.num_reference} has no effect: {metrics_flag} computes "
                "no distance to reference images here. Remove it."
            )


def pop_evaluation_settings(options: dict[str, Any]) -> EvaluationSettings:
    """Remove the fields of `EvaluationSettings` from `options`, and parse those that are set."""
    values = {name: options.pop(name, None) for name in EvaluationSettings.model_fields}
    overrides = {name: value for name, value in values.items() if value is not None}
    return EvaluationSettings.parse_values(overrides, "option")


def check_ranking_metric(settings: EvaluationSettings) -> None:
    """Reject `settings.metrics` if it has no distance to rank sampling settings by."""
    if settings.metrics and set(settings.metrics) == {"memorisation"}:
        raise PGuideError(
            "--metrics=memorisation has no distance to rank settings by. Add another metric."
        )


def check_generates_images(spec: ModelSpec) -> None:
    """Reject a model that generates points, or whose VAE is unavailable."""
    if spec.generates_points:
        raise PGuideError(
            "Metrics need images, and this model generates points. Plot its samples instead."
        )
    if spec.latents:
        resolve_vae_directory(spec.latents)


def check_image_count(image_count: int, source: str) -> None:
    """Reject `source` if its `image_count` is less than `MIN_IMAGE_COUNT`."""
    if image_count < MIN_IMAGE_COUNT:
        raise PGuideError(
            f"{source} has {image_count} images. Metrics need at least {MIN_IMAGE_COUNT}."
        )


def open_real_images(
    source: DataSource,
    image_shape: ImageShape,
    decoding: DecodeSettings,
    option_name: str = "--data",
) -> PreparedData:
    """Open labelled images with their own classes, independently of any model.

    Args:
        source: A path, a name or an object. Points and latents are rejected.
        image_shape: The (height, width, channels) that the images are converted to.
        decoding: How to decode image files.
        option_name: The flag or config key that sets `source`, for error messages.
    """
    name = get_source_name(source)
    if name == TWO_CLUSTERS or find_latent_manifest(name):
        raise PGuideError(
            f"Metrics need real images, and {name} has none. Specify them with {option_name}."
        )
    return prepare_data(source, get_image_size(image_shape), image_shape[2], decoding)
