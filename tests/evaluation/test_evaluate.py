"""The `evaluate` command, and evaluation during training."""

import csv
import json
import shutil

import numpy as np
import pytest
from helpers import assert_trees_equal, create_tiny_config, read_log, replace_spec, run_pguide
from PIL import Image

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.data.image_sets import ImageSet
from pguide_jax.data.registry import open_dataset
from pguide_jax.data.sample_files import open_images
from pguide_jax.evaluation import features, trained_classifier
from pguide_jax.evaluation.target_classes import resolve_target_classes
from pguide_jax.io.cache import get_cache_directory
from pguide_jax.main import main
from pguide_jax.workflows.model_data import open_model_data

QUALITY_METRICS = ("fd_classifier", "accuracy", "nearest_distance", "copies")


@pytest.fixture(scope="module")
def real_arrays(synthetic_dataset_path):
    with np.load(synthetic_dataset_path) as arrays:
        return dict(arrays)


def get_quality_metrics(evaluation):
    return {name: evaluation.scores[name] for name in QUALITY_METRICS}


def evaluate_arrays(tmp_path, data, *arrays, **options):
    np.savez(tmp_path / "samples.npz", *arrays)
    return pguide_jax.evaluate(samples=tmp_path / "samples.npz", data=data, **options)


def test_the_command_stores_each_metric_with_its_protocol(workdir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "evaluation").write_text("existing file")
    assert main(["evaluate", f"--model={workdir}", "--num=40", "--w_cfg=2", "--seed=3"]) == 0
    output_directory = tmp_path / "evaluation-2"
    stored = json.loads((output_directory / "metrics.json").read_text())
    scores = stored["scores"]
    assert stored["format_version"] == 1 and stored["protocols"].keys() == scores.keys()
    assert scores["accuracy"] > 0.9 and scores["held_out_accuracy"] > 0.9
    assert scores["passes"] == 8 and scores["images_per_second"] > 0
    assert scores["gflops"] == pytest.approx(8 * stored["protocols"]["gflops"]["one_pass"])
    expected = {"w": 1.1, "w_cfg": 2, "seed": 3, "steps": 4}
    assert stored["samples"]["sampling"].items() >= expected.items()
    assert "samples: 40" in stored["flags"]["fd_classifier"]
    assert "images: 200" in stored["flags"]["fd_classifier"]
    assert str(workdir.parent.parent) not in json.dumps(stored)
    assert {"samples.png", "nearest.png", "nearest.csv"} < {
        path.name for path in output_directory.iterdir()
    }


def test_a_model_and_its_saved_samples_have_the_same_metrics(
    model, workdir, synthetic_dataset_path, tmp_path
):
    expected_evaluation = pguide_jax.evaluate(model, num=10)
    # The labels that `evaluate` generates for class proportions of 6:3:1.
    labels = "--labels=0,1,0,0,1,2,0,0,1,0"
    for name in ("generated.npz", "generated"):
        assert (
            main(["sample", f"--model={workdir}", labels, "--num=10", f"--out={tmp_path / name}"])
            == 0
        )
        actual = pguide_jax.evaluate(samples=tmp_path / name, data=synthetic_dataset_path)
        assert get_quality_metrics(actual) == pytest.approx(
            get_quality_metrics(expected_evaluation), rel=1e-4
        )


def test_the_training_set_has_zero_distance_and_only_copies(
    real_arrays, synthetic_dataset_path, tmp_path
):
    images, labels = real_arrays["x_train"], real_arrays["y_train"]
    result = evaluate_arrays(tmp_path, synthetic_dataset_path, images, labels)
    assert result.scores["fd_classifier"] == pytest.approx(0, abs=1e-3)
    assert result.scores["precision_classifier"] == result.scores["recall_classifier"] == 1
    assert (result.scores["copies"], result.scores["held_out_copies"]) == (1, 0)
    assert result.scores["nearest_distance"] < 0.1 < 2 < result.scores["held_out_nearest_distance"]

    mislabeled = evaluate_arrays(
        tmp_path, synthetic_dataset_path, images[labels == 0], labels[labels == 0] + 1
    )
    assert mislabeled.scores["accuracy"] < 0.1 and mislabeled.scores["fd_classifier"] > 1
    assert mislabeled.scores["precision_classifier"] == 1
    assert mislabeled.scores["recall_classifier"] == pytest.approx(np.mean(labels == 0), abs=0.02)


def test_mirrored_and_noisy_copies_are_detected_in_any_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr("pguide_jax.evaluation.memorization._SEARCH_CHUNK_SIZE", 16)
    rng = np.random.default_rng(0)
    train = rng.integers(0, 250, (48, 8, 8, 3), np.uint8)
    train[1] = train[0]
    np.savez(tmp_path / "data.npz", train, np.arange(48) % 2)
    novel_images = rng.integers(0, 250, (3, 8, 8, 3), np.uint8)
    generated = np.concatenate([train[[47]], train[[20], :, ::-1], train[[0]] + 4, novel_images])
    output_directory = tmp_path / "out"
    result = evaluate_arrays(
        tmp_path, tmp_path / "data.npz", generated, metrics="memorisation", out=output_directory
    )
    assert result.scores["copies"] == 0.5
    assert result.scores["held_out_copies"] == 2 / 48  # The two duplicates match each other.
    rows = list(csv.DictReader((output_directory / "nearest.csv").read_text().splitlines()))
    assert [row["training_image"] for row in rows[:3]] == ["47", "20", "0"]
    assert float(rows[2]["distance"]) == pytest.approx(4, abs=0.01)


def test_references_are_cached_by_content(
    real_arrays, synthetic_dataset_path, tmp_path, monkeypatch
):
    generated, reference = real_arrays["x_test"], tmp_path / "reference.npz"
    options = {"reference": reference, "metrics": "classifier"}
    np.savez(reference, generated)
    assert (
        evaluate_arrays(tmp_path, synthetic_dataset_path, generated, **options).scores[
            "fd_classifier"
        ]
        < 1e-3
    )
    np.savez(reference, generated[::-1] // 2)
    changed_distance = evaluate_arrays(
        tmp_path, synthetic_dataset_path, generated, **options
    ).scores["fd_classifier"]
    assert changed_distance > 1

    with monkeypatch.context() as patch:
        patch.delattr(features, "summarize_features")
        patch.delattr(trained_classifier, "run_stage")
        moved_path = shutil.copy(synthetic_dataset_path, tmp_path / "moved.npz")
        assert (
            evaluate_arrays(tmp_path, moved_path, generated, **options).scores["fd_classifier"]
            == changed_distance
        )
    for path in get_cache_directory("references").iterdir():
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 0xFF
        path.write_bytes(content)
    assert (
        evaluate_arrays(tmp_path, synthetic_dataset_path, generated, **options).scores[
            "fd_classifier"
        ]
        == changed_distance
    )


@pytest.mark.parametrize(
    "save_arrays",
    [
        lambda path, x: np.savez_compressed(path, images=x),
        lambda path, x: np.savez(path, anything=x.transpose(0, 3, 1, 2)),
        lambda path, x: np.savez(path, np.asfortranarray(x)),
        lambda path, x: np.savez(path, samples=x / 255),
    ],
    ids=["compressed", "channels first", "Fortran", "floats"],
)
def test_common_array_layouts_are_read(save_arrays, tmp_path, monkeypatch):
    monkeypatch.setattr("pguide_jax.data.streamed_arrays._CHUNK_BYTES", 1000)
    images = np.random.default_rng(0).integers(0, 256, (23, 8, 8, 3), np.uint8)
    save_arrays(tmp_path / "x.npz", images)
    assert_trees_equal(np.concatenate(list(open_images(tmp_path / "x.npz").read_chunks())), images)


def test_wide_samples_keep_their_shape(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (23, 8, 12, 3), np.uint8)
    np.savez(tmp_path / "x.npz", images)
    assert_trees_equal(np.concatenate(list(open_images(tmp_path / "x.npz").read_chunks())), images)


def test_a_subset_of_a_sorted_file_has_every_class(tmp_path):
    labels = np.repeat(np.arange(4), 50)
    np.savez(tmp_path / "x.npz", np.tile(labels.astype(np.uint8)[:, None, None], (1, 8, 8)), labels)
    subset = open_images(tmp_path / "x.npz", max_count=40)
    assert subset.is_grouped_by_class and list(np.bincount(subset.labels)) == [10] * 4
    assert_trees_equal(np.concatenate(list(subset.read_chunks()))[:, 0, 0, 0], subset.labels)


def test_grayscale_samples_saved_as_rgb_have_one_channel(real_arrays, tmp_path):
    rgb_images = real_arrays["x_test"].repeat(3, axis=-1)
    np.savez(tmp_path / "x.npz", rgb_images)
    (tmp_path / "directory").mkdir()
    for i, image in enumerate(rgb_images):
        Image.fromarray(image).save(tmp_path / f"directory/{i:02d}.png")
    for name in ("x.npz", "directory"):
        assert_trees_equal(
            np.concatenate(list(open_images(tmp_path / name).read_chunks())), real_arrays["x_test"]
        )
    Image.new("RGB", (8, 8), "red").save(tmp_path / "directory/last.png")
    assert open_images(tmp_path / "directory").shape == (8, 8, 3)


def test_numeric_class_names_are_distinguished_from_indices():
    def resolve_labels(*labels):
        images = ImageSet(len(labels), (), list, labels=np.array(labels), has_file_labels=True)
        return resolve_target_classes(images, ("1", "2", "3")).tolist()

    assert (
        resolve_labels(3, 1, 2)
        == resolve_labels(2, 0, 1)
        == resolve_labels("3", "1", "2")
        == [2, 0, 1]
    )
    with pytest.raises(LookupError):
        resolve_labels(1, 2)


def test_subdirectories_are_labels_and_jpegs_cause_a_warning(
    real_arrays, synthetic_dataset_path, tmp_path
):
    for i, (image, label) in enumerate(
        zip(real_arrays["x_test"], real_arrays["y_test"], strict=True)
    ):
        if label < 2:
            directory = tmp_path / "generated" / ["dark", "grey"][label]
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).save(directory / f"{i}.jpg")
    result = pguide_jax.evaluate(samples=tmp_path / "generated", data=synthetic_dataset_path)
    assert result.scores["accuracy"] == 1 and "JPEG" in result.flags["fd_classifier"]

    (tmp_path / "generated/grey").rename(tmp_path / "generated/00001")
    result = pguide_jax.evaluate(samples=tmp_path / "generated", data=synthetic_dataset_path)
    assert "accuracy" not in result.scores and "'00001'" in result.flags["accuracy"]


def test_invalid_options_are_rejected_before_feature_extraction(
    workdir, synthetic_dataset_path, real_arrays, assert_rejected, tmp_path, monkeypatch
):
    np.savez(three_images := tmp_path / "three_images.npz", real_arrays["x_test"][:3])
    np.savez(generated := tmp_path / "generated.npz", real_arrays["x_test"])
    np.savez(wrong_size := tmp_path / "wrong_size.npz", mu=np.zeros(64), sigma=np.eye(64))
    identity = np.eye(2048, dtype=np.int8)
    np.savez(statistics := tmp_path / "statistics.npz", mu=np.zeros(2048), sigma=identity)
    (truncated := tmp_path / "truncated.npz").write_bytes(generated.read_bytes()[:-99])
    monkeypatch.delattr("pguide_jax.evaluation.evaluator.summarize_features")
    model_flag, data = f"--model={workdir}", f"--data={synthetic_dataset_path}"
    for flags, expected_text in (
        ([model_flag, "--metrics=fid"], "metrics"),
        ([model_flag, "--num=1000000000"], "10000000"),
        ([model_flag, "--w_classifier=2"], "w_classifier"),
        ([model_flag, f"--out={tmp_path}"], str(tmp_path)),
        ([model_flag, "--data=mnist_subset"], "classes"),
        ([model_flag, f"--inception={tmp_path / 'none.pth'}"], "--inception="),
        ([model_flag, "--metrics=classifier", "--dinov2=base"], "--dinov2"),
        ([model_flag, f"--dinov2={tmp_path}"], "--dinov2"),
        ([model_flag, "--classifier=resnet56"], "--classifier=trained"),
        ([model_flag, f"--reference={wrong_size}"], "(64, 64)"),
        ([f"--model={generated}"], "--samples"),
        ([f"--samples={generated}"], "--data"),
        ([f"--samples={generated}", data, "--w=2"], "w has no"),
        ([model_flag, "--metrics=memorisation", f"--reference={generated}"], "--reference="),
        ([model_flag, "--metrics=classifier", f"--reference={statistics}"], "--reference="),
        ([model_flag, "--metrics=memorisation", "--num_reference=9"], "--num_reference"),
        (
            [f"--samples={generated}", data, f"--reference={generated}", "--metrics=dinov2"],
            "--data",
        ),
        ([f"--samples={three_images}", data], f"{three_images} has 3"),
        ([f"--samples={truncated}", data], str(truncated)),
        ([f"--samples={wrong_size}", data], str(wrong_size)),
        ([f"--samples={generated}", "--data=two_clusters"], "two_clusters"),
    ):
        assert_rejected(["evaluate", f"--out={tmp_path / 'out'}", *flags], expected_text)


def test_training_writes_periodic_metrics_and_snapshots(
    synthetic_dataset_path, workdir, tmp_path, capfd
):
    changes = {"log.score_every": 150, "log.score_num": 40, "log.snapshot_every": 80}
    model = pguide_jax.train(create_tiny_config(synthetic_dataset_path, changes), tmp_path)
    stderr = capfd.readouterr().err
    assert_trees_equal(model.weights, pguide_jax.load(workdir).weights)

    logged = dict(read_log(tmp_path, "scores/fd_classifier"))
    assert list(logged) == [150, 200] and (tmp_path / "scores/0000150/metrics.json").is_file()
    final_result = pguide_jax.evaluate(tmp_path, num=40, metrics="classifier")
    assert logged[200] == final_result.scores["fd_classifier"] != logged[150]
    assert final_result.flags["fd_classifier"] in stderr.partition("Step 200")[0]
    assert "protocol" not in stderr

    snapshots = sorted((tmp_path / "snapshots").iterdir())
    assert [path.name for path in snapshots] == ["0000080", "0000160", "best"]
    assert pguide_jax.load(tmp_path / "best").step == min(logged, key=logged.get)
    snapshot_result = pguide_jax.evaluate(tmp_path / "snapshots/80", num=40, metrics="classifier")
    assert (
        snapshot_result.samples["step"] == 80
        and snapshot_result.scores["fd_classifier"] != logged[200]
    )

    extension = {"train.steps": 201, "log.score_num_reference": 100}
    pguide_jax.train(create_tiny_config(synthetic_dataset_path, changes | extension), tmp_path)
    assert any("protocol" in line and "200" in line for line in capfd.readouterr().err.split("\n"))

    copy_directory = shutil.copytree(tmp_path, tmp_path / "other/snapshots/run")
    assert open_model_data(pguide_jax.load(copy_directory), None).source == str(
        synthetic_dataset_path
    )
    for name in ("checkpoints", "export"):
        shutil.rmtree(tmp_path / name)
    with pytest.raises(PGuideError, match="seed"):
        pguide_jax.train(
            create_tiny_config(synthetic_dataset_path, changes | {"seed": 1}), tmp_path
        )


def test_invalid_evaluation_data_is_rejected_before_training(synthetic_dataset_path, tmp_path):
    changes = {"log.score_every": 100, "log.score_data": "mnist_subset"}
    with pytest.raises(PGuideError, match="score_data=mnist_subset"):
        pguide_jax.train(create_tiny_config(synthetic_dataset_path, changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_figures_depend_on_the_labels_and_the_prior(model, workdir, tmp_path):
    flags = [f"--model={workdir}", f"--baseline={workdir}", "--labels=grey,2", "--frames=3"]
    assert main(["figures", *flags, f"--out={tmp_path / 'learned'}"]) == 0
    figures = {
        path.name: np.asarray(Image.open(path)) for path in (tmp_path / "learned").glob("*.png")
    }
    assert figures.keys() == {"trajectories.png", "steering.png", "prior.png"}
    # The mean of the class "dark" has pixel values near 50, and only the second figure shows it.
    all_classes_directory = pguide_jax.draw_figures(model, tmp_path / "all", frames=3)
    dark_pixel_counts = [
        np.all(abs(figure[..., :3].astype(int) - 50) <= 3, axis=-1).sum()
        for figure in (
            figures["prior.png"],
            np.asarray(Image.open(all_classes_directory / "prior.png")),
        )
    ]
    assert dark_pixel_counts[1] > dark_pixel_counts[0] + 1000

    sampling = model.spec.sampling.model_copy(update={"w": 1})
    standard = replace_spec(model, prior_kind="standard", sampling=sampling)
    output_directory = pguide_jax.draw_figures(standard, tmp_path / "standard", frames=3)
    assert {path.name for path in output_directory.iterdir()} == {
        "trajectories.png",
        "trajectories.pdf",
    }


@pytest.mark.slow
def test_metrics_do_not_depend_on_the_device_count(workdir, model, tmp_path):
    expected = pguide_jax.evaluate(model, num=45)
    process = run_pguide(
        "evaluate", f"--model={workdir}", "--num=45", f"--out={tmp_path / 'out'}", devices=3
    )
    assert process.returncode == 0, process.stderr
    actual = type(expected).read_json(tmp_path / "out")
    assert get_quality_metrics(actual) == pytest.approx(get_quality_metrics(expected), rel=1e-2)


@pytest.mark.slow
@pytest.mark.optimized
def test_the_trained_classifier_has_99_percent_accuracy_on_mnist(reference_data):
    data = open_dataset(str(reference_data / "mnist.npz"), 28, 1)
    network, params, _ = trained_classifier.load_or_train_classifier(data.train)
    logits = network.apply({"params": params}, data.held_out.images)["logits"]
    assert np.mean(logits.argmax(axis=1) == data.held_out.labels) >= 0.99
