"""Sigmoid losses that are accurate on saturated logits and run in one fused kernel.

Import `sigmoid_losses.torch` or `sigmoid_losses.paddle` for the built-in losses; neither loads the
other's framework. `define_loss` gives a formula of your own the same kernels.
"""

from . import ops
from .custom_loss import DefinedLoss, define_loss
from .errors import KernelUnavailableError
from .labels import Indices

__all__ = ["DefinedLoss", "Indices", "KernelUnavailableError", "define_loss", "ops"]
