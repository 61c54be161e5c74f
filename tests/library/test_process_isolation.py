"""The library leaves its process's global state alone, and survives a hostile environment."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import sigmoid_losses
from support import run_python

CALL = """
import torch
from sigmoid_losses.torch import binary_cross_entropy_with_logits as bce, logsigmoid
print(round(-bce(torch.zeros(1), torch.zeros(1), reduction="sum", backend="fused").item(), 4))
"""


@pytest.mark.parametrize(
    "framework, other",
    [("torch", "paddle"), pytest.param("paddle", "torch", marks=pytest.mark.paddle)],
)
def test_no_other_framework_no_global_state_threads_and_forks(framework, other):
    printed = run_python(f"""
        import os, sys
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, {framework}
        from lossbench.worker.frameworks import {framework} as adapter
        before = dict(os.environ), np.geterr()
        from sigmoid_losses.{framework} import bce_focal_loss

        tasks = lambda: len(os.listdir("/proc/self/task"))
        x = adapter.make_tensor(np.linspace(-60, 60, 10**5), "float32", "cpu")
        y = adapter.make_tensor(np.zeros(10**5), "float32", "cpu")
        call = lambda *_: bce_focal_loss(x, y, backend="fused").item()
        adapter.set_threads(1)
        value, alone = call(), tasks()
        adapter.set_threads(8)
        assert call() == value and tasks() > alone, "it follows the framework's thread setting"

        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(call, range(200))) == {{value}}
        if (child := os.fork()) == 0:
            os._exit(call() != value)
        assert os.waitpid(child, 0)[1] == 0

        import numba.np.ufunc.parallel
        assert not numba.np.ufunc.parallel._is_initialized
        assert before == (dict(os.environ), np.geterr()) and sys.float_info.min / 2 > 0
        print("{other}" in sys.modules)
    """)
    assert printed == "False"


@pytest.fixture
def copy(tmp_path):
    """A copy of the library, which `python(..., cwd=tmp_path)` imports."""
    source = Path(sigmoid_losses.__file__).parent
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / "sigmoid_losses", ignore=ignore)


def test_the_cache_survives_racing_writers_and_damage_and_is_never_stale(copy):
    def run_program(**environment):
        return run_python(CALL, cwd=copy.parent, **environment)

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda _: run_program(), range(2))) == {"-0.6931"}
    log = run_program(NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log and "data saved" not in log
    # Damage that leaves the file readable, and only its machine code wrong.
    cached = next(copy.rglob("*worker*.nbc"))
    data = bytearray(cached.read_bytes())
    start = data.index(b"\x7fELF") + 200
    data[start : start + 4000] = b"\xcc" * 4000
    cached.write_bytes(data)
    assert run_program() == "-0.6931"
    loop = copy / "backends/cpu/outer_loop.py"
    loop.write_text(loop.read_text().replace("correction = 0, 1.0", "correction = 0, 2.0"))
    assert run_program() == "-1.3863"


def test_it_works_with_nowhere_to_cache_and_on_a_cpu_without_avx(copy):
    # A file with the directory's name stops even root from writing there.
    (copy / "backends/cpu/__pycache__").touch()
    (blocked := copy.parent / "file").touch()
    code = CALL + "print(round(logsigmoid(torch.zeros(5).half())[0].item(), 3))"
    environment = {"XDG_CACHE_HOME": str(blocked), "NUMBA_CPU_NAME": "generic"}
    assert run_python(code, cwd=copy.parent, **environment).split() == ["-0.6931", "-0.693"]
    assert not list(copy.parent.rglob("*.nbc"))


def test_ctrl_c_during_the_first_call_and_a_fork_before_it():
    printed = run_python("""
        import os, signal, sys, torch
        torch.set_num_threads(2)
        x = torch.zeros(10**6).exp()  # starts the thread pool
        if (child := os.fork()) == 0:
            signal.alarm(200)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
            from sigmoid_losses.torch import logsigmoid

            class Interrupter:
                def find_spec(self, name, *_):
                    if name == "numba.core.types":
                        os.kill(os.getpid(), signal.SIGINT)

            sys.meta_path.insert(0, Interrupter())
            try:
                logsigmoid(x, backend="fused")
            except KeyboardInterrupt:
                print(round(logsigmoid(x, backend="fused")[-1].item(), 4), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """)
    assert printed == "-0.3133"


@pytest.mark.parametrize(
    "framework, damage",
    [
        ("torch", "sys.modules['numba'] = None"),
        ("torch", "del torch._C._len_torch_dispatch_stack"),
        pytest.param(
            "paddle", "import paddle._C_ops; del paddle._C_ops.empty", marks=pytest.mark.paddle
        ),
    ],
)
def test_without_a_compiler_or_a_private_api_it_warns_once_and_composes(framework, damage):
    printed = run_python(f"""
        import sys, warnings, numpy as np, {framework}
        from lossbench.worker.frameworks import {framework} as adapter
        x, one = adapter.make_tensor(np.zeros(4), "float32", "cpu", True), np.ones(())
        {damage}
        from sigmoid_losses import KernelUnavailableError
        from sigmoid_losses.{framework} import binary_cross_entropy_with_logits as bce
        for backend in ("composed", "auto", "auto"):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                value = bce(x, x.detach(), backend=backend)
            grad_output = adapter.make_tensor(one, "float32", "cpu")
            gradient = adapter.compute_gradients(value, [x], grad_output)[0]
            print(len(caught), round(value.item(), 4), gradient[0].item())
        try:
            bce(x, x.detach(), backend="fused")
        except KernelUnavailableError:
            print("refused")
    """)
    assert printed.splitlines() == [*(f"{count} 0.6931 0.125" for count in (0, 1, 0)), "refused"]
