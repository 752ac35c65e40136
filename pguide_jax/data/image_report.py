"""The properties of an image file that decoding detects."""

import dataclasses
import enum


class Trait(enum.IntFlag):
    """Properties of an image file. The values are stored in the cache of validated images."""

    USES_METADATA = 1  # A color profile, bit depth, polarity or key color changed its pixels.
    USES_SETTINGS = 2  # `white_level` or `background` changed its pixels.
    INVISIBLE_ON_WHITE = 4
    INVALID_PROFILE = 8
    MULTIPLE_FRAMES = 16
    HAS_CONFIGURED_WHITE = 32  # `white_level` applied to it, possibly with the default value.
    HAS_TRANSPARENCY = 64


@dataclasses.dataclass
class ImageReport:
    """Updated by the stages of `image_io.decode_image`.

    Attributes:
        traits: The properties that were detected.
        max_value: The largest stored integer, if the file has more than 8 bits a sample and
            white was assumed to be 65535. Otherwise 0.
    """

    traits: Trait = Trait(0)  # noqa: RUF009 (a flag is immutable)
    max_value: int = 0
