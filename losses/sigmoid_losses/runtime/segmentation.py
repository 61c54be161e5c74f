"""Dice and Tversky losses, alone or combined with an elementwise loss.

One pass over the logits computes, for each row of the last axis, the means of the true positive,
false positive and false negative terms, and of the elementwise loss. The ratios of those few
numbers stay in the framework's autograd, which passes one grad_output per mean and row to a single
elementwise backward kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..backends.framework import TensorOperations
from ..definitions.loss import LossDefinition, make_nonnegative
from ..labels import Indices
from . import validation
from .request import Request

type Axes = int | Sequence[int] | None

COEFFICIENTS = {
    name: make_nonnegative(name, 1.0)
    for name in ("smooth", "alpha", "beta", "lambda_dice", "lambda_bce", "lambda_focal")
}


class Overlap(NamedTuple):
    """The sums over the axes `dim`, and the mean of the elementwise loss if there is one."""

    true_positives: Any
    false_positives: Any
    false_negatives: Any
    elementwise_mean: Any


def check_coefficient(name: str, value: Any) -> Any:
    """Validate a scalar coefficient. A tensor is returned as it is, and may be learned."""
    return value if hasattr(value, "detach") else validation.parse_scalar(COEFFICIENTS[name], value)


def normalize_axes(dim: Axes, rank: int) -> list[int]:
    if dim is None:
        return list(range(2, rank)) if rank > 2 else [validation.normalize_axis("dim", -1, rank)]
    axes = [
        validation.normalize_axis("dim", axis, rank)
        for axis in (dim if isinstance(dim, (tuple, list)) else [dim])
    ]
    if not axes or len(set(axes)) != len(axes):
        raise ValueError(f"dim is {dim!r}; expected at least one axis, and no axis twice")
    return sorted(axes)


class SegmentationLosses[T]:
    """The framework-independent implementation, given a framework's operations and dispatcher."""

    def __init__(
        self, operations: TensorOperations[Any], evaluate: Callable[[Request], T],
        is_tensor: Callable[[object], bool], to_dense: Callable[[Any], Any],
    ) -> None:  # fmt: skip
        self.operations, self.evaluate, self.is_tensor, self.to_dense = (
            operations,
            evaluate,
            is_tensor,
            to_dense,
        )

    def compute_overlap(
        self, loss: LossDefinition, logits: Any, labels: Any, dim: Axes, ignore_index: float,
        backend: str, loss_parameters: Sequence[Any] = (),
    ) -> Overlap:  # fmt: skip
        operations = self.operations
        if not self.is_tensor(logits):
            raise validation.make_tensor_type_error("logits", logits)
        shape, rank = logits.shape, len(logits.shape)
        axes, class_axis = normalize_axes(dim, rank), -1
        if isinstance(labels, Indices):
            class_axis = validation.normalize_axis("the class axis `dim`", labels.dim, rank)
            arrays = [labels.indices] if labels.values is None else [labels.indices, labels.values]
        else:
            arrays = [labels]
        for array in arrays:
            if not self.is_tensor(array):
                raise validation.make_tensor_type_error("labels", array)
        if class_axis < 0:
            validation.check_label_shape(labels.shape, shape)
            arrays = [self.to_dense(labels)]
        else:
            validation.check_index_shape(arrays[0].shape, arrays[-1].shape, shape, class_axis)
            if len(arrays[0].shape) < rank:
                arrays = [operations.insert_axis(array, class_axis) for array in arrays]

        # The kernel reduces the last axis. So the summed axes move to the end if none is there,
        # and the trailing ones are merged, up to the class axis of index labels.
        order = list(range(rank))
        if axes[-1] != rank - 1:
            order = [axis for axis in order if axis not in axes] + axes
        first_merged = rank - 1
        while (
            first_merged > 0
            and order[first_merged - 1] in axes
            and class_axis not in order[first_merged - 1 :]
        ):
            first_merged -= 1

        def arrange_axes(value: Any) -> Any:
            if order != sorted(order):
                value = operations.permute_axes(value, order)
            return value.flatten(first_merged) if first_merged < rank - 1 else value

        def arrange_parameter(name: str, value: Any) -> Any:
            if not self.is_tensor(value) or not value.shape:
                return value
            validation.check_broadcast(name, value.shape, shape)
            padded = [1] * (rank - len(value.shape)) + list(value.shape)
            merged = order[first_merged:]
            if any(padded[axis] != 1 for axis in merged):
                return arrange_axes(
                    value.expand([shape[i] if i in merged else padded[i] for i in range(rank)])
                )
            return arrange_axes(value.reshape(padded))

        logits, arrays = arrange_axes(logits), [arrange_axes(array) for array in arrays]
        if class_axis >= 0:
            labels = Indices(
                arrays[0], arrays[1] if len(arrays) > 1 else None, order.index(class_axis)
            )
        parameters = [
            arrange_parameter(p.name, v)
            for p, v in zip(loss.loss_parameters, loss_parameters, strict=True)
        ]
        arguments = (
            logits,
            labels if class_axis >= 0 else arrays[0],
            None,
            None,
            ignore_index,
            0.0,
            *parameters,
        )
        means: Any = self.evaluate(Request(loss, arguments, "none", backend))

        elementwise_mean = None
        if loss.output_count > 3:  # the last two are the loss and the share of non-ignored elements
            total, share = (
                means[3:].flatten(1).mean(1).unbind()
                if len(means.shape) > 1
                else means[3:].unbind()
            )
            elementwise_mean = total / operations.ELEMENTWISE["where"](share > 0, share, 1.0)
            means = means[:3]
        sums = operations.ELEMENTWISE["multiply"](
            means, operations.get_size(logits, last_axis=True)
        )
        if remaining := [
            1 + position for position in range(first_merged) if order[position] in axes
        ]:
            sums = sums.sum(remaining)
        true_positives, false_positives, false_negatives = sums.unbind()
        return Overlap(true_positives, false_positives, false_negatives, elementwise_mean)

    def compute_ratio(self, errors: Any, matches: Any) -> Any:
        """Return errors / (errors + matches), where 0/0 is 0."""
        where, total = self.operations.ELEMENTWISE["where"], errors + matches
        divisor = where(total <= 0, 1.0, total)
        # Differentiating a quotient that is close to 1 cancels, so the smaller one is used.
        return where(errors <= matches, errors / divisor, 1.0 - matches / divisor)

    def compute_dice(self, overlap: Overlap, smooth: Any) -> Any:
        multiply, add = self.operations.ELEMENTWISE["multiply"], self.operations.ELEMENTWISE["add"]
        matches = add(multiply(overlap.true_positives, 2.0), check_coefficient("smooth", smooth))
        return self.compute_ratio(overlap.false_positives + overlap.false_negatives, matches)

    def compute_tversky(self, overlap: Overlap, alpha: Any, beta: Any, smooth: Any) -> Any:
        multiply, add = self.operations.ELEMENTWISE["multiply"], self.operations.ELEMENTWISE["add"]
        errors = multiply(overlap.false_positives, check_coefficient("alpha", alpha))
        errors = errors + multiply(overlap.false_negatives, check_coefficient("beta", beta))
        return self.compute_ratio(
            errors, add(overlap.true_positives, check_coefficient("smooth", smooth))
        )

    def reduce_values(self, values: Any, reduction: str) -> T:
        reduction = validation.parse_choice("reduction", reduction, validation.REDUCTIONS)
        result: T = (
            values
            if reduction == "none"
            else values.mean()
            if reduction == "mean"
            else values.sum()
        )
        return result

    def combine_with_dice(
        self, overlap: Overlap, smooth: Any, lambda_dice: Any, name: str, weight: Any
    ) -> T:
        """Return the weighted sum of the mean Dice loss and of the elementwise loss's mean."""
        multiply = self.operations.ELEMENTWISE["multiply"]
        dice = multiply(
            self.compute_dice(overlap, smooth).mean(), check_coefficient("lambda_dice", lambda_dice)
        )
        total: T = dice + multiply(overlap.elementwise_mean, check_coefficient(name, weight))
        return total
