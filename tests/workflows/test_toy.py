"""The 2-D experiment and its diagnostics, whose exact velocity fields are known."""

import csv
import shutil

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_equal, hash_files, read_log, replace_spec
from PIL import Image

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.main import main
from pguide_jax.models.custom import describe_network

CENTERS = 5 * np.array([[1, 0], [np.cos(4), np.sin(4)]])
LABELS = np.arange(2000) % 2
CLASSIFIER_FLAGS = ["--steps=1000", "--width=16"]

pytestmark = pytest.mark.slow  # The fixtures train three networks.


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "toy"
    assert main(["--config=toy2d", f"--workdir={directory}", "--config.train.steps=1500"]) == 0
    return directory


@pytest.fixture(scope="module")
def toy_model(run_directory):
    return pguide_jax.load(run_directory)


@pytest.fixture(scope="module")
def classifier_workdir(run_directory):
    output_directory = run_directory.parent / "classifier"
    assert (
        main(
            [
                "classifier",
                f"--model={run_directory}/baseline",
                f"--out={output_directory}",
                *CLASSIFIER_FLAGS,
            ]
        )
        == 0
    )
    return output_directory


def compute_cluster_moments(points):
    by_class = points.reshape(-1, 2, 2)
    return by_class.mean(axis=0), by_class.std(axis=0)


def test_both_models_sample_the_clusters_unscaled_and_the_figure_is_written(
    run_directory, toy_model
):
    for model in (toy_model, pguide_jax.load(run_directory / "baseline")):
        points = model.sample(LABELS, solver="ab2")
        assert (points.shape, points.dtype) == ((2000, 2), np.float32)
        mean, std = compute_cluster_moments(points)
        np.testing.assert_allclose(mean, CENTERS, atol=0.1)
        np.testing.assert_allclose(std, 0.5, atol=0.06)
    assert Image.open(run_directory / "figure2.png").size == (1300, 877)  # three rows


def test_steering_the_conditional_field_shifts_a_cluster_and_keeps_its_std(toy_model):
    mean, std = compute_cluster_moments(toy_model.sample(LABELS, w=1.3, solver="ab2"))
    np.testing.assert_allclose(mean, CENTERS + 0.5 * 0.3 * (CENTERS - CENTERS.mean(0)), atol=0.12)
    np.testing.assert_allclose(std, 0.5, atol=0.08)


def test_points_are_written_as_floats_or_plotted(
    run_directory, toy_model, tmp_path, monkeypatch, assert_rejected
):
    monkeypatch.chdir(tmp_path)
    assert main(["sample", f"--model={run_directory}", "--num=2000", "--out=points.npz"]) == 0
    np.testing.assert_allclose(np.load("points.npz")["arr_0"], toy_model.sample(LABELS), atol=1e-5)
    assert main(["sample", f"--model={run_directory}", "--trajectory"]) == 0
    assert Image.open("samples.png").size == (550, 400)
    assert_rejected(["sample", f"--model={run_directory}", "--out=directory"], "--out")
    assert_rejected(
        ["classifier", f"--model={run_directory}/baseline", "--out=job", "--steps=1", "--flip"],
        "flip",
    )
    assert_rejected(["--config=toy2d", "--config.model.kind=dit"], "model.kind")
    assert_rejected(["--config=toy2d", "--config.data.flip=True"], "two_clusters")
    assert_rejected(["encode", "--data=two_clusters", "--out=latents"], "two_clusters")


def compute_bayes_cross_entropy():
    """Return the exact posterior's loss. For classes d stds apart, its logit is N(d²/2, d²)."""
    t = np.linspace(0, 1, 1001)[:, None]
    d = t * np.linalg.norm(CENTERS[0] - CENTERS[1]) / np.hypot(1 - t, 0.5 * t)
    return np.logaddexp(0, -np.random.default_rng(0).normal(d**2 / 2, d, (1001, 200))).mean()


def test_classifier_guidance_matches_cfg(run_directory, classifier_workdir):
    model = pguide_jax.load(classifier_workdir)
    assert_trees_equal(
        model.weights.params, pguide_jax.load(run_directory / "baseline").weights.params
    )
    np.testing.assert_allclose(
        model.weights.classifier.mean_shifts[0], (CENTERS[0] - CENTERS[1]) / 2, atol=0.02
    )
    loss = read_log(classifier_workdir, "held_out_loss", "classifier")[-1][1]
    assert loss == pytest.approx(compute_bayes_cross_entropy(), abs=0.025)

    unguided, cfg = (compute_cluster_moments(model.sample(LABELS, w_cfg=w))[0] for w in (1, 3))
    for base in ("null", "label"):
        samples = model.run(LABELS, w_classifier=3, classifier_base=base)
        assert (samples.passes, samples.classifier_passes) == (50, 50)
        error = np.linalg.norm(compute_cluster_moments(samples.images)[0] - cfg)
        assert error < 0.25 * np.linalg.norm(cfg - unguided)
    mixed = model.sample([0, 2], w_classifier=3)
    np.testing.assert_allclose(mixed[1], model.sample([0, 2])[1], atol=1e-5)
    with pytest.raises(PGuideError, match="classifier_base"):
        model.sample([0], w_classifier=3, w_cfg=2)


def test_a_classifier_job_resumes_and_rejects_conflicting_arguments(
    run_directory, classifier_workdir, tmp_path, assert_rejected
):
    output_directory = shutil.copytree(classifier_workdir, tmp_path / "out")
    flags = [
        "classifier",
        f"--model={run_directory}/baseline",
        f"--out={output_directory}",
        *CLASSIFIER_FLAGS,
    ]
    shutil.rmtree(output_directory / "export")
    assert_rejected(["sample", f"--model={output_directory}"], "pguide classifier")
    assert_rejected([*flags, "--width=8"], "width")
    assert_rejected([*flags, f"--model={classifier_workdir}"], "model differs")
    assert_rejected([*flags, f"--model={run_directory}"], "standard")
    assert_rejected([*flags, f"--out={tmp_path}"], "job.json")
    assert_rejected([*flags, "--data=mnist_subset"], "--data")
    assert_rejected(["--config=toy2d", f"--workdir={output_directory}"], "run.json")
    expected_hashes = hash_files(output_directory / "checkpoints")
    assert main(flags) == 0
    assert hash_files(output_directory / "checkpoints") == expected_hashes
    assert_trees_equal(
        pguide_jax.load(output_directory).weights, pguide_jax.load(classifier_workdir).weights
    )
    assert main([*flags, "--steps=1001"]) == 0
    assert (output_directory / "checkpoints/classifier/1001").is_dir()


class RotationField(nn.Module):
    """Rotates every point about the origin, by π/2 from t = 0 to 1."""

    def __call__(self, x, t, labels):
        tangent = jnp.stack([-x[:, 1], x[:, 0]], axis=-1)
        return jnp.pi / 2 * tangent


class TranslationField(nn.Module):
    """Translates each class by its mean offset. The null label has zero velocity."""

    def __call__(self, x, t, labels):
        return jnp.asarray(np.vstack([CENTERS - CENTERS.mean(0), [0, 0]]), x.dtype)[labels]


def replace_network(model, network):
    custom = describe_network(network, 2, (2,))
    return replace_spec(model, architecture=custom)


def test_the_diagnostic_matches_closed_forms(toy_model):
    # J_t·Δz is Δz rotated by t·π/2, with no remainder, and CFG moves by t·Δz.
    rotation = replace_network(toy_model, RotationField())
    translation = replace_network(toy_model, TranslationField())
    diagnosis = pguide_jax.diagnose(rotation, baseline=translation, steps=100, num=4)
    for reference_path in ("null", "class"):
        values = diagnosis.values[reference_path]
        t = np.tile(diagnosis.times, (4, 1))
        np.testing.assert_allclose(values["cosine"], np.cos(np.pi / 2 * t), atol=0.01)
        np.testing.assert_allclose(values["steered_cosine"], np.cos(np.pi / 2 * t), atol=0.01)
        np.testing.assert_allclose(values["size_ratio"], t, atol=0.01)
        np.testing.assert_allclose(values["remainder"], 0, atol=1e-4)


def test_the_diagnose_command_writes_its_results(run_directory, tmp_path, assert_rejected):
    flags = [
        "diagnose",
        f"--model={run_directory}",
        f"--baseline={run_directory}/baseline",
        f"--out={tmp_path}/out",
    ]
    assert_rejected([*flags, f"--model={run_directory}/baseline"], "standard prior")
    assert_rejected([*flags, "--w=1"], "w is 1")
    assert main(flags) == 0
    with (tmp_path / "out/diagnosis.csv").open() as file:
        final_medians = {
            (row["around"], row["measure"]): float(row["median"]) for row in csv.DictReader(file)
        }
    # The exact conditional flow is linear, and the unconditional one is not.
    assert final_medians["class", "remainder"] < 0.1 < final_medians["null", "remainder"]
    assert final_medians["class", "cosine"] > 0.9
    assert (tmp_path / "out/diagnosis.png").is_file()
    assert_rejected(flags, "already exists")
