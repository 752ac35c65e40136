"""The table of guidance methods, and the choices that commands derive from it."""

import pytest

from pguide_jax.config.methods import (
    METHODS,
    get_method_for_scale,
    get_required_scales,
    list_basic_methods,
)
from pguide_jax.config.sampling import SCALES, Capabilities, SampleSettings
from pguide_jax.config.sweeps import GridSettings


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_a_method_names_only_existing_settings(method):
    assert set(method.scale_names) <= set(SCALES)
    assert {*method.fixed_options, *method.free_options} <= set(SampleSettings.model_fields)
    assert {*method.scale_names, *method.free_options} <= set(GridSettings.model_fields)


def test_each_scale_implies_one_method():
    assert {scale: get_method_for_scale(scale) for scale in SCALES} == {
        "w": "pguide",
        "w_cfg": "cfg",
        "w_distill": "distilled",
        "w_classifier": "classifier",
        "w_auto": "autoguidance",
    }


def test_label_free_is_the_only_option_that_needs_no_scale():
    assert get_required_scales() == {
        "mean_only": "w",
        "distribution_level": "w",
        "cfg_interval": "w_cfg",
        "cfg_zero_star": "w_cfg",
        "classifier_base": "w_classifier",
    }


@pytest.mark.parametrize(
    ("capabilities", "solver", "expected_scales"),
    [
        (Capabilities("gaussian", "both"), "euler", ["w", "w_cfg"]),
        (Capabilities("standard", "both", has_classifier=True), "euler", ["w_cfg"]),
        (Capabilities("standard", "labels"), "euler", []),
        (Capabilities("standard", "labels", has_offsets=True), "euler", ["w"]),
        (Capabilities("standard", "both", max_w_distill=1.5), "ab2", ["w_distill", "w_cfg"]),
        (Capabilities("standard", "both", is_flow_map=True), "flow_map", []),
        (
            Capabilities("mean", "both", max_w_distill=3, min_w_distill=2, is_flow_map=True),
            "flow_map",
            ["w_distill", "w"],
        ),
    ],
)
def test_basic_methods_are_listed_by_rank(capabilities, solver, expected_scales):
    methods = list_basic_methods(capabilities, solver)
    assert [method.scale_names[0] for method in methods] == expected_scales
