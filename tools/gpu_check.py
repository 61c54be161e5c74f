"""Run the checks that only a real GPU can do: `make gpu-check`.

The most informative steps come first: correctness and one large timing take about 3 minutes. Each
step is a process with a timeout, and a failure does not stop the later steps. The output directory
receives the report and each step's log. `--device cpu` is a dry run at small sizes.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
GPU_TESTS = "cuda/test_on_gpu.py"
TEST_GROUPS = {  # the test file and the `-k` expression of each process
    "float32": (GPU_TESTS, "bounds and not float16 and not float64 and not bce and not margin"),
    "bce": (GPU_TESTS, "bounds and not float16 and not float64 and (bce or margin)"),
    "half": (GPU_TESTS, "bounds and float16"),
    "float64": (GPU_TESTS, "bounds and float64 and not float16"),
    "modes": (GPU_TESTS, "mode or scaler"),
    "streams": (GPU_TESTS, "not bounds and not mode and not scaler"),
    "formulas": ("library/test_custom_losses.py", "mpmath and not composed and not float64"),
    "functions": ("library/test_custom_losses.py", "not mpmath and not composed and not float64"),
    "dice": ("library/test_segmentation.py", "dice_focal_loss and not composed"),
    "segmentation": ("library/test_segmentation.py", "not each_loss and not axes and not composed"),
    "head": ("library/test_linear_head.py", "not modes and not composed"),
    "head-modes": ("library/test_linear_head.py", "modes"),
}


class Step(NamedTuple):
    name: str
    command: list[str]
    timeout: int  # seconds


def make_test_command(python: str, framework: str, file: str, selection: str) -> list[str]:
    marker = "paddle" if framework == "paddle" else "not paddle"
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", marker, "-k", selection]
    return [python, "-m", "pytest", *options, str(ROOT / "tests" / file)]


def list_stages(
    device: str, output_directory: Path, paddle: str | None, extra: list[str]
) -> list[list[Step]]:
    """The steps of a stage run concurrently. A step that measures time has a stage to itself."""
    on_gpu = device != "cpu"
    large, mask = ("65536x1024", "16x16x512x512") if on_gpu else ("400x1000", "2x4x64x64")
    head = "8192x65536" if on_gpu else "512x4096"
    pythons = {
        name: sys.executable for name in ("torch", "paddle") if importlib.util.find_spec(name)
    }
    pythons |= {"paddle": paddle} if paddle else {}
    flags = [*(["--python", f"paddle={paddle}"] if paddle else []), *extra]

    def make_run_command(command: str, subdirectory: str, arguments: str) -> list[str]:
        options = f"--preset quick --device {device} {arguments}".split()
        return [
            sys.executable,
            "-m",
            "lossbench",
            command,
            *options,
            "--out",
            str(output_directory / subdirectory),
            *flags,
        ]

    def make_bench_stage(name: str, subdirectory: str, arguments: str, timeout: int) -> list[Step]:
        arguments += " --reduction mean --implementation stock,compiled,fused"
        return [Step(name, make_run_command("bench", subdirectory, arguments), timeout)]

    checks = [
        Step(f"tests-{framework}-{group}", make_test_command(python, framework, *selection), 120)
        for framework, python in pythons.items()
        for group, selection in TEST_GROUPS.items()
    ]
    parity = make_run_command("parity", "", "--dtype bfloat16 --implementation stock,fused")
    checks.append(Step("parity", parity, 120))
    if on_gpu and (sanitizer := shutil.which("compute-sanitizer")):
        framework, python = next(iter(pythons.items()))
        tests = make_test_command(python, framework, GPU_TESTS, "tile_edges")
        checks.append(Step("compute-sanitizer", [sanitizer, "--error-exitcode", "1", *tests], 120))
    sweep = [
        sys.executable,
        str(ROOT / "tools/sweep_tiles.py"),
        "--device",
        device,
        "--shape",
        large,
    ]
    return [
        checks,
        make_bench_stage(
            "bench", "", f"--loss bce,focal --dtype bfloat16,float32 --shape 32x152,{large}", 160
        ),
        make_bench_stage(
            "bench-indices",
            "indices",
            f"--loss focal --dtype bfloat16 --labels index --shape {large}",
            60,
        ),
        make_bench_stage(
            "bench-dice", "dice", f"--loss dice-focal --dtype bfloat16 --shape {mask}", 60
        ),
        make_bench_stage(
            "bench-head",
            "head",
            f"--features 256 --dtype bfloat16 --labels index --shape {head}",
            60,
        ),
        [Step("tile-sweep", sweep, 70)] if "torch" in pythons else [],
    ]


def run_step(output_directory: Path, device: str, step: Step) -> bool:
    log, start = output_directory / "logs" / f"{step.name}.txt", time.monotonic()
    paths = [str(ROOT / "losses"), str(ROOT / "bench"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TEST_DEVICE": device}
    if step.name.startswith("tests-"):  # concurrent processes must not oversubscribe the cores
        environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            step.command, stdout=file, stderr=subprocess.STDOUT, env=environment, process_group=0
        )
        try:
            status = process.wait(step.timeout * (4 if device == "cpu" else 1))
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            outcome = "timed out"
    print(f"{step.name}: {outcome} after {time.monotonic() - start:.0f} s ({log})", flush=True)
    return outcome == "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--out", type=Path, default=Path("reports/latest"))
    parser.add_argument("--paddle", help="the Python that has Paddle, if it is not this one")
    parser.add_argument("--steps", default="", help="run only the steps that match this regex")
    options, extra = parser.parse_known_args()
    (options.out / "logs").mkdir(parents=True, exist_ok=True)
    if options.device == "cuda" and not shutil.which("compute-sanitizer"):
        print("compute-sanitizer is not on PATH, so memory accesses are not checked")
    results = []
    for stage in list_stages(options.device, options.out, options.paddle, extra):
        steps = [step for step in stage if re.search(options.steps, step.name)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results += pool.map(partial(run_step, options.out, options.device), steps)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
