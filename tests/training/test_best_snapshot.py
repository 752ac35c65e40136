"""The best snapshot, and the abbreviated paths of snapshots."""

import math
import shutil

import pytest

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.storage.export import StoredModel
from pguide_jax.storage.workdir import Workdir
from pguide_jax.training.best_snapshot import BestSnapshot


@pytest.fixture
def run_workdir(workdir, tmp_path):
    shutil.copy(workdir / "run.json", tmp_path)
    return Workdir(tmp_path)


def test_only_a_lower_error_replaces_the_snapshot(model, run_workdir):
    def update_snapshot(errors, stored_error):
        best = BestSnapshot(run_workdir, model.spec, lambda _: stored_error)
        for step, error in errors.items():
            best.save_if_better(StoredModel(model.spec, model.weights, step), error)
        return pguide_jax.load(run_workdir.root / "best").step

    assert update_snapshot({1: 5, 2: 3, 3: 4, 4: 3, 5: math.nan}, stored_error=None) == 2
    # After a resume, the snapshot's error is that of the current measurement.
    assert update_snapshot({6: 2}, stored_error=1) == 2
    assert update_snapshot({7: 20}, stored_error=30) == 7


def test_a_missing_snapshot_is_reported_with_the_existing_ones(workdir, run_workdir):
    shutil.copytree(workdir / "export", run_workdir.snapshot_directory / "0000200")
    with pytest.raises(PGuideError, match=r"30 .*\b200\b.*log\.snapshot_every"):
        pguide_jax.load(run_workdir.root / "snapshots/30")
    with pytest.raises(PGuideError, match=r"best .*log\.score_every"):
        pguide_jax.load(run_workdir.root / "best")


def test_a_directory_named_best_has_precedence(workdir, run_workdir):
    run_workdir.best_directory.mkdir(parents=True)
    shutil.copytree(workdir / "export", run_workdir.root / "best")
    assert pguide_jax.load(run_workdir.root / "best").directory == run_workdir.root / "best"
