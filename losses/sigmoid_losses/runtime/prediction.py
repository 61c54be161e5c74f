"""Predict the grad_output of a reduced loss, so that the forward pass can write the gradient.

It is usually 1, a loss scale or 1 over the number of accumulation steps, and so equal to that of
the previous steps. A wrong prediction costs time, but never changes a result.
"""

import math
from ctypes import Array, c_double


class GradOutputPredictor:
    """`history` holds the last two values, newest first. On a GPU the backward kernel writes it."""

    def __init__(self, history: Array[c_double]) -> None:
        self.history = history
        history[0] = history[1] = 1.0

    def predict_next(self) -> float | None:
        """Return the last grad_output if the last two were equal, otherwise None."""
        last: float = self.history[0]
        return last if last == self.history[1] else None

    def record_grad_output(self, grad_output: float, is_scale_nominal: bool) -> None:
        """A mean with ignored elements has an unpredictable scale, and is recorded as NaN."""
        history = self.history
        history[1] = history[0]
        history[0] = grad_output if is_scale_nominal else math.nan
