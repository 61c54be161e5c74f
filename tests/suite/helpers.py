"""What the suite's tests share."""

from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from lossbench.harness.session import Session
from lossbench.harness.users import analyze_user_loss
from lossbench.parity import run, worker
from lossbench.parity.configurations import list_configurations
from lossbench.report import findings, user
from lossbench.results import files
from lossbench.results.parity import AccuracyRecord
from lossbench.results.user import Analysis
from lossbench.results.verdict import is_passing
from lossbench.spec.implementations import Implementation, Kind
from lossbench.spec.options import Options
from lossbench.user_loss import discovery
from lossbench.user_loss.call_inference import CallHints
from lossbench.user_loss.instrumented_execution import InstrumentedExecutor
from lossbench.worker import frameworks
from lossbench.worker.runner import Runner

SMALL_RUN_FLAGS = (
    "--loss",
    "focal",
    "--dtype",
    "float32",
    "--reduction",
    "mean",
    "--device",
    "cpu",
)
TORCH_FUSED_FLAGS = ("--framework", "torch", "--implementation", "fused")


FAULTY_LOSSES = Path(__file__).with_name("faulty_losses.py")
LOSS_VARIANTS = Path(__file__).with_name("loss_variants.py")


# A framework's bugs are expected only in the release where they were observed.
KNOWN_BUG_VERSIONS = {"torch": "2.16.", "paddlepaddle": "3.3.1"}
requires_known_bugs = pytest.mark.skipif(
    any(
        not distribution.version.startswith(version)
        for name, version in KNOWN_BUG_VERSIONS.items()
        for distribution in metadata.distributions(name=name)
    ),
    reason="another release of Torch or Paddle may have fixed the bug",
)


def make_faulty_implementation(name):
    return Implementation(f"{FAULTY_LOSSES}:{name}", Kind.USER)


def read_stored_records(project, command):
    return files.read_run(project / "reports/latest").get_records(command)


def run_checks(framework, options, checks):
    """Run parity's checks in this process."""
    found = []
    worker.serve_requests(Runner(frameworks.load_adapter(framework), options), checks, found.append)
    return found


def check_implementation(framework, implementation, options):
    cases = [
        c.to_case(framework=framework, implementation=implementation)
        for c in list_configurations(options)
    ]
    checks = [AccuracyRecord.make_pending(case) for case in cases]
    return [
        record for outcome in run_checks(framework, options, checks) for record in outcome.records
    ]


def check_faulty_loss(name):
    return check_implementation(
        "torch",
        make_faulty_implementation(name),
        Options(losses=("focal",), impls=(make_faulty_implementation(name),)),
    )


DEFAULT_OPTIONS = Options()


def load_user_loss(spec, framework="torch", options=DEFAULT_OPTIONS, labels=None):
    """Return a user's loss with its inferred call, in this process."""
    hints = CallHints(labels=labels, shape=options.requested_shape)
    prepare = discovery.make_impl_preparer(hints, options.parameters, options.impl_arguments)
    return discovery.find_framework(
        spec, [framework], lambda name: InstrumentedExecutor(name, spec).handle, prepare
    )


class Grading(NamedTuple):
    passes: bool
    analysis: Analysis
    finding_kinds: set[str]  # of the findings that make it fail


def grade_user_loss(spec, framework="torch", labels=None, **options):
    """Run `parity --impl` in this process."""
    implementation = Implementation(spec, Kind.USER)
    options = Options(impls=(implementation,), **options)
    proxy = load_user_loss(spec, framework, options, labels)
    loss = analyze_user_loss(proxy, implementation, options)
    session = Session.__new__(Session)
    session.options, session.users = options, [loss]
    session.environment = SimpleNamespace(workers={})
    outcomes = run_checks(framework, options, run.plan_checks(session))
    graded = [run.strip_unsupported_examples(r) for outcome in outcomes for r in outcome.records]
    records = [*loss.records, *graded]
    passes = is_passing(records, options.strict)
    (section,) = user.build_verdict_sections(records)
    assert section.title.startswith("Your loss fails") != passes
    failed = user.select_failed_findings(graded, options.strict)
    return Grading(passes, loss.records[0].analysis, {finding.kind for finding in failed})


def get_finding_kinds(records):
    return {finding.kind for finding in findings.collect_findings(records)}
