"""The interface of a training objective."""

import abc
from typing import ClassVar

from jaxtyping import Array, Float, PRNGKeyArray, PyTree


class Objective(abc.ABC):
    """A loss, split into a random part and a deterministic, differentiable part.

    The training step calls `sample_inputs` once for the full batch and `compute_loss` once for
    each microbatch, so the random streams do not depend on the microbatch size.

    Attributes:
        needs_forward_mode: Whether `compute_loss` takes forward-mode derivatives of a network, as
            `jax.jvp` does. The fast kernels have no forward-mode rules, so the training step then
            disables them.
    """

    needs_forward_mode: ClassVar[bool] = False

    @abc.abstractmethod
    def sample_inputs(self, frozen: PyTree, batch: PyTree, key: PRNGKeyArray) -> PyTree:
        """Sample every random input of the loss.

        Args:
            frozen: The stage's arrays that are not trained, such as a prior or a teacher.
            batch: The next item of the stage's batch iterator.
            key: The random key of this training step.

        Returns:
            Arrays whose leading axis has one entry for each example.
        """

    @abc.abstractmethod
    def compute_loss(self, params: PyTree, frozen: PyTree, inputs: PyTree) -> Float[Array, ""]:
        """Return the scalar loss, which must be a mean over the examples in `inputs`.

        Args:
            params: The parameters that are trained.
            frozen: As in `sample_inputs`.
            inputs: The result of `sample_inputs`, or a microbatch of it.
        """
