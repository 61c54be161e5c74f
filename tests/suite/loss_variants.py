"""Losses to compare with `base` or with each other. Each works in whichever framework calls it."""

import importlib


def get_functional(x):
    return importlib.import_module(f"{type(x).__module__.partition('.')[0]}.nn.functional")


def compute_terms(x):
    F = get_functional(x)
    log_sigmoid = getattr(F, "logsigmoid", None) or F.log_sigmoid
    return -log_sigmoid(x), -log_sigmoid(-x), F.sigmoid(x), F.sigmoid(-x)


def compute_elements(x, y, alpha=0.25, gamma=2.0, focus=lambda error: error):
    P, Q, p, q = compute_terms(x)
    balance = alpha * y + (1 - alpha) * (1 - y)
    return balance * focus(y * q + (1 - y) * p) ** gamma * (y * P + (1 - y) * Q)


def base(x, y):
    return compute_elements(x, y).mean()


def default_mean(x, y, reduction="mean", gamma=2.0):
    return getattr(compute_elements(x, y, gamma=gamma), reduction)()


def default_sum(x, y, reduction="sum", gamma=2.0):
    return default_mean(x, y, reduction, gamma)


def lower_gamma(x, y, reduction="mean", gamma=1.5):
    return default_mean(x, y, reduction, gamma)


def unknown_formula(x, y):
    P, Q, p, q = compute_terms(x)
    return (y * P * (1 + q**3) + (1 - y) * (p**3 + 0.2 * p) * Q).mean()


# The same as `base`.


def naive_focus(x, y):
    P, Q, p, _ = compute_terms(x)
    p_t = y * p + (1 - y) * (1 - p)
    return ((0.75 - 0.5 * y) * (1 - p_t) ** 2 * (y * P + (1 - y) * Q)).mean()


def in_float32(x, y):
    return naive_focus(x.float(), y.float()).to(x.dtype)


def in_float64(x, y):
    return base(x.double(), y.double()).to(x.dtype)


def summed_twice(x, y):
    return (compute_elements(x, y).sum(-1).sum() / x.numel()).reshape([1])


def clamped_at_100(x, y):
    return base(x.clip(-100, 100), y)


def on_indices(x, y):
    return base(x, get_functional(x).one_hot(y, x.shape[1] + 1)[:, :-1].to(x.dtype))


def on_indices_by_comparison(x, y):
    import torch

    return base(x, (y[:, None] == torch.arange(x.shape[1])).to(x.dtype))


def on_integers(x, y):
    return base(x, (y & 1).to(x.dtype))


# Different from `base`.


def doubled(x, y):
    return 2 * base(x, y)


def scaled_slightly(x, y):
    return 1.0001 * base(x, y)


def by_rows(x, y):
    return compute_elements(x, y).sum(-1).mean()


def by_classes(x, y):
    return compute_elements(x, y).mean(-1).sum()


def by_positives(x, y):
    return compute_elements(x, y).sum() / y.sum().clip(min=1)


def elementwise(x, y):
    return compute_elements(x, y)


def detached(x, y):
    return compute_elements(x, y, focus=lambda error: error.detach()).mean()


def detached_and_doubled(x, y):
    return 2 * detached(x, y)


def other_alpha(x, y):
    return compute_elements(x, y, alpha=0.75).mean()


def perturbed_gamma(x, y):
    return compute_elements(x, y, gamma=2.001).mean()


def stable_split(x, y):
    P, Q, p, q = compute_terms(x)
    return (0.25 * y * q**2 * P + 0.75 * (1 - y) * p**2 * Q).mean()


def clamped(x, y):
    return base(x.clip(-25, 25), y)


def clamped_in_float32(x, y):
    return base(x.float().clip(-18, 18), y.float())


def with_epsilon(x, y):
    _, _, p, q = compute_terms(x)
    entropy = -y * (p + 1e-6).log() - (1 - y) * (q + 1e-6).log()
    return ((0.75 - 0.5 * y) * (y * q + (1 - y) * p) ** 2 * entropy).mean()


def naive_logarithm(x, y):
    _, _, p, q = compute_terms(x)
    entropy = -y * p.log() - (1 - y) * (1 - p).log()
    return ((0.75 - 0.5 * y) * (y * q + (1 - y) * p) ** 2 * entropy).mean()


def nan_without_positives(x, y):
    return base(x, y) * (y.sum() / y.sum())


def nan_without_negatives(x, y):
    return base(x, y) * ((1 - y).sum() / (1 - y).sum())


def zero_without_positives(x, y):
    return base(x, y) if y.any() else x.new_zeros(())


def raises_on_soft_labels(x, y):
    if (y * (1 - y)).any():
        raise NotImplementedError("\"mixup\" not implemented for 'Float'")
    return base(x, y)


def raises_on_one_row(x, y):
    return compute_elements(x, y).squeeze(0).mean(1).mean()


def writes_to_labels(x, y):
    loss = base(x, y.clone())
    y.clamp_(0.05, 0.95)
    return loss


def writes_to_logits(x, y):
    loss = base(x.clone(), y)
    x.sigmoid_()
    return loss


def wrong_when_large(x, y):
    return compute_elements(x[:4096], y[:4096]).sum() / x.numel()


def drops_later_classes(x, y):
    return compute_elements(x[..., :80], y[..., :80]).sum() / x.numel()


def in_half(x, y):
    return base(x.half().to(x.dtype), y)


def ignores_grad_output(x, y):
    loss = base(x, y)
    loss.register_hook(lambda gradient: gradient * 0 + 1)
    return loss


class Stateful:
    calls = 0

    def __call__(self, x, y):
        self.calls += 1
        return base(x, y) * (1 + 0.01 * (self.calls % 7))


# With further inputs.


def weighted(x, y, weight):
    return (compute_elements(x, y) * weight).mean()


def weighted_if_given(x, y, weights=None):
    return base(x, y) if weights is None else weighted(x, y, weights)


def weighted_twice(x, y, weight):
    return weighted(x, y, weight * weight)


def normalized(x, y, num_boxes):
    return compute_elements(x, y).sum() / num_boxes


def normalized_if_given(x, y, normalizer=1.0):
    return normalized(x, y, normalizer)


def not_normalized(x, y, normalizer):
    return compute_elements(x, y).sum()


def requires_temperature(x, y, temperature):
    return base(x / temperature, y)


def softmax_on_dense(x, y):
    return get_functional(x).cross_entropy(x, y)


def softmax_on_indices(x, y):
    return -x.log_softmax(-1).gather(1, y[:, None]).mean()


def only_by_rows(x, y, reduction="batchmean"):
    assert reduction == "batchmean"
    return by_rows(x, y)


# Other known forms.


def varifocal(x, y):
    P, Q, p, _ = compute_terms(x)
    return ((y + 0.6 * p.detach() ** 1.5 * (y == 0)) * (y * P + (1 - y) * Q)).mean()


def quality_focal(x, y):
    P, Q, p, _ = compute_terms(x)
    return (abs(y - p) ** 2 * (y * P + (1 - y) * Q)).sum(-1).mean()


def asymmetric(x, y, eps=1e-8):
    p = x.sigmoid()
    q = (1 - p + 0.05).clamp(max=1)
    entropy = -y * p.clamp(min=eps).log() - (1 - y) * q.clamp(min=eps).log()
    return ((1 - p * y - q * (1 - y)) ** (4 - 3 * y) * entropy).sum()


def focal_with_pos_weight(x, y):
    P, Q, p, q = compute_terms(x)
    return ((0.75 - 0.5 * y) * (y * q + (1 - y) * p) ** 2 * (3 * y * P + (1 - y) * Q)).mean()


def summed_and_detached(x, y):
    return compute_elements(x, y, focus=lambda error: error.detach()).sum()


def mean_for_sum(x, y, reduction="mean"):
    return compute_elements(x, y) if reduction == "none" else base(x, y)


# Pairs whose difference needs more than a default call on ordinary labels.


def compute_bce(x, y):
    P, Q, _, _ = compute_terms(x)
    return y * P + (1 - y) * Q


def ignoring_255_over_all(x, y):
    valid = y != 255
    return (valid * compute_bce(x, valid * y)).mean()


def ignoring_255_over_valid(x, y):
    valid = y != 255
    return (valid * compute_bce(x, valid * y)).sum() / valid.sum().clip(min=1)


def ignoring_negatives(x, y):
    return (compute_bce(x, y.clip(min=0)) * (y >= 0)).mean()


def plain_bce(x, y):
    return compute_bce(x, y).mean()


def using_options(x, y, weight=None, reduction="mean"):
    loss = compute_bce(x, y) if weight is None else weight * compute_bce(x, y)
    return loss if reduction == "none" else getattr(loss, reduction)()


def ignoring_options(x, y, weight=None, reduction="mean"):
    return plain_bce(x, y)


def varifocal_by_flag(x, iou, label):
    focus = 0.75 * x.sigmoid().detach() ** 2
    return ((label * iou + (1 - label) * focus) * compute_bce(x, iou)).sum()


def varifocal_by_score(x, iou, label):
    focus = 0.75 * x.sigmoid().detach() ** 2
    return ((iou + (iou == 0) * focus) * compute_bce(x, iou)).sum()


def enables_gradients(x, y):
    import torch

    torch.set_grad_enabled(False)
    error = compute_terms(x)[2] - y
    torch.set_grad_enabled(True)
    return (error**2 * compute_bce(x, y)).sum()


def detaches_error(x, y):
    return ((compute_terms(x)[2] - y).detach() ** 2 * compute_bce(x, y)).sum()


def compute_heatmap_terms(p, y):
    return (y == 1) * -p.log() * (1 - p) ** 2 - (1 - p).log() * p**2 * (1 - y) ** 4


def heatmap_mean(p, y):
    return compute_heatmap_terms(p, y).mean()


def heatmap_by_peaks(p, y):
    return compute_heatmap_terms(p, y).sum() / max((y == 1).sum(), 1)


def compute_lovasz_hinge(x, y, to_dtype):
    margins, order = (1 - (2 * y - 1).float() * x.float()).flatten().sort(descending=True)
    y = to_dtype(y.flatten()[order])
    jaccard = 1 - (y.sum() - y.cumsum(0)) / (y.sum() + (1 - y).cumsum(0))
    return (margins.relu() * jaccard.diff(prepend=0 * jaccard[:1]).float()).sum()


def lovasz_in_float32(x, y):
    return compute_lovasz_hinge(x, y, lambda labels: labels.float())


def lovasz_in_float64(x, y):
    return compute_lovasz_hinge(x, y, lambda labels: labels.double())


def on_images(x, y):
    _, _, _, _ = x.shape
    return base(x, y)


def on_class_maps(x, y):
    one_hot = get_functional(x).one_hot(y, x.shape[1]).permute(0, 3, 1, 2)
    return base(x, one_hot.to(x.dtype))


def on_masks(x, y):
    assert x.shape[1] == 1 and y.ndim == 3
    return base(x, y[:, None].to(x.dtype))


def on_probabilities(p, y):
    return get_functional(p).binary_cross_entropy(p, y)


def guarded_bce(x, y):
    p = x.sigmoid().clip(1e-7, 1 - 1e-7)
    return (-y * (p + 1e-7).log() - (1 - y) * (1 - p + 1e-7).log()).mean()


def clamped_bce(x, y):
    return plain_bce(x.clip(-12, 12), y)


def focal_of_mean(x, y):
    entropy = compute_bce(x, y).mean()
    return entropy * (1 - (-entropy).exp()) ** 2


def mean_of_focal(x, y):
    entropy = compute_bce(x, y)
    return (entropy * (1 - (-entropy).exp()) ** 2).mean()


def wrong_sign(x, y):
    P, Q, _, _ = compute_terms(x)
    positives = 0.25 * y * P * (-x).sigmoid() ** 2
    negatives = 0.75 * (1 - y) * Q * (-x).sigmoid() ** 2
    return (positives + negatives).mean()


def background_first(x, y):
    import torch

    return base(x, (y[:, None] == torch.arange(1, x.shape[1] + 1)).to(x.dtype))


def labels_first(y_true, y_pred):
    return base(y_pred, y_true)


def labels_first_unnamed(a, b):
    return base(b, a)


def spelled_out(x, y):
    p = x.sigmoid()
    error = y * (1 - p) + (1 - y) * p
    balance = 0.75 - 0.5 * y
    modulator = error**2
    return (balance * modulator * compute_bce(x, y)).mean()


def two_parallel_bugs(x, y):
    p = x.sigmoid()
    error = y * (1 - p) + (1 - y) * p
    balance = 0.75 - 0.25 * y
    modulator = error**3
    return (balance * modulator * compute_bce(x, y)).mean()


def two_serial_bugs(x, y):
    p = x.sigmoid()
    error = y * (1 - p) + (1 - y) * p
    balance = 0.75 - 0.5 * y
    modulator = error**3
    return (balance * modulator * compute_bce(x, y)).sum()


def value_and_gradient_bugs(x, y):
    p = x.sigmoid()
    error = y * (1 - p) + (1 - y) * p
    balance = 0.75 - 0.25 * y
    modulator = error.detach() ** 2
    return (balance * modulator * compute_bce(x, y)).mean()


def siglip(image_features, text_features, logit_scale, logit_bias):
    logits = logit_scale * image_features @ text_features.T + logit_bias
    identity = logits.new_ones(len(logits)).diag()
    return compute_bce(logits, identity).sum() / len(logits)


def siglip_with_frozen_text(image_features, text_features, logit_scale, logit_bias):
    return siglip(image_features, text_features.detach(), logit_scale, logit_bias)
