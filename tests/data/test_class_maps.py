"""Classes are matched by the user's map, and an ambiguous order is rejected."""

import json
import shutil

import numpy as np
import pytest
from helpers import assert_trees_equal, create_tiny_config, replace_spec

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.training import Settings
from pguide_jax.data.class_mapping import match_classes
from pguide_jax.data.sample_files import open_images
from pguide_jax.data.sources import cifar
from pguide_jax.main import main
from pguide_jax.storage.workdir import Workdir
from pguide_jax.workflows.model_data import open_model_data
from pguide_jax.workflows.plan import plan_run

NUMBERS = [str(index) for index in range(12)]
TEXT_ORDER = ["class_1", "class_10", "class_2"]
CLASS_MAP = {"class_1": 0, "class_2": 1, "class_10": 2}


@pytest.fixture(scope="module")
def arrays(synthetic_dataset_path):
    return dict(np.load(synthetic_dataset_path))


@pytest.fixture
def write_data(arrays, tmp_path):
    """Write the synthetic data set with `names`, and with its last two labels exchanged."""

    def write_data(names):
        labels = {key: np.array([0, 2, 1])[arrays[key]] for key in ("y_train", "y_test")}
        np.savez(tmp_path / "data.npz", **arrays | labels | {"class_names": names})
        return tmp_path / "data.npz"

    return write_data


@pytest.fixture
def numbered_model(plain_model):
    return replace_spec(plain_model, class_names=("0", "1", "2"), data_source="")


@pytest.mark.parametrize(
    ("model_names", "data_names"),
    [
        (NUMBERS, sorted(f"class_{number}" for number in NUMBERS)),
        (NUMBERS, [str(index + 1) for index in range(12)]),
        (NUMBERS[:3], ["0", "2", "3"]),
        (["crane", "crane", "ant"], ["ant", "crane"]),
    ],
)
def test_ambiguous_matching_requires_a_map(model_names, data_names):
    with pytest.raises(PGuideError, match="class_map"):
        match_classes(model_names, data_names)


@pytest.mark.parametrize("template", ["class_{}", "n{:08d}", "{:02d}"])
def test_unambiguous_order_requires_no_map(template):
    assert match_classes(NUMBERS, [template.format(i) for i in range(12)]) == list(range(12))


def test_map_value_matches_either_unicode_form():
    assert match_classes(["tea", "cafe\u0301"], ["a"], {"a": "caf\u00e9"}) == [1]


def test_stored_map_applies_to_data_with_the_models_names(
    numbered_model, write_data, arrays, tmp_path
):
    data = write_data(["0", "1", "2"])
    steered = pguide_jax.steer(
        numbered_model, tmp_path / "out", data=data, class_map={"1": 2, "2": 1}
    )
    for source in (data, None):
        assert_trees_equal(open_model_data(steered, source).dataset.train.labels, arrays["y_train"])

    copied_export = shutil.copytree(tmp_path / "out/export", tmp_path / "copied")
    for export in (copied_export, steered.export(tmp_path / "exported")):
        labels = open_model_data(pguide_jax.load(export), data).dataset.train.labels
        assert_trees_equal(labels, arrays["y_train"])


def test_resnet56_is_rejected_for_reordered_cifar10_classes(plain_model, tmp_path):
    labels = np.arange(20) % 10
    images = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)
    np.savez(tmp_path / "cifar10.npz", x_train=images, y_train=labels, class_names=cifar.CLASSES)
    model = replace_spec(
        plain_model, shape=(32, 32, 3), class_names=tuple(NUMBERS[:10]), class_counts=(1,) * 10
    )
    class_map = {name: 9 - index for index, name in enumerate(cifar.CLASSES)}
    with pytest.raises(PGuideError, match="--classifier=trained"):
        pguide_jax.evaluate(
            model,
            data=tmp_path / "cifar10.npz",
            class_map=class_map,
            resnet56=tmp_path / "unread.th",
        )


def test_stored_map_skips_training_data_unless_created_for_it(
    plain_model, write_data, arrays, tmp_path
):
    class_map, data = {"grey": 2, "../light": 1}, write_data(plain_model.class_names)
    steered = pguide_jax.steer(plain_model, tmp_path / "other", data=data, class_map=class_map)
    for source in (data, None):
        assert_trees_equal(open_model_data(steered, source).dataset.train.labels, arrays["y_train"])
    steered = pguide_jax.steer(plain_model, tmp_path / "own", class_map=class_map)
    assert_trees_equal(
        open_model_data(steered, None).dataset.train.labels, np.load(data)["y_train"]
    )


def test_map_with_conflicting_entries_is_rejected(plain_model, synthetic_dataset_path, tmp_path):
    (tmp_path / "map.json").write_text('{"dark": 1, "dark": 0}')
    with pytest.raises(PGuideError, match="dark"):
        open_model_data(plain_model, synthetic_dataset_path, class_map=tmp_path / "map.json")


@pytest.mark.parametrize("command", ["steer", "distill", "classifier", "evaluate", "sweep", "tune"])
def test_each_command_requires_a_map_and_reads_it(
    numbered_model, write_data, tmp_path, assert_rejected, command
):
    model = numbered_model.export(tmp_path / "model")
    flags = [command, f"--model={model}", f"--data={write_data(TEXT_ORDER)}", f"--out={tmp_path}/o"]
    assert_rejected(flags, "--class_map")
    (tmp_path / "map.json").write_text(json.dumps(CLASS_MAP | {"class_99": 0}))
    assert_rejected([*flags, f"--class_map={tmp_path}/map.json"], "class_99")


def test_warm_start_requires_a_map_and_applies_it(numbered_model, write_data, tmp_path):
    changes = {"train.init_from": str(numbered_model.export(tmp_path / "model"))}
    config, workdir = create_tiny_config(write_data(TEXT_ORDER), changes), Workdir(tmp_path / "run")
    with pytest.raises(PGuideError, match="init_class_map"):
        plan_run(Settings.parse_values(config.to_dict(), "config"), workdir, None)
    (tmp_path / "map.json").write_text(json.dumps(CLASS_MAP))
    config.train.init_class_map = tmp_path / "map.json"
    params = plan_run(
        Settings.parse_values(config.to_dict(), "config"), workdir, None
    ).create_start_params()
    expected = np.asarray(numbered_model.weights.params["label"]["table"])[[0, 2, 1, 3]]
    assert_trees_equal(params["label"]["table"], expected)


def compute_accuracy(directory, data, images, labels, class_names=None, **options):
    names = {"class_names": class_names} if class_names else {}
    np.savez(path := directory / "samples.npz", images, labels, **names)
    result = pguide_jax.evaluate(samples=path, data=data, metrics="classifier", **options)
    return result.scores["accuracy"]


def test_sample_labels_in_an_ambiguous_order_require_a_map(write_data, arrays, tmp_path):
    arguments = tmp_path, write_data(TEXT_ORDER), arrays["x_test"], arrays["y_test"]
    with pytest.raises(PGuideError, match="class_map"):
        compute_accuracy(*arguments)
    assert compute_accuracy(*arguments, class_map=CLASS_MAP) == 1
    assert compute_accuracy(*arguments, class_names=list(CLASS_MAP)) == 1
    with pytest.raises(PGuideError, match="class_map"):
        compute_accuracy(*arguments, class_map=CLASS_MAP | {"class_1": 7})


def test_class_names_of_a_sample_file_are_used(synthetic_dataset_path, arrays, tmp_path):
    names = arrays["class_names"].tolist()[::-1]
    assert (
        compute_accuracy(
            tmp_path, synthetic_dataset_path, arrays["x_test"], 2 - arrays["y_test"], names
        )
        == 1
    )


def test_one_based_sample_labels_require_first_label(synthetic_dataset_path, arrays, tmp_path):
    arguments = tmp_path, synthetic_dataset_path, arrays["x_test"], arrays["y_test"] + 1
    with pytest.raises(PGuideError, match="first_label"):
        compute_accuracy(*arguments)
    assert compute_accuracy(*arguments, first_label=1) == 1


def test_generated_sample_file_records_an_ambiguous_order(plain_model, tmp_path):
    model = replace_spec(plain_model, class_names=tuple(TEXT_ORDER))
    assert (
        main(["sample", f"--model={model.export(tmp_path / 'm')}", f"--out={tmp_path}/s.npz"]) == 0
    )
    assert open_images(tmp_path / "s.npz").class_names == tuple(TEXT_ORDER)
