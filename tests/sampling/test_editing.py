"""Editing and inpainting."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from analytic_models import create_mixture_model
from helpers import create_zero_velocity_model
from PIL import Image

from pguide_jax import PGuideError
from pguide_jax.main import main

RNG = np.random.default_rng(0)
IMAGES = (50 + RNG.integers(-3, 4, (3, 8, 8, 1))).astype(np.uint8)
LEFT_HALF = np.tile(np.arange(8) < 4, (8, 1))
POINTS, NOISE = RNG.normal(size=(2, 3, 2)).astype(np.float32)
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)


def test_strength_interpolates_from_the_image_to_a_new_sample(model):
    np.testing.assert_array_equal(model.edit(IMAGES, 2, strength=0), IMAGES)
    np.testing.assert_array_equal(model.edit(IMAGES, 2, 1, seed=4), model.sample([2] * 3, seed=4))
    brightness = [model.edit(IMAGES, 2, strength).mean() for strength in (1e-9, 0.6, 1)]
    assert IMAGES.mean() == brightness[0] < brightness[1] < brightness[2]


def test_an_edit_starts_on_the_path_from_the_steered_prior():
    model = create_zero_velocity_model(create_mixture_model(learned_prior=True))
    z = model.sample([0, 1, 1], noise=NOISE, w=1.5, steps=2)

    def add_time(field, context):  # Euler's method evaluates it at t = 0.7 and 0.85.
        return lambda x, t: jnp.full_like(x, t)

    options = {"noise": NOISE, "w": 1.5, "steps": 2, "wrap_field": add_time}
    actual = model.edit(POINTS, [0, 1, 1], strength=0.3, **options)
    assert_close(actual, 0.3 * z + 0.7 * POINTS + 0.15 * (0.7 + 0.85))


def test_the_network_reads_the_known_elements_on_their_straight_path():
    def use_known_element_as_velocity(field, context):
        return lambda x, t: x[:, ::-1]

    options = {
        "noise": NOISE,
        "steps": 4,
        "solver": "ab2",
        "wrap_field": use_known_element_as_velocity,
    }
    actual = create_mixture_model().inpaint(POINTS, [False, True], 0, **options)
    np.testing.assert_array_equal(actual[:, 0], POINTS[:, 0])
    # The integral of the known path. Adams–Bashforth is exact for it after its first step.
    z, x_1 = NOISE[:, 0], POINTS[:, 0]
    assert_close(actual[:, 1], NOISE[:, 1] + (z + x_1) / 2 - (x_1 - z) * 0.25**2 / 2)


def test_inpainting_keeps_the_known_pixels_and_ignores_the_others(model):
    inpaint = functools.partial(model.inpaint, labels=2, steps=4)
    result = inpaint(IMAGES, LEFT_HALF)
    np.testing.assert_array_equal(result[:, :, 4:], IMAGES[:, :, 4:])
    assert result[:, :, :4].mean() > IMAGES.mean() + 10
    erased = np.where(LEFT_HALF[..., None], 255, IMAGES).astype(np.uint8)
    np.testing.assert_array_equal(inpaint(erased, LEFT_HALF), result)
    for masks in (LEFT_HALF[..., None], np.tile(LEFT_HALF, (3, 1, 1)), np.uint8(255) * LEFT_HALF):
        np.testing.assert_array_equal(inpaint(IMAGES, masks), result)
    np.testing.assert_array_equal(inpaint(IMAGES, LEFT_HALF | True), model.sample([2] * 3))


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"masks": LEFT_HALF[:4]}, r"masks.*\(4, 8\)"),
        ({"masks": LEFT_HALF[0]}, r"masks.*\(8,\)"),
        ({"masks": LEFT_HALF * 0.5}, "masks.*float64"),
        ({"masks": None}, "masks"),
        ({"strength": 1.5}, "strength"),
        ({"strength": float("nan")}, "strength"),
        ({"strength": "high"}, "strength"),
        ({"steps": 1}, "steps=1"),
        ({"labels": [0, 1]}, "images.*2 examples"),
        ({"trajectory": True}, "trajectory"),
    ],
)
def test_invalid_arguments_are_rejected(model, arguments, pattern):
    with pytest.raises(PGuideError, match=pattern):
        model.inpaint(**{"images": IMAGES, "masks": LEFT_HALF, "labels": 0} | arguments)


def test_the_commands_match_the_python_api(model, workdir, tmp_path, monkeypatch, assert_rejected):
    monkeypatch.chdir(tmp_path)
    np.savez("images.npz", IMAGES, [2, 2, 2])
    flags = [f"--model={workdir}", "--images=images.npz", "--steps=4"]
    assert main(["edit", *flags, "--seed=3", "--out=edited.npz"]) == 0
    np.testing.assert_array_equal(np.load("edited.npz")["arr_0"], model.edit(IMAGES, 2, seed=3))

    # White on transparency, at twice the size and with margins that are cropped.
    white = np.uint8(255) * np.pad(LEFT_HALF.repeat(2, 0).repeat(2, 1), ((0, 0), (2, 2)), "edge")
    Image.fromarray(np.stack([white | 255, white], axis=-1)).save("mask.png")
    assert main(["inpaint", *flags, "--masks=mask.png", "--out=inpainted.npz"]) == 0
    expected = model.inpaint(IMAGES, LEFT_HALF, 2, steps=4)
    np.testing.assert_array_equal(np.load("inpainted.npz")["arr_0"], expected)

    Image.fromarray(white // 255).save("zero_one.png")
    Image.fromarray(IMAGES[0, ..., 0]).save("photo.png")
    inpaint = ["inpaint", *flags, "--out=new.png", "--masks"]
    assert_rejected([*inpaint, "zero_one.png"], "zero_one.png")
    assert_rejected([*inpaint, "photo.png"], "photo.png")
    assert_rejected([*inpaint, "mask.png", "mask.png"], "--masks")
    assert_rejected(["edit", *flags, "--out=edited.npz"], "edited.npz")
