"""Each method through `Model`, against a direct implementation of its equations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import create_zero_velocity_model, replace_spec

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.main import main
from pguide_jax.sampling.sampler import sample_chunk

LABELS, NULL_LABELS = [0, 1, 2, 1], [3] * 4
NOISE = np.random.default_rng(0).normal(size=(4, 8, 8, 1)).astype(np.float32)
STANDARD_PRIOR = {"prior_kind": "standard"}
assert_close = functools.partial(np.testing.assert_allclose, atol=5e-5)


@pytest.fixture(autouse=True)
def use_full_precision_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


class ConstantVelocityNetwork:
    def apply(self, variables, x, t, labels, mutable=False):
        if mutable:
            return x, {}
        return jnp.zeros_like(x) + labels[:, None, None, None] / 4


def sample_states(model, **options):
    return model.sample(LABELS, **{"noise": NOISE, "w": 1} | options, decode=False)


def compute_velocities(model, x, t):
    return (np.asarray(model.velocity(x, np.full(4, t), y)) for y in (LABELS, NULL_LABELS))


def test_interval_cfg_zero_star_on_a_shifted_grid(model):
    times, x = [0, 1 / 9, 1 / 4, 3 / 7, 2 / 3, 1], model.prior(LABELS).transform_noise(NOISE)
    for i in range(1, 5):  # The first step is skipped.
        v_y, v_0 = compute_velocities(model, x, times[i])
        v_0 = (
            v_0 * (v_y * v_0).sum((1, 2, 3), keepdims=True) / (v_0**2).sum((1, 2, 3), keepdims=True)
        )
        x += (times[i + 1] - times[i]) * (v_0 + 3 * (v_y - v_0) if i in (2, 3) else v_y)
    options = {"w_cfg": 3, "cfg_zero_star": True, "cfg_interval": (0.25, 0.5)}
    assert_close(sample_states(model, steps=5, shift=2, **options), x)


def test_label_free_uses_the_null_label_field(model):
    label_free_model = replace_spec(model, conditioning="label_free")
    assert_close(sample_states(model, label_free=True), sample_states(label_free_model))
    assert np.abs(sample_states(label_free_model) - sample_states(model)).max() > 0.01


def test_distribution_level_cfg_matches_equations_63_and_64_and_reports_bounded_elements(
    model, capfd
):
    mean, std = map(np.array, model.weights.prior)
    std[1, 0, :3] = 3 * std[3, 0, :3]
    wide_model = pguide_jax.Model(
        model.spec, model.weights._replace(prior=type(model.prior(0))(mean, std))
    )
    precision = 1.5 / std[LABELS] ** 2 - 0.5 / std[3] ** 2
    mixed = (1.5 * mean[LABELS] / std[LABELS] ** 2 - 0.5 * mean[3] / std[3] ** 2) / precision
    unmixed = mean[LABELS] + std[LABELS] * NOISE
    expected = np.where(precision > 0, mixed + NOISE / np.sqrt(np.abs(precision)), unmixed)
    assert_close(
        sample_states(create_zero_velocity_model(wide_model), w=1.5, distribution_level=True),
        expected,
    )
    assert "6 of 256" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"w": 1.5}, 10),
        ({"solver": "ab2", "w_cfg": 2}, 20),
        ({"solver": "heun"}, 19),
        ({"sde_noise": 1}, 10),
        ({"w_cfg": 2, "cfg_interval": (0.3, 0.7)}, 14),
        ({"w_cfg": 2, "cfg_zero_star": True, "zero_steps": 2}, 16),
        ({"w_cfg": 1, "cfg_zero_star": True}, 10),
    ],
)
def test_reported_passes_equal_the_network_calls(model, options, passes):
    recording_model = create_zero_velocity_model(model)
    samples = recording_model.run(LABELS, steps=10, **options)
    jax.effects_barrier()
    assert samples.passes == sum(map(len, recording_model.network.calls)) / len(LABELS) == passes
    assert SampleSettings(steps=10, **options).passes == passes


def test_new_scales_intervals_and_shifts_do_not_recompile(model):
    sample_states(model, w_cfg=2, cfg_interval=(0, 0.5))
    program_count = sample_chunk._cache_size()
    sample_states(model, w_cfg=3, cfg_interval=(0.2, 1), shift=2)
    assert sample_chunk._cache_size() == program_count


def test_the_sde_preserves_classes_and_uses_independent_noise_per_image(model):
    sample = functools.partial(model.sample, w=1, steps=16, sde_noise=2, decode=False)
    labels = [0, 1, 2] * 32
    x = sample(labels)
    np.testing.assert_allclose(
        127.5 * (x.reshape(32, 3, -1).mean((0, 2)) + 1), [50, 125, 200], atol=8
    )
    assert_close(sample(labels[:7], batch_size=3), x[:7])
    same_start = sample([0] * 3, noise=np.zeros((3, 8, 8, 1)))
    assert np.abs(same_start[0] - same_start[1]).max() > 0.01


def test_the_sde_contracts_a_steered_start_toward_the_unsteered_paths(model):
    stationary = create_zero_velocity_model(model)
    ode, sde = (
        sample_states(stationary, w=1.5, sde_noise=g) - sample_states(stationary, sde_noise=g)
        for g in (0, 2)
    )
    t, h = np.arange(4) / 4, 1 / 4
    assert_close(sde, ode * np.prod(1 - h / 2 * (2 * (1 - t - h)) ** 2 / (1 - t)))


def test_the_sde_overrides_the_stored_solver_with_euler(model):
    ab2 = replace_spec(model, sampling=model.spec.sampling.model_copy(update={"solver": "ab2"}))
    assert_close(sample_states(ab2, sde_noise=1e-6), sample_states(model))


def test_a_trajectory_runs_from_the_start_to_the_sample(model):
    options = {"noise": NOISE, "w": 1, "shift": 3}
    all_frames = model.run(LABELS, trajectory=True, decode=False, batch_size=3, **options)
    assert_close(all_frames.times, [0, 0.1, 0.25, 0.5, 1])
    assert_close(all_frames.trajectory[:, 0], model.prior(LABELS).transform_noise(NOISE))
    v, _ = compute_velocities(model, all_frames.trajectory[:, 2], 0.25)
    assert_close(all_frames.trajectory[:, 3], all_frames.trajectory[:, 2] + 0.25 * v)
    assert_close(all_frames.images, sample_states(model, shift=3))

    three_frames = model.run(LABELS, trajectory=np.int64(3), **options)
    pixels = (all_frames.trajectory[:, ::2].clip(-1, 1) + 1) * 127.5
    np.testing.assert_allclose(three_frames.trajectory, pixels, atol=0.51)
    assert (three_frames.trajectory.dtype, model.run(LABELS).trajectory) == (np.uint8, None)


@pytest.mark.parametrize("options", [{"w": 1.2}, {"w_cfg": 1.5, "shift": 2}])
def test_inversion_recovers_the_noise(model, options):
    labels, options = LABELS, options | {"solver": "ab2", "steps": 200}
    x = model.sample(labels, noise=NOISE, decode=False, **options)
    np.testing.assert_allclose(model.invert(x, labels, **options), NOISE, atol=0.02)
    assert model.invert(x, labels, clip=1.5, **options).max() == 1.5
    images = model.sample(labels, noise=NOISE, **options)
    reconstructed = model.sample(
        labels, noise=model.invert(images[..., 0], labels, **options), **options
    )
    np.testing.assert_allclose(reconstructed, images.astype(int), atol=1)


@pytest.mark.parametrize("interval", [(0, 0.25), (0.3, 0.75), (0.5, 1)])
def test_inversion_guides_the_steps_that_sampling_guides(model, interval):
    constant_model = replace_spec(model)
    # Euler's method is exact for a constant velocity, in both directions.
    constant_model.network = ConstantVelocityNetwork()
    options = {"w": 1, "w_cfg": 3, "cfg_interval": interval}
    assert_close(
        constant_model.invert(sample_states(constant_model, **options), LABELS, **options), NOISE
    )


def test_an_argument_overrides_a_conflicting_default(model):
    defaults = model.spec.sampling.model_copy(update={"sde_noise": 1, "mean_only": True})
    other_model = replace_spec(model, sampling=defaults)
    options = {"w": 1.1, "distribution_level": True}
    assert_close(
        sample_states(other_model, solver="ab2", **options),
        sample_states(model, solver="ab2", **options),
    )
    assert_close(other_model.invert(NOISE, LABELS), model.invert(NOISE, LABELS, mean_only=True))


def test_a_field_under_vmap_reports_nan_passes(model):
    def duplicate_batch(field, context):
        return lambda x, t: jax.vmap(field, (0, None))(jnp.stack([x, x]), t).mean(axis=0)

    samples = model.run(LABELS, noise=NOISE, w=1, decode=False, wrap_field=duplicate_batch)
    assert_close(samples.images, sample_states(model))
    assert np.isnan(samples.passes)


def test_an_error_in_a_custom_field_propagates_while_passes_are_counted(model):
    def raise_error(field, context):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        model.run(LABELS, wrap_field=raise_error)


def test_a_custom_field_and_solver_are_traced_at_each_call(model):
    scale = 2

    def wrap_with_cfg(field, context):
        def compute_guided_velocity(x, t):
            v_null = context.velocity(x, jnp.full(len(x), t), context.null)
            return v_null + scale * (field(x, t) - v_null)

        return compute_guided_velocity

    custom_euler = pguide_jax.one_step_solver(lambda field, x, t, end: x + (end - t) * field(x, t))
    options = {
        "noise": NOISE,
        "w": 1,
        "decode": False,
        "wrap_field": wrap_with_cfg,
        "solver": custom_euler,
    }
    for scale in (2, 3):  # The second call must not reuse the first one's scale.
        samples = model.run(LABELS, **options)
        assert_close(samples.images, sample_states(model, w_cfg=scale))
    assert samples.passes == 8


def test_a_partial_does_not_recompile(model):
    def scale_field(factor, field, context):
        return lambda x, t: factor * field(x, t)

    unscaled = sample_states(model, wrap_field=jax.tree_util.Partial(scale_field, 1.0))
    program_count = sample_chunk._cache_size()
    stationary = sample_states(model, wrap_field=jax.tree_util.Partial(scale_field, 0.0))
    assert sample_chunk._cache_size() == program_count
    assert_close(unscaled, sample_states(model))
    assert_close(stationary, model.prior(LABELS).transform_noise(NOISE))


@pytest.mark.parametrize(
    ("changes", "arguments", "pattern"),
    [
        ({}, {"w_cgf": 2}, "'w_cgf'.*'w_cfg'"),
        ({}, {"explicit_names": {"w"}}, "'explicit_names'"),
        ({}, {"cfg_interval": (0, 0.5)}, "cfg_interval.* w_cfg"),
        ({}, {"cfg_zero_star": True}, "cfg_zero_star.* w_cfg"),
        ({}, {"w_cfg": 2, "zero_steps": 2}, "zero_steps=2.* cfg_zero_star"),
        ({}, {"classifier_base": "label"}, "classifier_base.* w_classifier"),
        ({}, {"w_cfg": 2, "cfg_interval": (0.3, 0.45)}, r"cfg_interval=\(0.3, 0.45\)"),
        ({}, {"w_cfg": 2, "cfg_interval": (0.8, 0.2)}, r"cfg_interval=\(0.8, 0.2\)"),
        ({}, {"w_cfg": 2, "cfg_interval": (0, 700)}, "cfg_interval.* 700"),
        ({}, {"w_cfg": 2, "cfg_zero_star": True, "steps": 1}, "zero_steps=1.* steps=1"),
        ({}, {"w_cfg": 2, "label_free": True}, "w_cfg=2.* label_free=True"),
        ({}, {"mean_only": True, "distribution_level": True}, "mean_only.* distribution_level"),
        ({}, {"w_classifier": 2}, "w_classifier=2.* prior"),
        ({}, {"sde_noise": 1, "solver": "heun"}, "sde_noise=1.*'heun'"),
        ({}, {"sde_noise": 1, "solver": lambda *_: None}, "sde_noise=1.* solver"),
        ({}, {"sde_noise": 1, "w_cfg": 2}, "sde_noise=1.* w_cfg"),
        ({}, {"sde_noise": 1, "label_free": True}, "sde_noise=1.* label_free"),
        ({}, {"sde_noise": 1, "labels": [0, 3]}, "sde_noise=1.* null label"),
        ({}, {"sde_noise": 1, "steps": 1}, "sde_noise=1.* steps"),
        ({}, {"sde_noise": 3}, "sde_noise=3.* 2.82"),
        ({}, {"trajectory": True}, "trajectory.*`run`"),
        ({}, {"solver": lambda field, x, times: x}, "one_step_solver"),
        ({}, {"solver": lambda field, x, t, t_next: x}, "one_step_solver"),
        ({}, {"wrap_field": lambda field, context: None}, "wrap_field.* None"),
        ({}, {"wrap_field": lambda field, context: lambda x, t: t}, r"shape \(\)"),
        ({}, {"wrap_field": lambda field, context: lambda x, t: x / t}, "NaN.*w=1.1, steps=4"),
        ({"conditioning": "labels"}, {"label_free": True}, "label_free=True.*label_dropout"),
        (STANDARD_PRIOR, {"w": 1, "label_free": True}, "label_free=True.* prior"),
        (STANDARD_PRIOR, {"w": 1, "w_classifier": 2}, "w_classifier=2.*pguide classifier"),
    ],
)
def test_invalid_option_combinations_are_rejected(model, changes, arguments, pattern):
    with pytest.raises(PGuideError, match=pattern):
        replace_spec(model, **changes).sample(**{"labels": [0]} | arguments)


def test_guiding_only_the_null_label_warns(model, capfd):
    capfd.readouterr()
    model.sample(NULL_LABELS)
    assert not capfd.readouterr().err
    model.sample(NULL_LABELS, w=1.3)
    assert re.search(r"\bw\b", capfd.readouterr().err)


@pytest.mark.parametrize(
    ("images", "options", "pattern"),
    [
        (np.zeros((1, 9, 9, 1), np.uint8), {}, r"images .*\(1, 8, 8, 1\)"),
        (np.full((1, 8, 8, 1), 200.0), {}, "images .*float64.* 200"),
        (np.full((1, 8, 8, 1), 20), {}, "images .*int64"),
        (NOISE[:1], {"sde_noise": 1}, "sde_noise"),
        (NOISE[:1], {"labels": [3]}, "labels .*3"),
        (NOISE[:1], {"clip": 0}, "clip .*0"),
    ],
)
def test_invalid_inversions_are_rejected(model, images, options, pattern):
    with pytest.raises(PGuideError, match=pattern):
        model.invert(images, **{"labels": [0]} | options)


def test_the_sample_command_matches_the_python_api(model, workdir, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    flags = ["--w_cfg=2", "--cfg-interval=0.25,0.75", "--cfg_zero_star", "--shift=0.5"]
    options = {"w_cfg": 2, "cfg_interval": (0.25, 0.75), "cfg_zero_star": True, "shift": 0.5}
    assert main(["sample", f"--model={workdir}", *flags, "--trajectory", "--out=paths.npz"]) == 0
    assert "passes per image: 5." in capfd.readouterr().err
    expected, actual = model.run([0, 1, 2], trajectory=True, **options), np.load("paths.npz")
    np.testing.assert_array_equal(actual["trajectory"], expected.trajectory)
    np.testing.assert_array_equal(actual["times"], expected.times)


def test_the_invert_command_round_trips_and_edits(workdir, tmp_path, monkeypatch, assert_rejected):
    monkeypatch.chdir(tmp_path)
    flags = [f"--model={workdir}", "--steps=200", "--solver=ab2"]
    for output_path in ("first.npz", "images"):
        assert main(["sample", *flags, "--labels=dark", "--num=4", f"--out={output_path}"]) == 0
    files = sorted(map(str, (tmp_path / "images").iterdir()))
    assert main(["invert", *flags, "--images", *files, "--labels=dark", "--out=noise.npz"]) == 0
    assert main(["invert", *flags, "--images=first.npz", "--out=same.npz"]) == 0
    assert_close(np.load("same.npz")["noise"], np.load("noise.npz")["noise"])

    assert main(["sample", *flags, "--noise=noise.npz", "--out=again.npz"]) == 0
    assert main(["sample", *flags, "--noise=noise.npz", "--labels=grey", "--out=edited.npz"]) == 0
    first, reconstructed, edited = (
        np.load(f"{name}.npz")["arr_0"] for name in ("first", "again", "edited")
    )
    np.testing.assert_allclose(reconstructed, first.astype(int), atol=1)
    assert edited.mean() > first.mean() + 50

    assert_rejected(["invert", *flags, "--images", *files, "--out=new.npz"], "--labels")
    assert_rejected(
        ["invert", *flags, "--images", *files, "--labels=0,1", "--out=b.npz"], "2 labels for 4"
    )
    assert_rejected(["invert", *flags, "--images=first.npz", "--out=noise.npz"], "noise.npz")
    assert_rejected(["invert", *flags, "--images=absent.png", "--out=new.npz"], "absent.png")
    assert_rejected(["invert", *flags, "--images=first.npz", "--out=first.npz/a.npz"], "first.npz")
    assert_rejected(["sample", *flags, "--noise=first.npz"], "'noise'")
    assert_rejected(["sample", *flags, "--noise=noise.npz", "--num=9"], "--num=9")
