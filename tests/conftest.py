import os
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from helpers import create_tiny_config, hash_files

import pguide_jax
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.main import main

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

# Some releases of httpcore2 pass this timeout to epoll, whose limit is 2³¹ milliseconds.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 10**6:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(10**6)

# The slow tier starts with these, so that no worker is idle while the other finishes a long file.
LONGEST_FILES = ("test_install.py", "test_docs.py", "test_scaling.py", "test_recovery.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Keep the tests' files out of the user's cache, and share them among subprocesses."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def reference_data():
    if "PGUIDE_REFERENCE_DATA" not in os.environ:
        pytest.skip("PGUIDE_REFERENCE_DATA does not name a directory of reference data")
    return Path(os.environ["PGUIDE_REFERENCE_DATA"]).resolve()


@pytest.fixture(scope="session")
def synthetic_dataset_path(tmp_path_factory):
    """Noisy 8×8 images in three classes of unequal size, which differ in brightness."""
    rng = np.random.default_rng(0)
    arrays = {"class_names": ["dark", "grey", "../light"]}
    for split, counts in (("train", [120, 60, 20]), ("test", [8, 8, 8])):
        labels = rng.permutation(np.repeat(np.arange(3), counts))
        brightness = np.array([50, 125, 200])[labels] + rng.uniform(-25, 25, len(labels))
        images = brightness[:, None, None, None] + rng.normal(0, 3, (len(labels), 8, 8, 1))
        arrays |= {f"x_{split}": images.round().astype(np.uint8), f"y_{split}": labels}
    path = tmp_path_factory.mktemp("data") / "synthetic.npz"
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="session")
def workdir(tmp_path_factory, synthetic_dataset_path):
    """A finished run. Tests that modify it must use a copy."""
    directory = tmp_path_factory.mktemp("runs") / "tiny"
    pguide_jax.train(create_tiny_config(synthetic_dataset_path), directory)
    return directory


@pytest.fixture(scope="session")
def model(workdir):
    return pguide_jax.load(workdir)


@pytest.fixture(scope="session")
def plain_workdir(tmp_path_factory, synthetic_dataset_path):
    """A finished run from the standard prior."""
    directory = tmp_path_factory.mktemp("runs") / "plain"
    changes = {"prior.kind": "standard", "train.steps": 400, "log.preview_every": 0}
    pguide_jax.train(create_tiny_config(synthetic_dataset_path, changes), directory)
    return directory


@pytest.fixture(scope="session")
def plain_model(plain_workdir):
    return pguide_jax.load(plain_workdir)


@pytest.fixture(scope="session")
def flow_map_spec(plain_model):
    """The spec of a flow map that `plain_model` could be distilled into."""
    sampling = SampleSettings(solver="flow_map", steps=2, w_distill=2)
    changes = {"sampling": sampling, "velocity_solver": plain_model.spec.sampling}
    return plain_model.spec.model_copy(update={"is_flow_map": True, "max_w_distill": 3} | changes)


@pytest.fixture
def assert_rejected(capfd, tmp_path):
    """A function that asserts that a command fails with `message` and changes no file."""

    def assert_rejected(flags, message):
        assert message, "An empty message would match any error."
        expected_files = hash_files(tmp_path), sorted(tmp_path.rglob("*"))
        capfd.readouterr()
        assert main(flags) == 1
        *earlier_lines, last_line = capfd.readouterr().err.splitlines()
        assert message in last_line
        assert not any("Traceback" in line for line in earlier_lines)
        assert (hash_files(tmp_path), sorted(tmp_path.rglob("*"))) == expected_files

    return assert_rejected
