"""Time the CUDA kernels at several tile sizes, as a share of a copy's bandwidth.

The sizes in use are at the top of `tiles.py`. Each candidate has its own process: all compile
concurrently, and then they are timed one after the other. On a GPU a step is replayed from a CUDA
graph, so its time excludes the host's.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple


class Candidate(NamedTuple):
    warp_count: int
    bytes_per_thread: int
    max_partials: int


CANDIDATES = [
    Candidate(*values)
    for values in (
        (4, 64, 8192), (4, 64, 4096), (4, 64, 2048), (4, 64, 16384), (4, 32, 8192), (4, 128, 8192),
        (2, 64, 8192), (2, 128, 8192), (8, 64, 4096), (1, 64, 16384), (1, 128, 16384),
    )
]  # fmt: skip
COLUMNS = ("BCE, float32", "BCE", "focal", "focal with Indices", "Dice with focal")


def measure_candidate(candidate: Candidate, device: str, shape: list[int]) -> str:
    import torch
    from torch.utils.benchmark import Timer

    import sigmoid_losses.torch as losses
    from sigmoid_losses.backends.cuda import tiles

    tiles.WARP_COUNT, tiles.BYTES_PER_THREAD, tiles.MAX_PARTIALS = candidate
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    y, target = (torch.rand_like(x) < 0.1).bfloat16(), torch.empty_like(x)
    indices = losses.Indices(torch.randint(shape[-1], shape[:-1], device=device))

    def make_step(
        loss: Callable[..., torch.Tensor], logits: torch.Tensor, labels: object, **keywords: str
    ) -> Callable[[], object]:
        logits = logits.detach().requires_grad_()
        return lambda: torch.autograd.grad(
            loss(logits, labels, backend="fused", **keywords), logits
        )

    def capture_step(step: Callable[[], object]) -> Callable[[], object]:
        if device == "cpu":
            step()
            return step
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            step()
        return graph.replay

    # Each step, and the bytes that it must move as a multiple of those of `x`.
    steps = [
        (lambda: torch.neg(y, out=target), 2),
        (make_step(losses.binary_cross_entropy_with_logits, x.float(), y.float()), 6),
        (make_step(losses.binary_cross_entropy_with_logits, x, y), 3),
        (make_step(losses.sigmoid_focal_loss, x, y, reduction="mean"), 3),
        (make_step(losses.sigmoid_focal_loss, x, indices, reduction="mean"), 2),
        (make_step(losses.dice_focal_loss, x.view(16, -1), y.view(16, -1)), 5),
    ]
    if device != "cpu":
        torch.cuda.synchronize()
    replays = [capture_step(step) for step, _ in steps]
    print("ready", flush=True)
    sys.stdin.readline()
    times = [
        Timer("step()", globals={"step": each}).blocked_autorange(min_run_time=0.1).median
        for each in replays
    ]
    copy_rate, *rates = (size / seconds for (_, size), seconds in zip(steps, times, strict=True))
    return " | ".join(
        f"{1e6 * t:.0f} µs, {rate / copy_rate:.0%}"
        for t, rate in zip(times[1:], rates, strict=True)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="65536x1024")
    parser.add_argument("--candidate", type=int, nargs=3, help="time only this one")
    options = parser.parse_args()
    if options.candidate:
        shape = [*map(int, options.shape.split("x"))]
        print(measure_candidate(Candidate(*options.candidate), options.device, shape))
        return 0
    candidates = CANDIDATES[:1] if options.device == "cpu" else CANDIDATES
    processes = [
        subprocess.Popen(
            [sys.executable, *sys.argv, "--candidate", *map(str, candidate)],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )
        for candidate in candidates
    ]  # fmt: skip
    for process in processes:
        assert process.stdout is not None
        process.stdout.readline()
    print("| warps, bytes per thread, partial sums |", " | ".join(COLUMNS), "|")
    print("|" + "---|" * (len(COLUMNS) + 1))
    for candidate, process in zip(candidates, processes, strict=True):
        row = process.communicate()[0].strip() or "failed"
        print("|", ", ".join(map(str, candidate)), "|", row, "|", flush=True)
    return max(abs(process.returncode) for process in processes)


if __name__ == "__main__":
    sys.exit(main())
