"""The public type for labels that are given as class indices."""

from typing import NamedTuple


class Indices[T](NamedTuple):
    """Labels given as the indices of the positive classes, instead of one label per logit.

    Attributes:
        indices: An integer tensor with the logits' shape without axis `dim`; or, for up to K
            positives, with size K on that axis. −1 and the class count C mean "no class", for
            padding or background. A row whose only other index is `ignore_index` is ignored.
        values: Soft labels to use instead of 1, with the shape of `indices`. A repeated index
            counts once, with its largest value.
        dim: The class axis of the logits.

    Example:
        >>> Indices(torch.tensor([[3, 7], [5, -1]]))  # for logits of shape (2, C)
        >>> Indices(class_map, dim=1)  # (N, H, W), for logits of shape (N, C, H, W)
    """

    indices: T
    values: T | None = None
    dim: int = -1
