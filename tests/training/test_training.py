"""Objectives, optimizers, the training step and complete runs."""

import dataclasses
import itertools
import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_trees_equal, create_tiny_config, randomize_params, read_log
from PIL import Image

import pguide_jax
from pguide_jax.config.architectures import DiTArchitecture, UNetArchitecture
from pguide_jax.config.training import OptimizerSettings, Settings
from pguide_jax.data.registry import open_dataset
from pguide_jax.flow.gaussian import Gaussian
from pguide_jax.models.kernels import use_fast_kernels
from pguide_jax.models.networks import build_network, init_network
from pguide_jax.storage.checkpoints import list_saved_steps
from pguide_jax.storage.workdir import Workdir
from pguide_jax.training.callbacks import create_held_out_callback
from pguide_jax.training.loop import LoopIntervals, run_stage
from pguide_jax.training.microbatching import create_batch_loss
from pguide_jax.training.objectives.base import Objective
from pguide_jax.training.objectives.prior import fit_prior
from pguide_jax.training.objectives.velocity import (
    VelocityObjective,
    create_velocity_objective,
    create_velocity_stage,
)
from pguide_jax.training.optimizer import build_optimizer, compute_learning_rate, update_ema
from pguide_jax.training.stage import Initializer, Stage
from pguide_jax.training.step import Metrics, compile_init, compile_step, create_abstract_state


def create_settings(source, changes=None):
    return Settings.parse_values(create_tiny_config(source, changes).to_dict(), "config")


@pytest.mark.parametrize(
    ("kind", "fit", "tolerance"),
    [
        ("standard", "network", 0),
        ("mean", "moments", 1e-6),
        ("gaussian", "moments", 1e-6),
        ("mean", "network", 0.02),
        ("gaussian", "network", 0.02),
    ],
)
@pytest.mark.slow
@pytest.mark.optimized
def test_stage_1_reaches_the_class_moments_of_real_digits(model, tmp_path, kind, fit, tolerance):
    source = open_dataset("mnist_subset", 8, 1).train
    x = np.stack([source[i]["image"] for i in range(len(source))]) / 127.5 - 1
    groups = [x[source.labels == digit] for digit in range(10)] + [x]
    mean = np.array([group.mean(0) for group in groups])
    std = np.maximum([group.std(0) for group in groups], 0.05)

    changes = {"prior.kind": kind, "prior.fit": fit, "prior.widths": (32, 32), "prior.steps": 2000}
    spec = model.spec.model_copy(update={"prior_kind": kind, "class_names": source.class_names})
    prior = fit_prior(source, spec, create_settings("", changes), Workdir(tmp_path))
    np.testing.assert_allclose(prior.mean, 0 if kind == "standard" else mean, atol=tolerance)
    np.testing.assert_allclose(prior.std, std if kind == "gaussian" else 1, atol=tolerance)


class RecordingNetwork:
    def apply(self, variables, x, t, labels, rngs):
        self.x, self.t, self.labels = np.array(x), np.array(t), np.array(labels)
        return jnp.zeros_like(x)


@pytest.mark.parametrize("label_dropout", [0.0, 0.1, 1.0])
def test_a_dropped_label_keeps_its_class_prior(label_dropout):
    means = np.array([-3, 5, 100], np.float32)
    prior = Gaussian(jnp.asarray(means).reshape(3, 1, 1, 1), jnp.zeros((3, 1, 1, 1)))
    labels = np.arange(4000) % 2
    batch = {"image": np.full((4000, 1, 1, 1), 255, np.uint8), "label": labels}
    network = RecordingNetwork()
    loss = create_batch_loss(VelocityObjective(network, "uniform", label_dropout))(
        {}, prior, batch, jax.random.key(0)
    )

    is_dropped = network.labels == 2
    assert is_dropped.mean() == pytest.approx(label_dropout, rel=0.15)
    np.testing.assert_array_equal(network.labels[~is_dropped], labels[~is_dropped])
    np.testing.assert_allclose(
        network.x.ravel(), (1 - network.t) * means[labels] + network.t, atol=1e-5
    )
    assert loss == pytest.approx(16)


def test_flips_mirror_half_of_the_images():
    image = np.array([[0, 255], [0, 255]], np.uint8)[..., None]
    batch = {"image": np.tile(image, (2000, 1, 1, 1)), "label": np.zeros(2000, int)}
    prior, network = Gaussian(*jnp.zeros((2, 2, 2, 2, 1))), RecordingNetwork()
    create_batch_loss(VelocityObjective(network, "uniform", 0.0, flip=True))(
        {}, prior, batch, jax.random.key(0)
    )
    assert (network.x[:, 0, 0] > 0).mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("schedule", "quarter_rate", "final_rate"),
    [("constant", 1, 1), ("linear", 0.75, 0), ("cosine", 0.854, 0)],
)
def test_learning_rate_schedules(schedule, quarter_rate, final_rate):
    settings = OptimizerSettings(learning_rate=1, warmup_steps=10, steps=10_000, schedule=schedule)
    rates = [compute_learning_rate(settings, step) for step in (0, 4, 2500, 9999)]
    np.testing.assert_allclose(rates, [0.1, 0.5, quarter_rate, final_rate], atol=1e-3)


def test_the_ema_discards_its_initial_value_and_converges_to_its_decay():
    ema = 1.0
    for step in range(20):
        ema = update_ema(ema, 0.0, step, 0.9999)
    assert ema < 1e-6
    assert update_ema(0.0, 1.0, 10**6, 0.9999) == pytest.approx(1e-4)


def test_clipping_bounds_the_effect_of_one_large_gradient():
    def compute_second_update(clip_norm):
        optimizer = build_optimizer(
            OptimizerSettings(learning_rate=1, warmup_steps=0, clip_norm=clip_norm)
        )
        params = jnp.zeros(1)
        _, state = optimizer.update(jnp.array([1e6]), optimizer.init(params), params)
        return optimizer.update(jnp.array([1.0]), state, params)[0][0]

    assert compute_second_update(clip_norm=1) == pytest.approx(-1, abs=1e-3)
    assert compute_second_update(clip_norm=0) == pytest.approx(-0.67, abs=0.01)


@pytest.mark.parametrize(
    ("architecture", "block", "layer"),
    [
        (DiTArchitecture(width=16, depth=1, heads=2), "block_0", "mlp_in"),
        (UNetArchitecture(width=8, multipliers=(1,), blocks=1), "middle_0", "conv_in"),
    ],
)
def test_muon_orthogonalizes_hidden_kernels_and_leaves_the_rest_to_adam(architecture, block, layer):
    network = build_network(architecture, 3, jnp.float32)
    shapes = jax.eval_shape(lambda: init_network(network, jax.random.key(0), (4, 4, 1)))
    gradients = randomize_params(shapes)
    optimizer = build_optimizer(
        OptimizerSettings(optimizer="muon", learning_rate=1, warmup_steps=0, clip_norm=0),
        architecture.is_muon_parameter,
    )
    updates, _ = jax.jit(lambda g: optimizer.update(g, optimizer.init(g), g))(gradients)

    kernel = updates[block][layer]["kernel"]
    matrix = kernel.reshape(-1, kernel.shape[-1])
    singular_values = np.linalg.svd(matrix, compute_uv=False) / (0.2 * max(matrix.shape) ** 0.5)
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.25
    for adam_update in (updates["label"]["table"], updates[block]["modulation"]["kernel"]):
        np.testing.assert_allclose(np.abs(adam_update), 1, atol=0.01)


def test_batched_muon_equals_optax_on_each_matrix():
    shapes = {"a": (3, 3, 4, 6), "b": (5, 8), "c": (3, 3, 4, 6), "d": (5, 8), "e": (8, 5)}
    params = randomize_params({"block": {k: {"kernel": np.empty(v)} for k, v in shapes.items()}})
    settings = OptimizerSettings(
        optimizer="muon", learning_rate=0.1, warmup_steps=0, clip_norm=0, weight_decay=0.2
    )

    def run_two_steps(optimizer, params):
        state = optimizer.init(params)
        for function in (jnp.sin, jnp.square):
            updates, state = optimizer.update(jax.tree.map(function, params), state, params)
        return updates

    def flatten_kernels(tree):
        return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), tree)

    run_compiled = jax.jit(run_two_steps, static_argnums=0)
    actual = flatten_kernels(run_compiled(build_optimizer(settings, lambda path: True), params))
    reference = optax.contrib.muon(0.1, weight_decay=0.2, consistent_rms=0.2)
    expected = run_compiled(reference, flatten_kernels(params))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_weight_decay_shrinks_weights_that_have_no_gradient(model, optimizer):
    settings = OptimizerSettings(
        optimizer=optimizer, learning_rate=0.5, warmup_steps=0, weight_decay=0.2
    )
    optimizer = build_optimizer(settings, model.spec.architecture.is_muon_parameter)
    params = model.weights.params
    zeros = jax.tree.map(jnp.zeros_like, params)
    updates, _ = jax.jit(optimizer.update)(zeros, optimizer.init(params), params)
    jax.tree.map(lambda u, p: np.testing.assert_allclose(u, -0.1 * p, rtol=1e-5), updates, params)


def test_the_config_reaches_the_loss_and_the_prior(model, synthetic_dataset_path, tmp_path):
    changes = {"train.label_free": True, "train.times": "logit_normal", "data.flip": True}
    settings = create_settings(synthetic_dataset_path, changes)
    source = open_dataset(str(synthetic_dataset_path), 8, 1).train
    assert create_velocity_stage(source, None, model.spec, settings).objective == VelocityObjective(
        model.network,
        "logit_normal",
        label_dropout=1,
        flip=True,
        use_network_dropout=True,
        min_std=0.05,
    )
    mean = model.weights.prior.mean
    mirrored = fit_prior(source, model.spec, settings, Workdir(tmp_path)).mean
    np.testing.assert_allclose(mirrored, (mean + mean[:, :, ::-1]) / 2, atol=1e-6)


def test_the_held_out_loss_evaluates_the_ema_on_the_test_split(synthetic_dataset_path, tmp_path):
    arrays = dict(np.load(synthetic_dataset_path))
    arrays["x_test"] = 255 - arrays["x_test"]
    np.savez(tmp_path / "inverted.npz", **arrays)
    changes = {"train.checkpoint_every": 40, "train.keep_checkpoints": 3}
    config = create_tiny_config(tmp_path / "inverted.npz", changes)
    trained = pguide_jax.train(config, tmp_path)
    assert list_saved_steps(tmp_path / "checkpoints/flow") == [120, 160, 200]

    scalars = {}
    log = SimpleNamespace(write_scalars=lambda step, values: scalars.update(values))
    source = open_dataset(config.data.source, 8, 1).held_out
    ema_state = SimpleNamespace(ema=trained.weights.params, frozen=trained.weights.prior)
    loss = create_batch_loss(
        create_velocity_objective(trained.spec, create_settings(synthetic_dataset_path))
    )
    create_held_out_callback(source, loss, batch_size=16, max_batch_count=8, interval=100).run(
        200, ema_state, log
    )
    assert read_log(tmp_path, "held_out_loss")[-1] == (200, scalars["held_out_loss"])
    assert scalars["held_out_loss"] > 5 * read_log(tmp_path, "loss")[-1][1]


@pytest.fixture
def stage(model, synthetic_dataset_path):
    source = open_dataset(str(synthetic_dataset_path), 8, 1).train
    spec = model.spec.model_copy(update={"precision": "bfloat16"})
    return create_velocity_stage(
        source, lambda: model.weights.prior, spec, create_settings(synthetic_dataset_path)
    )


def test_the_step_donates_its_state_compiles_once_and_keeps_float32(stage):
    step, batches = compile_step(stage), stage.iterate_batches(0)
    initial_state = compile_init(stage)(stage.initializer.create_frozen())
    metrics = jax.device_put(Metrics.empty(), initial_state.step.sharding)
    state, metrics = step(*step(initial_state, metrics, next(batches)), next(batches))

    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(initial_state))
    assert step._cache_size() == 1
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}
    assert_trees_equal(state.frozen, stage.initializer.create_frozen())


class NoisyTargetObjective(Objective):
    """Regresses a scalar on targets that are distributed as N(3, 0.1²)."""

    def sample_inputs(self, frozen, batch, key):
        return batch + 0.1 * jax.random.normal(key, batch.shape)

    def compute_loss(self, params, frozen, inputs):
        return jnp.mean(jnp.square(params["mean"] - inputs))


def create_scalar_stage(objective):
    return Stage(
        name="scalar",
        objective=objective,
        initializer=Initializer(lambda key: {"mean": jnp.zeros(())}),
        iterate_batches=lambda first_step: (np.full(12, 3.0) for _ in itertools.count()),
        settings=OptimizerSettings(learning_rate=0.1, warmup_steps=0, steps=200, schedule="linear"),
        seed=0,
    )


def test_a_new_objective_trains_identically_in_microbatches(tmp_path):
    stage, intervals = create_scalar_stage(NoisyTargetObjective()), LoopIntervals(100, 0, 1)
    expected = run_stage(stage, intervals, Workdir(tmp_path / "batch")).params["mean"]
    microbatched = dataclasses.replace(stage, microbatch=5)
    actual = run_stage(microbatched, intervals, Workdir(tmp_path / "microbatch")).params["mean"]
    assert float(expected) == pytest.approx(3, abs=0.05)
    assert float(actual) == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize("needs_forward_mode", [False, True])
def test_forward_mode_objectives_run_without_fast_kernels(needs_forward_mode, monkeypatch):
    requests = []

    def record_request(enabled):
        requests.append(enabled)
        return use_fast_kernels(enabled)

    monkeypatch.setattr("pguide_jax.training.step.use_fast_kernels", record_request)
    monkeypatch.setattr(NoisyTargetObjective, "needs_forward_mode", needs_forward_mode)
    stage = create_scalar_stage(NoisyTargetObjective())
    compile_step(stage).trace(create_abstract_state(stage), Metrics.empty(), np.zeros(12))
    assert requests == [not needs_forward_mode]


def test_steps_without_logging_read_nothing_from_the_devices(
    stage, synthetic_dataset_path, tmp_path, monkeypatch
):
    steps, read_steps = [], set()

    def count_calls(update):
        def record_step(*arguments):
            steps.append(None)
            return update(*arguments)

        return record_step

    array_type = type(jnp.zeros(1))
    get_value = array_type._value.fget

    def record_read(array):
        read_steps.add(len(steps))
        return get_value(array)

    monkeypatch.setattr(array_type, "_value", property(record_read))
    monkeypatch.setattr(
        "pguide_jax.training.loop.compile_step", lambda s: count_calls(compile_step(s))
    )
    run_stage(stage, LoopIntervals(50, 200, 2), Workdir(tmp_path))
    assert read_steps - {0} == {50, 100, 150, 200}


def test_a_run_writes_logs_and_previews(workdir):
    steps, losses = zip(*read_log(workdir, "loss"), strict=True)
    assert steps == (50, 100, 150, 200)
    assert losses[-1] < 0.9 * losses[0]
    held_out = dict(read_log(workdir, "held_out_loss"))
    assert list(held_out) == [100, 200]
    assert held_out[200] == pytest.approx(losses[-1], rel=0.3)

    assert "block_0/qkv/kernel" in (workdir / "logs/flow/parameters.txt").read_text()
    (events,) = (workdir / "logs/flow").glob("events.out.tfevents.*")
    assert all(tag in events.read_bytes() for tag in (b"held_out_loss", b"samples", b"PNG"))
    for name in ("samples.png", "previews/0000100.png"):
        with Image.open(workdir / name) as image:
            assert image.size == (3 * 10, 2 * 10)


@pytest.mark.parametrize("log_suffix", ['{"step": 150, "loss": 9}\n{"step": 2', "\0\0\0\n"])
def test_a_resumed_run_equals_an_uninterrupted_one(
    workdir, synthetic_dataset_path, model, tmp_path, log_suffix
):
    pguide_jax.train(
        create_tiny_config(synthetic_dataset_path, {"train.steps": 100}), tmp_path / "run"
    )
    with (tmp_path / "run/logs/flow/metrics.jsonl").open("a") as log:
        log.write(log_suffix)
    moved_path = shutil.copy(synthetic_dataset_path, tmp_path / "moved_path.npz")

    resumed = pguide_jax.train(create_tiny_config(moved_path), tmp_path / "run")
    assert_trees_equal(resumed.weights, model.weights)
    assert read_log(tmp_path / "run", "loss") == read_log(workdir, "loss")


def test_the_seed_changes_the_run(synthetic_dataset_path, model, tmp_path):
    reseeded = pguide_jax.train(create_tiny_config(synthetic_dataset_path, {"seed": 1}), tmp_path)
    assert (reseeded.weights.params["out"]["kernel"] != model.weights.params["out"]["kernel"]).all()


@pytest.mark.slow
def test_plain_flow_matching_learns_the_classes_and_supports_cfg(synthetic_dataset_path, tmp_path):
    changes = {"prior.kind": "standard", "train.times": "logit_normal", "train.steps": 600}
    plain_model = pguide_jax.train(create_tiny_config(synthetic_dataset_path, changes), tmp_path)
    assert plain_model.spec.sampling.w == 1
    unguided, guided = (plain_model.sample([0, 2] * 16, steps=16, w_cfg=w) for w in (1, 2))
    np.testing.assert_allclose(unguided.reshape(16, 2, -1).mean((0, 2)), [50, 200], atol=15)
    assert guided[1::2].mean() > unguided[1::2].mean() + 2


@pytest.mark.parametrize("log_every", [1, 1000])
def test_a_diverged_state_is_never_saved(synthetic_dataset_path, tmp_path, log_every):
    changes = {"train.learning_rate": 1e30, "log.every": log_every, "log.preview_every": 0}
    with pytest.raises(pguide_jax.PGuideError, match="diverged"):
        pguide_jax.train(create_tiny_config(synthetic_dataset_path, changes), tmp_path)
    assert Workdir(tmp_path).find_checkpoint_step() == 0
    assert not (tmp_path / "export").exists()
