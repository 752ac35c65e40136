"""The pretrained feature extractors, compared with their PyTorch implementations."""

import sys
import types
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.data.image_sets import ImageSet
from pguide_jax.evaluation import pairs
from pguide_jax.evaluation.features import create_network_extractor
from pguide_jax.evaluation.metrics import DinoV2Metric
from pguide_jax.evaluation.reference import Reference
from pguide_jax.pretrained import feature_networks as networks

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def fidelity(torch):
    """torch-fidelity without torchvision, which it imports for other networks and datasets."""
    vision = types.SimpleNamespace(CIFAR10=object, CIFAR100=object, STL10=object)
    stubs = dict.fromkeys(["", ".transforms", ".transforms.functional"], mock.Mock())
    stubs = {f"torchvision{name}": module for name, module in stubs.items()}
    with pytest.MonkeyPatch.context() as patch:
        for name, module in (stubs | {"torchvision.datasets": vision}).items():
            patch.setitem(sys.modules, name, module)
        import torch_fidelity
    return torch_fidelity


@pytest.fixture(scope="module")
def inception(torch, fidelity, tmp_path_factory):
    """torch-fidelity's network with random weights that keep every layer active, and their file."""
    module = fidelity.feature_extractor_inceptionv3
    with (
        mock.patch.object(module, "load_state_dict_from_url"),
        mock.patch.object(torch.nn.Module, "load_state_dict"),
    ):
        network = module.FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"])
    torch.manual_seed(0)
    for name, tensor in network.state_dict().items():
        if name.endswith("conv.weight"):
            torch.nn.init.kaiming_normal_(tensor)
        elif name.endswith(("running_var", "bn.weight")):
            tensor.uniform_(0.8, 1.2)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.1)
    path = tmp_path_factory.mktemp("weights") / "inception.pth"
    torch.save(network.state_dict(), path)

    def run_reference(images):
        spatial = []
        hook = network.Mixed_6d.branch1x1.register_forward_hook(lambda *x: spatial.append(x[2]))
        rgb_images = np.broadcast_to(images, (*images.shape[:3], 3))
        features, logits = network(torch.tensor(rgb_images).permute(0, 3, 1, 2))
        hook.remove()
        spatial = spatial[0][:, :7].permute(0, 2, 3, 1).flatten(1)
        return {"features": features, "spatial": spatial, "logits": logits}

    return run_reference, path


def create_block_images(count, side, channels=3, seed=0):
    """Return images of 4×4 random blocks, with added noise."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 200, (count, 4, 4, channels)).repeat(side // 4, 1).repeat(side // 4, 2)
    return (coarse + rng.integers(0, 56, coarse.shape)).astype(np.uint8)


@pytest.mark.parametrize(("side", "channels"), [(32, 3), (28, 1), (512, 3)])
def test_inception_features_match_torch_fidelity(inception, side, channels):
    run_reference, path = inception
    images = create_block_images(3, side, channels)
    actual = create_network_extractor(
        "", networks.read_inception(str(path)), is_large=True
    ).extract(images)
    for name, expected in run_reference(images).items():
        # The features depend on the input.
        assert expected.std(dim=0).mean() > 0.01 * expected.abs().mean()
        np.testing.assert_allclose(actual[name], expected, atol=1e-4, rtol=1e-4)
    assert actual["spatial"].shape == (3, 2023)


def test_inception_metrics_match_torch_fidelity_for_every_reference_format(
    torch, fidelity, inception, tmp_path
):
    run_reference, weights = inception
    generated, real = create_block_images(12, 32, seed=1), create_block_images(16, 32, seed=2)
    generated_outputs, real_outputs = run_reference(generated), run_reference(real)
    np.savez(tmp_path / "generated.npz", generated)
    np.savez(tmp_path / "real.npz", real)

    def compute_statistics(x):
        return fidelity.metric_fid.fid_features_to_statistics(x.double())

    def compute_distance(name):
        pair = compute_statistics(generated_outputs[name]), compute_statistics(real_outputs[name])
        return next(iter(fidelity.metric_fid.fid_statistics_to_metric(*pair, False).values()))

    isc = fidelity.metric_isc.isc_features_to_metric(
        generated_outputs["logits"], splits=1, shuffle=False
    )
    prc = fidelity.metric_prc.prc_features_to_metric(
        generated_outputs["features"], real_outputs["features"]
    )
    expected = {"fid": compute_distance("features"), "sfid": compute_distance("spatial")}
    expected |= {"inception_score": isc["inception_score_mean"]}
    expected |= {name: prc[name] for name in ("precision", "recall")}

    pooled, spatial = (
        compute_statistics(real_outputs["features"]),
        compute_statistics(real_outputs["spatial"]),
    )
    np.savez(tmp_path / "pytorch-fid.npz", **pooled)
    np.savez(tmp_path / "adm.npz", real, **pooled, mu_s=spatial["mu"], sigma_s=spatial["sigma"])
    for reference, names in (
        ("real.npz", expected),
        ("adm.npz", expected),
        ("pytorch-fid.npz", ["fid", "inception_score"]),
    ):
        result = pguide_jax.evaluate(
            samples=tmp_path / "generated.npz", reference=tmp_path / reference, inception=weights
        )
        assert result.scores == pytest.approx({name: expected[name] for name in names}, rel=1e-3)
        assert result.flags.keys() == expected.keys()
        assert "weights" in result.flags["fid"]
        assert "samples: 12" in result.flags["fid"] and "50,000" in result.flags["fid"]


def test_pairwise_metrics_match_torch_fidelity(torch, fidelity):
    rng = np.random.default_rng(0)
    a, b = rng.normal(0.2, 0.8, (700, 12)), rng.normal(0, 1, (700, 12))
    tensors = torch.tensor(a), torch.tensor(b)
    a, b = a.astype(np.float32), b.astype(np.float32)
    prc = fidelity.metric_prc.prc_features_to_metric(*tensors)
    assert prc["precision"] > prc["recall"] + 0.1
    assert pairs.compute_precision_and_recall(a, pairs.Manifold(b)) == pytest.approx(
        (prc["precision"], prc["recall"])
    )
    kid = fidelity.metric_kid.kid_features_to_metric(*tensors, kid_subsets=1, kid_subset_size=700)
    assert pairs.compute_kernel_distance(a, b) == pytest.approx(
        kid["kernel_inception_distance_mean"], 1e-4
    )


def test_weights_are_downloaded_and_converted_once(inception, monkeypatch, tmp_path):
    _, path = inception
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    weights_file = networks.INCEPTION._replace(sha256=networks.compute_sha256(path))
    monkeypatch.setattr(networks, "INCEPTION", weights_file)
    monkeypatch.setattr(networks, "download_file", download := mock.Mock(return_value=path))
    first = networks.read_inception()
    assert download.call_args.args[:2] == (weights_file.url, weights_file.sha256)

    monkeypatch.setitem(sys.modules, "torch", None)
    second = networks.read_inception()
    assert download.call_count == 1
    np.testing.assert_array_equal(first.params["fc"]["kernel"], second.params["fc"]["kernel"])


def test_weights_of_another_network_are_rejected(torch, inception, tmp_path):
    state = torch.load(inception[1])
    torch.save(state | {"fc.weight": torch.zeros(1000, 2048)}, tmp_path / "torchvision.pth")
    with pytest.raises(PGuideError, match=r"Inception.*fc\.weight"):
        networks.read_inception(str(tmp_path / "torchvision.pth"))
    with pytest.raises(PGuideError, match="ResNet-56"):
        networks.read_resnet56(str(inception[1]))


def test_resnet56_has_the_expected_accuracy_on_the_cifar10_subset(
    reference_data, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "torch", None)
    data = reference_data / "cifar10_subset.npz"
    with np.load(data) as arrays:
        np.savez(tmp_path / "test.npz", arrays["x_test"], arrays["y_test"])
    result = pguide_jax.evaluate(
        samples=tmp_path / "test.npz",
        data=data,
        metrics="classifier",
        num_reference=100,
        resnet56=reference_data / "resnet56-4bfd9763.th",
    )
    assert result.scores["accuracy"] == result.scores["held_out_accuracy"] == 0.926
    assert result.protocols["accuracy"]["weights_sha256"] == networks.RESNET56.sha256


def assert_matches_hub_model(torch, name, repository, images):
    """Compare with transformers' network, given the position embeddings of Meta's hub model."""
    import transformers

    real = ImageSet(len(images), images.shape[1:], lambda: [images], fingerprint=name)
    metric = DinoV2Metric(networks.read_dinov2(name), name, Reference("", real))
    processor = transformers.BitImageProcessorPil.from_pretrained(
        "facebook/dinov2-small", size={"shortest_edge": 224}
    )
    pixels = processor([Image.fromarray(image.squeeze()) for image in images], return_tensors="pt")
    network = transformers.Dinov2Model.from_pretrained(repository)
    class_position, patch_positions = network.embeddings.position_embeddings.tensor_split([1], 1)
    side = network.config.image_size // network.config.patch_size
    if side != 16:
        grid = patch_positions.unflatten(1, (side, side)).movedim(-1, 1)
        grid = torch.nn.functional.interpolate(grid, scale_factor=16.1 / side, mode="bicubic")
        patch_positions = grid.flatten(2).mT
    positions = torch.cat([class_position, patch_positions], 1)
    network.embeddings.interpolate_pos_encoding = lambda *_: positions
    with torch.no_grad():
        expected = network(**pixels).pooler_output
    np.testing.assert_allclose(metric.extractor.extract(images)["features"], expected, atol=2e-4)


def test_dinov2_features_match_the_hub_model(torch, reference_data):
    with np.load(reference_data / "cifar10_subset.npz") as arrays:
        images = arrays["x_test"][:4]
    assert_matches_hub_model(torch, "small", "facebook/dinov2-small", images)


@pytest.mark.parametrize("image_size", [70, 224])
def test_dinov2_features_match_with_swiglu_layers(torch, tmp_path, image_size):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Dinov2Config(
        **sizes, use_swiglu_ffn=True, image_size=image_size, patch_size=14
    )
    network = transformers.Dinov2Model(config)
    torch.manual_seed(0)
    for tensor in network.state_dict().values():
        tensor.normal_(0, 0.3)
    network.save_pretrained(tmp_path)
    assert_matches_hub_model(
        torch, str(tmp_path), tmp_path, create_block_images(2, 256, channels=1)
    )
