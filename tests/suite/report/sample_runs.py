"""A synthetic run of both frameworks, with known findings and speed-ups."""

from dataclasses import replace

from lossbench.errors import Cause, Failure
from lossbench.results.environment import Environment, WorkerInfo
from lossbench.results.files import FORMAT_VERSION, Results, Run
from lossbench.results.parity import AccuracyRecord, AgreementRecord, Example
from lossbench.results.timing import TimingRecord
from lossbench.spec.catalog import DTYPES, FRAMEWORKS
from lossbench.spec.implementations import COMPILED, COMPOSED, FUSED, STOCK
from lossbench.spec.parameters import Parameters

LOSS_NAMES = ("bce", "focal", "bce-focal", "soft-margin")
REPRODUCER = "print('a < b')\nprint(2)"
NO_KERNEL = Failure(Cause.NO_KERNEL, "paddle has no float16 kernel on cpu")
ENVIRONMENT = Environment(
    lossbench="0.3.0+1234abcd", created="today", command="lossbench bench --shape '2 x 3'",
    settings={}, machine={"processor": "a CPU", "cores": "2"},
    workers={
        "torch": WorkerInfo(version="2.16.0+cpu", packages={"python": "3.15.0", "numpy": "2.5.5"}),
        "paddle": WorkerInfo(version="3.3.1", packages={"python": "3.13.9", "numpy": "2.4.6"}),
    },
)  # fmt: skip


def make_timing(seconds, implementation, **axes):
    """Return a record with a constant time, so that every ratio other than 1 is significant."""
    axes = {"loss": "focal", "framework": "torch", "shape": (256, 1000), "threads": 2} | axes
    return TimingRecord(
        **axes, implementation=implementation, status="pass", samples=((seconds,) * 2,) * 5,
        yardstick=((1.0,) * 2,) * 5, grade="within bound", error=1.0,
    )  # fmt: skip


def make_check(implementation, **axes):
    axes = {"loss": "focal", "framework": "torch", "shape": (2, 3), "threads": 4} | axes
    return AccuracyRecord(
        **axes, implementation=implementation, status="pass", grade="within bound", error=1.0,
        elements=6,
    )  # fmt: skip


def make_failure(implementation, logit, gamma=2.0, symptom="wrong", **axes):
    parameters = Parameters({"gamma": gamma})
    example = Example(
        shape=(1, 1), logit=logit, label=1, upstream=1, reduction="none", parameters=parameters
    )
    return replace(
        make_check(implementation, quantity="gradient", **axes), status="fail", grade="wrong",
        symptom=symptom, example=example, got=1.0, expected=2.0, wrong=1, reproducer=REPRODUCER,
    )  # fmt: skip


def make_comparison(implementation, agreement, **axes):
    axes = {"loss": "focal", "shape": (2, 3), "quantity": "value", "threads": 4} | axes
    return AgreementRecord(
        **axes, framework="paddle", implementation=implementation, check="frameworks",
        against="torch", agreement=agreement, status="pass" if agreement == "agree" else "fail",
        elements=6, differing=int(agreement == "differ"),
    )  # fmt: skip


def make_run(parity=(), bench=(), name="my run"):
    parity_environment = replace(
        ENVIRONMENT, command="lossbench parity --threads 4", settings={"seed": "7"}
    )
    files = {
        "parity": Results(FORMAT_VERSION, parity_environment, list(parity)),
        "bench": Results(FORMAT_VERSION, ENVIRONMENT, list(bench)),
    }
    return Run(name, {command: file for command, file in files.items() if file.records})


def make_sample_run():
    checks = [
        make_check(implementation, loss=loss, framework=framework, dtype=dtype)
        for loss in LOSS_NAMES
        for dtype in DTYPES
        for framework in FRAMEWORKS
        for implementation in (STOCK, COMPILED, COMPOSED, FUSED)
    ]
    checks = [
        AccuracyRecord.make_pending(check).with_failure(NO_KERNEL)
        if (check.framework, check.dtype) == ("paddle", "float16")
        and check.implementation.is_baseline
        else check
        for check in checks
    ]
    checks += [
        # Finding 1: wrong at a logit of 0.
        make_failure(STOCK, 0, loss="bce", framework="paddle"),
        # Finding 2: a NaN gradient for γ < 1, which the report lists as "in every dtype" for torch.
        *(make_failure(STOCK, 17, 0.5, "not finite", dtype=dtype) for dtype in DTYPES),
        make_failure(STOCK, 17, 0.5, "not finite", loss="bce-focal", framework="paddle"),
        # Finding 3: wrong on large logits, for soft-margin only when compiled.
        make_failure(STOCK, 20, framework="paddle"),
        make_failure(COMPILED, 20, loss="soft-margin", framework="paddle"),
        make_comparison(STOCK, "differ", family="zeros"),
        make_comparison(STOCK, "both wrong", family="saturated"),
        *(make_comparison(name, "agree") for name in (STOCK, FUSED)),
    ]
    configurations = [
        {"loss": loss, "shape": s} for loss in LOSS_NAMES for s in ((256, 1000), (32, 152))
    ]
    configurations += [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"threads": 1}]
    configurations.append({"parameters": Parameters({"gamma": 1.5})})
    timings = [
        make_timing(seconds, implementation, framework=framework, **axes)
        for axes in configurations
        for framework, compiled_seconds in (("torch", 4), ("paddle", 50))
        for implementation, seconds in (
            (STOCK, 40), (COMPILED, compiled_seconds), (FUSED, 2 / axes.get("threads", 2))
        )
    ]  # fmt: skip
    return make_run(checks, timings)
