"""The base class of the loss modules. A tensor argument becomes a buffer, so it follows `.to()`."""

from typing import Any

from torch import Tensor, nn

from ..runtime.module_mixin import LossModuleMixin


class LossModule(LossModuleMixin, nn.Module):
    _are_buffers_persistent = True

    @staticmethod
    def _is_tensor(value: object) -> bool:
        return isinstance(value, Tensor)

    def __setattr__(self, name: str, value: Any) -> None:
        """Let a scalar replace a tensor argument, and a tensor a scalar."""
        if (
            "_buffers" not in self.__dict__
            or not self._is_argument(name)
            or isinstance(value, nn.Parameter)
        ):
            super().__setattr__(name, value)
        else:
            self._set_argument(name, value)

    def _set_argument(self, name: str, value: Any) -> None:
        # As in stock's constructors, a drop-in replacement makes a buffer even of a parameter.
        is_parameter = isinstance(value, nn.Parameter) and self._stock_arguments is None
        is_buffer = isinstance(value, Tensor) or (
            value is None and name in ("weight", "pos_weight")
        )
        self.__dict__.pop(name, None)
        self._parameters.pop(name, None)
        if is_parameter or not is_buffer:
            self._buffers.pop(name, None)
            super().__setattr__(name, value)
        elif name in self._buffers:
            self._buffers[name] = value
        else:
            self.register_buffer(name, value, persistent=self._are_buffers_persistent)
