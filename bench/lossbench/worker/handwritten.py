"""Typical handwritten losses, for frameworks that have no such function.

The same code runs in both frameworks, with `F` the framework's functional module. Each function is
self-contained, because its source is copied into reproducers.
"""

from typing import Any


def soft_margin(F: Any, x: Any, y: Any, reduction: str, **weights: Any) -> Any:
    loss = F.binary_cross_entropy_with_logits(x, y, reduction="none", **weights)
    if reduction == "mean":
        return loss.mean()
    return loss.mean(-1).sum() if reduction == "sum" else loss.mean(-1)


def focal(
    F: Any, x: Any, y: Any, alpha: float, gamma: float, reduction: str, **weights: Any
) -> Any:
    p = F.sigmoid(x)
    hit = p * y + (1 - p) * (1 - y)
    loss = (
        F.binary_cross_entropy_with_logits(x, y, reduction="none", **weights) * (1 - hit) ** gamma
    )
    if hasattr(alpha, "shape") or alpha >= 0:
        loss = (alpha * y + (1 - alpha) * (1 - y)) * loss
    return loss if reduction == "none" else getattr(loss, reduction)()


def bce_focal(
    F: Any, x: Any, y: Any, alpha: float, gamma: float, reduction: str, **weights: Any
) -> Any:
    p = F.sigmoid(x)
    bce = F.binary_cross_entropy_with_logits(x, y, reduction="none", **weights)
    loss = (alpha * y * (1 - p) ** gamma + (1 - y) * p**gamma) * bce
    return loss if reduction == "none" else getattr(loss, reduction)()


def asymmetric(
    F: Any, x: Any, y: Any, gamma_pos: float, gamma_neg: float, clip: float, detach_focus: bool,
    reduction: str, weight: Any = None, pos_weight: Any = None,
) -> Any:  # fmt: skip
    p = F.sigmoid(x)
    q = (1 - p + clip).clip(max=1)
    easy_positive, easy_negative = (p.detach(), q.detach()) if detach_focus else (p, q)
    positive = y * (1 - easy_positive) ** gamma_pos * p.clip(min=1e-8).log()
    negative = (1 - y) * (1 - easy_negative) ** gamma_neg * q.clip(min=1e-8).log()
    loss = -((positive if pos_weight is None else pos_weight * positive) + negative)
    loss = loss if weight is None else weight * loss
    return loss if reduction == "none" else getattr(loss, reduction)()


def varifocal(
    F: Any, x: Any, y: Any, alpha: float, gamma: float, detach_focus: bool, reduction: str,
    **weights: Any,
) -> Any:  # fmt: skip
    positive = y.sign()
    focus = y * positive + alpha * F.sigmoid(x) ** gamma * (1 - positive)
    bce = F.binary_cross_entropy_with_logits(x, y, reduction="none", **weights)
    loss = (focus.detach() if detach_focus else focus) * bce
    return loss if reduction == "none" else getattr(loss, reduction)()


def quality_focal(F: Any, x: Any, y: Any, gamma: float, reduction: str, **weights: Any) -> Any:
    bce = F.binary_cross_entropy_with_logits(x, y, reduction="none", **weights)
    loss = (y - F.sigmoid(x)).abs() ** gamma * bce
    return loss if reduction == "none" else getattr(loss, reduction)()


def dice(
    F: Any, x: Any, y: Any, smooth: float, reduction: str, dim: list[int], weight: Any = None
) -> Any:
    """`weight` is 0 for an ignored element, whose label must be 0, and otherwise 1."""
    p = F.sigmoid(x) if weight is None else F.sigmoid(x) * weight
    loss = 1 - (2 * (p * y).sum(dim) + smooth) / (p.sum(dim) + y.sum(dim) + smooth)
    return loss if reduction == "none" else getattr(loss, reduction)()


def tversky(
    F: Any, x: Any, y: Any, alpha: float, beta: float, smooth: float, reduction: str,
    dim: list[int], weight: Any = None,
) -> Any:  # fmt: skip
    """`weight` is as for `dice`."""
    p = F.sigmoid(x) if weight is None else F.sigmoid(x) * weight
    overlap = (p * y).sum(dim)
    errors = alpha * (p.sum(dim) - overlap) + beta * (y.sum(dim) - overlap)
    loss = 1 - (overlap + smooth) / (overlap + errors + smooth)
    return loss if reduction == "none" else getattr(loss, reduction)()
