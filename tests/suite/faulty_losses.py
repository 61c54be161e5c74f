"""Focal losses with one injected bug each, two correct ones, and some other conventions."""

import torch
import torch.nn.functional as F


def apply_reduction(loss, reduction):
    return loss if reduction == "none" else getattr(loss, reduction)()


def bce(x, y):
    return -y * F.logsigmoid(x) - (1 - y) * F.logsigmoid(-x)


def compute_focal_terms(
    x, y, positives=0.25, negatives=0.75, gamma=2, error_probability=None, entropy=bce
):
    error_probability = (
        y * torch.sigmoid(-x) + (1 - y) * torch.sigmoid(x)
        if error_probability is None
        else error_probability
    )
    return (positives * y + negatives * (1 - y)) * error_probability**gamma * entropy(x, y)


def with_gradient(x, change):
    x = x * 1
    if x.requires_grad:
        x.register_hook(change)
    return x


def right_in_float64(x, y, reduction):
    return apply_reduction(compute_focal_terms(x.double(), y.double()), reduction).to(x.dtype)


class RightAsModule(torch.nn.Module):
    def __init__(self, alpha=0.25, gamma=2, reduction="mean"):
        super().__init__()
        self.alpha, self.gamma, self.reduction = alpha, gamma, reduction

    def forward(self, x, y):
        loss = compute_focal_terms(x, y, self.alpha, 1 - self.alpha, self.gamma)
        return {"FocalLoss": apply_reduction(loss, self.reduction)}


def wrong_at_zero(x, y, reduction):
    def entropy(x, y):
        return x.relu() - x * y + torch.log1p(torch.exp(-x.abs()))

    return apply_reduction(compute_focal_terms(x, y, entropy=entropy), reduction)


def one_minus_p(x, y, reduction):
    p = torch.sigmoid(x)
    return apply_reduction(
        compute_focal_terms(x, y, error_probability=y * (1 - p) + (1 - y) * p), reduction
    )


def log_of_sigmoid(x, y, reduction):
    p = torch.sigmoid(x)
    return apply_reduction(
        compute_focal_terms(x, y, entropy=lambda x, y: -y * p.log() - (1 - y) * (1 - p).log()),
        reduction,
    )


def clamped_logits(x, y, reduction):
    return apply_reduction(compute_focal_terms(x.clamp(-16, 16), y), reduction)


def float16_accumulator(x, y, reduction):
    loss = compute_focal_terms(x, y)
    return loss if reduction == "none" else apply_reduction(loss.half(), reduction).float()


def running_sum(x, y, reduction):
    loss = compute_focal_terms(x, y)
    if reduction == "none" or x.requires_grad or not loss.numel():
        return apply_reduction(loss, reduction)
    total = torch.tensor(loss.numpy().cumsum(dtype="float32")[-1])
    return total / (loss.numel() if reduction == "mean" else 1)


def swapped_alpha(x, y, reduction):
    return apply_reduction(compute_focal_terms(x, y, 0.75, 0.25), reduction)


def detached_factor(x, y, reduction):
    error_probability = y * torch.sigmoid(-x) + (1 - y) * torch.sigmoid(x)
    return apply_reduction(
        compute_focal_terms(x, y, error_probability=error_probability.detach()), reduction
    )


def dropped_last_block(x, y, reduction):
    size = x.numel()
    kept = torch.arange(size) < (size // 1024 * 1024 or size)
    return apply_reduction(compute_focal_terms(x, y) * kept.reshape(x.shape), reduction)


def ignored_upstream(x, y, reduction):
    return with_gradient(apply_reduction(compute_focal_terms(x, y), reduction), torch.ones_like)


def first_upstream_only(x, y, reduction):
    loss = apply_reduction(compute_focal_terms(x, y), reduction)
    return with_gradient(loss, lambda g: g.flatten()[0].expand(g.shape) if g.numel() else g)


def zero_gradient_under_a_large_mean(x, y, reduction):
    large = reduction == "mean" and x.numel() > 50_000
    return apply_reduction(
        compute_focal_terms(with_gradient(x, lambda g: g * (not large)), y), reduction
    )


def float16_gradient(x, y, reduction):
    return apply_reduction(
        compute_focal_terms(with_gradient(x, lambda g: g.half().float()), y), reduction
    )


def rounded_labels(x, y, reduction):
    return apply_reduction(compute_focal_terms(x, y.round()), reduction)


def swallowed_nan(x, y, reduction):
    return apply_reduction(compute_focal_terms(torch.where(x.isnan(), 0, x), y), reduction)


def assumed_contiguous(x, y, reduction):
    y = y.as_strided(y.shape, torch.empty(y.shape).stride())
    return apply_reduction(compute_focal_terms(x, y), reduction)


def mean_of_rows(x, y, reduction):
    loss = compute_focal_terms(x, y)
    return loss.sum() / max(len(x), 1) if reduction == "mean" else apply_reduction(loss, reduction)


def slightly_wrong_gamma(x, y, reduction):
    return apply_reduction(compute_focal_terms(x, y, gamma=2.001), reduction)


# Conventions; none takes a reduction.


def summed(x, y):
    return compute_focal_terms(x, y).sum()


def alpha_on_both(x, y):
    return compute_focal_terms(x, y, 0.25, 0.25).mean()


def no_alpha(x, y):
    return compute_focal_terms(x, y, 1, 1).mean()


def other_alpha_and_gamma(x, y):
    return compute_focal_terms(x, y, 0.4, 0.6, 1.7).mean()


def tripled(x, y):
    return 3.3 * compute_focal_terms(x, y).mean()


def sigmoid_twice(x, y):
    return compute_focal_terms(x.sigmoid(), y).mean()


def split(x, y):
    p = x.sigmoid()
    return (-0.25 * y * (1 - p) ** 2 * p.log() - 0.75 * (1 - y) * p**2 * (1 - p).log()).mean()


def birdclef(x, y):
    p = x.sigmoid()
    return ((0.25 * y * (1 - p) ** 2 + (1 - y) * p**2) * bce(x, y)).mean()


def threshold(x, y):
    p = x.sigmoid()
    return (torch.where(y >= 0.5, 0.25 * (1 - p) ** 2, p**2) * bce(x, y)).mean()


def exp_of_bce(x, y):
    return compute_focal_terms(x, y, error_probability=1 - torch.exp(-bce(x, y))).mean()


def plain_bce(x, y):
    return bce(x, y).mean()


def squared_error(x, y):
    return ((x - y) ** 2).mean()
