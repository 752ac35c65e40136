"""Reversal of a network's time direction, for projects in which t = 0 is the data."""

import jax
import numpy as np
from jaxtyping import PyTree

from pguide_jax.models.embeddings import compute_frequencies


def reverse_time(params: PyTree) -> None:
    """Turn v(x, t) into −v(x, 1 − t) in place, so that an import needs no special case later.

    The features of 1 − t are a linear map of those of t, which the first dense layer absorbs:

        cos f(1 − t) = cos f·cos ft + sin f·sin ft,    sin f(1 − t) = sin f·cos ft − cos f·sin ft
    """
    hidden = params["time"]["hidden"]
    cos_kernel, sin_kernel = np.split(hidden["kernel"], 2)
    f = compute_frequencies(len(cos_kernel))[:, None]
    rotated = (
        np.cos(f) * cos_kernel + np.sin(f) * sin_kernel,
        np.sin(f) * cos_kernel - np.cos(f) * sin_kernel,
    )
    hidden["kernel"] = np.concatenate(rotated, dtype=np.float32)
    output_layer = "out" if "out" in params else "conv_out"
    params[output_layer] = jax.tree.map(np.negative, params[output_layer])
