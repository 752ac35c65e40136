"""Pixels are read as their files declare, or the error names the required setting."""

import zlib

import numpy as np
import pytest
from external_checkpoints import write_vae
from helpers import assert_trees_equal, create_tiny_config, read_all_examples
from image_files import (
    P3_PRIMARIES,
    SRGB_PROFILE,
    create_cmyk_profile,
    create_linear_profile,
    encode_planar_tiff,
    encode_png,
    encode_tiff,
    encode_with_pillow,
    write_files,
)
from PIL import Image

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.data import decoding, validation
from pguide_jax.data.image_sets import create_image_set, split_source
from pguide_jax.data.registry import open_dataset
from pguide_jax.data.sample_files import open_images
from pguide_jax.main import main
from pguide_jax.storage.workdir_records import Run
from pguide_jax.workflows.model_data import open_model_data

GRAY = np.linspace(0, 255, 64).round().astype(np.uint8).reshape(8, 8)
COLOR = np.dstack([GRAY, GRAY.T, 255 - GRAY])
MASK = np.where(GRAY > 127, 255, 0).astype(np.uint8)
WHITE_SHAPE = np.dstack([np.full((8, 8, 3), 255, np.uint8), MASK])
P3_PROFILE = create_linear_profile(P3_PRIMARIES)


def rescale_pixels(pixels, white):
    return (pixels * (white / 255)).round().astype(np.uint16)


def apply_srgb_curve(linear):
    """IEC 61966-2-1, from linear intensity in [0, 1] to pixel values."""
    linear = linear.clip(0, 1)
    return 255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def open_source(path, **settings):
    return open_dataset(str(path), 8, 3, DecodeSettings(**settings)).train


def assert_pixels(actual, expected, tolerance=0):
    expected = np.broadcast_to(np.atleast_3d(expected), actual.shape)
    np.testing.assert_allclose(actual.astype(int), expected, atol=tolerance, rtol=0)


@pytest.fixture
def read_file(tmp_path):
    def read_file(content, **settings):
        # The content selects the decoder, whatever the extension.
        return open_source(write_files(tmp_path, {"a/1.png": content}), **settings)[0]["image"]

    return read_file


def pack_12_bits(samples):
    bits = np.unpackbits(samples.astype(">u2").view(np.uint8)).reshape(-1, 16)
    return np.packbits(bits[:, 4:]).tobytes()


FILES_WITH_METADATA = {
    "12-bit TIFF": encode_tiff(GRAY, {258: 12}, data=pack_12_bits(rescale_pixels(GRAY, 4095))),
    "MaxSampleValue": encode_tiff(rescale_pixels(GRAY, 1023), {281: 1023}),
    "WhiteIsZero": encode_tiff(rescale_pixels(255 - GRAY, 65535), {262: 0}),
    "WhiteIsZero, compressed": encode_tiff(rescale_pixels(255 - GRAY, 65535), {262: 0}, ">", True),
    "sBIT, unscaled": encode_png(rescale_pixels(GRAY, 4095), sBIT=b"\x0c"),
    "sBIT, scaled": encode_png(rescale_pixels(GRAY, 65535), sBIT=b"\x0c"),
    "PGM": b"P5 8 8 4095\n" + rescale_pixels(GRAY, 4095).astype(">u2").tobytes(),
    "large XMP": encode_png(
        GRAY, iTXt=b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * 3_000_000)
    ),
}


@pytest.mark.parametrize("name", FILES_WITH_METADATA)
def test_declared_range_and_polarity_are_applied(read_file, name):
    assert_pixels(read_file(FILES_WITH_METADATA[name]), GRAY)


def test_dark_image_with_declared_depth_stays_dark(read_file):
    dark = GRAY // 32
    assert_pixels(read_file(encode_png(rescale_pixels(dark, 4095) << 4, sBIT=b"\x0c")), dark)


def test_text_decompression_bomb_is_rejected(read_file):
    with pytest.raises(PGuideError, match=r"1\.png"):
        read_file(encode_png(GRAY, zTXt=b"a\0\0" + zlib.compress(bytes(2**26 + 1), 1)))


ENCODERS = {
    "gray PNG": (GRAY, encode_png),
    "gray and alpha PNG": (GRAY, lambda x: encode_png(np.dstack([x, 0 * x + 65535]))),
    "color PNG": (COLOR, encode_png),
    "RGBA PNG": (COLOR, lambda x: encode_png(np.dstack([x, 0 * x[..., 0] + x.max()]))),
    "gray TIFF": (GRAY, encode_tiff),
    "32-bit TIFF": (GRAY, lambda x: encode_with_pillow(x.astype(np.int32), "TIFF")),
    "float TIFF": (GRAY, lambda x: encode_with_pillow(x.astype(np.float32), "TIFF")),
    "color TIFF": (COLOR, encode_tiff),
    "planar TIFF": (COLOR, encode_planar_tiff),
    "big-endian TIFF": (COLOR, lambda x: encode_tiff(x, byte_order=">")),
    "compressed TIFF": (COLOR, lambda x: encode_tiff(x, byte_order=">", is_compressed=True)),
    "PGM": (GRAY, lambda x: b"P5 8 8 65535\n" + x.astype(">u2").tobytes()),
    "PPM": (COLOR, lambda x: b"P6 8 8 65535\n" + x.astype(">u2").tobytes()),
}


@pytest.mark.parametrize("white", [255, 4095])
@pytest.mark.parametrize("name", ENCODERS)
def test_undeclared_range_requires_white_level(read_file, name, white):
    expected, encode = ENCODERS[name]
    content = encode(rescale_pixels(expected, white))
    with pytest.raises(PGuideError, match="white_level"):
        read_file(content)
    assert_pixels(read_file(content, white_level=white), expected)
    with pytest.raises(PGuideError, match="white_level"):
        read_file(content, white_level=white // 2)


def test_compressed_planes_are_read_only_at_full_range(read_file):
    assert_pixels(read_file(encode_planar_tiff(rescale_pixels(COLOR, 65535), True)), COLOR)
    with pytest.raises(PGuideError, match=r"1\.png"):
        read_file(encode_planar_tiff(rescale_pixels(COLOR, 255), True), white_level=255)


def test_range_is_checked_over_the_dataset(tmp_path):
    bright, dark = encode_png(rescale_pixels(GRAY, 65535)), encode_png(rescale_pixels(GRAY, 4095))
    write_files(tmp_path, {"train/a/1.png": bright, "train/a/2.png": bright, "val/a/1.png": dark})
    assert_pixels(read_all_examples(open_source(tmp_path))["image"], GRAY)
    write_files(tmp_path, {"train/b/1.png": dark})
    with pytest.raises(PGuideError, match=r"b/1\.png.*white_level"):
        open_source(tmp_path)


@pytest.mark.parametrize("pixels", [GRAY, COLOR], ids=["gray", "color"])
def test_16_bit_key_color_is_transparent(read_file, pixels):
    samples, expected = rescale_pixels(pixels, 65535), pixels.copy()
    samples[2, 3], samples[2, 4] = 0x1234, 0x1235
    expected[2, 3], expected[2, 4] = 255, 0x12
    content = encode_png(samples, tRNS=b"\x12\x34" * (3 if pixels.ndim == 3 else 1))
    assert_pixels(read_file(content), expected)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_white_shape_on_transparency_requires_background(read_file, format):
    content = encode_with_pillow(WHITE_SHAPE, format, lossless=True)
    with pytest.raises(PGuideError, match="background"):
        read_file(content)
    assert_pixels(read_file(content, background="black"), MASK)
    assert_pixels(read_file(content, background="grey"), np.maximum(MASK, 128))


def test_declared_background_shows_white_shape(read_file):
    content = encode_png(WHITE_SHAPE, bKGD=bytes([0, 10, 0, 20, 0, 30]))
    assert_pixels(read_file(content), np.maximum(MASK[..., None], [10, 20, 30]))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_rgb_profile_is_converted_to_srgb(read_file, format):
    p3_to_srgb = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
    stored = COLOR // 2 + 64
    expected = apply_srgb_curve(stored / 255 @ p3_to_srgb.T)
    options = {"icc_profile": P3_PROFILE, "lossless": True}
    assert_pixels(read_file(encode_with_pillow(stored, format, **options)), expected, 2)
    transparent = encode_with_pillow(np.dstack([stored, MASK]), format, **options)
    assert_pixels(read_file(transparent), np.where(MASK[..., None], expected, 255), 2)


@pytest.mark.parametrize("pixels", [GRAY, rescale_pixels(GRAY, 65535)], ids=["8 bits", "16 bits"])
def test_grayscale_profile_is_converted_to_srgb(read_file, pixels):
    content = encode_with_pillow(pixels, icc_profile=create_linear_profile())
    assert_pixels(read_file(content), apply_srgb_curve(GRAY / 255), 1)


@pytest.mark.parametrize(
    "profile", [SRGB_PROFILE, b"corrupt", create_linear_profile()], ids=["sRGB", "corrupt", "gray"]
)
def test_srgb_or_invalid_profile_changes_no_pixel(read_file, profile):
    assert_pixels(read_file(encode_with_pillow(COLOR, icc_profile=profile)), COLOR)


def test_cmyk_profile_is_converted_to_srgb(tmp_path):
    (tmp_path / "a").mkdir()
    image = Image.new("CMYK", (8, 8), (200, 0, 0, 102))  # L* = 60
    image.save(tmp_path / "a/1.jpg", icc_profile=create_cmyk_profile())
    luminance = np.array(((60 + 16) / 116) ** 3)
    assert_pixels(open_source(tmp_path)[0]["image"], apply_srgb_curve(luminance), 2)


def test_unused_frames_are_reported(read_file, capsys):
    pages = {"save_all": True, "append_images": [Image.fromarray(MASK)]}
    assert_pixels(read_file(encode_with_pillow(GRAY, "TIFF", **pages)), GRAY)
    assert "1.png" in capsys.readouterr().err


def read_array(path, is_sample_file, **settings):
    if not is_sample_file:
        return open_source(path, **settings)[0]["image"]
    return next(iter(open_images(path, None, (8, 8, 3), DecodeSettings(**settings)).read_chunks()))[
        0
    ]


@pytest.mark.parametrize("is_sample_file", [False, True])
@pytest.mark.parametrize(
    ("stored", "settings", "expected"),
    [
        (rescale_pixels(COLOR, 4095), {"white_level": 4095}, COLOR),
        (np.dstack([COLOR, MASK]), {"fourth_channel": "ignore"}, COLOR),
        (np.dstack([COLOR, MASK]), {"fourth_channel": "alpha"}, COLOR | ~MASK[..., None]),
        (WHITE_SHAPE, {"fourth_channel": "alpha", "background": "black"}, MASK),
    ],
)
def test_ambiguous_array_requires_setting(tmp_path, is_sample_file, stored, settings, expected):
    np.savez(path := tmp_path / "data.npz", stored[None], [0])
    *others, (name, _) = settings.items()
    with pytest.raises(PGuideError, match=name):
        read_array(path, is_sample_file, **dict(others))
    assert_pixels(read_array(path, is_sample_file, **settings), expected)


def test_opaque_fourth_channel_requires_no_setting(tmp_path):
    np.savez(tmp_path / "data.npz", np.dstack([COLOR, 0 * MASK + 255])[None], [0])
    assert_pixels(open_source(tmp_path / "data.npz")[0]["image"], COLOR)


def test_fingerprint_depends_only_on_settings_that_change_pixels(tmp_path):
    write_files(
        tmp_path,
        {"a/1.png": encode_png(WHITE_SHAPE), "a/2.png": FILES_WITH_METADATA["WhiteIsZero"]},
    )
    fingerprint = open_source(tmp_path, background="white").fingerprint
    assert open_source(tmp_path, background="white", white_level=65535).fingerprint == fingerprint
    assert open_source(tmp_path, background="black").fingerprint != fingerprint


def test_fingerprint_of_format_version_1_is_reproduced(tmp_path):
    write_files(tmp_path, {"a/1.tif": encode_tiff(GRAY), "b/1.tif": encode_tiff(GRAY, {262: 0})})
    expected = "6cb1718bd26b51a501ee5538a2a1d98e143e54702bbf49ac12094e16913b412f"
    assert open_source(tmp_path, white_level=65535).fingerprint == expected


def test_decoder_version_changes_cache_keys_and_not_the_run_fingerprint(tmp_path, monkeypatch):
    p3_content = encode_with_pillow(COLOR, icc_profile=P3_PROFILE)
    write_files(
        tmp_path,
        {"p3/a/1.png": p3_content, "p3/a/2.png": p3_content, "srgb/a/1.png": encode_png(COLOR)},
    )

    def get_keys(name):
        source = open_source(tmp_path / name)
        views = source, split_source(source, 1)[1]
        return source.fingerprint, *(create_image_set(view).fingerprint for view in views)

    p3_keys, srgb_keys = get_keys("p3"), get_keys("srgb")
    for module in (validation, decoding):
        monkeypatch.setattr(module, "DECODER_VERSION", 99)
    assert [a == b for a, b in zip(get_keys("p3"), p3_keys, strict=True)] == [True, False, False]
    assert get_keys("srgb") == srgb_keys
    monkeypatch.setattr(validation, "DECODER_VERSION", 100)
    monkeypatch.delattr(validation, "decode_image")
    with pytest.raises(PGuideError):
        get_keys("srgb")


def test_encode_replaces_latents_of_an_earlier_decoder(tmp_path, monkeypatch):
    images = write_files(tmp_path / "images", {"a/1.png": FILES_WITH_METADATA["WhiteIsZero"]})
    reference = write_files(tmp_path / "reference", {"a/1.png": encode_png(GRAY)})
    options = {"image_size": 8, "vae": write_vae(tmp_path / "vae")}
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "DECODER_VERSION", 0)
        patch.setattr(decoding, "decode_image", lambda *_: Image.fromarray(255 - GRAY))
        pguide_jax.encode(images, tmp_path / "stale", **options)
    actual = pguide_jax.encode(images, tmp_path / "stale", **options)
    expected = pguide_jax.encode(reference, tmp_path / "expected", **options)
    assert_trees_equal(open_source(actual)[0], open_source(expected)[0])


@pytest.mark.slow
def test_commands_accept_and_inherit_white_level(
    plain_workdir, plain_model, tmp_path, assert_rejected
):
    contents = {f"{name}/1.png": encode_png(rescale_pixels(GRAY, 4095)) for name in "abc"}
    data = write_files(tmp_path / "data", contents)
    write_files(tmp_path, {"reference.png": encode_png(GRAY)})
    assert_rejected(["evaluate", f"--samples={data}", "--data=mnist_subset"], "--white_level")
    invert_flags = ["invert", f"--model={plain_workdir}", "--labels=0", "--steps=1"]
    ambiguous_flags = [*invert_flags, f"--images={data}/a/1.png", f"--out={tmp_path}/actual.npz"]
    assert_rejected(ambiguous_flags, "--white_level")
    assert main([*ambiguous_flags, "--white_level=4095"]) == 0
    assert (
        main(
            [*invert_flags, f"--images={tmp_path}/reference.png", f"--out={tmp_path}/reference.npz"]
        )
        == 0
    )
    assert_trees_equal(
        *(np.load(tmp_path / name)["noise"] for name in ("actual.npz", "reference.npz"))
    )

    config = create_tiny_config(data, {"data.white_level": 4095}).to_dict()
    spec = plain_model.spec.model_copy(update={"class_names": ("a", "b", "c")})
    fingerprint = open_source(data, white_level=4095).fingerprint
    (tmp_path / "run").mkdir()
    Run(settings=config, data_fingerprint=fingerprint, model=spec).write_json(tmp_path / "run")
    model = pguide_jax.Model(spec, plain_model.weights, directory=tmp_path / "run")
    steered = pguide_jax.steer(model, tmp_path / "steered")
    assert_pixels(open_model_data(steered, None).dataset.train[0]["image"], GRAY)
