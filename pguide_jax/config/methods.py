"""The table of guidance methods that `sample`, `sweep`, `tune`, `figures` and `export` read.

To add a method, write its function in `flow/`, call it from `sampling/guidance.py` under an option
of `SampleSettings`, and add a row to `METHODS`.
"""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from pguide_jax.config.sampling import Capabilities, SampleSettings
from pguide_jax.errors import PGuideError


@dataclasses.dataclass(frozen=True)
class GuidanceMethod:
    """A named combination of the options of `SampleSettings`.

    Attributes:
        title: The name in figures.
        scale_names: The guidance scales that it uses. A sweep's curves run along the last one.
        fixed_options: The options that it sets to a constant.
        free_options: The other options that it takes, which `sweep` has a flag for.
        needs_scale: Whether its options have no effect while its scales are 1.
        is_tunable: Whether `tune` accepts it.
        rank: Its position when a command chooses a method, lowest first. A method without a
            rank runs only on request.
    """

    title: str
    scale_names: tuple[str, ...]
    fixed_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    free_options: tuple[str, ...] = ()
    needs_scale: bool = True
    is_tunable: bool = False
    rank: int | None = None

    @property
    def is_basic(self) -> bool:
        """Whether it is one scale, with no option that changes the default behavior."""
        return len(self.scale_names) == 1 and not (self.fixed_options or self.free_options)

    @property
    def is_dual_pass(self) -> bool:
        """Whether a guided step takes two passes of velocity networks."""
        return not {"w_cfg", "w_auto"}.isdisjoint(self.scale_names)


# The first row with exactly one given scale is the method that a sweep of that scale implies.
METHODS = {
    "pguide": GuidanceMethod("P-Guide", ("w",), is_tunable=True, rank=2),
    "mean_only": GuidanceMethod("Mean-only", ("w",), {"mean_only": True}),
    "distribution_level": GuidanceMethod(
        "Distribution-level", ("w",), {"distribution_level": True}
    ),
    "label_free": GuidanceMethod("Label-free", ("w",), {"label_free": True}, needs_scale=False),
    "cfg": GuidanceMethod("CFG", ("w_cfg",), is_tunable=True, rank=4),
    "interval_cfg": GuidanceMethod(
        "Interval CFG", ("w_cfg",), free_options=("cfg_interval",), is_tunable=True, rank=5
    ),
    "cfg_zero_star": GuidanceMethod("CFG-Zero*", ("w_cfg",), {"cfg_zero_star": True}),
    "classifier": GuidanceMethod(
        "Classifier guidance", ("w_classifier",), free_options=("classifier_base",)
    ),
    "autoguidance": GuidanceMethod("Autoguidance", ("w_auto",), is_tunable=True, rank=3),
    "joint": GuidanceMethod("P-Guide with CFG", ("w", "w_cfg"), is_tunable=True),
    "distilled": GuidanceMethod("Distilled", ("w_distill",), is_tunable=True, rank=1),
    "steered_distilled": GuidanceMethod(
        "Steered and distilled", ("w", "w_distill"), is_tunable=True, rank=0
    ),
    "unguided": GuidanceMethod("Unguided", (), is_tunable=True, rank=6),
}

if TYPE_CHECKING:
    MethodName = str
    TunableMethodName = str
else:
    MethodName = Literal[*METHODS]
    TunableMethodName = Literal[*(name for name, row in METHODS.items() if row.is_tunable)]


def list_ranked_methods() -> list[MethodName]:
    """Return the names of the methods that a command may choose, in order of preference."""
    ranks = {name: method.rank for name, method in METHODS.items() if method.rank is not None}
    return sorted(ranks, key=ranks.__getitem__)


def get_method_for_scale(scale_name: str) -> MethodName:
    """Return the name of the method that a sweep of `scale_name` implies."""
    return next(name for name, method in METHODS.items() if method.scale_names == (scale_name,))


def get_required_scales() -> dict[str, str]:
    """Map each option that only modifies how a scale acts to the name of that scale."""
    return {
        option: method.scale_names[-1]
        for method in METHODS.values()
        if method.needs_scale
        for option in (*method.fixed_options, *method.free_options)
    }


def get_active_scale(scale_name: str, capabilities: Capabilities) -> float:
    """Return a value of a scale that enables its method, if a model's `capabilities` allow it."""
    if scale_name == "w_distill" and capabilities.max_w_distill > 1:
        return capabilities.max_w_distill
    return 2.0


def find_incompatibility(
    method_name: MethodName, capabilities: Capabilities, **options: Any
) -> str | None:
    """Return why a model with `capabilities` cannot use a method, or None if it can.

    Args:
        method_name: A key of `METHODS`.
        capabilities: Those of the model.
        **options: Other fields of `SampleSettings` to use with the method, such as `solver`.
    """
    method = METHODS[method_name]
    scales = {name: get_active_scale(name, capabilities) for name in method.scale_names}
    settings = SampleSettings.model_validate({**options, **scales, **method.fixed_options})
    try:
        settings.check_compatibility(capabilities)
    except PGuideError as error:
        reason = str(error)
        for name, value in scales.items():  # The user did not choose these values.
            reason = reason.replace(f"{name}={value:g} ", f"{name} ")
        return reason
    return None


def list_basic_methods(capabilities: Capabilities, solver: str) -> list[GuidanceMethod]:
    """Return the single-scale methods that a model can use with `solver`, best first."""
    options = {"solver": solver, "w_distill": capabilities.min_w_distill}
    return [
        METHODS[name]
        for name in list_ranked_methods()
        if METHODS[name].is_basic and find_incompatibility(name, capabilities, **options) is None
    ]
