"""A small residual network over time, with mel bands as channels, GeM pooling and a linear head."""

from collections.abc import Sequence

import numpy as np

from ..spec.arrays import Array
from ..worker.frameworks import Adapter, Tensor
from .synthetic_dataset import MELS, SPECIES

WIDTH, BOTTLENECK = 96, 16
GEM_POWER, GEM_FLOOR = 3, 1e-6

# Head initializations: the weights' standard deviation, and the bias.
HEADS = {"prior": (0.05, -4.6), "zero": (0.0, 0.0), "confident": (0.05, -40.0)}


def initialize_weights(seed: int, head: str) -> list[Array]:
    rng = np.random.default_rng([seed, 3])
    std, bias = HEADS[head]

    def sample_kernel(outputs: int, inputs: int) -> Array:
        return rng.normal(0, (3 * inputs) ** -0.5, (outputs, inputs, 3))

    return [
        sample_kernel(WIDTH, MELS),
        np.zeros((WIDTH, 1)),
        sample_kernel(BOTTLENECK, WIDTH),
        sample_kernel(WIDTH, BOTTLENECK),
        rng.normal(0, std, (WIDTH, SPECIES)),
        np.full(SPECIES, bias),
    ]


def compute_logits(adapter: Adapter, weights: Sequence[Tensor], clips: Tensor) -> Tensor:
    stem, stem_bias, narrow, widen, head, bias = weights
    features = adapter.relu(adapter.convolve(clips, stem) + stem_bias)
    residual = adapter.convolve(adapter.relu(adapter.convolve(features, narrow)), widen)
    features = adapter.relu(features + residual)
    # Paddle's pow would round the exponent 1/3 to float32.
    cubes = features * features * features
    pooled = ((cubes.mean(-1) + GEM_FLOOR).log() / GEM_POWER).exp()
    return pooled @ head + bias
