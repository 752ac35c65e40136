"""How to interpret data files whose meaning is ambiguous."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from pguide_jax.config.schema import Schema

Background = Literal["white", "grey", "black"]


def _join_names(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


class DecodeSettings(Schema):
    """The base class of the settings of each command that reads data.

    A field that is None is inferred from the files.
    """

    white_level: int | None = Field(
        default=None,
        ge=1,
        lt=2**32,
        description="The value of white in images of more than 8 bits that declare none, such as "
        "4095",
    )
    background: Background | None = Field(
        default=None, description="The color behind transparent pixels"
    )
    fourth_channel: Literal["alpha", "ignore"] | None = Field(
        default=None, description="The meaning of the fourth channel of an .npz"
    )
    first_label: Literal[0, 1] | None = Field(
        default=None, description="The label of the first class, where an .npz fits both values"
    )
    label_source: str | None = Field(
        default=None,
        description="Where the labels are: directories, unlabeled, or the path of a label file "
        "relative to the source",
    )
    label_column: str | None = Field(default=None, description="The column of the labels")
    image_column: str | None = Field(
        default=None, description="The column of the images or of their file names"
    )
    condition_columns: Annotated[str, BeforeValidator(_join_names)] | None = Field(
        default=None,
        description="The columns that form a vector to condition on, as in age,attr_*; "
        "'' ignores any vectors",
    )

    def resolve_decoding(self, defaults: DecodeSettings | None = None) -> DecodeSettings:
        """Return only the fields of this base class, taking those that are None from `defaults`."""
        names = set(DecodeSettings.model_fields)
        values = defaults.model_dump(include=names) if defaults else {}
        return DecodeSettings(**values | self.model_dump(include=names, exclude_none=True))


DEFAULT_DECODING = DecodeSettings()


def format_setting(name: str, value: object) -> str:
    """Return the flags that set the field `name` to `value`, for an error message."""
    return f"--config.data.{name}={value} (--{name}={value} in commands other than train)"
