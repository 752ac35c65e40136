"""Feature extraction from images, and summaries of the features in bounded memory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Int, PyTree
from PIL import Image

from pguide_jax.data.image_sets import ImageSet, Pixels, rechunk_images, select_indices
from pguide_jax.data.transforms import to_pillow
from pguide_jax.errors import PGuideError
from pguide_jax.evaluation.statistics import RunningStatistics, Statistics
from pguide_jax.io.cache import get_cache_directory, load_cache_on_all_hosts, save_cache
from pguide_jax.io.checksums import compute_cache_key
from pguide_jax.io.console import create_progress_bar
from pguide_jax.models.kernels import use_fast_kernels
from pguide_jax.models.networks import apply_network
from pguide_jax.pretrained.feature_networks import PretrainedNetwork
from pguide_jax.runtime.batching import map_chunks
from pguide_jax.runtime.process import outer_jit
from pguide_jax.runtime.sharding import put_on_devices

# Means and covariances cover every image. Metrics that need per-image outputs use a random subset
# of at most this size, as ADM's evaluator does.
MAX_RETAINED_SAMPLES, MAX_RETAINED_REFERENCES = 50_000, 10_000
# Increment this when the same weights and images give other metric values, to invalidate caches.
EVALUATION_VERSION = 1
_OUTPUTS_WITH_STATISTICS, _UNRETAINED_OUTPUTS = ("features", "spatial"), ("spatial",)
_BATCH_SIZE_PER_DEVICE, _LARGE_NETWORK_CPU_BATCH_SIZE = 128, 4

Outputs = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class FeatureExtractor:
    """A function from images to features.

    Attributes:
        protocol: Everything except the images that the outputs depend on.
        extract: Maps uint8 images of shape (n, h, w, c) to named arrays of shape (n, ...).
    """

    protocol: dict[str, Any]
    extract: Callable[[Pixels], Outputs]


class FeatureSummary(NamedTuple):
    """The outputs of one extractor on a set of images.

    Attributes:
        statistics: The mean and covariance over all images, by output name.
        outputs: The outputs of the retained images, of shape (retained, ...), by output name.
        indices: The indices of the retained images, in ascending order.
    """

    statistics: dict[str, Statistics]
    outputs: Outputs
    indices: Int[np.ndarray, " retained"]


def create_network_extractor(
    name: str,
    pretrained: PretrainedNetwork,
    resize_description: str = "none",
    *,
    preprocess: Callable[[Pixels], Pixels] = np.asarray,
    is_large: bool = False,
) -> FeatureExtractor:
    """Return an extractor that runs a network in full float32 precision.

    Args:
        name: The name of the network in the protocol and in messages.
        pretrained: A network that returns a dictionary with at least the key "features".
        resize_description: How the network or `preprocess` resizes images, for the protocol.
        preprocess: A function that is applied to the images on the host.
        is_large: Whether to use small batches on a CPU.
    """
    network, params, sha256 = pretrained
    apply = functools.partial(_apply_in_float32, network, put_on_devices(params))
    device_batch_size = _BATCH_SIZE_PER_DEVICE
    if is_large and jax.default_backend() == "cpu":
        device_batch_size = _LARGE_NETWORK_CPU_BATCH_SIZE

    def extract_features(images: Pixels) -> Outputs:
        inputs = preprocess(images)
        # Padding to full batches lets one compiled program serve every image count.
        if padding := -len(images) % (device_batch_size * jax.device_count()):
            inputs = inputs[np.arange(len(images) + padding) % len(images)]
        batches = map_chunks(apply, inputs, device_batch_size)
        outputs = jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(images)], *batches)
        if not np.isfinite(outputs["features"]).all():
            raise PGuideError(f"The {name} network's features are non-finite. Check its weights.")
        return outputs

    protocol = {"network": name, "weights_sha256": sha256, "resize": resize_description}
    return FeatureExtractor(protocol, extract_features)


@functools.partial(outer_jit, static_argnames="network")
def _apply_in_float32(network: nn.Module, params: PyTree, images: Array) -> dict[str, Array]:
    # A GPU would otherwise round to TF32.
    with jax.default_matmul_precision("highest"), use_fast_kernels():
        return apply_network(network, params, images)


def resize_images(images: Pixels, size: int, method: Image.Resampling) -> Pixels:
    """Resize to (n, size, size, c) with Pillow, which rounds to 8 bits as other evaluators do."""
    if images.shape[1:3] == (size, size):
        return images
    resized = [to_pillow(image).resize((size, size), method) for image in images]
    return np.array(resized).reshape(len(images), size, size, -1)


def summarize_features(
    images: ImageSet, extractors: Sequence[FeatureExtractor], max_retained: int, title: str
) -> list[FeatureSummary]:
    """Run all `extractors` in one pass over `images`, and return a summary for each.

    Args:
        images: The images, which are read in chunks.
        extractors: The extractors to run.
        max_retained: The maximum number of images whose individual outputs are retained.
        title: The title of the progress bar.
    """
    indices = select_indices(images.count, max_retained)
    all_statistics: list[dict[str, RunningStatistics]] = [{} for _ in extractors]
    all_outputs: list[Outputs] = [{} for _ in extractors]
    batch_size, offset = _BATCH_SIZE_PER_DEVICE * jax.device_count(), 0
    with create_progress_bar(title, images.count, "image", delay=2) as progress_bar:
        for batch in rechunk_images(images.read_chunks(), batch_size):
            start, stop = np.searchsorted(indices, [offset, offset + len(batch)])
            for extractor, statistics, outputs in zip(
                extractors, all_statistics, all_outputs, strict=True
            ):
                for name, values in extractor.extract(batch).items():
                    if offset == 0 and name in _OUTPUTS_WITH_STATISTICS:
                        statistics[name] = RunningStatistics(values.mean(axis=0))
                    if offset == 0 and name not in _UNRETAINED_OUTPUTS:
                        outputs[name] = np.empty((len(indices), *values.shape[1:]), values.dtype)
                    if name in statistics:
                        statistics[name].add_batch(values)
                    if name in outputs:
                        outputs[name][start:stop] = values[indices[start:stop] - offset]
            offset += len(batch)
            progress_bar.update(len(batch))
    return [
        FeatureSummary(
            {name: running.compute_statistics() for name, running in statistics.items()},
            outputs,
            indices,
        )
        for statistics, outputs in zip(all_statistics, all_outputs, strict=True)
    ]


def compute_cached_summary(images: ImageSet, extractor: FeatureExtractor) -> FeatureSummary:
    """Return the summary of real `images`, without logits, cached by their content and protocol."""
    cache_key = compute_cache_key(
        EVALUATION_VERSION, images.fingerprint, extractor.protocol, MAX_RETAINED_REFERENCES
    )
    path = get_cache_directory("references") / f"{cache_key}.npz"
    if (arrays := load_cache_on_all_hosts(path)) is None:
        title = f"{extractor.protocol['network']} features of real images"
        (summary,) = summarize_features(images, [extractor], MAX_RETAINED_REFERENCES, title)
        arrays = {f"rows.{name}": x for name, x in summary.outputs.items() if name != "logits"}
        for name, (mean, covariance) in summary.statistics.items():
            arrays |= {f"mean.{name}": mean, f"covariance.{name}": covariance}
        save_cache(path, arrays)

    def select_arrays(prefix: str) -> Outputs:
        return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}

    statistics = {
        name: Statistics(mean, arrays[f"covariance.{name}"])
        for name, mean in select_arrays("mean.").items()
    }
    indices = select_indices(images.count, MAX_RETAINED_REFERENCES)
    return FeatureSummary(statistics, select_arrays("rows."), indices)
