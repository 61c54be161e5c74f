from pathlib import Path

import pytest

from support import run_python


# The kernels are the same in both frameworks, so only one takes the cases of arithmetic.
@pytest.mark.parametrize(
    "framework, other, cases",
    [
        ("torch", "paddle", "torch"),
        pytest.param(
            "paddle",
            "torch",
            "paddle and (not every_kernel or margin or head)",
            marks=pytest.mark.paddle,
        ),
    ],
)
def test_the_kernels_in_the_interpreter_with_one_framework_alone(framework, other, cases):
    pytest.importorskip(framework)
    tests = Path(__file__).with_name("interpreted.py")
    code = f"""
        import sys, pytest
        sys.modules[{other!r}] = None  # importing it now fails
        sys.path.append({str(tests.parent)!r})
        sys.exit(pytest.main([{str(tests)!r}, "-qx", "--tb=short", "-k", {cases!r}]))
    """
    summary = run_python(code, TRITON_INTERPRET="1").splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary
