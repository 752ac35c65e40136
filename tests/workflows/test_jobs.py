"""The options that all training jobs share."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import run_pguide

import pguide_jax
from pguide_jax.storage.checkpoints import list_saved_steps

STORED = Path(__file__).parents[1] / "stored/version_1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "stage"),
    [
        (["classifier", "--data=data.npz", "--width=16"], "classifier"),
        (["distill"], "flow_map"),
    ],
)
def test_fsdp_and_checkpoint_every_do_not_change_the_result(flags, stage, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    flags = [*flags, "--model=mlp", "--steps=3", "--batch_size=4", "--learning_rate=1e-3"]
    for name, options in {"replicated": [], "sharded": ["--fsdp", "--checkpoint_every=2"]}.items():
        result = run_pguide(*flags, f"--out={name}", *options, devices=2)
        assert result.returncode == 0, result.stderr

    assert list_saved_steps(Path("replicated/checkpoints", stage)) == [3]
    assert list_saved_steps(Path("sharded/checkpoints", stage)) == [2, 3]
    names = "replicated", "sharded"
    metadata_path = Path("checkpoints", stage, "3/default/_sharding")
    sizes = [(name / metadata_path).stat().st_size for name in names]
    assert sizes[0] < sizes[1]  # Only the sharded run lists partitioned axes.
    expected_job, actual_job = (json.loads(Path(name, "job.json").read_text()) for name in names)
    assert actual_job == expected_job
    expected, actual = (jax.tree.leaves(pguide_jax.load(name).weights) for name in names)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-4)
