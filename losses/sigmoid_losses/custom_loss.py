"""`define_loss`: turn the formula of one element into a fused loss for Torch and Paddle."""

import functools
import sys
from collections.abc import Callable, Hashable
from inspect import Parameter, Signature
from numbers import Real
from typing import Any

from .definitions.custom import ArgumentKind, CustomFormula
from .runtime import validation
from .runtime.linear_head import LinearLogits

# The keywords that every defined loss takes, unless its formula has a parameter of the same name.
COMMON_KEYWORDS = {
    "reduction": "mean",
    "weight": None,
    "ignore_index": -100,
    "label_smoothing": 0.0,
    "backend": "auto",
    "name": None,
}


def define_loss(formula: Callable[..., Any]) -> "DefinedLoss":
    """Compile the loss of one element into fused CPU and CUDA kernels, with its gradient.

    The formula is traced, rewritten so that it is accurate on saturated logits, and differentiated.
    It can use operators, `sigmoid_losses.ops`, tensor methods and Torch's elementwise functions.

    Args:
        formula: A function `(x, y, *parameters)` of a logit x and a label y in [0, 1]. Each
            parameter can be passed as a scalar or as a tensor that broadcasts to the logits.

    Returns:
        A function of Torch or Paddle tensors with the parameters of `formula`, plus the keywords
        `reduction="mean"`, `weight`, `ignore_index`, `label_smoothing` and `backend`. The labels
        have the logits' shape and can be sparse, or are `Indices`.

    Example:
        >>> @define_loss
        ... def poly1_focal_loss(x, y, gamma=2.0, epsilon=1.0):
        ...     p = ops.sigmoid(x)
        ...     error = y * (1 - p) + (1 - y) * p
        ...     return error**gamma * (ops.bce_with_logits(x, y) + epsilon * error)
        >>> poly1_focal_loss(logits, labels, gamma=1.5, reduction="sum")
    """
    return DefinedLoss(formula)


class DefinedLoss:
    """The result of `define_loss`. `formula` is the undecorated function."""

    is_elementwise_loss = True

    def __init__(self, formula: Callable[..., Any]) -> None:
        functools.update_wrapper(self, formula, updated=())
        self.formula, self._traces = formula, CustomFormula(formula)
        declared = list(self._traces.signature.parameters.values())
        self._parameter_names = tuple(each.name for each in declared[2:])
        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=default)
            for name, default in COMMON_KEYWORDS.items()
            if name not in self._traces.signature.parameters
        ]
        self.__signature__ = Signature([*declared, *added])
        self._positional_names = tuple(
            each.name for each in declared if each.kind != each.KEYWORD_ONLY
        )
        self._defaults = {
            each.name: each.default
            for each in (*declared, *added)
            if each.default is not each.empty
        }
        self._all_names = frozenset(self.__signature__.parameters)
        self._input_names = (declared[0].name, declared[1].name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        positional = dict(zip(self._positional_names, arguments, strict=False))
        values = {**self._defaults, **positional, **keywords}
        if (
            len(positional) < len(arguments)
            or set(values) != self._all_names
            or any(name in positional for name in keywords)
        ):
            try:
                self.__signature__.bind(*arguments, **keywords)
            except TypeError as error:
                raise TypeError(f"{self._traces.name}(): {error}") from None
        logits, labels = values[self._input_names[0]], values[self._input_names[1]]
        parameters = [values[name] for name in self._parameter_names]
        kinds = tuple(
            [
                _classify_argument(*pair)
                for pair in zip(self._parameter_names, parameters, strict=True)
            ]
        )
        common = (
            logits,
            labels,
            None if "weight" in self._parameter_names else values["weight"],
            None,
            values["ignore_index"],
            0.0 if "label_smoothing" in self._parameter_names else values["label_smoothing"],
        )
        evaluate = _load_framework(logits.input if type(logits) is LinearLogits else logits)
        return evaluate(
            self._traces, kinds, common, parameters, values["reduction"], values["backend"]
        )

    def __getattr__(self, name: str) -> object:
        """Supply Paddle's `not_to_static` marker, so `to_static` does not rewrite `__call__`."""
        if name == "___jit_transform_options___" and "paddle" in sys.modules:
            return getattr(_get_paddle_dispatcher(), name)
        raise AttributeError(f"a defined loss has no attribute {name!r}")

    def __reduce__(self) -> str | tuple[object, ...]:
        """Pickle a decorated function by name, and any other by its formula."""
        name = getattr(self, "__qualname__", "")
        is_decorated = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_decorated else (define_loss, (self.formula,))

    def __repr__(self) -> str:
        return f"<defined loss {self._traces.name}{self.__signature__}>"


def _classify_argument(name: str, value: Any) -> object:
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, (int, float, Real)):
        return ArgumentKind.SCALAR
    if hasattr(value, "detach"):
        return ArgumentKind.TENSOR
    if not isinstance(value, Hashable):
        raise TypeError(
            f"{name} is a {validation.get_type_name(value)}; "
            "expected a number, a tensor of this framework, or a hashable option"
        )
    return value


def _load_framework(logits: object) -> Callable[..., Any]:
    """Return the `evaluate_formula` of the framework that `logits` belong to."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(logits, (torch.Tensor, torch.fx.Proxy)):
        return _get_torch_dispatcher()
    if "paddle" in sys.modules and type(logits).__module__.startswith("paddle"):
        return _get_paddle_dispatcher()
    raise TypeError(
        f"the logits are a {validation.get_type_name(logits)}; expected a Torch or Paddle tensor"
    )


def _get_torch_dispatcher() -> Callable[..., Any]:
    import sigmoid_losses.torch.dispatch

    return sigmoid_losses.torch.dispatch.evaluate_formula


def _get_paddle_dispatcher() -> Callable[..., Any]:
    import sigmoid_losses.paddle.dispatch

    evaluate: Callable[..., Any] = sigmoid_losses.paddle.dispatch.evaluate_formula
    return evaluate
