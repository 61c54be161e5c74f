"""Time the host's part of a call on the CUDA path, against a fake driver that does nothing.

It needs Torch and Triton, and no GPU. A real driver adds a few microseconds to each launch.
"""

import sys
import timeit
from functools import partial
from pathlib import Path

import torch

import sigmoid_losses.torch as losses
from sigmoid_losses.runtime import executor

sys.path.append(str(Path(__file__).parents[1] / "tests/cuda"))


def run_forward(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return losses.binary_cross_entropy_with_logits(logits, labels, backend="fused")


def run_both_passes(logits: torch.Tensor, labels: torch.Tensor) -> None:
    logits.grad = None
    run_forward(logits, labels).backward()


if __name__ == "__main__":
    from fake_driver import FakeDriver

    driver = FakeDriver()
    driver.runs, executor.verify_kernel = False, lambda *_: None
    driver.install_patches(setattr, losses.adapter)
    for shape in ((32, 152), (256, 1000)):
        inputs = torch.zeros(shape, requires_grad=True), torch.zeros(shape)
        forward, both = (
            min(timeit.repeat(partial(function, *inputs), number=200, repeat=30)) / 200
            for function in (run_forward, run_both_passes)
        )
        print(f"{shape}: forward {1e6 * forward:.1f} µs, with backward {1e6 * both:.1f} µs")
