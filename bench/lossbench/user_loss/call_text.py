"""Write a loss's call as Python source."""

import re

from ..spec.arrays import Array
from ..spec.calls import Call
from .adapters import USER_FRAMEWORKS
from .binding import Signature, get_tensor_arguments, get_tensor_dtype, split_arguments

UNWRAP_CODE = "only = lambda r: next(iter(r.values())) if isinstance(r, dict) else r"


def get_variable_name(input_name: str) -> str:
    return re.sub(r"\W", "_", input_name.removeprefix("input "))


def format_tensor(framework: str, array: Array, dtype: str) -> str:
    values = re.sub(r"(inf|nan)", r"float('\1')", str(array.tolist()))
    template = USER_FRAMEWORKS[framework].tensor_template
    return template.format(values=values, dtype=get_tensor_dtype(array, dtype))


def format_call(
    spec: str,
    signature: Signature,
    call: Call,
    framework: str,
    dtype: str,
    abbreviate: bool = False,
) -> str:
    """Return the expression that constructs and calls the loss, on variables such as x and y."""
    texts = {name: repr(value) for name, value in call.arguments.items()}
    for name, array in get_tensor_arguments(call).items():
        is_long = abbreviate and array.size > 8
        texts[name] = (
            f"<tensor {array.shape}>" if is_long else format_tensor(framework, array, dtype)
        )
    constructor_names, call_names = split_arguments(signature, call)
    callee = spec.rpartition(":")[2]
    if signature.is_class:
        callee += f"({', '.join(f'{name}={texts[name]}' for name in constructor_names)})"
    arguments = [
        get_variable_name(name)
        if index < call.positional_count
        else f"{key}={get_variable_name(name)}"
        for index, (key, name) in enumerate(call.inputs.items())
    ]
    return f"{callee}({', '.join([*arguments, *(f'{name}={texts[name]}' for name in call_names)])})"


def format_output_reduction(call: Call) -> str:
    if not (reduction := call.output_reduction):
        return ""
    return f".{reduction.removeprefix('class ')}({'-1' if 'class' in reduction else ''})"
