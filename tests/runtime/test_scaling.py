"""Gradient accumulation, rematerialization, FSDP and multiple hosts affect only rounding."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

import jax
import numpy as np
import pytest
from helpers import (
    PGUIDE,
    create_tiny_config,
    randomize_params,
    read_all_examples,
    read_log,
    run_pguide,
    write_config,
)

import pguide_jax
from pguide_jax.config.training import Settings
from pguide_jax.data import pipeline
from pguide_jax.data.pipeline import iterate_shuffled_batches
from pguide_jax.data.registry import open_dataset
from pguide_jax.storage.checkpoints import list_saved_steps
from pguide_jax.storage.export import create_abstract_weights
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.training.microbatching import create_batch_loss
from pguide_jax.training.objectives.flow_map import FlowMapObjective
from pguide_jax.training.objectives.velocity import create_velocity_objective, create_velocity_stage
from pguide_jax.training.step import Metrics, compile_init, compile_step

NETWORKS = {
    "dit": {"kind": "dit", "width": 16, "depth": 6, "heads": 2},
    "unet": {"kind": "unet", "width": 8, "multipliers": (1,), "blocks": 1, "dropout": 0.3},
}


def run_training_step(synthetic_dataset_path, kind, **train_overrides):
    """Return Adam's first moment with the loss, and the step's temporary memory in bytes."""
    values = create_tiny_config(synthetic_dataset_path, {"data.flip": True}).to_dict()
    values["model"] = NETWORKS[kind]
    values["train"] |= train_overrides | {"batch_size": 48, "clip_norm": 0}
    settings = Settings.parse_values(values, "config")
    source = open_dataset(str(synthetic_dataset_path), 8, 1).train
    spec = ModelSpec.from_settings(settings, source.class_names, source.class_counts)
    params, prior, *_ = randomize_params(create_abstract_weights(spec))
    stage = create_velocity_stage(source, None, spec, settings)
    with contextlib.closing(stage.iterate_batches(0)) as batches:
        arguments = compile_init(stage)(prior, params), Metrics.empty(), next(batches)
    step = compile_step(stage).lower(*arguments).compile()
    state, metrics = step(*arguments)
    result = state.optimizer[0].mu, metrics.compute()["loss"]
    return result, step.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.slow
def test_microbatches_and_remat_give_the_same_gradients_in_less_memory(
    synthetic_dataset_path, kind
):
    expected, full_batch_bytes = run_training_step(synthetic_dataset_path, kind)
    actual, microbatch_bytes = run_training_step(
        synthetic_dataset_path, kind, microbatch=10, remat=True
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-7), actual, expected)
    assert microbatch_bytes < full_batch_bytes / 4


def test_held_out_loss_uses_the_microbatch_size(model, synthetic_dataset_path):
    batch = read_all_examples(open_dataset(str(synthetic_dataset_path), 8, 1).train)
    arguments = model.weights.params, model.weights.prior, batch, jax.random.key(0)

    def compute_held_out_loss(microbatch):
        config = create_tiny_config(
            synthetic_dataset_path, {"train.microbatch": microbatch}
        ).to_dict()
        objective = create_velocity_objective(model.spec, Settings.parse_values(config, "config"))
        loss = create_batch_loss(objective, microbatch)
        compiled = jax.jit(loss).lower(*arguments).compile()
        return float(compiled(*arguments)), compiled.memory_analysis().temp_size_in_bytes

    expected, full_batch_bytes = compute_held_out_loss(0)
    actual, microbatch_bytes = compute_held_out_loss(10)
    assert actual == pytest.approx(expected, rel=1e-5)
    assert microbatch_bytes < full_batch_bytes / 3


@pytest.mark.slow
def test_distillation_inherits_the_teachers_microbatch_size(
    plain_workdir, synthetic_dataset_path, tmp_path, monkeypatch
):
    run_directory = shutil.copytree(plain_workdir, tmp_path / "run")
    record = json.loads((run_directory / "run.json").read_text())
    record["settings"]["train"]["microbatch"] = 4
    (run_directory / "run.json").write_text(json.dumps(record))
    batch_sizes, compute_loss = set(), FlowMapObjective.compute_loss

    def record_batch_size(self, params, teacher, inputs):
        batch_sizes.add(len(inputs[0]))
        return compute_loss(self, params, teacher, inputs)

    monkeypatch.setattr(FlowMapObjective, "compute_loss", record_batch_size)
    pguide_jax.distill(run_directory, tmp_path / "out", steps=2)
    assert batch_sizes == {4}


def test_remat_is_rejected_for_a_backbone_without_it(assert_rejected, tmp_path):
    flags = ["--config=toy2d", f"--workdir={tmp_path}/run", "--config.train.remat=True"]
    assert_rejected(flags, "train.microbatch")


def test_each_host_reads_only_its_shard_of_the_global_batch(monkeypatch):
    class RecordingSource(list):
        def __getitem__(self, index):
            read_indices.append(index)
            return {"label": np.int32(index)}

    def read_third_batch():
        with contextlib.closing(
            iterate_shuffled_batches(RecordingSource(range(1000)), 8, 5, 2)
        ) as batches:
            return next(batches)["label"].tolist()

    read_indices = []
    global_batch = read_third_batch()
    read_indices.clear()
    monkeypatch.setattr(pipeline, "get_local_batch_indices", lambda _: range(4, 8))
    monkeypatch.setattr(jax, "make_array_from_process_local_data", lambda _, x, shape: x)
    assert read_third_batch() == global_batch[4:]
    assert not set(read_indices) & set(global_batch[:4])


@contextlib.contextmanager
def start_two_hosts(tmp_path, *flags):
    """Yield two processes, each with two devices and a separate cache directory."""
    with socket.socket() as port_probe:
        port_probe.bind(("127.0.0.1", 0))
        cluster_flags = [f"--coordinator=127.0.0.1:{port_probe.getsockname()[1]}", "--processes=2"]
    with contextlib.ExitStack() as stack:
        processes = []
        for host_index in range(2):
            env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
            env["XDG_CACHE_HOME"] = str(tmp_path / f"cache{host_index}")
            command = [*PGUIDE, *flags, *cluster_flags, f"--process_id={host_index}"]
            with (tmp_path / f"host{host_index}.log").open("w") as log:
                processes.append(
                    stack.enter_context(subprocess.Popen(command, env=env, stderr=log))
                )
            stack.callback(processes[-1].kill)
        yield processes


def wait_until(condition, process, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, f"The process exited with status {process.returncode}."
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} s."
        time.sleep(0.01)


def run_on_two_hosts(tmp_path, *flags):
    with start_two_hosts(tmp_path, *flags) as processes:
        statuses = [process.wait(300) for process in processes]
    logs = [(tmp_path / f"host{host_index}.log").read_text() for host_index in range(2)]
    assert statuses == [0, 0], logs
    return logs


@pytest.mark.slow
def test_resuming_across_topologies_after_a_killed_host_matches_one_device(
    synthetic_dataset_path, tmp_path
):
    changes = {"model.width": 32, "train.batch_size": 24, "train.learning_rate": 1e-3}
    changes |= {"train.steps": 200, "train.checkpoint_every": 50, "data.flip": True}
    changes |= {"log.snapshot_every": 50}
    config = create_tiny_config(synthetic_dataset_path, changes)
    expected = pguide_jax.train(config, tmp_path / "single_device")

    run_directory = tmp_path / "run"
    flags = [f"--config={write_config(tmp_path / 'tiny.py', config)}", f"--workdir={run_directory}"]
    sharding_flags = [
        "--config.train.fsdp=True",
        "--config.train.microbatch=3",
        "--config.train.steps=150",
    ]
    with start_two_hosts(tmp_path, *flags, *sharding_flags) as (first, second):
        wait_until((run_directory / "previews/0000100.png").exists, first)
        second.kill()
        assert first.wait(200) != 0
    saved_step = list_saved_steps(run_directory / "checkpoints/flow")[-1]
    assert saved_step < 150

    leader_log, follower_log = run_on_two_hosts(tmp_path, *flags, *sharding_flags)
    assert "4 × cpu" in leader_log
    assert f"step {saved_step}" in leader_log
    assert "flow" not in follower_log
    assert len(list((run_directory / "checkpoints/flow/150/default").glob("ocdbt.process_*"))) == 2
    assert pguide_jax.load(run_directory).step == 150
    assert "step 150" in run_pguide(*flags, "--config.train.remat=True", devices=3).stderr

    for key in ("loss", "gradient_norm"):
        np.testing.assert_allclose(
            read_log(run_directory, key), read_log(tmp_path / "single_device", key), 1e-3
        )
    actual = pguide_jax.load(run_directory).sample([0, 1, 2], decode=False)
    np.testing.assert_allclose(actual, expected.sample([0, 1, 2], decode=False), atol=1e-3)


@pytest.mark.slow
def test_two_hosts_with_fsdp_export_metrics_to_a_path_with_brackets(
    synthetic_dataset_path, tmp_path
):
    changes = {"train.fsdp": True, "train.steps": 4, "train.checkpoint_every": 2}
    changes |= {"log.score_every": 4, "log.score_num": 8, "log.score_metrics": ("memorisation",)}
    changes |= {"log.snapshot_every": 2, "log.preview_every": 2}
    config = write_config(tmp_path / "a.py", create_tiny_config(synthetic_dataset_path, changes))
    run_directory = tmp_path / "a[1]"
    run_on_two_hosts(tmp_path, f"--config={config}", f"--workdir={run_directory}")
    exported = pguide_jax.load(run_directory / "export")
    expected = json.loads((run_directory / "scores/0000004/metrics.json").read_text())["scores"]
    assert exported.history.evaluation["scores"] == expected

    shutil.rmtree(run_directory / "export")
    # Reproduce the checkpoint as release 0.1.0 wrote it.
    (run_directory / "checkpoints/flow/4/default/manifest.ocdbt").unlink()
    restored = pguide_jax.load(run_directory)
    jax.tree.map(np.testing.assert_array_equal, restored.weights, exported.weights)


@pytest.mark.slow
def test_sigterm_to_one_host_saves_and_stops_both(synthetic_dataset_path, tmp_path):
    changes = {"train.steps": 10**6, "train.checkpoint_every": 10**6, "log.preview_every": 0}
    config = write_config(tmp_path / "a.py", create_tiny_config(synthetic_dataset_path, changes))
    run_directory = tmp_path / "run"
    flags = f"--config={config}", f"--workdir={run_directory}"
    with start_two_hosts(tmp_path, *flags) as (first, second):
        log = run_directory / "logs/flow/metrics.jsonl"
        wait_until(lambda: log.exists() and log.stat().st_size > 0, first)
        second.terminate()
        assert [first.wait(100), second.wait(100)] == [143, 143]
    assert pguide_jax.load(run_directory).step >= 50


@pytest.mark.slow
def test_two_hosts_sample_and_evaluate_like_one_host(workdir, model, tmp_path):
    output_directory = tmp_path / "out"
    flags = (
        "sample",
        f"--model={workdir}",
        "--num=37",
        "--batch_size=4",
        f"--out={output_directory}/a.npz",
    )
    run_on_two_hosts(tmp_path, *flags)
    expected = model.sample(np.arange(37) % 3).astype(int)
    np.testing.assert_allclose(np.load(output_directory / "a.npz")["arr_0"], expected, atol=1)
    assert [path.name for path in output_directory.iterdir()] == ["a.npz"]

    scores = pguide_jax.evaluate(model, num=100).scores
    for name in ("cold_caches", "one_cache_deleted"):
        run_on_two_hosts(
            tmp_path,
            "evaluate",
            f"--model={workdir}",
            "--num=100",
            f"--out={output_directory}/{name}",
        )
        actual = json.loads((output_directory / name / "metrics.json").read_text())["scores"]
        for key in ("accuracy", "fd_classifier", "nearest_distance"):
            assert actual[key] == pytest.approx(scores[key], rel=0.05)
        for path in (tmp_path / "cache1").rglob("*.npz"):
            path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faulty_statement", "message"),
    [
        ("config.seed = 1", "different settings"),
        ("optax.adamw = mock.Mock(side_effect=RuntimeError('injected'))", "injected"),
    ],
)
def test_failure_on_one_host_stops_both(tmp_path, faulty_statement, message):
    (tmp_path / "a.py").write_text(
        "from unittest import mock\nimport jax, optax, pguide_jax\ndef get_config():\n"
        "  config = pguide_jax.load_config('toy2d')\n"
        f"  if jax.process_index(): {faulty_statement}\n  return config\n"
    )
    with start_two_hosts(
        tmp_path, f"--config={tmp_path}/a.py", f"--workdir={tmp_path}/run"
    ) as processes:
        assert all(process.wait(150) for process in processes)
    assert message in (tmp_path / "host1.log").read_text()


@pytest.mark.slow
def test_fsdp_shards_the_state_evenly(tmp_path):
    script = """
import jax, numpy as np, pguide_jax
from pguide_jax.config.training import Settings
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.training.step import create_abstract_state
from pguide_jax.training.objectives.velocity import create_velocity_stage

settings = Settings.parse_values({"train": {"fsdp": True}}, "config")
stage = create_velocity_stage([], None, ModelSpec.from_settings(settings, ("a",), (1,)), settings)
leaves = jax.tree.leaves(create_abstract_state(stage))
print(sum(np.prod(x.sharding.shard_shape(x.shape)) for x in leaves) / sum(x.size for x in leaves))
"""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    shard_fraction = subprocess.check_output([PGUIDE[0], "-c", script], env=env, timeout=300)
    assert float(shard_fraction) == pytest.approx(1 / 8, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--processes=2"], "--coordinator"),
        (["--coordinator=127.0.0.1:1", "--processes=2", "--process_id=2"], "--process_id"),
        (["--coordinator=node", "--processes=2", "--process_id=0"], "HOST:PORT"),
    ],
)
def test_invalid_cluster_flags_are_rejected(assert_rejected, monkeypatch, flags, message):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("connected"))
    assert_rejected(["sample", "--model=none", *flags], message)
