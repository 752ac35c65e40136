"""Tests that need a subprocess: other device counts, and the complete standard error."""

import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import create_tiny_config, run_pguide, write_config

import pguide_jax


@pytest.mark.slow
def test_samples_match_on_one_and_four_devices(workdir, tmp_path):
    flags = [f"--model={workdir}", "--labels=0,1,2,null", "--num=37", "--w_cfg=2", "--batch_size=4"]
    images = []
    for device_count in (1, 4):
        output_path = tmp_path / f"{device_count}.npz"
        assert (
            run_pguide("sample", *flags, f"--out={output_path}", devices=device_count).returncode
            == 0
        )
        images.append(np.load(output_path)["arr_0"].astype(int))
    np.testing.assert_allclose(*images, atol=1)
    assert np.mean(images[0] != images[1]) < 0.01


@pytest.mark.slow
def test_a_resumed_run_matches_on_one_and_four_devices(workdir, synthetic_dataset_path, tmp_path):
    config = write_config(
        tmp_path / "tiny.py", create_tiny_config(synthetic_dataset_path, {"train.steps": 250})
    )
    weights = []
    for device_count in (1, 4):
        run_directory = shutil.copytree(workdir, tmp_path / str(device_count))
        result = run_pguide(
            f"--config={config}", f"--workdir={run_directory}", devices=device_count
        )
        assert f"{device_count} × cpu" in result.stderr
        assert pguide_jax.load(run_directory).step == 250
        weights.append(pguide_jax.load(run_directory).weights)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), *weights)


def test_batches_and_cfg_are_split_among_the_devices(workdir):
    script = f"""
import jax, numpy as np, pguide_jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
from pguide_jax.data.registry import open_dataset
from pguide_jax.data.pipeline import iterate_shuffled_batches
from pguide_jax.sampling import chunks

def get_shard_sizes(array):
    return [len(shard.data) for shard in array.addressable_shards]

def record_sharding(*arguments, sample=chunks.sample_chunk):
    program = sample.lower(*arguments).compile().as_text()
    has_collective = "all-gather" in program or "all-to-all" in program
    print(get_shard_sizes(sample(*arguments).final), has_collective)
    return sample(*arguments)

batches = iterate_shuffled_batches(open_dataset("mnist_subset", 28, 1).train, 8, 0)
print(get_shard_sizes(next(batches)["image"]))
chunks.sample_chunk = record_sharding
pguide_jax.load({str(workdir)!r}).sample([0] * 12, w_cfg=2)
pguide_jax.load({str(workdir)!r}).run([0] * 12, w_cfg=2, cfg_interval=(0, 0.5), trajectory=3)
pguide_jax.load({str(workdir)!r}).run([0] * 12, sde_noise=1)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == ["[2, 2, 2, 2]", *["[3, 3, 3, 3] False"] * 3]


def test_corrupt_weights_cause_a_one_line_error(workdir, tmp_path):
    run_directory = shutil.copytree(
        workdir, tmp_path / "run", ignore=shutil.ignore_patterns("export")
    )
    for step in (100, 200):
        shutil.rmtree(run_directory / f"checkpoints/flow/{step}/default/ocdbt.process_0/d")
    result = run_pguide("sample", f"--model={run_directory}", f"--out={tmp_path}/a.png")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "flow/200" in line


def test_warnings_and_unraisable_exceptions_of_other_code_are_printed(tmp_path):
    (tmp_path / "noisy.py").write_text("""
import logging
from pguide_jax.runtime.process import prepare_process

class Leak:
    def __del__(self):
        raise RuntimeError("Event loop is closed")

def get_config():
    prepare_process()
    Leak()
    for name in ("absl", "asyncio"):
        logging.getLogger(name).warning("a warning from %s", name)
""")
    stderr = run_pguide(f"--config={tmp_path}/noisy.py", f"--workdir={tmp_path}/run").stderr
    for expected in ("a warning from absl", "a warning from asyncio", "Event loop is closed"):
        assert expected in stderr


def test_a_batch_that_the_devices_cannot_split_is_rejected(tmp_path):
    flags = ["--config=quickstart", f"--workdir={tmp_path}/run", "--config.train.batch_size", "6"]
    result = run_pguide(*flags, devices=4)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert re.search(r"batch_size.*6.*4.*8", line)
    assert not (tmp_path / "run").exists()
