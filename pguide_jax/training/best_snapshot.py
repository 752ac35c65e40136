"""The snapshot with the lowest error so far, which `WORKDIR/best` refers to."""

import functools
import math
from collections.abc import Callable

from pguide_jax.config.architectures import CustomArchitecture
from pguide_jax.errors import PGuideError
from pguide_jax.io.atomic import resolve_backup_path
from pguide_jax.storage.export import StoredModel, Weights, read_export, update_export
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.workdir import Workdir


class BestSnapshot:
    """Keeps the weights with the lowest error as an export in `workdir.best_directory`.

    A snapshot from before a resume is measured again, because the settings of the measurement can
    change on resume.

    Args:
        workdir: The locked workdir.
        spec: The model that is trained.
        compute_error: Returns the error of stored weights, as it is passed to `update`.
    """

    def __init__(
        self, workdir: Workdir, spec: ModelSpec, compute_error: Callable[[Weights], float]
    ) -> None:
        self._directory, self._compute_error = workdir.best_directory, compute_error
        architecture = spec.architecture
        self._network = (
            architecture.module if isinstance(architecture, CustomArchitecture) else None
        )

    @functools.cached_property
    def error(self) -> float:
        """The error of the snapshot, or infinity if it is absent, corrupt or diverges."""
        try:
            return self._compute_error(self.read_model().weights)
        except PGuideError:
            return math.inf

    def read_model(self) -> StoredModel:
        """Read the snapshot."""
        return read_export(resolve_backup_path(self._directory), self._network)

    def save_if_better(self, model: StoredModel, error: float) -> None:
        """Replace the snapshot with `model` if `error` is lower than its error."""
        if error < self.error:
            update_export(self._directory, model)
            self.error = error
