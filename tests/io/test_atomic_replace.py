"""Replacing a directory survives an interrupt or a kill at each rename."""

import itertools
import os
import shutil

import pytest
from helpers import assert_trees_equal, hash_files

import pguide_jax
from pguide_jax.io.atomic import lock_directory, write_atomically


def write_version(directory, version):
    directory.mkdir(parents=True)
    (directory / "version").write_text(version)


def observe_renames(patch, observer):
    """Call `observer` before and after every rename."""
    for name in ("rename", "replace"):
        original = getattr(os, name)

        def rename_and_notify(*paths, original=original):
            observer()
            original(*paths)
            observer()

        patch.setattr(os, name, rename_and_notify)


@pytest.mark.parametrize(("event_index", "expected"), list(enumerate(["old", "old", "old", "new"])))
def test_an_interrupt_leaves_exactly_one_version(tmp_path, monkeypatch, event_index, expected):
    target, counter = tmp_path / "export", itertools.count()
    write_version(target, "old")

    def raise_interrupt():
        if next(counter) == event_index:
            raise KeyboardInterrupt

    observe_renames(monkeypatch, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(target, lambda staged: write_version(staged, "new"), replace=True)
    assert (target / "version").read_text() == expected
    assert list(tmp_path.iterdir()) == [target]


@pytest.fixture
def killed_workdir(workdir, tmp_path, monkeypatch):
    """A copy of the workdir between the two renames, which is the state that SIGKILL leaves."""
    run_directory, killed_directory = tmp_path / "run", tmp_path / "killed"
    shutil.copytree(workdir, run_directory, ignore=shutil.ignore_patterns("checkpoints"))
    (run_directory / "export/LICENSE").write_text("added by the user")

    def copy_if_export_is_absent():
        if not ((run_directory / "export").exists() or killed_directory.exists()):
            shutil.copytree(run_directory, killed_directory)

    with monkeypatch.context() as patch:
        observe_renames(patch, copy_if_export_is_absent)
        write_atomically(
            run_directory / "export", lambda staged: write_version(staged, "new"), replace=True
        )
    return killed_directory


def test_the_export_loads_after_a_kill(killed_workdir, model):
    for path in (killed_workdir, killed_workdir / "export"):
        assert_trees_equal(pguide_jax.load(path).weights, model.weights)


def test_the_next_run_restores_the_export_after_a_kill(killed_workdir):
    with lock_directory(killed_workdir, "training"):
        assert (killed_workdir / "export/LICENSE").read_text() == "added by the user"
    assert not list(killed_workdir.glob("*pguide*"))


def test_the_next_write_reads_the_previous_version_after_a_kill(killed_workdir):
    export = killed_workdir / "export"
    write_atomically(export, lambda staged: shutil.copytree(export, staged), replace=True)
    assert (export / "LICENSE").read_text() == "added by the user"


def test_a_failed_write_keeps_the_previous_directory(tmp_path):
    export = tmp_path / "export"
    write_version(export, "old")
    expected_hashes = hash_files(tmp_path)

    def write_files(staged):
        staged.mkdir()
        (staged / "model.json").write_text("partial")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_atomically(export, write_files, replace=True)
    assert hash_files(tmp_path) == expected_hashes


def test_a_directory_that_is_created_during_a_write_is_not_replaced(tmp_path):
    def write_files(staged):
        for directory in (staged, tmp_path / "out"):
            directory.mkdir()
            (directory / "file").write_text(directory.name)

    assert write_atomically(tmp_path / "out", write_files) == tmp_path / "out-2"
    assert [(tmp_path / name / "file").read_text() for name in ("out", "out-2")] == ["out", "new"]
