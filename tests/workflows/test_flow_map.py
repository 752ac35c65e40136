"""Sampling, sweeping and exporting with a flow map."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import create_student, replace_spec

from pguide_jax import PGuideError
from pguide_jax.flow.solvers import solve_euler
from pguide_jax.sampling.compiled_export import select_variable_scale
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sweeps.grid import Grid
from pguide_jax.training.warm_start import inherit_params

LABELS = [0, 1, 2] * 8


@pytest.fixture(scope="module")
def student_model(plain_model):
    return create_student(plain_model, max_scale=3)[0]


def test_an_untrained_flow_map_takes_the_teachers_euler_steps(plain_model, student_model):
    options = {"steps": 2, "shift": 3, "decode": False}
    actual = student_model.run(LABELS, w_distill=1, **options)
    assert actual.passes == 2
    np.testing.assert_allclose(actual.images, plain_model.sample(LABELS, **options), atol=1e-5)


def test_a_warm_start_drops_the_flow_map_parameters(plain_model, student_model):
    params = inherit_params(student_model, student_model.class_names)
    assert jax.tree.structure(params) == jax.tree.structure(plain_model.weights.params)


def test_the_label_embedding_is_not_a_muon_parameter(student_model):
    label_paths = flatten_dict({"label": student_model.weights.params["label"]})
    assert not any(map(student_model.spec.architecture.is_muon_parameter, label_paths))


@pytest.mark.parametrize(
    "options",
    [
        {"w_cfg": 2},
        {"sde_noise": 0.5},
        {"wrap_field": lambda field, context: field},
        {"solver": "euler"},
        {"solver": solve_euler},
    ],
)
def test_options_that_need_the_velocity_select_the_teachers_solver(
    plain_model, student_model, options
):
    actual = SamplingOptions.resolve_arguments(student_model.spec, options)
    assert (actual.solver, actual.steps) == ("euler", plain_model.spec.sampling.steps)
    assert SamplingOptions.resolve_arguments(student_model.spec, options | {"steps": 7}).steps == 7


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"w_cfg": 2}, "w_cfg"),
        ({"w_classifier": 2}, "w_classifier"),
        ({"sde_noise": 0.5}, "sde_noise"),
        ({"w_distill": 3.5}, "max_scale"),
        ({"wrap_field": lambda field, context: field}, "wrap_field"),
    ],
)
def test_invalid_sampling_options_are_rejected(student_model, options, parameter):
    with pytest.raises(PGuideError, match=parameter):
        student_model.sample([0], solver="flow_map", **options)


def test_invalid_uses_of_a_model_are_rejected(plain_model, student_model):
    for options in ({"solver": "flow_map"}, {"w_distill": 2}):
        with pytest.raises(PGuideError, match="pguide distill"):
            plain_model.sample([0], **options)
    with pytest.raises(PGuideError, match="min_scale"):
        replace_spec(student_model, min_w_distill=1.5).sample([0], w_distill=1)
    with pytest.raises(PGuideError, match="label_free"):
        replace_spec(student_model, prior_kind="mean").sample([0], label_free=True)


def test_a_sweep_stays_inside_the_trained_scale_range(student_model):
    points = Grid(steps=2).create_points(
        {"a": replace_spec(student_model, max_w_distill=1.75).spec}
    )
    scales = [point.arguments["w_distill"] for point in points if point.method == "distilled"]
    assert scales == [1, 1.25, 1.5, 1.75]


def test_a_single_scale_is_not_the_compiled_samplers_argument(student_model):
    assert select_variable_scale(student_model.spec) == "w_distill"
    assert (
        select_variable_scale(
            replace_spec(student_model, min_w_distill=1.5, max_w_distill=1.5).spec
        )
        == "unused"
    )


def test_the_compiled_sampler_matches(student_model, tmp_path):
    directory = student_model.export(tmp_path / "export", compiled=True)
    sampler = jax.export.deserialize(bytearray((directory / "sampler.jax").read_bytes()))
    actual = sampler.call(np.int32(LABELS), np.uint32(0), np.float32(2))
    np.testing.assert_allclose(np.int32(actual), student_model.sample(LABELS, w_distill=2), atol=1)
