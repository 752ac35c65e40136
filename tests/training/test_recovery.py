"""Recovery of a training process from signals, corrupt files and exhausted resources."""

import contextlib
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from helpers import (
    PGUIDE,
    assert_trees_equal,
    create_tiny_config,
    get_error_message,
    hash_files,
    read_log,
    run_pguide,
    write_config,
)

import pguide_jax
from pguide_jax.errors import FULL_DISK_HINT
from pguide_jax.storage.checkpoints import list_saved_steps

pytestmark = pytest.mark.slow

# Runs `pguide`, and kills it just before the rename that commits the export.
KILL_DURING_EXPORT_SCRIPT = """
import os, runpy, signal, sys

def kill_before_commit(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == "export":
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_commit)
runpy.run_module("pguide_jax.main", run_name="__main__")
"""


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train_flags(synthetic_dataset_path, tmp_path, run_directory):
    config_path = write_config(tmp_path / "tiny.py", create_tiny_config(synthetic_dataset_path))
    return [f"--config={config_path}", f"--workdir={run_directory}"]


@contextlib.contextmanager
def start_training(flags):
    with subprocess.Popen([*PGUIDE, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(process, condition, timeout=300):
    """Poll `condition`, and fail if `process` exits or `timeout` seconds pass first."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, f"The condition was not met in {timeout} seconds."
        time.sleep(0.001)


def get_log_size(run_directory):
    path = run_directory / "logs/flow/metrics.jsonl"
    return path.stat().st_size if path.exists() else 0


def list_checkpoint_paths(run_directory):
    """Return the checkpoints of all stages, including those that are not committed yet."""
    return {path for path in run_directory.glob("checkpoints/*/*") if path.name[0].isdecimal()}


def kill_during_export(flags, run_directory):
    command = [sys.executable, "-c", KILL_DURING_EXPORT_SCRIPT, *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert any(run_directory.glob(".pguide-*/new/weights"))
    assert not (run_directory / "export").exists()


def test_a_kill_during_the_export_is_recovered_from(train_flags, run_directory, model):
    kill_during_export(train_flags, run_directory)
    assert run_pguide(*train_flags).returncode == 0
    assert_trees_equal(pguide_jax.load(run_directory / "export").weights, model.weights)
    assert not any(run_directory.glob(".pguide-*"))


@pytest.mark.optimized
def test_twenty_kills_at_random_times_change_no_weight(
    synthetic_dataset_path, tmp_path, run_directory
):
    changes = {
        "prior.fit": "network",
        "prior.widths": (8,),
        "prior.steps": 1500,
        "data.flip": True,
        "train.optimizer": "muon",
        "train.schedule": "cosine",
        "train.steps": 12_000,
        "train.checkpoint_every": 150,
        "log.preview_every": 1000,
        "log.snapshot_every": 1000,
        "log.held_out_every": 1000,
    }
    config = write_config(tmp_path / "tiny.py", create_tiny_config(synthetic_dataset_path, changes))
    uninterrupted = tmp_path / "uninterrupted"
    flags = [f"--config={config}", f"--workdir={run_directory}"]
    assert run_pguide(f"--config={config}", f"--workdir={uninterrupted}").returncode == 0
    checkpoint_seconds = 150 / max(
        speed for _, speed in read_log(uninterrupted, "steps_per_second")
    )

    rng, interrupted_save_count = random.Random(0), 0
    for index in range(20):
        previous_paths = list_checkpoint_paths(run_directory)
        with start_training(flags) as process:
            if index % 5 == 4:  # Kill it during startup and restoration.
                time.sleep(rng.uniform(0, 4))
            else:
                wait_until(
                    process,
                    lambda previous_paths=previous_paths: (
                        list_checkpoint_paths(run_directory) - previous_paths
                    ),
                )
                time.sleep(rng.uniform(0, 0.02 if index % 2 else 0.1 + 3 * checkpoint_seconds))
            process.kill()
            stderr = process.communicate(timeout=60)[1]
        assert process.returncode == -signal.SIGKILL, stderr
        assert not (run_directory / "checkpoints/damaged").exists()
        interrupted_save_count += any(
            not path.name.isdecimal() for path in list_checkpoint_paths(run_directory)
        )
    assert interrupted_save_count >= 3
    assert list_saved_steps(run_directory / "checkpoints/flow")

    kill_during_export(flags, run_directory)
    resumed = run_pguide(*flags)
    assert resumed.returncode == 0, resumed.stderr
    assert "Restored" in resumed.stderr
    assert_trees_equal(
        pguide_jax.load(run_directory).weights, pguide_jax.load(uninterrupted).weights
    )
    assert read_log(run_directory, "loss") == read_log(uninterrupted, "loss")
    assert {path.name for path in run_directory.iterdir()} == {
        path.name for path in uninterrupted.iterdir()
    }


def test_sigint_and_sigterm_save_and_lose_no_step(
    train_flags, run_directory, synthetic_dataset_path, tmp_path
):
    unbounded_flags = [
        *train_flags,
        "--config.train.steps=1e9",
        "--config.train.checkpoint_every=1e9",
    ]
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        previous_size = get_log_size(run_directory)
        with start_training(unbounded_flags) as process:
            wait_until(
                process,
                lambda previous_size=previous_size: get_log_size(run_directory) > previous_size,
            )
            process.send_signal(signal_number)
            stderr = process.communicate(timeout=60)[1]
        assert process.returncode == 128 + signal_number
        assert "Traceback" not in stderr
        step = int(re.search(r"Saving step ([\d,]+)", stderr)[1].replace(",", ""))
        assert (
            list_saved_steps(run_directory / "checkpoints/flow")[-1]
            == step
            >= read_log(run_directory, "loss")[-1][0]
        )
    uninterrupted = pguide_jax.train(
        create_tiny_config(synthetic_dataset_path, {"train.steps": step}),
        tmp_path / "uninterrupted",
    )
    assert_trees_equal(pguide_jax.load(run_directory).weights, uninterrupted.weights)


def test_a_second_process_is_rejected_and_the_first_continues(train_flags, run_directory):
    unbounded_flags = [*train_flags, "--config.train.steps=1e9", "--config.log.preview_every=0"]
    with start_training(unbounded_flags) as first_process:
        wait_until(first_process, lambda: get_log_size(run_directory))
        message = get_error_message(run_pguide(*unbounded_flags))
        assert "Another process" in message
        assert str(run_directory) in message
        previous_size = get_log_size(run_directory)
        wait_until(first_process, lambda: get_log_size(run_directory) > previous_size)
        assert first_process.poll() is None


def test_resuming_skips_a_corrupt_checkpoint_and_rejects_changed_settings(
    train_flags, run_directory, workdir
):
    shutil.copytree(workdir, run_directory)
    changed = run_pguide(
        *train_flags, "--config.train.steps=300", "--config.train.learning_rate=0.1"
    )
    assert re.search(r"train\.learning_rate.* 0\.005 .* 0\.1\b", get_error_message(changed))

    shutil.rmtree(run_directory / "checkpoints/flow/200/default/ocdbt.process_0/d")
    expected_hashes = sorted(hash_files(run_directory / "checkpoints/flow/200").values())
    extended = run_pguide(*train_flags, "--config.train.steps=500")
    assert extended.returncode == 0, extended.stderr
    assert "step 100" in extended.stderr
    assert "Traceback" not in extended.stderr
    assert pguide_jax.load(run_directory).step == 500
    assert (
        sorted(hash_files(run_directory / "checkpoints/damaged/flow/200").values())
        == expected_hashes
    )


@pytest.mark.parametrize(
    ("overrides", "failing_directory"),
    [
        (["--config.train.steps=400", "--config.train.keep_checkpoints=1"], "checkpoints/flow"),
        (["--config.train.steps=900", "--config.log.every=1"], "logs/flow"),
        (["--config.sample.w=1.2"], "export"),
    ],
    ids=["checkpoint", "log", "export"],
)
def test_a_full_disk_leaves_the_last_checkpoint_and_export(
    train_flags, run_directory, workdir, model, overrides, failing_directory
):
    shutil.copytree(workdir, run_directory)
    expected_hashes = (
        hash_files(run_directory / "checkpoints/flow/200"),
        hash_files(run_directory / "export"),
    )
    # A limit of 8 KiB per file fails a write as a full disk does, and needs no privileges.
    message = get_error_message(
        run_pguide(*train_flags, *overrides, limits=("-f", "8"), timeout=120)
    )
    assert str(run_directory / failing_directory) in message
    assert FULL_DISK_HINT in message
    assert (
        hash_files(run_directory / "checkpoints/flow/200"),
        hash_files(run_directory / "export"),
    ) == expected_hashes
    assert_trees_equal(pguide_jax.load(run_directory).weights, model.weights)
    assert run_pguide(*train_flags, *overrides).returncode == 0


def test_a_non_finite_loss_leaves_the_last_finite_checkpoint(train_flags, run_directory):
    divergent_flags = "--config.train.learning_rate=1e30", "--config.train.checkpoint_every=1"
    message = get_error_message(run_pguide(*train_flags, *divergent_flags))
    step = int(re.search(r"diverged .* by step (\d+)", message)[1])
    assert pguide_jax.load(run_directory).step == step - 1 > 0


def test_running_out_of_memory_names_the_setting(train_flags):
    limits = ("-d", str(3 * 2**20))
    large_flags = [*train_flags, "--config.train.batch_size=4096", "--config.data.image_size=64"]
    large_flags += ["--config.model.patch_size=1"]
    message = get_error_message(run_pguide(*large_flags, limits=limits))
    assert re.search(r"train\.microbatch\b.*\b2048\b", message)
