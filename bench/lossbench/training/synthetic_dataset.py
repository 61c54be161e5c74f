"""Synthetic log-mel spectrograms of bird calls, their augmentation and MixUp. No audio is used."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from ..spec.arrays import Array

SPECIES, SCORED = 152, 21
MELS, FRAMES = 64, 16
BATCH = 32
MIXUP_PROBABILITY = 0.25
SCORED_BOOST = 2
CALL_FRAMES = 5


class SyntheticDataset:
    """Each species has a call: a few tones that glide. A clip holds one to three of them."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng([seed, 0])
        pitch = rng.uniform(2, MELS - 2, (SPECIES, 3, 1, 1))
        glide = rng.normal(0, 0.4, (SPECIES, 3, 1, 1)) * np.arange(CALL_FRAMES)
        mels = np.arange(MELS)[:, None]
        self.calls = np.exp(-((mels - pitch - glide) ** 2)).sum(1)
        weights = 1 / np.arange(4, SPECIES + 4)  # long tail: a 39:1 frequency ratio
        self.frequencies = weights / weights.sum()
        self.scored = np.isin(np.arange(SPECIES), rng.choice(SPECIES, SCORED, replace=False))
        self._seed = seed

    @property
    def pos_weight(self) -> Array:
        """Per-class weights with mean 1, higher for the scored species."""
        others = SPECIES / (SPECIES + SCORED * SCORED_BOOST)
        return np.where(self.scored, others * (1 + SCORED_BOOST), others)

    def sample_clips(self, rng: Generator, count: int, noise: float) -> tuple[Array, Array]:
        power, labels = np.zeros((count, MELS, FRAMES)), np.zeros((count, SPECIES))
        for clip in range(count):
            for species in rng.choice(SPECIES, rng.choice([1, 1, 2, 3]), p=self.frequencies):
                start = rng.integers(FRAMES - CALL_FRAMES + 1)
                power[clip, :, start : start + CALL_FRAMES] += (
                    rng.uniform(10, 40) * self.calls[species]
                )
                labels[clip, species] = 1
        # Gaussian noise has equal power in every band; pink noise falls as 1/f.
        gaussian, pink = rng.uniform(0, noise, (2, count, 1, 1))
        loudness = gaussian + pink * 8 / np.arange(1, MELS + 1)[:, None]
        return np.log1p(power + loudness * rng.exponential(size=power.shape)), labels

    def iterate_batches(self) -> Iterator[tuple[Array, Array]]:
        rng = np.random.default_rng([self._seed, 1])
        while True:
            clips, labels = self.sample_clips(rng, BATCH, noise=0.5)
            if rng.random() < MIXUP_PROBABILITY:
                mix_ratio, partners = rng.beta(0.5, 0.5), rng.permutation(BATCH)
                clips = mix_ratio * clips + (1 - mix_ratio) * clips[partners]
                labels = mix_ratio * labels + (1 - mix_ratio) * labels[partners]
            yield clips, labels

    def make_validation_set(self) -> tuple[Array, Array]:
        return self.sample_clips(np.random.default_rng([self._seed, 2]), 2048, noise=0.25)
