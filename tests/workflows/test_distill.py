"""Distilling a flow map: its settings, its objective, its previews and its result."""

import contextlib
import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
from helpers import (
    assert_trees_equal,
    compute_rms,
    create_student,
    randomize_params,
    read_log,
    replace_spec,
)

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.architectures import DiTArchitecture, UNetArchitecture
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.main import main
from pguide_jax.models.networks import create_abstract_params
from pguide_jax.storage.checkpoints import TrainState
from pguide_jax.storage.loading import read_provenance
from pguide_jax.storage.workdir import Workdir
from pguide_jax.training.microbatching import create_batch_loss
from pguide_jax.training.objectives.flow_map import FlowMapInputs
from pguide_jax.training.student_validation import StudentValidator
from pguide_jax.training.writers import LogWriter
from pguide_jax.workflows.distill import create_student_spec, resolve_settings

LABELS, NULL_LABELS = [0, 1, 2] * 8, [3] * 24
X = np.random.default_rng(0).normal(size=(24, 8, 8, 1)).astype(np.float32)
T = np.zeros(24, np.float32)
# 64 channels select the CPU's Winograd convolution.
UNET = UNetArchitecture(width=64, multipliers=(1,), blocks=1, attention_at=(), patch_size=2)
DIT = DiTArchitecture(width=16, depth=1, heads=2, time_scale=30)


@pytest.fixture(scope="module")
def standalone_export(plain_workdir, tmp_path_factory):
    """An export outside its workdir."""
    return shutil.copytree(
        plain_workdir / "export", tmp_path_factory.mktemp("standalone") / "teacher"
    )


@pytest.fixture(scope="module")
def student_model(standalone_export):
    output_directory = standalone_export.parent / "student"
    assert main(["distill", f"--model={standalone_export}", f"--out={output_directory}"]) == 0
    return pguide_jax.load(output_directory)


def compute_gradient(stage, params):
    with contextlib.closing(stage.iterate_batches(5)) as batches:
        arguments = params, stage.initializer.create_frozen(), next(batches), jax.random.key(0)
        loss = create_batch_loss(stage.objective, stage.microbatch)
        gradient = jax.jit(jax.grad(loss))(*arguments)
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)])


def sample_inputs(stage, count):
    frozen = stage.initializer.create_frozen()
    return jax.jit(stage.objective.sample_inputs)(frozen, jnp.zeros(count, int), jax.random.key(0))


def replace_defaults(model, **defaults):
    return replace_spec(model, sampling=SampleSettings(**defaults))


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("w", [1.5, 3])
def test_few_passes_are_closer_to_many_step_cfg_than_twice_as_many_of_euler(
    plain_model, student_model, steps, w
):
    expected = plain_model.sample(LABELS, w_cfg=w, steps=32, solver="ab2", decode=False)
    baseline = plain_model.sample(LABELS, w_cfg=w, steps=steps, decode=False)
    actual = student_model.sample(LABELS, w_distill=w, steps=steps, decode=False)
    assert compute_rms(actual - expected) < compute_rms(baseline - expected)


@pytest.mark.parametrize("w", [1, 2, 3])
def test_the_student_has_the_guided_velocity(plain_model, student_model, w):
    v_y, v_null = (plain_model.velocity(X, T, labels) for labels in (LABELS, NULL_LABELS))
    error = student_model.velocity(X, T, LABELS, w_distill=w) - (v_null + w * (v_y - v_null))
    assert compute_rms(error) < 0.4 * compute_rms(v_y - v_null)


def test_the_null_label_velocity_is_preserved_and_ignores_the_scale(plain_model, student_model):
    v_null = student_model.velocity(X, T, NULL_LABELS)
    np.testing.assert_allclose(
        student_model.velocity(X, T, NULL_LABELS, w_distill=3), v_null, atol=1e-5
    )
    v_y, teacher_v_null = (plain_model.velocity(X, T, labels) for labels in (LABELS, NULL_LABELS))
    assert compute_rms(v_null - teacher_v_null) < 0.4 * compute_rms(v_y - teacher_v_null)


def test_w_distill_combines_with_steering_and_cfg(student_model, synthetic_dataset_path, tmp_path):
    steered = pguide_jax.steer(student_model, tmp_path, data=synthetic_dataset_path)
    x = X + 0.3 * steered.weights.offsets[np.array(LABELS)]
    v_y, v_null = (student_model.velocity(x, T, y, w_distill=2) for y in (LABELS, NULL_LABELS))
    actual = steered.sample(LABELS, noise=X, steps=1, w=1.3, w_distill=2, w_cfg=1.5, decode=False)
    np.testing.assert_allclose(actual, x + v_null + 1.5 * (v_y - v_null), atol=1e-4)


def test_inverted_noise_reproduces_the_images(student_model):
    images = student_model.sample(LABELS, decode=False)
    noise = student_model.invert(images, LABELS, steps=32)
    error = student_model.sample(LABELS, noise=noise, decode=False) - images
    other_seed = student_model.sample(LABELS, seed=1, decode=False)
    assert compute_rms(error) < 0.5 * compute_rms(other_seed - images)


def test_the_workdir_has_defaults_previews_and_errors(plain_model, student_model):
    defaults, directory = student_model.spec.sampling, student_model.directory
    assert (defaults.solver, defaults.passes, defaults.w_distill) == ("flow_map", 2, 1.5)
    settings = json.loads((directory / "job.json").read_text())["settings"]
    assert [settings[key] for key in ("steps", "batch_size", "learning_rate")] == [
        400,
        16,
        5e-3 / 3,
    ]
    assert "## Flow map" in (directory / "export/README.md").read_text()
    with PIL.Image.open(directory / "previews/0000400.png") as preview:
        assert preview.size == (16 * 10, 4 * 10)
    labels = np.arange(64) % 3
    expected = plain_model.sample(labels, w_cfg=1.5, solver="ab2", steps=16, decode=False)
    error = compute_rms(student_model.sample(labels, decode=False) - expected)
    errors = dict(read_log(directory, "error_at_2_passes", "flow_map"))
    assert list(errors) == [200, 400] and pytest.approx(error, rel=1e-4) in errors.values()


def test_a_finished_job_resumes_only_with_the_same_settings(
    standalone_export, student_model, tmp_path
):
    directory = shutil.copytree(student_model.directory, tmp_path / "student")
    shutil.rmtree(directory / "export")
    assert_trees_equal(
        pguide_jax.distill(standalone_export, directory).weights, student_model.weights
    )
    assert [step for step, _ in read_log(directory, "loss", "flow_map")] == [100, 200, 300, 400]
    with pytest.raises(PGuideError, match=r"max_scale.*4\.0.*3"):
        pguide_jax.distill(standalone_export, directory, max_scale=3)


@pytest.mark.parametrize("noise_scale", [0.1, np.nan])
def test_the_best_snapshot_replaces_worse_weights_after_a_resume(
    plain_model, student_model, tmp_path, noise_scale
):
    def create_validator():
        sampling = SampleSettings(w_cfg=1.5, solver="ab2", steps=16)
        return StudentValidator(plain_model, sampling, student_model.spec, Workdir(tmp_path))

    params = student_model.weights.params
    worse_params = jax.tree.map(np.add, params, randomize_params(params, noise_scale))
    for step, ema in enumerate([params, worse_params], 1):
        state = TrainState(step, None, ema, None, None)
        create_validator().validate_state(step, state, LogWriter())
    selected = create_validator().select_weights(
        student_model.weights._replace(params=worse_params)
    )
    assert_trees_equal(selected, student_model.weights)


@pytest.mark.parametrize(
    ("defaults", "options", "expected_scale", "expected_interval"),
    [
        ({"w_cfg": 7}, {}, 4, (0, 1)),
        ({"w_cfg": 2, "cfg_interval": (0.2, 0.6)}, {}, 2, (0.2, 0.6)),
        ({"w_cfg": 3, "cfg_interval": (0.2, 0.6)}, {"cfg_interval": (0, 1)}, 1.5, (0, 1)),
        ({"w": 1.2}, {}, 1, (0, 1)),
        ({}, {"min_scale": 2}, 2, (0, 1)),
    ],
)
def test_the_students_defaults_follow_the_teachers_guidance(
    model, defaults, options, expected_scale, expected_interval
):
    teacher = replace_defaults(model, **defaults)
    settings = resolve_settings(teacher, read_provenance(teacher.spec, None), options)
    assert settings.cfg_interval == expected_interval
    assert create_student_spec(teacher.spec, settings).sampling == SampleSettings(
        solver="flow_map", steps=2, w=defaults.get("w", 1), w_distill=expected_scale
    )


@pytest.fixture(scope="module")
def teacher_with_classifier(plain_model, tmp_path_factory):
    return pguide_jax.train_classifier(plain_model, tmp_path_factory.mktemp("classifier"), steps=20)


@pytest.mark.slow
@pytest.mark.parametrize(
    "defaults",
    [{"w_cfg": 2}, {"w_cfg": 2, "cfg_interval": (0.2, 0.6)}, {"w_classifier": 2}],
    ids=["cfg", "interval_cfg", "classifier"],
)
def test_the_target_is_the_field_that_the_sampler_integrates(teacher_with_classifier, defaults):
    teacher = replace_defaults(teacher_with_classifier, **defaults)
    student, stage = create_student(teacher)
    labels, z = np.array([0, 2]), X[:2]
    t, scales = np.float32([0.3, 0.7]), np.float32([3, 2.5])
    errors = []
    for index in range(2):
        scale, condition = float(scales[index]), labels[[index]]
        student_options = {"w_distill": scale, "decode": False, "noise": z[[index]]}
        # This shift makes the first of two steps end at t.
        shift = float((1 - t[index]) / t[index])
        samples = student.run(condition, steps=2, shift=shift, trajectory=True, **student_options)
        x_t = samples.trajectory[:, 1]

        def evaluate_field(field, x, times, time=t[index]):
            velocity = field(x, jnp.asarray(time))
            return velocity, jnp.stack([velocity] * (len(times) - 1))

        guidance = {next(iter(defaults)): scale}
        target = teacher.sample(
            condition, noise=x_t, solver=evaluate_field, decode=False, **guidance
        )
        velocity = student.velocity(x_t, t[[index]], condition, w_distill=scale)
        errors.append(np.mean(np.square(velocity - target)))
    inputs = FlowMapInputs(z, t, t, labels, None, scales)
    frozen = stage.initializer.create_frozen()
    loss = jax.jit(stage.objective.compute_loss)(student.weights.params, frozen, inputs)
    assert loss == pytest.approx(np.mean(errors / np.sqrt(np.add(errors, 1e-3))), rel=1e-3)


def test_inputs_follow_the_class_frequencies_and_the_steered_prior(model):
    inputs = sample_inputs(create_student(model)[1], 8_000)
    labels = np.asarray(inputs.labels)
    expected = [0.95 * 0.6, 0.95 * 0.3, 0.95 * 0.1, 0.05]
    np.testing.assert_allclose(np.bincount(labels) / len(labels), expected, atol=0.02)
    class_mean, null_mean = np.mean(model.prior([2, 3]).mean, axis=(1, 2, 3))
    w = (np.mean(inputs.z[labels == 2], axis=(1, 2, 3)) - null_mean) / (class_mean - null_mean)
    np.testing.assert_allclose(np.quantile(w, [0.07, 0.93]), [1, 1.5], atol=0.05)


@pytest.mark.parametrize("conditioning", ["labels", "label_free"])
def test_a_teacher_without_guidance_is_distilled_unguided(model, conditioning):
    teacher = replace_spec(model, conditioning=conditioning)
    student, stage = create_student(teacher)
    inputs = sample_inputs(stage, 64)
    assert student.spec.max_w_distill == 1 and np.all(inputs.labels < 3)
    # At r = t, an untrained student equals its teacher.
    inputs, frozen = inputs._replace(r=inputs.t), stage.initializer.create_frozen()
    assert jax.jit(stage.objective.compute_loss)(student.weights.params, frozen, inputs) < 1e-6


@pytest.mark.slow
def test_the_gradient_does_not_depend_on_the_microbatch_size(model):
    student, stage = create_student(model)
    params = randomize_params(student.weights.params)
    expected = compute_gradient(stage, params)
    actual = compute_gradient(dataclasses.replace(stage, microbatch=2), params)
    assert compute_rms(actual - expected) < 1e-4 * compute_rms(expected)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [UNET, DIT], ids=["unet", "dit"])
def test_the_bfloat16_gradient_is_close_to_the_float32_gradient(model, architecture):
    shapes = create_abstract_params(architecture, model.num_classes, model.spec.shape)
    weights, gradients = model.weights._replace(params=randomize_params(shapes, 0.05)), []
    for precision in ("float32", "bfloat16"):
        spec = model.spec.model_copy(update={"architecture": architecture, "precision": precision})
        student, stage = create_student(pguide_jax.Model(spec, weights))
        gradients.append(compute_gradient(stage, randomize_params(student.weights.params, 0.1)))
    assert 0 < compute_rms(gradients[1] - gradients[0]) < 0.05 * compute_rms(gradients[0])


@pytest.mark.slow
def test_a_learned_prior_is_distilled_at_one_scale(model, synthetic_dataset_path, tmp_path):
    data = shutil.copy(synthetic_dataset_path, tmp_path / "moved.npz")
    options = {"min_scale": 2, "max_scale": 2, "steps": 400, "data": data}
    student = pguide_jax.distill(model, tmp_path / "student", **options)
    assert read_provenance(student.spec, student.directory).location == str(data)
    assert (student.spec.sampling.w, student.spec.sampling.w_distill) == (1.1, 2)
    expected = model.sample(LABELS, w=1.3, w_cfg=2, steps=32, solver="ab2", decode=False)
    baseline = model.sample(LABELS, w=1.3, w_cfg=2, steps=1, decode=False)
    actual = student.sample(LABELS, w=1.3, steps=1, decode=False)
    assert compute_rms(actual - expected) < 0.6 * compute_rms(baseline - expected)


@pytest.mark.parametrize(
    ("changes", "options", "parameter"),
    [
        ({}, {"min_scale": 5}, "min_scale"),
        ({}, {"min_scale": 0.5}, "min_scale"),
        ({}, {"method": "classifier"}, "pguide classifier"),
        ({}, {"cfg_interval": (0.6, 0.2)}, "cfg_interval"),
        ({}, {"cfg_interval": (0, 0.5), "max_scale": 1}, "cfg_interval"),
        ({"conditioning": "labels"}, {"max_scale": 2}, "label_dropout"),
        ({"conditioning": "label_free"}, {"max_scale": 2}, "max_scale"),
        ({"max_w_distill": 2}, {}, "--model"),
        ({"is_flow_map": True}, {}, "--model"),
    ],
)
def test_invalid_teachers_and_options_are_rejected(
    plain_model, tmp_path, changes, options, parameter
):
    with pytest.raises(PGuideError, match=parameter):
        pguide_jax.distill(replace_spec(plain_model, **changes), tmp_path, **options)
    assert not any(tmp_path.iterdir())
