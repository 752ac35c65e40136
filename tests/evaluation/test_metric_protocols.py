"""Metrics retain their warnings, and values of different protocols are never mixed."""

import jax
import numpy as np
import pytest

from pguide_jax.data.image_sets import ImageSet
from pguide_jax.evaluation.features import FeatureExtractor, compute_cached_summary
from pguide_jax.evaluation.metrics import DinoV2Metric
from pguide_jax.evaluation.reference import Reference
from pguide_jax.evaluation.results import Evaluation
from pguide_jax.main import main
from pguide_jax.pretrained.dinov2 import DinoV2
from pguide_jax.pretrained.feature_networks import PretrainedNetwork
from pguide_jax.storage.export import compute_weights_fingerprint
from pguide_jax.storage.provenance import History

# The protocol of version 0.1.0, whose features used transformers' position interpolation.
RELEASED_PROTOCOL = {"network": "dinov2", "weights_sha256": "0", "resize": "Pillow bicubic, to 224"}


@pytest.fixture(scope="module")
def dinov2_metric():
    """A metric that is created while the cache contains zeros under the released protocol."""
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    images = ImageSet(4, (8, 8, 3), lambda: [pixels], fingerprint="protocol test")
    compute_cached_summary(
        images, FeatureExtractor(RELEASED_PROTOCOL, lambda _: {"features": np.zeros((4, 4))})
    )
    network = DinoV2(4, 1, 1, 4, gated=False, patch_size=56, trained_patches=3, epsilon=1e-6)
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, 224, 224, 3), np.uint8))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes["params"])
    metric = DinoV2Metric(PretrainedNetwork(network, params, "0"), "tiny", Reference("", images))
    return metric, images


def test_dinov2_features_of_the_released_protocol_are_not_reused(dinov2_metric):
    metric, images = dinov2_metric
    assert compute_cached_summary(images, metric.extractor).outputs["features"].any()
    # Sweep points are keyed by this protocol.
    assert metric.protocol.items() >= metric.extractor.protocol.items() > RELEASED_PROTOCOL.items()


def test_only_the_released_dinov2_protocol_gets_a_warning_on_the_card(dinov2_metric, tmp_path):
    protocols = {"fd_dinov2": RELEASED_PROTOCOL, "kid_dinov2": dinov2_metric[0].protocol}
    scores, samples = dict.fromkeys(protocols, 1.0), {"weights_sha256": "1"}
    Evaluation(scores=scores, flags={}, protocols=protocols, samples=samples).write_json(tmp_path)
    evaluation = History().attach_evaluation(tmp_path, "1").evaluation
    assert (evaluation["scores"], list(evaluation["flags"])) == (scores, ["fd_dinov2"])


def test_export_prints_the_warnings_of_its_metrics(model, workdir, tmp_path, capfd):
    samples = {"weights_sha256": compute_weights_fingerprint(model.weights)}
    warnings = {"fid": "STORED_WARNING"}
    Evaluation(scores={"fid": 1}, flags=warnings, protocols={}, samples=samples).write_json(
        tmp_path
    )
    assert (
        main(["export", f"--model={workdir}", f"--scores={tmp_path}", f"--out={tmp_path}/a"]) == 0
    )
    assert "STORED_WARNING" in capfd.readouterr().err
