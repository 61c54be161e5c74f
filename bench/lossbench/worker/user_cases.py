"""Bind a user's loss to a case, so that it is graded and timed like a built-in one."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ..spec.calls import Call, encode_inputs
from ..spec.cases import Case
from ..spec.catalog import FRAMEWORKS, LOSSES
from ..spec.options import Options
from ..user_loss import binding, loading
from ..user_loss.adapters import load_loss_adapter
from ..user_loss.call_text import UNWRAP_CODE, format_call, format_output_reduction
from ..user_loss.execution import select_keras_backend
from ..user_loss.import_stubs import StubAccessError
from . import frameworks
from .frameworks import Tensor
from .frameworks.bridge import bind_bridged_loss


class BoundLoss(NamedTuple):
    function: Callable[..., Any]  # of the logits x and the dense labels y
    setup: str  # the lines that import it in a reproducer
    expression: str  # the expression that calls it on x and y


def _make_default_call(signature: binding.Signature, options: Options) -> Call:
    """Return the call f(logits, labels), for a loss that had no trial calls."""
    offered = {
        key: value for key, value in options.parameters.items() if key in signature.parameters
    }
    arguments = offered | options.impl_arguments
    return Call(arguments=arguments, any_reduction="reduction" in signature.parameters)


def _bind_native_loss(loss: Any, call: Call, case: Case) -> Callable[[Tensor, Tensor], Tensor]:
    adapter, loss_adapter = (
        frameworks.load_adapter(case.framework),
        load_loss_adapter(case.framework),
    )
    function = binding.bind_loss(loss, call, loss_adapter, case.dtype, case.device)
    parameters = {name: key for key, name in call.inputs.items()}
    cached_labels, encoded = None, {}  # a timed loop converts its labels once

    def call_loss(x: Tensor, y: Tensor) -> Tensor:
        nonlocal cached_labels, encoded
        if cached_labels is not y:
            cached_labels, encoded = y, {parameters.get("y", "y"): y}
            if not call.is_plain:
                labels = adapter.to_output(y).values
                arrays = encode_inputs(
                    replace(call, probabilities=False), {"x": labels, "y": labels}
                )
                encoded = binding.make_tensors(loss_adapter, arrays, case.dtype, case.device)
        if len(x.shape) < call.rank > 2:
            x = x.reshape([*x.shape, *[1] * (call.rank - len(x.shape))])
        return function({**encoded, parameters["x"]: x.sigmoid() if call.probabilities else x})

    return call_loss


def bind_case(case: Case, options: Options) -> BoundLoss:
    """Return the case's loss as a function of logits and dense labels, under its reduction."""
    known_call = case.implementation.call
    spec = (known_call and known_call.formula_spec) or case.implementation.name
    select_keras_backend(case.framework)
    loss = loading.load_user_object(spec)
    signature = binding.inspect_signature(loss)
    call = known_call or _make_default_call(signature, options)
    if call.any_reduction:
        call = replace(call, arguments={**call.arguments, "reduction": case.reduction})
    if case.framework in FRAMEWORKS:
        function = _bind_native_loss(loss, call, case)
    else:
        function = bind_bridged_loss(spec, call, case)
    is_elementwise = not (call.output_reduction or LOSSES[case.loss].reduces_rows)

    def call_loss(x: Tensor, y: Tensor) -> Any:
        try:
            result = function(x, y)
        except StubAccessError as error:
            raise ModuleNotFoundError(error.module, name=error.module) from error
        is_reshaped = len(result.shape) not in (0, len(x.shape))  # flattened, or padded
        if is_reshaped and is_elementwise and math.prod(result.shape) == math.prod(x.shape):
            return result.reshape(x.shape)
        return result

    expression = format_call(spec, signature, call, case.framework, case.dtype)
    setup = f"{loading.format_import_code(spec)}\n{UNWRAP_CODE}"
    return BoundLoss(call_loss, setup, f"only({expression}){format_output_reduction(call)}")
