"""TFDS writes the data in one process, and another reads it without an importable TensorFlow."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, SMALL_UNET_FLAGS, assert_trees_equal, get_error_message
from PIL import Image

pytestmark = pytest.mark.slow

PREPARE_SCRIPT = """
import sys, tensorflow_datasets as tfds
from pguide_jax.data.registry import open_dataset
from pathlib import Path
files = Path(sys.argv[1])

class Paints(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    def _info(self):
        return tfds.core.DatasetInfo(builder=self, supervised_keys=("photo", "color"),
            features=tfds.features.FeaturesDict({
                "photo": tfds.features.Image(), "shop": tfds.features.ClassLabel(num_classes=9),
                "color": tfds.features.ClassLabel(names=["red", "blue"])}))
    def _split_generators(self, _):
        return {"train": self._generate_examples(True), "test": self._generate_examples(True),
                "validation": self._generate_examples(False)}
    def _generate_examples(self, has_labels):
        for path in sorted(files.iterdir()):
            color = path.stem if has_labels else -1
            yield path.name, {"photo": path, "shop": 8, "color": color}

assert len(open_dataset("tfds:paints", 8, 3).train) == 4
"""
READ_SCRIPT = """
import sys
import numpy as np
from helpers import read_all_examples
from pguide_jax.data.registry import open_dataset
data = open_dataset("tfds:paints", 8, 3)
assert data.train.class_names == ("red", "blue") and data.train.class_counts == (2, 2)
held_out_labels = read_all_examples(data.held_out)["label"]
np.savez(sys.argv[1], held_out=held_out_labels, **read_all_examples(data.train))
"""
PREPARE_WITH_TENSORFLOW_SCRIPT = """
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as tf
from pguide_jax import PGuideError
from pguide_jax.data.registry import open_dataset

class Unprepared(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict({
            "image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=2)}))
    def _split_generators(self, _):
        return {"train": self._generate_examples()}
    def _generate_examples(self):
        yield from tf.io.gfile.listdir(".")

try:
    open_dataset("tfds:unprepared", 8, 3)
except PGuideError as error:
    print(error)
"""
MAIN_SCRIPT = "from pguide_jax.main import run; run()"


@pytest.fixture(scope="module")
def run_script(tmp_path_factory):
    files, data = tmp_path_factory.mktemp("files"), tmp_path_factory.mktemp("tfds")
    for name, mode in (
        ("red.jpg", "CMYK"),
        ("red.png", "P"),
        ("blue.jpg", "RGB"),
        ("blue.png", "RGBA"),
    ):
        color = name.partition(".")[0]
        Image.new("RGB", (30, 10 + len(mode)), color).convert(mode).save(files / name)

    stub_directory = tmp_path_factory.mktemp("stub_directory")

    def run_script(script, *arguments, import_error="ModuleNotFoundError"):
        (stub_directory / "tensorflow.py").write_text(f"raise {import_error}('simulated failure')")
        env = os.environ | {
            "TFDS_DATA_DIR": str(data),
            "PYTHONPATH": f"{ROOT}/tests:{stub_directory}",
        }
        env["PYTHONDONTWRITEBYTECODE"] = "1"  # tensorflow.py changes between calls.
        command = [sys.executable, "-c", script, *map(str, arguments)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)

    prepared = run_script(PREPARE_SCRIPT, files)
    assert prepared.returncode == 0, prepared.stderr
    return run_script


@pytest.mark.parametrize("import_error", ["ModuleNotFoundError", "AttributeError"])
def test_reading_requires_no_tensorflow_and_returns_rgb(run_script, tmp_path, import_error):
    result = run_script(READ_SCRIPT, tmp_path / "read.npz", import_error=import_error)
    assert result.returncode == 0, result.stderr
    arrays = np.load(tmp_path / "read.npz")
    colors = np.array([[255, 0, 0], [0, 0, 255]])[arrays["label"]]
    assert np.abs(arrays["image"] - colors[:, None, None]).max() <= 2
    assert_trees_equal(np.sort(arrays["held_out"]), np.array([0, 0, 1, 1]))


@pytest.mark.parametrize(
    ("import_error", "hint"), [("ModuleNotFoundError", ".[tfds]"), ("AttributeError", "NumPy")]
)
def test_preparation_reports_a_tensorflow_import_error(run_script, import_error, hint):
    result = run_script(PREPARE_WITH_TENSORFLOW_SCRIPT, import_error=import_error)
    assert result.returncode == 0, result.stderr
    message = result.stdout.splitlines()[-1]
    for expected in ("tfds:unprepared", "simulated failure", hint, "TFDS_DATA_DIR"):
        assert expected in message


def test_training_reads_a_tfds_source(run_script, tmp_path):
    flags = ["--config=quickstart", f"--workdir={tmp_path}", "--config.train.steps=2"]
    result = run_script(MAIN_SCRIPT, *flags, *SMALL_UNET_FLAGS, "--config.data.source=tfds:paints")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "samples.png").is_file()


@pytest.mark.parametrize(
    ("name", "message"), [("no_such_set", "tfds:no_such_set"), ("iris", "tfds:iris .*Image")]
)
def test_unusable_dataset_is_rejected(run_script, tmp_path, name, message):
    flags = ["--config=quickstart", f"--workdir={tmp_path}", f"--config.data.source=tfds:{name}"]
    result = run_script(MAIN_SCRIPT, *flags)
    assert re.search(message, get_error_message(result))
