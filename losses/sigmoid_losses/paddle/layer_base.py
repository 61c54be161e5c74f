"""The base class of the loss layers.

Paddle makes a buffer of a tensor attribute. As in its own losses, that buffer follows `.to()` and
is not in the `state_dict`, so checkpoints load both with and without the replacement.
"""

from typing import Any

from paddle import nn

from ..runtime.module_mixin import LossModuleMixin
from . import adapter


class LossLayer(LossModuleMixin, nn.Layer):  # type: ignore[misc]
    @staticmethod
    def _is_tensor(value: object) -> bool:
        return adapter.is_tensor(value)

    def __setattr__(self, name: str, value: Any) -> None:
        """Let a scalar replace a tensor argument, and a tensor a scalar."""
        if "_buffers" in self.__dict__ and self._is_argument(name):
            self.__dict__.pop(name, None)
            if not self._is_tensor(value):
                self._buffers.pop(name, None)
            self._parameters.pop(name, None)
        super().__setattr__(name, value)

    def _set_argument(self, name: str, value: object) -> None:
        setattr(self, name, value)
