"""Loading an image file at 8 bits a sample, regardless of its stored bit depth."""

import io
import re
import sys

import numpy as np
from jaxtyping import Shaped, UInt8, UInt16
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

from pguide_jax.config.decoding import format_setting
from pguide_jax.data.image_report import ImageReport, Trait
from pguide_jax.data.png_chunks import find_chunk

MAX_UINT16 = 2**16 - 1
_WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation
_SEPARATE_PLANES = 2  # a value of TIFF's PlanarConfiguration
_MIN_USABLE_HIGH_BYTE = 64
# Pillow's raw modes for 16-bit color end in the byte order: big, little or native. A TIFF
# with a plane for each channel starts with a tile of red.
_COLOR_RAW_MODE = re.compile(r"(RGB[AX]?|LA|R);16([BLN])")
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

Samples = Shaped[np.ndarray, "h w c"]


def load_8_bit(
    image: ImageFile.ImageFile, content: bytes, white_level: int | None, report: ImageReport
) -> Image.Image:
    """Load `image`, and scale samples of more than 8 bits so that white is 255.

    Args:
        image: The opened file, which must not be loaded yet.
        content: The bytes of that file.
        white_level: The stored value of white, for a file that declares none.
        report: Receives the traits and the maximum value.

    Returns:
        An image with at most 8 bits a sample.

    Raises:
        ValueError: The samples do not lie between 0 and white.
    """
    # Pillow scales the maxval of a PGM file to 65535.
    is_wide_pgm = (image.format, image.mode) == ("PPM", "I")
    is_prescaled = is_wide_pgm and _get_ppm_max_value(image) != MAX_UINT16
    samples = _load_wide_samples(image, content)
    if samples is None:
        return image
    color, alpha = np.split(samples, [3 if samples.shape[-1] > 2 else 1], axis=-1)
    min_value, max_value = color.min(), color.max()

    default_white = 1 if image.mode == "F" else MAX_UINT16
    is_normalized = is_prescaled or (image.mode == "F" and max_value <= 1)
    white = default_white if is_normalized else _get_declared_white(image, content, color)
    if white is not None:
        if white != default_white:
            report.traits |= Trait.USES_METADATA
    elif white_level is not None:
        white = white_level
        report.traits |= Trait.HAS_CONFIGURED_WHITE
        if white != default_white:
            report.traits |= Trait.USES_SETTINGS
    else:
        white = default_white
        report.max_value = int(max_value) if 0 < max_value <= white else 0
    if not (min_value >= 0 and max_value <= white):
        if min_value >= 0:
            hint = f"set the value of white with {format_setting('white_level', 'N')}"
        else:
            hint = "save it without negative or NaN values"
        raise ValueError(
            f"its values range from {min_value} to {max_value}, not 0 to {white}; {hint}"
        )

    key_color = image.info.get("transparency")
    if image.mode in ("RGB", "RGBA") and white == MAX_UINT16 and key_color is None:
        return image
    pixels = _scale_to_uint8(color, white)
    if _get_tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        report.traits |= Trait.USES_METADATA
        pixels = 255 - pixels  # Pillow inverts only up to 8 bits.
    if key_color is not None:
        report.traits |= Trait.USES_METADATA
        alpha = np.where((color != key_color).any(axis=-1, keepdims=True), white, 0)
    if alpha.size:
        opaque_level = white if alpha.max() <= white else MAX_UINT16
        pixels = np.dstack([pixels, _scale_to_uint8(alpha, opaque_level)])
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _scale_to_uint8(samples: Samples, white: int) -> UInt8[np.ndarray, "h w c"]:
    return (samples * (255 / white)).round().astype(np.uint8)


def _load_wide_samples(image: ImageFile.ImageFile, content: bytes) -> Samples | None:
    """Load `image`, and return its samples at full precision if they have more than 8 bits."""
    tiles = list(image.tile)  # Loading clears them.
    is_16_bit_ppm = image.format == "PPM" and _get_ppm_max_value(image) == MAX_UINT16
    image.load()
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    if is_16_bit_ppm and tiles[0].codec_name == "ppm":
        shape = image.height, image.width, 3
        return np.ndarray(shape, ">u2", content, tiles[0].offset)
    if image.format in ("PNG", "TIFF") and _COLOR_RAW_MODE.fullmatch(_get_raw_mode(tiles[0])):
        return _read_16_bit_color(image, content)
    return None


def _read_16_bit_color(image: Image.Image, content: bytes) -> UInt16[np.ndarray, "h w c"]:
    """Pillow keeps each sample's high byte; decoding in the opposite byte order gives the low."""
    second_pass = Image.open(io.BytesIO(content), formats=[str(image.format)])
    first_tile = second_pass.tile[0]
    if _get_raw_mode(first_tile) == "LA;16B":
        # It has no opposite raw mode, but its four bytes fit an RGBA pixel unchanged.
        second_pass.tile = [first_tile._replace(args="RGBA")]
        return np.asarray(second_pass).view(">u2")
    high_bytes = np.asarray(image, np.uint16)
    is_planar = _get_tiff_tag(image, ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    if is_planar and first_tile.codec_name == "libtiff":  # That decoder ignores the raw mode.
        if high_bytes[..., :3].max() < _MIN_USABLE_HIGH_BYTE:
            raise ValueError(
                "its values are small, and the low bytes of compressed 16-bit planes cannot be "
                "read; save it uncompressed or interleaved"
            )
        return high_bytes << 8 | high_bytes
    second_pass.tile = list(map(_swap_byte_order, second_pass.tile))
    return high_bytes << 8 | np.asarray(second_pass)


def _swap_byte_order(tile: ImageFile._Tile) -> ImageFile._Tile:
    raw_mode = _get_raw_mode(tile)
    swapped = raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]
    return tile._replace(
        args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
    )


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _get_ppm_max_value(image: ImageFile.ImageFile) -> int | None:
    """Return the header's maxval, if it is 65535 or Pillow has to scale by it."""
    arguments = image.tile[0].args
    if arguments == "I;16B":
        return MAX_UINT16
    return arguments[-1] if isinstance(arguments, tuple) else None


def _get_tiff_tag(image: Image.Image, tag: int) -> float | None:
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return None
    value = image.tag_v2.get(tag)
    return max(value) if isinstance(value, tuple) else value


def _get_declared_white(image: Image.Image, content: bytes, color: Samples) -> int | None:
    """Return the value of white according to the file's metadata, if that determines it."""
    if image.format == "PNG":
        bit_count = next(iter(find_chunk(content, b"sBIT")), 16)
        if not 0 < bit_count < 16:
            return None
        # The standard scales samples to 16 bits, which leaves at most 1 in the unused low bits of
        # values this small. Some cameras' software stores them unscaled.
        is_unscaled = color.max() < 2**bit_count and (color % 2 ** (16 - bit_count) > 1).any()
        return 2**bit_count - 1 if is_unscaled else MAX_UINT16
    if _get_tiff_tag(image, ExifTags.Base.BitsPerSample) == 12:
        return 2**12 - 1
    # Some writers store the image's own maximum in these tags, which is not the white level.
    for tag in (ExifTags.Base.MaxSampleValue, ExifTags.Base.SMaxSampleValue):
        limit = _get_tiff_tag(image, tag)
        if limit in (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1) and color.max() <= limit:
            return int(limit)
    return None
