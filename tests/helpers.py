"""Utilities that several test files use."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import pguide_jax
from pguide_jax.data.pipeline import iterate_ordered_batches
from pguide_jax.storage.loading import read_provenance
from pguide_jax.training.objectives.flow_map import create_flow_map_stage
from pguide_jax.workflows.distill import (
    create_student_spec,
    create_teacher_sampling,
    resolve_settings,
)

ROOT = Path(__file__).parents[1]
PGUIDE = (sys.executable, "-m", "pguide_jax.main")
# Overrides that make the U-Net of a built-in config quick to compile.
SMALL_UNET = {"model.width": 8, "model.multipliers": (1,), "train.optimizer": "adam"}
SMALL_UNET_FLAGS = tuple(f"--config.{key}={value}" for key, value in SMALL_UNET.items())


def create_tiny_config(source, changes=None):
    config = pguide_jax.default_config("dit")
    config.precision = "float32"
    config.data.update(source=str(source), image_size=8, channels=1)
    config.model.update(patch_size=2, width=16, depth=1, heads=2)
    config.train.update(
        steps=200, batch_size=16, learning_rate=5e-3, warmup_steps=10, checkpoint_every=100
    )
    config.sample.update(steps=4, w=1.1)
    config.log.update(every=50, held_out_every=100, preview_every=100, preview_rows=2)
    config.update_from_flattened_dict(changes or {})
    return config


def write_config(path, config):
    path.write_text(
        "from ml_collections import ConfigDict\n"
        f"def get_config(): return ConfigDict({config.to_dict()!r})\n"
    )
    return path


def replace_spec(model, **changes):
    return pguide_jax.Model(model.spec.model_copy(update=changes), model.weights)


def run_pguide(*flags, devices=1, limits=(), timeout=900):
    """Run `pguide` in a subprocess with `devices` CPU devices and the `ulimit` flags `limits`."""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    ulimit_prefix = ("bash", "-c", f'ulimit {" ".join(limits)}; exec "$@"', "-") if limits else ()
    command = [*ulimit_prefix, *PGUIDE, *flags]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)


def get_error_message(result):
    """Assert that a command failed without a traceback, and return its last line of stderr."""
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def hash_files(directory):
    """Return the SHA-256 digest of each file in `directory`, except lock files."""
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def read_all_examples(source):
    """Return all examples of `source` as one batch."""
    return next(iter(iterate_ordered_batches(source, len(source))))


def read_log(workdir, key, stage="flow"):
    """Return the (step, value) pairs of the scalar `key` in the log of `stage`."""
    lines = (workdir / "logs" / stage / "metrics.jsonl").read_text().splitlines()
    return [(entry["step"], entry[key]) for entry in map(json.loads, lines) if key in entry]


def assert_trees_equal(actual, expected):
    """Assert that two pytrees have equal structures and exactly equal leaves."""
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def compute_rms(difference):
    return np.sqrt(np.mean(np.square(difference)))


def create_student(teacher, **options):
    """Return an untrained flow map of `teacher`, and its training stage."""
    options = {"steps": 8, "batch_size": 8, "optimizer": "muon"} | options
    settings = resolve_settings(teacher, read_provenance(teacher.spec, None), options)
    spec = create_student_spec(teacher.spec, settings)
    guidance = create_teacher_sampling(teacher.spec, settings, settings.max_scale)
    stage = create_flow_map_stage(teacher, guidance, spec, settings)
    weights = teacher.weights._replace(params=stage.initializer.create_start_params())
    return pguide_jax.Model(spec, weights), stage


def randomize_params(params, scale=0.1):
    """Return random values in the shapes of `params`, so that no layer is zero."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda p: rng.normal(0, scale, p.shape).astype(np.float32), params)


class ZeroVelocityNetwork:
    """Returns zero, so that a sample equals its initial state, and records the labels of calls."""

    def __init__(self):
        self.calls = []

    def apply(self, variables, x, t, labels, mutable=False):
        if mutable:
            return x, {}
        jax.debug.callback(lambda labels: self.calls.append(np.array(labels)), labels)
        return jnp.zeros_like(x)


def create_zero_velocity_model(model, **changes):
    copy = replace_spec(model, **changes)
    copy.network = ZeroVelocityNetwork()
    return copy
