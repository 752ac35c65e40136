"""Prior steering for a model that was trained from the standard prior."""

import json

import mixtures
import numpy as np
import pytest
from helpers import assert_trees_equal, create_zero_velocity_model, replace_spec

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.solvers import create_time_grid
from pguide_jax.data.class_mapping import match_classes
from pguide_jax.flow.fields import create_conditional_field
from pguide_jax.flow.gaussian import Gaussian, create_standard_gaussian, shift_start, steer_gaussian
from pguide_jax.flow.solvers import solve_euler
from pguide_jax.main import main
from pguide_jax.workflows.model_data import open_model_data

LABELS = [0, 1, 2, 3]


@pytest.fixture(scope="module")
def steered_model(plain_workdir, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("steered")
    assert main(["steer", f"--model={plain_workdir}", f"--out={output_directory}"]) == 0
    return pguide_jax.load(output_directory)


@pytest.fixture
def write_renamed_data(synthetic_dataset_path, tmp_path):
    """A function that writes the same images, with class i named names[indices[i]]."""

    def write_data(names, indices=(0, 1, 2)):
        data, path = np.load(synthetic_dataset_path), tmp_path / "renamed.npz"
        labels = np.array(indices)[data["y_train"]]
        np.savez(path, x_train=data["x_train"], y_train=labels, class_names=names)
        return path

    return write_data


def test_the_shifted_start_gives_the_same_endpoint_as_exact_p_guide():
    labels, noise = np.arange(8) % 2, np.random.default_rng(0).normal(size=(8, 2))
    means = np.array([mixtures.compute_data_mean(y) for y in (0, 1)])
    null = mixtures.compute_data_mean(2)
    ones = np.ones((8, 2))

    def solve_endpoint(start, prior):
        field = create_conditional_field(
            lambda *inputs: mixtures.compute_velocity(*inputs, prior), labels
        )
        return solve_euler(field, start.transform_noise(noise), create_time_grid(20))[0]

    steered_start = steer_gaussian(
        Gaussian(means[labels], ones), Gaussian(null, ones), 1.7, min_std=0
    )
    shifted_start = shift_start(create_standard_gaussian((8, 2)), means[labels] - null, 1.7)
    expected = solve_endpoint(steered_start, (means, np.ones((2, 2))))
    np.testing.assert_allclose(
        solve_endpoint(shifted_start, mixtures.STANDARD), expected, atol=1e-4
    )


def test_the_start_is_shifted_by_the_class_mean_offsets(steered_model, synthetic_dataset_path):
    data = np.load(synthetic_dataset_path)
    x, y = data["x_train"] / 127.5 - 1, data["y_train"]
    offsets = [x[y == label].mean(0) - x.mean(0) for label in range(3)] + [0 * x[0]]
    noise = np.random.default_rng(0).normal(size=(4, 8, 8, 1))
    start = create_zero_velocity_model(steered_model).sample(
        LABELS, w=1.5, noise=noise, decode=False
    )
    np.testing.assert_allclose(start, noise + 0.5 * np.array(offsets), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"w_cfg": 2, "solver": "ab2"}])
def test_unsteered_samples_are_unchanged(plain_model, steered_model, options):
    assert_trees_equal(
        *(model.sample(LABELS, decode=False, **options) for model in (plain_model, steered_model))
    )


def test_inversion_undoes_the_steering(steered_model):
    noise = np.random.default_rng(0).normal(size=(4, 8, 8, 1))
    start = create_zero_velocity_model(steered_model).sample(LABELS, w=2, noise=noise, decode=False)
    np.testing.assert_allclose(
        create_zero_velocity_model(steered_model).invert(start, LABELS, w=2), noise, atol=1e-5
    )


def test_classes_are_matched_by_name(plain_model, steered_model, write_renamed_data, tmp_path):
    data = write_renamed_data(["../light", "dark", "grey"], indices=(1, 2, 0))
    actual = pguide_jax.steer(plain_model, tmp_path / "out", data=data)
    np.testing.assert_allclose(actual.weights.offsets, steered_model.weights.offsets, atol=1e-6)


def test_a_model_with_numbered_classes_matches_them_in_order(
    plain_model, steered_model, synthetic_dataset_path, tmp_path
):
    numbered = replace_spec(plain_model, class_names=("0", "1", "2"))
    actual = pguide_jax.steer(numbered, tmp_path, data=synthetic_dataset_path)
    assert_trees_equal(actual.weights.offsets, steered_model.weights.offsets)
    assert match_classes(("0", "1", "2"), ("2", "0", "1")) == [2, 0, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_class_map_renames_merges_and_drops_classes(
    plain_workdir, steered_model, synthetic_dataset_path, tmp_path, encoding
):
    data = np.load(synthetic_dataset_path)
    x, y = data["x_train"], data["y_train"].copy()
    y[np.flatnonzero(y == 0)[:50]] = 3
    names = ["né", "grey", "pale", "black", "other"]
    x, y = np.concatenate([x, x[:9] * 0]), np.concatenate([y, [4] * 9])
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, class_names=names)
    class_map = json.dumps({"ne\u0301": "dark", "black": 0, "pale": "../light"}, ensure_ascii=False)
    (tmp_path / "map.json").write_text(class_map, encoding)

    flags = f"--data={tmp_path}/data.npz", f"--class_map={tmp_path}/map.json"
    assert main(["steer", f"--model={plain_workdir}", f"--out={tmp_path}/out", *flags]) == 0
    actual = pguide_jax.load(tmp_path / "out").weights.offsets
    np.testing.assert_allclose(actual, steered_model.weights.offsets, atol=1e-6)


@pytest.mark.parametrize(
    ("class_map", "message"),
    [
        (None, "../light"),
        ({"pael": 2}, "pael.*'pale'"),
        ({"pale": 3}, "class_map value 3"),
        ({"pale": True}, "class_map value True"),
        ({"pale": "bright"}, "class_map value 'bright'"),
        ({"pale": 2, "grey": None}, "classes.*grey"),
        ("absent.json", "absent.json"),
    ],
)
def test_an_invalid_class_map_is_rejected(
    plain_model, write_renamed_data, tmp_path, class_map, message
):
    data = write_renamed_data(["dark", "grey", "pale"])
    with pytest.raises(PGuideError, match=message):
        pguide_jax.steer(plain_model, tmp_path / "out", data=data, class_map=class_map)
    assert not (tmp_path / "out").exists()


def test_later_commands_reuse_the_class_map_of_an_import(
    plain_model, write_renamed_data, synthetic_dataset_path, tmp_path
):
    imported = replace_spec(plain_model, class_names=("0", "1", "2"), data_source="")
    data = write_renamed_data(["c", "a", "b"], indices=(1, 2, 0))
    first = pguide_jax.steer(
        imported, tmp_path / "1", data=data, class_map={"a": 0, "b": 1, "c": 2}
    )
    second = pguide_jax.steer(first, tmp_path / "2")
    for source in (None, data):
        assert_trees_equal(
            open_model_data(second, source).dataset.train.labels,
            np.load(synthetic_dataset_path)["y_train"],
        )


def test_other_data_does_not_replace_the_recorded_training_data(
    plain_model, write_renamed_data, synthetic_dataset_path, tmp_path
):
    other_data = write_renamed_data(["dark", "grey", "../light"], indices=(2, 1, 0))
    steered = pguide_jax.steer(plain_model, tmp_path / "out", data=other_data)
    assert open_model_data(steered, None).source == str(synthetic_dataset_path)


def test_invalid_models_data_and_output_directories_are_rejected(
    workdir, plain_workdir, write_renamed_data, assert_rejected, tmp_path
):
    output_flag = f"--out={tmp_path}/out"
    assert_rejected(["steer", f"--model={workdir}", output_flag], "prior.kind")
    assert_rejected(["steer", f"--model={plain_workdir}", f"--out={plain_workdir}"], "job.json")
    incomplete_data = write_renamed_data(["dark", "grey", "../light"], indices=(0, 0, 2))
    assert_rejected(
        ["steer", f"--model={plain_workdir}", output_flag, f"--data={incomplete_data}"], "grey"
    )
    assert_rejected(["sample", f"--model={plain_workdir}", output_flag, "--w=1.2"], "pguide steer")
