"""Autoguidance: guiding a model away from a weaker one."""

import jax
import numpy as np
import pytest
from analytic_models import create_mixture_model
from helpers import randomize_params, replace_spec

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.main import main
from pguide_jax.storage.export import StoredModel, create_abstract_weights
from pguide_jax.storage.guide import attach_guide

LABELS = [0, 1, 2]


def add_guide(model, guide):
    pair = (StoredModel(member.spec, member.weights, 0) for member in (model, guide))
    return pguide_jax.Model(*attach_guide(*pair))


@pytest.fixture(scope="module")
def guide_directory(model, tmp_path_factory):
    """A narrower network than that of `model`, with random weights."""
    architecture = model.spec.architecture.model_copy(update={"width": 8})
    spec = model.spec.model_copy(update={"architecture": architecture})
    params = randomize_params(create_abstract_weights(spec).params)
    guide = pguide_jax.Model(spec, model.weights._replace(params=params))
    return guide.export(tmp_path_factory.mktemp("guides") / "narrow")


def test_autoguidance_cancels_an_error_that_is_tripled_in_the_guide():
    exact, biased, weak = (create_mixture_model(True, bias) for bias in (0, 0.5, 1.5))
    model = add_guide(replace_spec(biased, sampling=SampleSettings(w_cfg=2)), weak)
    samples = model.run(LABELS, steps=5, w_auto=1.5)  # It overrides the stored w_cfg.
    expected = exact.sample(LABELS, steps=5)
    np.testing.assert_allclose(samples.images, expected, atol=1e-4)
    assert np.abs(biased.sample(LABELS, steps=5) - expected).min() > 0.01
    assert samples.passes == SampleSettings(steps=5, w_auto=1.5).passes == 10


def test_an_export_keeps_its_guide(model, workdir, guide_directory, tmp_path, assert_rejected):
    flags = [f"--model={workdir}", f"--guide={guide_directory}"]
    assert main(["export", *flags, f"--out={tmp_path}/guided"]) == 0
    guided, guide = pguide_jax.load(tmp_path / "guided"), pguide_jax.load(guide_directory)
    z, t = model.prior(LABELS).mean, np.zeros(3)
    expected = z + 3 * model.velocity(z, t, LABELS) - 2 * guide.velocity(z, t, LABELS)
    actual = guided.sample(LABELS, noise=0 * z, steps=1, w=1, w_auto=3, decode=False)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert_rejected(["sample", *flags, f"--out={tmp_path}/a.png"], "--w_auto")


@pytest.mark.slow
def test_sweep_and_the_compiled_sampler_use_the_guide(workdir, guide_directory, tmp_path):
    model = pguide_jax.load(workdir, guide=guide_directory)
    options = {"num": 16, "w_auto": [1, 2]}
    unguided, guided = pguide_jax.sweep(model, tmp_path / "sweep", **options).rows
    assert (guided["method"], guided["passes"]) == ("autoguidance", 2 * unguided["passes"])
    assert 1 < guided["gflops"] / unguided["gflops"] < 1.5
    assert guided["fd_classifier"] != unguided["fd_classifier"]

    model = replace_spec(model, sampling=SampleSettings(steps=2, w_auto=1.5))
    program = (model.export(tmp_path / "export", compiled=True) / "sampler.jax").read_bytes()
    images = jax.export.deserialize(program).call(np.int32(LABELS), np.uint32(0), np.float32(3))
    np.testing.assert_allclose(images, model.sample(LABELS, w_auto=3).astype(int), atol=1)


@pytest.mark.slow
def test_distill_learns_the_autoguided_flow(workdir, guide_directory, tmp_path):
    flags = f"--guide={guide_directory}", "--min_scale=2", "--max_scale=2", "--steps=100"
    assert main(["distill", f"--model={workdir}", *flags, f"--out={tmp_path}/student"]) == 0
    teacher = pguide_jax.load(workdir, guide=guide_directory)
    student = pguide_jax.load(tmp_path / "student")
    assert student.spec.guide is None
    options = {"labels": LABELS * 4, "steps": 16, "solver": "ab2", "decode": False}
    actual = student.sample(**options)
    guided_error, unguided_error = (
        np.abs(actual - teacher.sample(w_auto=w, **options)).mean() for w in (2, 1)
    )
    assert guided_error < unguided_error / 2


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"class_names": ("b", "a")}, "class_names"),
        ({"conditioning": "labels"}, "label dropout"),
        ({"is_flow_map": True}, "distilled"),
        ({}, "own weights"),
    ],
)
def test_an_unsuitable_guide_is_rejected(changes, pattern):
    model = create_mixture_model()
    with pytest.raises(PGuideError, match=f"guide.*{pattern}"):
        add_guide(model, replace_spec(model, **changes))


def test_invalid_combinations_are_rejected():
    model = create_mixture_model()
    with pytest.raises(PGuideError, match=r"guide.*priors"):
        add_guide(model, create_mixture_model(learned_prior=True))
    with pytest.raises(PGuideError, match=r"w_auto.*--guide"):
        model.sample(LABELS, w_auto=2)
    with pytest.raises(PGuideError, match=r"w_auto.*w_cfg"):
        add_guide(model, create_mixture_model(bias=1)).sample(LABELS, w_auto=2, w_cfg=2)
