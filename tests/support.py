"""Shared test helpers: checking a call against the reference, and running programs."""

import inspect
import os
import subprocess
import sys
import textwrap

import numpy as np

from lossbench.oracle import grading
from lossbench.spec import inputs
from lossbench.spec.arrays import round_to_dtype
from lossbench.spec.cases import Case
from lossbench.spec.catalog import PARAMETER_NAMES
from lossbench.spec.implementations import BUILT_IN
from lossbench.spec.inputs import Inputs, get_output_shape
from lossbench.spec.parameters import Parameters


def make_case(runner, implementation, loss, **axes):
    """Return a case for `runner`'s framework. `axes` may include the loss's parameters by name."""
    parameters = Parameters({name: axes.pop(name) for name in PARAMETER_NAMES if name in axes})
    axes = {"shape": (37, 61), "threads": 2, "parameters": parameters} | axes
    implementation_axes = {
        "framework": runner.adapter.NAME,
        "implementation": BUILT_IN[implementation],
    }
    case = Case(loss=loss, **implementation_axes, **axes)
    return runner.options.resolve_cases([case])[0]


def make_inputs(case, logits, labels, weight=None, pos_weight=None, upstream=1.0):
    """Return inputs of the case's shape, broadcast from scalars or arrays."""
    weights = (None if w is None else round_to_dtype(w, case.dtype) for w in (weight, pos_weight))
    return Inputs(
        round_to_dtype(np.broadcast_to(logits, case.shape), case.dtype),
        round_to_dtype(np.broadcast_to(labels, case.shape), case.label_dtype or case.dtype),
        *weights,
        round_to_dtype(np.broadcast_to(upstream, get_output_shape(case, case.shape)), case.dtype),
        (1,) * len(case.shape),
    )


def assert_in_bounds(runner, case, case_inputs=None, **bound):
    case_inputs = case_inputs or inputs.generate_inputs(case, runner.options)
    expected = grading.compute_expected(case, case_inputs)
    outputs = runner.run_case(case, case_inputs)
    for quantity, output in outputs.items():
        grade_result = grading.grade_output(case, output, expected[quantity], **bound)
        is_out_of_bounds = grade_result.severities > 0
        assert not is_out_of_bounds.any(), (
            case,
            quantity,
            grade_result.actual[is_out_of_bounds][:5],
            grade_result.exact[is_out_of_bounds][:5],
        )
    return outputs


def run_python(code, *, cwd=None, interpreter=sys.executable, **environment):
    """Run `code` in a new process of `interpreter`, and return its standard output."""
    process = subprocess.run(
        [interpreter, "-c", textwrap.dedent(code)],
        capture_output=True, text=True, timeout=240, cwd=cwd, env=os.environ | environment,
    )  # fmt: skip
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout.strip()


def run_lossbench(*arguments, cwd=None, status=0):
    process = subprocess.run(
        [sys.executable, "-P", "-m", "lossbench", *map(str, arguments)],
        capture_output=True, text=True, timeout=400, cwd=cwd,
    )  # fmt: skip
    assert process.returncode == status, process.stdout + process.stderr
    return process.stdout + process.stderr


def get_positional_parameters(function):
    """Return the name and default of each parameter that is not keyword-only."""
    parameters = inspect.signature(function).parameters.values()
    return [
        (parameter.name, parameter.default)
        for parameter in parameters
        if parameter.kind != parameter.KEYWORD_ONLY
    ]
