"""The size of images: one side length, or a height and a width."""

from collections.abc import Sequence
from typing import Annotated

import pydantic

MAX_IMAGE_SIDE = 1024

# A square size is always one integer, because that is an input of stored fingerprints.
ImageSize = int | tuple[int, int]


def get_image_size(shape: Sequence[int]) -> ImageSize:
    """Return the size of images whose `shape` starts with their height and width."""
    return shape[0] if len(set(shape[:2])) == 1 else (shape[0], shape[1])


def get_sides(size: ImageSize) -> tuple[int, int]:
    """Return the height and the width of `size`."""
    return (size, size) if isinstance(size, int) else size


_SIDES = pydantic.TypeAdapter(
    Annotated[
        list[Annotated[int, pydantic.Field(ge=1, le=MAX_IMAGE_SIDE)]],
        pydantic.Field(min_length=1, max_length=2),
    ]
)


def _parse_image_size(value: object) -> ImageSize:
    sides = value.strip("()[]").split(",") if isinstance(value, str) else value
    try:
        return get_image_size(
            _SIDES.validate_python(sides if isinstance(sides, list | tuple) else [sides])
        )
    except pydantic.ValidationError:
        raise ValueError(
            f"image_size is {value!r}, but it must be SIDE or HEIGHT,WIDTH, with integers from 1 "
            f"to {MAX_IMAGE_SIDE}"
        ) from None


ImageSizeSetting = Annotated[ImageSize, pydantic.BeforeValidator(_parse_image_size)]
