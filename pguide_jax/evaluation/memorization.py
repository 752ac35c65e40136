"""Detection of samples that copy training images, which a Fréchet distance would reward."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from matplotlib.figure import Figure
from PIL import Image

from pguide_jax.data.image_sets import ImageSet, Pixels, create_image_set, rechunk_images
from pguide_jax.data.source import Dataset
from pguide_jax.evaluation.features import FeatureExtractor, FeatureSummary, resize_images
from pguide_jax.evaluation.pairs import find_nearest_neighbors
from pguide_jax.evaluation.results import MetricValue
from pguide_jax.io.console import create_progress_bar
from pguide_jax.sampling.image_grid import create_image_grid
from pguide_jax.sampling.outputs import write_image
from pguide_jax.sampling.plots import render_figure, show_image

_MAX_THUMBNAIL_SIZE = 32
# A copy is `_COPY_RATIO` times nearer to one training image than to its `_NEIGHBOR_RANK`th nearest.
# Unlike the second nearest, that neighbour is robust to a few duplicates in the data.
_COPY_RATIO, _NEIGHBOR_RANK = 3, 5
_MAX_HELD_OUT_IMAGES, _SEARCH_CHUNK_SIZE, _PLOTTED_IMAGE_COUNT = 2_000, 4_096, 16


class Matches(NamedTuple):
    """Thumbnails and their nearest training images, by ascending RMS distance in pixel values."""

    thumbnails: Pixels
    distances: Float[np.ndarray, "n rank"]
    indices: Int[np.ndarray, "n rank"]

    def select_images(self, image_slice: slice, first_rank: int) -> Matches:
        """Return `image_slice` of the images, with `_NEIGHBOR_RANK` matches from `first_rank`."""
        window = image_slice, slice(first_rank, first_rank + _NEIGHBOR_RANK)
        return Matches(self.thumbnails[image_slice], self.distances[window], self.indices[window])

    @property
    def ratios(self) -> Float[np.ndarray, " n"]:
        """The distance to the first neighbour divided by that to the last: near 0 for a copy."""
        return self.distances[:, 0] / np.maximum(self.distances[:, -1], 1)


class MemorizationMetric:
    """The pixel distance from each image, or its mirror image, to the nearest training image.

    Args:
        dataset: The training images, and the held-out images that serve as a baseline.
        dataset_name: The name of `dataset` in the protocol.
    """

    def __init__(self, dataset: Dataset, dataset_name: str) -> None:
        self._train_source, self._train_images = dataset.train, create_image_set(dataset.train)
        self._thumbnail_size = min(self._train_images.shape[0], _MAX_THUMBNAIL_SIZE)
        self.extractor = FeatureExtractor(
            {"side": self._thumbnail_size},
            lambda images: {"pixels": self._create_thumbnails(images)},
        )
        # Without a held-out split, the baseline is training images, each excluding its own match.
        self._baseline = create_image_set(dataset.held_out or dataset.train, _MAX_HELD_OUT_IMAGES)
        if dataset.held_out:
            self._baseline_name, self._baseline_first_rank = "held-out images", 0
        else:
            self._baseline_name, self._baseline_first_rank = "training images, each left out", 1
        self.protocol: dict[str, Any] = {
            "distance": f"RMS in grey levels at {self._thumbnail_size} pixels, mirrors included",
            "copy": f"{_COPY_RATIO} times nearer than neighbour {_NEIGHBOR_RANK}",
            "training_data": dataset_name,
            "training_fingerprint": self._train_images.fingerprint,
            "held_out_fingerprint": self._baseline.fingerprint,
        }
        self._latest_matches: tuple[Matches, Matches, Int[np.ndarray, " n"]] | None = None

    def compute_values(self, summary: FeatureSummary, samples: ImageSet) -> dict[str, MetricValue]:
        """Return `nearest_distance` and `copies`, and the `held_out_` baseline of each."""
        # One search serves both sets, since reading the training images can dominate the time.
        baseline_thumbnails = map(self._create_thumbnails, self._baseline.read_chunks())
        combined = self._find_matches(
            np.concatenate([summary.outputs["pixels"], *baseline_thumbnails])
        )
        sample_count = len(summary.indices)
        generated = combined.select_images(slice(sample_count), first_rank=0)
        baseline = combined.select_images(slice(sample_count, None), self._baseline_first_rank)
        self._latest_matches = generated, baseline, summary.indices
        values = {}
        for prefix, matches in (("", generated), ("held_out_", baseline)):
            protocol = self.protocol | {"samples": len(matches.ratios)}
            if matches is baseline:
                protocol["images"] = self._baseline_name
            distance, is_copy = np.median(matches.distances[:, 0]), matches.ratios < 1 / _COPY_RATIO
            values[f"{prefix}nearest_distance"] = MetricValue(float(distance), protocol)
            values[f"{prefix}copies"] = MetricValue(float(is_copy.mean()), protocol)
        return values

    def write_matches(self, output_directory: Path) -> None:
        """Write `nearest.csv` and `nearest.png` for the latest call of `compute_values`."""
        assert self._latest_matches
        matches, baseline, sample_indices = self._latest_matches
        with (output_directory / "nearest.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["sample", "training_image", "distance", "ratio"])
            rounded = (x.astype(float).round(3) for x in (matches.distances[:, 0], matches.ratios))
            writer.writerows(zip(sample_indices, matches.indices[:, 0], *rounded, strict=True))
        figure = self._plot_matches(matches, baseline)
        write_image(output_directory / "nearest.png", render_figure(figure))

    def _create_thumbnails(self, images: Pixels) -> Pixels:
        return resize_images(images, self._thumbnail_size, Image.Resampling.BOX)

    def _find_matches(self, thumbnails: Pixels) -> Matches:
        image_count, k = len(thumbnails), _NEIGHBOR_RANK + 1
        views = np.stack([thumbnails, thumbnails[:, :, ::-1]], axis=1).reshape(image_count, 2, -1)
        squared_distances, indices = np.zeros((image_count, 0)), np.zeros((image_count, 0), int)
        train_thumbnails = map(self._create_thumbnails, self._train_images.read_chunks())
        offset = 0
        with create_progress_bar(
            "nearest training images", self._train_images.count, "image", delay=2
        ) as progress_bar:
            for chunk in rechunk_images(train_thumbnails, _SEARCH_CHUNK_SIZE):
                neighbors = find_nearest_neighbors(views, chunk.reshape(len(chunk), -1), k)
                squared_distances = np.hstack([squared_distances, neighbors.squared_distances])
                indices = np.hstack([indices, offset + neighbors.indices])
                nearest = np.argsort(squared_distances, axis=1, kind="stable")[:, :k]
                squared_distances = np.take_along_axis(squared_distances, nearest, 1)
                indices = np.take_along_axis(indices, nearest, 1)
                offset += len(chunk)
                progress_bar.update(len(chunk))
        return Matches(thumbnails, np.sqrt(squared_distances / views.shape[2]), indices)

    def _plot_matches(self, samples: Matches, baseline: Matches) -> Figure:
        figure = Figure((8, 7.4), layout="constrained")
        *image_panels, histogram = figure.subplots(4, height_ratios=(1, 1, 1, 1.7))
        contents = (
            ("The first samples", samples, np.arange(len(samples.ratios))),
            ("The most probable copies among samples", samples, np.argsort(samples.ratios)),
            (f"The same for {self._baseline_name}", baseline, np.argsort(baseline.ratios)),
        )
        for axes, (title, matches, order) in zip(image_panels, contents, strict=True):
            selected = order[:_PLOTTED_IMAGE_COUNT]
            neighbors = [self._train_source[int(i)]["image"] for i in matches.indices[selected, 0]]
            images = [matches.thumbnails[selected], self._create_thumbnails(np.stack(neighbors))]
            grid = create_image_grid(np.concatenate(images), len(selected))
            show_image(axes, grid, f"{title}, above their nearest training images")
        distances = {
            "samples": samples.distances[:, 0],
            self._baseline_name: baseline.distances[:, 0],
        }
        bins = np.linspace(0, max(x.max() for x in distances.values()) + 1, 61).tolist()
        for label, values in distances.items():
            histogram.hist(values, bins, density=True, alpha=0.55, label=label)
        histogram.set_xlabel("RMS distance to the nearest training image, in pixel values")
        histogram.set_yticks([])
        histogram.legend()
        return figure
