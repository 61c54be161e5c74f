"""Time the custom losses of docs/recipes.md against their own formulas under torch.compile.

Forward and backward in float32, interleaved, on logits of 8×900×366 with dense labels. The formulas
take a tensor of IoUs, which `lossbench bench --impl` does not generate.
"""

import inspect
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from sigmoid_losses import DefinedLoss

SHAPE, ROUND_COUNT = (8, 900, 366), 30


def load_recipes() -> dict[str, DefinedLoss]:
    page = (Path(__file__).parents[1] / "docs/recipes.md").read_text("utf-8")
    (code,) = (
        each for each in re.findall(r"```python\n(.*?)```", page, re.S) if "@define_loss" in each
    )
    exec(code, namespace := {"__name__": "recipes"})
    return {name: value for name, value in namespace.items() if isinstance(value, DefinedLoss)}


def time_step(loss: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> float:
    inputs[0].grad, start = None, time.perf_counter()
    loss(*inputs).backward()
    return time.perf_counter() - start


def reduce_formula(formula: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
    return formula(*inputs).mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    logits = (2 * torch.randn(SHAPE) - 3).requires_grad_()
    labels, iou = (torch.rand(SHAPE) < 0.01).float(), torch.rand(*SHAPE[:-1], 1)
    print("| loss | first call | time | eager formula | compiled formula |\n|---|---|---|---|---|")
    for name, loss in load_recipes().items():
        inputs = [logits, labels, *([iou] if "iou" in inspect.signature(loss).parameters else [])]
        first_call = time_step(loss, inputs)
        torch.compiler.reset()
        eager = partial(reduce_formula, loss.formula)
        candidates = (loss, eager, torch.compile(eager, fullgraph=True))
        rounds = [[time_step(each, inputs) for each in candidates] for _ in range(ROUND_COUNT)]
        fused, *others = (statistics.median(times) for times in zip(*rounds, strict=True))
        ratios = " | ".join(f"{each / fused:.1f}×" for each in others)
        print(f"| `{name}` | {first_call:.2f} s | {1e3 * fused:.1f} ms | {ratios} |", flush=True)
