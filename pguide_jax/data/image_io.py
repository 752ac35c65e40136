"""Decoding image files, and resizing them to arrays of 8-bit pixels."""

import contextlib
import io
import math
import struct

import numpy as np
import pillow_heif
from jaxtyping import UInt8
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from pguide_jax.config.decoding import DEFAULT_DECODING, Background, DecodeSettings
from pguide_jax.config.image_size import ImageSize, get_sides
from pguide_jax.data.bit_depth import load_8_bit
from pguide_jax.data.color_profiles import convert_to_srgb
from pguide_jax.data.image_report import ImageReport, Trait
from pguide_jax.data.transparency import composite_over, is_invisible_on, read_png_background

pillow_heif.register_heif_opener()
# Editors write XMP of several MB, and Pillow's default for one chunk is 1 MB. Its limit on all the
# chunks of a file, 64 MB, still stops a decompression bomb.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

# Increase it when `decode_image` changes, to invalidate the cached results of earlier versions.
DECODER_VERSION = 2

# The content selects the decoder, but only among these: others, such as EPS, run programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF", "JPEG2000")
_MAX_ASPECT_RATIO = 64

# The transpose that corrects each EXIF orientation. `ImageOps.exif_transpose` also rewrites the
# other tags, and fails on files where those are malformed.
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def get_image_extensions() -> set[str]:
    """Return the lowercase extensions of the files that `decode_image` supports."""
    return {
        extension for extension, name in Image.registered_extensions().items() if name in FORMATS
    }


def decode_image(
    content: bytes,
    settings: DecodeSettings = DEFAULT_DECODING,
    report: ImageReport | None = None,
    *,
    thumbnail: bool = False,
) -> Image.Image:
    """Decode the first frame of an image file.

    Args:
        content: The bytes of the file.
        settings: The white level and background, where the file does not determine them.
        report: Receives the file's properties.
        thumbnail: Decode a JPEG at a reduced size, which is faster and still reads every byte.

    Returns:
        An upright, opaque sRGB image with at most 8 bits a sample.
    """
    try:
        stored = Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(
            "it is not in a supported image format" if content else "it is empty"
        ) from None
    report = report or ImageReport()
    if stored.format in ("JPEG", "MPO"):  # The other frames of an MPO are previews.
        if thumbnail:
            stored.draft(None, (1, 1))
    elif getattr(stored, "is_animated", False):
        report.traits |= Trait.MULTIPLE_FRAMES
    image = load_8_bit(stored, content, settings.white_level, report)
    transpose = None
    with contextlib.suppress(SyntaxError, struct.error):  # Viewers ignore malformed EXIF too.
        transpose = _ORIENTATION_TRANSPOSES.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    image = convert_to_srgb(image, stored.info.get("icc_profile"), report)
    if image.has_transparency_data:
        report.traits |= Trait.HAS_TRANSPARENCY
        image = _remove_transparency(image, stored, content, settings.background, report)
    return image if transpose is None else image.transpose(transpose)


def _remove_transparency(
    image: Image.Image,
    stored: Image.Image,
    content: bytes,
    background: Background | None,
    report: ImageReport,
) -> Image.Image:
    """Composite over `background`; by default over white, or over bKGD if blank on white."""
    if background not in (None, "white"):
        report.traits |= Trait.USES_SETTINGS
    if background is None and is_invisible_on(image, "white"):
        declared_color = read_png_background(stored, content)
        if declared_color and not is_invisible_on(image, declared_color):
            report.traits |= Trait.USES_METADATA
            return composite_over(image, declared_color)
        report.traits |= Trait.INVISIBLE_ON_WHITE
    return composite_over(image, background or "white")


def preprocess_image(
    image: Image.Image, size: ImageSize, channels: int, background: Background | None = None
) -> UInt8[np.ndarray, "h w channels"]:
    """Convert, resize and center-crop an image.

    Args:
        image: An image of any mode and size.
        size: The height and width of the result.
        channels: 1 for grayscale, or 3 for RGB.
        background: The color behind transparent pixels. By default, white.
    """
    image = composite_over(image, background or "white")
    image = image.convert("L" if channels == 1 else "RGB")
    height, width = get_sides(size)
    return np.asarray(_resize_and_crop(image, width, height)).reshape(height, width, channels)


def _resize_and_crop(image: Image.Image, width: int, height: int) -> Image.Image:
    """Follow ADM: box downsampling by 2, bicubic resizing to cover the target, center crop."""
    max_width = _MAX_ASPECT_RATIO * image.height * math.ceil(width / height)
    max_height = _MAX_ASPECT_RATIO * image.width * math.ceil(height / width)
    # Upsampling such an image uncropped could exhaust the memory.
    if image.width > max_width or image.height > max_height:
        image = _crop_center(image, min(image.width, max_width), min(image.height, max_height))
    while image.width >= 2 * width and image.height >= 2 * height:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = max(width / image.width, height / image.height)
    scaled_size = round(image.width * scale), round(image.height * scale)
    return _crop_center(image.resize(scaled_size, Image.Resampling.BICUBIC), width, height)


def _crop_center(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
