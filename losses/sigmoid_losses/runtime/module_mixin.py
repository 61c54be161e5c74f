"""How the loss modules of both frameworks store their constructor arguments."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ClassVar

from ..definitions.loss import LossDefinition, Parameter
from . import validation

# The arguments that a drop-in replacement of a stock module may have beyond stock's.
EXTRA_DEFAULTS: Mapping[str, object] = {
    "pos_weight": None,
    "ignore_index": -100,
    "label_smoothing": 0.0,
    "backend": "auto",
}


def record_keywords[**P](constructor: Callable[P, None]) -> Callable[P, None]:
    """Decorate a drop-in replacement's `__init__`, to record its extra keyword arguments."""

    @wraps(constructor)
    def initialize_module(*arguments: P.args, **keywords: P.kwargs) -> None:
        module: Any = arguments[0]
        stock_arguments = module._stock_arguments
        if names := tuple(
            name for name in keywords if name in EXTRA_DEFAULTS and name not in stock_arguments
        ):
            vars(module)["_passed_arguments"] = names
        constructor(*arguments, **keywords)

    return initialize_module


class LossModuleMixin:
    """Stores each constructor argument as an attribute, and reads it on every call.

    A drop-in replacement lists stock's attributes in `_stock_arguments`. A subclass that was
    written for the stock module may use any other name for its own purpose, so there an extra
    argument's attribute counts only if that argument was passed to our constructor.
    """

    _definition: ClassVar[LossDefinition]
    _parameter_specs: ClassVar[tuple[Parameter, ...]] = ()  # the arguments that are validated
    _argument_names: tuple[str, ...] = ()  # in the order of `_get_arguments`
    _stock_arguments: ClassVar[tuple[str, ...] | None] = None
    _is_library_class: ClassVar[bool] = True
    _passed_arguments: tuple[str, ...] = ()
    _buffers: dict[str, Any]  # these two belong to the framework's module class
    _parameters: dict[str, Any]

    def __init_subclass__(cls, definition: LossDefinition | None = None, **keywords: Any) -> None:
        """The arguments of an elementwise loss's module follow from its `definition`."""
        super().__init_subclass__(**keywords)
        if definition is not None:
            cls._definition, cls._parameter_specs = definition, definition.parameters
            cls._argument_names = (
                *(each.name for each in definition.parameters),
                "reduction",
                "backend",
            )
        cls._is_library_class = cls.__module__.startswith("sigmoid_losses.")

    @staticmethod
    @abstractmethod
    def _is_tensor(value: object) -> bool: ...

    @abstractmethod
    def _set_argument(self, name: str, value: object) -> None:
        """Store `value`, replacing a previous value of any type."""

    def _is_argument(self, name: str) -> bool:
        """Whether the attribute `name` is an argument of the loss."""
        stock_arguments = type(self)._stock_arguments
        return name in self._argument_names and (
            stock_arguments is None
            or type(self)._is_library_class
            or name in stock_arguments
            or name in self._passed_arguments
        )

    def _store_arguments(self, **arguments: object) -> None:
        """Validate and store the constructor's arguments, so that a bad one raises right away."""
        validation.parse_choice(
            "reduction", arguments.get("reduction", "none"), validation.REDUCTIONS
        )
        validation.parse_choice("backend", arguments["backend"], validation.BACKENDS)
        for parameter in self._parameter_specs:
            if parameter.name in arguments and not self._is_tensor(arguments[parameter.name]):
                validation.parse_scalar(parameter, arguments[parameter.name])
        for name, value in arguments.items():
            if self._stock_arguments is None or name in (
                *self._stock_arguments,
                *self._passed_arguments,
            ):
                self._set_argument(name, value)

    def _get_arguments(self) -> list[Any]:
        cls, attributes = type(self), self.__dict__
        values = []
        for name in self._argument_names:
            if not (cls._is_library_class or self._is_argument(name)):
                values.append(EXTRA_DEFAULTS[name])
            elif cls._is_library_class and name in attributes:
                values.append(attributes[name])
            elif (
                cls._is_library_class and name not in self._buffers and name not in self._parameters
            ):
                values.append(EXTRA_DEFAULTS.get(name))  # `getattr` is slow to fail
            else:
                values.append(getattr(self, name, EXTRA_DEFAULTS.get(name)))
        return values

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrate the extra arguments of a module that was pickled by version 0.1 or 0.2."""
        extra_arguments = dict(state.pop("_further_arguments", ()))  # version 0.2
        if self._stock_arguments is not None and {"alpha", "gamma", "backend"} <= state.keys():
            extra_arguments |= dict.fromkeys(("pos_weight", "backend"), "attribute")  # version 0.1
        super().__setstate__(state)  # type: ignore[misc]
        if extra_arguments:
            vars(self)["_passed_arguments"] = (*self._passed_arguments, *extra_arguments)
        for name, value in extra_arguments.items():
            if value != "attribute":
                self._set_argument(name, value)
        if self._stock_arguments is None:
            for name in self._argument_names:
                if name in EXTRA_DEFAULTS and not hasattr(self, name):
                    self._set_argument(name, EXTRA_DEFAULTS[name])

    def extra_repr(self) -> str:
        arguments = dict(zip(self._argument_names, self._get_arguments(), strict=True))
        names = sorted(arguments, key=lambda name: name in EXTRA_DEFAULTS)
        return ", ".join(
            f"{name}={arguments[name]!r}"
            for name in names
            if not self._is_tensor(arguments[name]) and arguments[name] != EXTRA_DEFAULTS.get(name)
        )


class LinearLossMixin(LossModuleMixin):
    """Stores the loss function of a `FusedLinearLoss`, and the keyword arguments for it."""

    loss: Callable[..., Any]
    _keywords: dict[str, str]  # by attribute name

    def _store_loss(self, loss: Callable[..., Any], arguments: dict[str, object]) -> None:
        """`weight` and `bias` belong to the layer, so those keywords get the prefix `loss_`."""
        signature = inspect.signature(loss)
        signature.bind(None, None, **arguments)
        validation.parse_choice("reduction", arguments["reduction"], validation.REDUCTIONS)
        self.loss = loss
        self._keywords = {
            f"loss_{name}" if name in ("weight", "bias") else name: name
            for name in list(signature.parameters)[2:]
        }
        self._argument_names = tuple(self._keywords)
        for attribute, name in self._keywords.items():
            if name in arguments:
                self._set_argument(attribute, arguments[name])

    def _get_keywords(self) -> dict[str, Any]:
        stores = (self.__dict__, self._buffers, self._parameters)
        return {
            name: getattr(self, attribute)
            for attribute, name in self._keywords.items()
            if any(attribute in store for store in stores)
        }
