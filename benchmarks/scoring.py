"""The time and memory of Inception's metrics at 50,000 samples.

    python benchmarks/scoring.py

Random features of Inception's sizes replace the network, which would take an hour on a CPU.
"""

import resource
import time

import numpy as np

from pguide_jax.data.image_sets import ImageSet
from pguide_jax.evaluation import features, pairs
from pguide_jax.evaluation.statistics import compute_frechet_distance, compute_inception_score
from pguide_jax.pretrained import inception
from pguide_jax.runtime.process import prepare_process

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (128, 32, 32, 3), np.uint8)


def measure_metrics():
    sizes = {
        "features": inception.FEATURE_COUNT,
        "spatial": inception.SPATIAL_FEATURE_COUNT,
        "logits": 1008,
    }
    extractor = features.FeatureExtractor(
        {}, lambda x: {name: RNG.random((len(x), size), np.float32) for name, size in sizes.items()}
    )

    def summarize_random_features(count):
        images = ImageSet(
            count, IMAGES.shape[1:], lambda: (IMAGES[:100] for _ in range(count // 100))
        )
        return features.summarize_features(images, [extractor], count, "features")[0]

    start = time.perf_counter()
    real, generated = (
        summarize_random_features(features.MAX_RETAINED_REFERENCES),
        summarize_random_features(features.MAX_RETAINED_SAMPLES),
    )
    for name in real.statistics:
        compute_frechet_distance(generated.statistics[name], real.statistics[name])
    compute_inception_score(generated.outputs["logits"])
    manifold = pairs.Manifold(real.outputs["features"])
    pairs.compute_precision_and_recall(generated.outputs["features"], manifold)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"All five metrics of 50,000 samples: {time.perf_counter() - start:.0f} s, {peak:.1f} GB")


if __name__ == "__main__":
    prepare_process()
    measure_metrics()
