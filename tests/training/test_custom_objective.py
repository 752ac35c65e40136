"""User-defined objectives and callbacks in `train`."""

import dataclasses
import functools
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_trees_equal, create_tiny_config, read_log

import pguide_jax
from pguide_jax import Callback, ModelCallback, PGuideError
from pguide_jax.storage.workdir import Workdir
from pguide_jax.storage.workdir_records import Progress, Run
from pguide_jax.workflows.plan import plan_run


@dataclasses.dataclass(frozen=True)
class Brightened(pguide_jax.Objective):
    """Flow matching towards the data plus `shift`."""

    default: pguide_jax.VelocityObjective
    shift: float = 0.3

    def sample_inputs(self, frozen, batch, key):
        inputs = self.default.sample_inputs(frozen, batch, key)
        return inputs._replace(x_1=inputs.x_1 + self.shift)

    def compute_loss(self, params, frozen, inputs):
        return self.default.compute_loss(params, frozen, inputs)


def replace_methods(**methods):
    return type("Brightened", (Brightened,), methods)


@pytest.fixture(scope="module")
def train_model(synthetic_dataset_path):
    def train_model(directory, steps=200, **arguments):
        changes = {"train.steps": steps, "train.microbatch": 8, "log.preview_every": 0}
        config = create_tiny_config(synthetic_dataset_path, changes)
        return pguide_jax.train(config, directory, **arguments)

    return train_model


@pytest.fixture(scope="module")
def custom_run(train_model, tmp_path_factory):
    """The workdir and the model of a run, and the values that its callbacks received."""
    directory, scalars, weights = tmp_path_factory.mktemp("runs") / "custom", {}, {}

    def record_scalars(step, state, log):
        log.write_scalars(step, {"state_step": state.step})
        scalars[step] = log.get_scalars(step)

    def record_weights(step, model, log):
        weights[step] = jax.device_get(model.weights)

    callbacks = [Callback(75, record_scalars), ModelCallback(150, record_weights)]
    return (
        directory,
        train_model(directory, objective=Brightened, callbacks=callbacks),
        scalars,
        weights,
    )


def test_the_model_learns_the_objective(custom_run, model):
    directory, trained, *_ = custom_run
    labels = [0, 1] * 3
    shift = trained.sample(labels, decode=False) - model.sample(labels, decode=False)
    assert shift.mean() == pytest.approx(0.3, abs=0.06)
    # The default loss of these weights would be above shift², which is 0.09.
    held_out_loss = read_log(directory, "held_out_loss")[-1][1]
    assert held_out_loss == pytest.approx(read_log(directory, "loss")[-1][1], abs=0.03)
    assert trained.history.commands[0]["train"]["objective"] == "Brightened"


def test_callbacks_receive_the_state_the_model_and_the_scalars_of_their_step(custom_run):
    directory, trained, scalars, weights = custom_run
    assert list(scalars) == [75, 150, 200]
    assert scalars[75] == {"state_step": 75}
    for name in ("loss", "held_out_loss", "state_step"):
        assert (200, scalars[200][name]) == read_log(directory, name)[-1]
    assert list(weights) == [150, 200]
    assert_trees_equal(weights[200], trained.weights)
    assert not np.array_equal(*(jax.tree.leaves(each.params)[0] for each in weights.values()))


@pytest.fixture
def interrupted_workdir(custom_run, tmp_path):
    directory = shutil.copytree(custom_run[0], tmp_path / "run")
    for name in ("export", "checkpoints/flow/200"):
        shutil.rmtree(directory / name)
    return directory


def test_a_resumed_run_equals_an_uninterrupted_one(train_model, custom_run, interrupted_workdir):
    resumed = train_model(interrupted_workdir, objective=lambda default: Brightened(default))
    assert_trees_equal(resumed.weights, custom_run[1].weights)


@pytest.mark.slow
def test_another_process_resumes_with_fsdp_and_without_microbatches(
    custom_run, interrupted_workdir, synthetic_dataset_path
):
    script = """
import sys, helpers, pguide_jax, test_custom_objective
config = helpers.create_tiny_config(sys.argv[1], {"train.fsdp": True, "log.preview_every": 0})
pguide_jax.train(config, sys.argv[2], objective=test_custom_objective.Brightened)
"""
    paths = os.pathsep.join(str(ROOT / name) for name in ("", "tests", "tests/training"))
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": paths}
    command = [sys.executable, "-c", script, synthetic_dataset_path, interrupted_workdir]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert "2 × cpu" in result.stderr and "step 100" in result.stderr
    actual, expected = (read_log(each, "loss") for each in (interrupted_workdir, custom_run[0]))
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("objective", "pattern"),
    [
        (None, "Brightened.*default"),
        (functools.partial(Brightened, shift=0.4), r"objective\.shift.*0\.3.*0\.4"),
        (lambda default: Brightened(dataclasses.replace(default, flip=True)), r"default\.flip"),
        (replace_methods(compute_loss=lambda self, *_: jnp.zeros(())), r"objective\.compute_loss"),
    ],
)
def test_resuming_with_another_objective_is_rejected(train_model, custom_run, objective, pattern):
    with pytest.raises(PGuideError, match=pattern):
        train_model(custom_run[0], steps=201, objective=objective)


def test_a_docstring_is_not_part_of_the_objectives_identity(workdir, tmp_path):
    def compute_loss(self, *_):
        return jnp.float32(0.5)

    def compute_documented_loss(self, *_):
        """Return a constant."""
        return jnp.float32(0.5)

    settings = Run.read_json(workdir).settings
    first, second = (
        plan_run(settings, Workdir(tmp_path), None, None, replace_methods(compute_loss=function))
        for function in (compute_loss, compute_documented_loss)
    )
    assert first.run.objective == second.run.objective


def test_a_constant_that_the_objective_refers_to_is_part_of_its_identity(workdir, tmp_path):
    def create_objective(scale):
        get_scale = jax.jit(lambda: scale)
        return replace_methods(compute_loss=lambda self, *_: get_scale())

    settings = Run.read_json(workdir).settings
    plans = [
        plan_run(settings, Workdir(tmp_path), None, None, create_objective(scale))
        for scale in (1, 2)
    ]
    progress = Progress(flow_step=1, has_prior_checkpoint=False, has_snapshots=False)
    (conflict,) = plans[1].run.find_resume_conflicts(plans[0].run, progress)
    assert "compute_loss.get_scale.scale" in conflict


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"objective": lambda default: default.compute_loss}, "objective.*method"),
        ({"objective": replace_methods(sample_inputs=lambda self, *_: jnp.ones(3))}, r"\(3,\)"),
        ({"objective": replace_methods(compute_loss=lambda self, *a: a[2].t)}, "compute_loss"),
        ({"callbacks": [print]}, "callbacks"),
        ({"callbacks": Callback(1, print)}, "callbacks"),
        ({"callbacks": [Callback(print, 1)]}, "callbacks"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(train_model, tmp_path, arguments, pattern):
    with pytest.raises(PGuideError, match=pattern):
        train_model(tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()
