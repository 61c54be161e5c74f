"""The inputs of a linear head, which computes its logits within the call."""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from .arrays import Array, round_to_dtype
from .cases import Case

SIGLIP_SCALE, SIGLIP_BIAS = 10.0, -10.0  # the paper's initial values


class HeadInputs(NamedTuple):
    """One block of inputs, whose logits are scale · features · weightᵀ + bias."""

    features: Array  # (*, F); for SigLIP, the images
    weight: Array  # (C, F); for SigLIP, the texts
    bias: Array  # (C,); for SigLIP, a scalar
    scale: float = 1.0

    def compute_logits(self, dtype: str) -> Array:
        products = self.features.astype(dtype) @ self.weight.astype(dtype).T
        return np.asarray(self.scale * products + self.bias)


def sample_linear_head(rng: Generator, case: Case, logits: Array) -> HeadInputs:
    """Return inputs whose logits have the shape, and about the mean and variance, of `logits`."""
    assert case.feature_count is not None
    *rows, class_count = logits.shape
    mean, deviation = logits.mean(), logits.std()
    arrays = (
        rng.normal(0, 1, (*rows, case.feature_count)),
        rng.normal(0, deviation / math.sqrt(case.feature_count), (class_count, case.feature_count)),
        rng.normal(mean, deviation / 4, class_count),
    )
    features, weight, bias = (round_to_dtype(array, case.dtype) for array in arrays)
    return HeadInputs(features, weight, bias)


def sample_siglip_head(rng: Generator, case: Case, pair_count: int) -> HeadInputs:
    """Return unit vectors, in which each text is correlated with its image."""
    assert case.feature_count is not None
    raw_images, noise = rng.normal(0, 1, (2, pair_count, case.feature_count))
    images, texts = (
        round_to_dtype(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), case.dtype)
        for vectors in (raw_images, raw_images + noise)
    )
    return HeadInputs(images, texts, np.asarray(SIGLIP_BIAS), SIGLIP_SCALE)
