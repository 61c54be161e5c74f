"""Summarize how a loss was called, and write the scripts that reproduce a finding."""

import textwrap
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..results.user import CallSummary, Family
from ..spec.calls import ROLES, encode_inputs
from ..spec.interpreters import get_interpreter_variable
from .adapters import USER_FRAMEWORKS
from .batches import Batch
from .call_text import (
    UNWRAP_CODE,
    format_call,
    format_output_reduction,
    format_tensor,
    get_variable_name,
)
from .proxy import LossProxy, get_cotangent

MAX_STORED_ELEMENTS = 4096  # of the inputs in a result record
MAX_SCRIPT_ELEMENTS = 300_000
HEADER = '"""Written by lossbench. Run it in the directory where you ran that."""'
# Frameworks, and two files of one name, conflict in one process.
MAIN_TEMPLATE = """\
if len(sys.argv) > 1:
    globals()[sys.argv[1]]()
else:
    for side, variable in {interpreters}.items():
        python = os.environ.get(variable) or sys.executable
        python = os.path.join(python, "bin", "python") if os.path.isdir(python) else python
        subprocess.run([python, __file__, side])"""


def summarize_call(proxy: LossProxy, takes_probabilities: bool = False) -> CallSummary:
    call, description = proxy.call, proxy.description
    defaults = {k: v for k, v in proxy.argument_values.items() if k not in call.arguments}
    return CallSummary(
        name=proxy.name,
        framework=proxy.framework,
        expression=format_call(
            proxy.name, description.signature, call, proxy.framework, "float32", True
        ),
        defaults={name: repr(value) for name, value in defaults.items() if value is not None},
        labels=call.labels,
        background=call.background and call.labels == "indices",
        labels_first=call.labels_first,
        probabilities=call.probabilities or takes_probabilities,
        roles={name: role for name, role in call.roles.items() if role in ROLES},
        stubbed_modules=description.stubbed_modules,
        source=description.source,
    )


def _format_side(name: str, proxy: LossProxy, batch: Batch, dtype: str, shows_inputs: bool) -> str:
    framework, description = USER_FRAMEWORKS[proxy.framework], proxy.description
    setup = framework.setup_template.format(dtype=dtype, backend=description.backend)
    lines = ["import numpy", setup, str(description.import_code), UNWRAP_CODE]
    variables = {key: get_variable_name(each) for key, each in proxy.call.inputs.items()}
    invocation = proxy.make_invocation(batch, dtype)
    for key, value in invocation.inputs.items():
        if not isinstance(value, np.ndarray):
            text = repr(value)
        elif invocation.transposed and value.ndim == 2:
            text = format_tensor(proxy.framework, value.T, dtype) + ".T"
        else:
            text = format_tensor(proxy.framework, value, dtype)
        lines.append(f"{variables[key]} = {text}")
    differentiated = ", ".join(variables[key] for key in invocation.wrt)
    expression = format_call(proxy.name, description.signature, proxy.call, proxy.framework, dtype)
    lines += [f"def call({differentiated}):", f"    result = only({expression})"]
    tensors = [variables[k] for k, v in invocation.inputs.items() if isinstance(v, np.ndarray)]
    for variable in tensors if shows_inputs else ():
        lines.append(f'    print("{name}, {variable} after:", {variable}.flatten()[:8].tolist())')
    lines += [
        f"    return result{format_output_reduction(proxy.call)}",
        f"inputs = [{differentiated}]",
        framework.gradient_template.format(cotangent=get_cotangent(batch).tolist()),
        f'print("{name}, value:", loss.flatten()[:8].tolist())',
    ]
    for index, key in enumerate(invocation.wrt):
        label = "gradient" if len(invocation.wrt) == 1 else f"gradient by {key}"
        lines.append(f'print("{name}, {label}:", gradients[{index}].flatten()[:8].tolist())')
    return f"def {name}():\n" + textwrap.indent("\n".join(lines), "    ")


def write_script(
    sides: Mapping[Any, LossProxy], batch: Batch, dtype: str, shows_inputs: bool = False
) -> str | None:
    """Return a script that prints each side's result, or None if one cannot be imported."""
    proxies: Collection[LossProxy] = sides.values()
    if batch.size > MAX_SCRIPT_ELEMENTS or not all(p.description.import_code for p in proxies):
        return None
    functions = [
        _format_side(name, side, batch, dtype, shows_inputs) for name, side in sides.items()
    ]
    if len(sides) == 1:
        return "\n\n\n".join([*functions, f"{next(iter(sides))}()"]) + "\n"
    interpreters = {name: get_interpreter_variable(side.framework) for name, side in sides.items()}
    header = f"{HEADER}\n\nimport os\nimport subprocess\nimport sys"
    return (
        "\n\n\n".join([header, *functions, MAIN_TEMPLATE.format(interpreters=interpreters)]) + "\n"
    )


def list_inputs(proxy: LossProxy, batch: Batch) -> dict[str, Any]:
    """Return what the loss receives for `batch`, as nested lists by parameter name."""
    inputs = encode_inputs(proxy.call, batch.inputs)
    if (
        sum(map(np.size, inputs.values())) > MAX_STORED_ELEMENTS
        or batch.family is Family.LARGE_BATCH
    ):
        return {}
    return {name: np.asarray(value).tolist() for name, value in inputs.items()}
